"""Charts as SVG pictures, drawn without pyplot and whatever the user's Matplotlib settings are.

Legends are left to the page, where long names wrap. Other text that may be the user's goes through `label`.
"""

import base64
import contextlib
import dataclasses
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from swat_tf.core import checks
from swat_tf.results.display import printable

COLORS = (
    *("#1f5fbf", "#e07b00", "#178a5a", "#c9353f", "#7b52c4"),
    *("#8a5a3c", "#d65db1", "#5f6b7a", "#a3a012", "#12a5bd"),
)
MUTED = "#566173"
_DASHES = ("solid", "dashed", "dotted")
_STYLE = {
    "text.parse_math": False,  # A dollar sign is a dollar sign.
    "svg.fonttype": "none",  # The browser sets the text, so every script has a font.
    "svg.hashsalt": "swat-tf",
    "font.size": 11,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b6bfcc",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ecf1",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), MUTED),
}


class Key(NamedTuple):
    """One entry of a legend. `style` is a CSS border style, or `"dot"`."""

    name: str
    color: str
    style: str = "solid"


class Picture(NamedTuple):
    """For the macro `picture`. `uri` holds the image itself, and `alt` describes it."""

    uri: str
    alt: str
    legend: Sequence[Key] = ()


@dataclasses.dataclass(frozen=True)
class Line:
    """Accuracies `y`, as fractions. `band` is (lowest, highest) at each x, and `steps` holds each level."""

    name: str
    x: ArrayLike
    y: ArrayLike
    band: ArrayLike | None = None
    steps: bool = False


@contextlib.contextmanager
def chart(width: float = 5.4, height: float = 3.5) -> Iterator[Any]:
    """Yields the axes of a new figure, sized in inches. Draw and call `picture` inside the block."""
    with checks.needs_extra("report"):
        import matplotlib.style
        from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), layout="constrained").add_subplot()


def picture(axes: Any, alt: str, legend: Sequence[Key] = ()) -> Picture:
    file = io.BytesIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Picture(data_uri("image/svg+xml", file.getvalue()), alt, legend)


def data_uri(media_type: str, contents: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(contents).decode()}"


def label(text: object) -> str:
    """Users' text, made safe and short enough for an axis."""
    return (
        textwrap.wrap(printable(str(text)), 40, max_lines=1, placeholder="…")[0] if str(text).strip() else ""
    )


def as_percentages(axis: Any) -> None:
    axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")


def accuracy_lines(
    lines: Sequence[Line], x_label: str, y_label: str, alt: str, *, mark: tuple[float, str] | None = None
) -> Picture:
    """Overlays lines on a scale from 0 to 100%. `mark` is the place and the name of a vertical line."""
    looks = itertools.cycle(itertools.product(_DASHES, COLORS))
    legend = [Key(line.name, color, dashes) for line, (dashes, color) in zip(lines, looks, strict=False)]
    with chart() as axes:
        for line, key in zip(lines, legend, strict=True):
            shape = {"drawstyle": "steps-pre"} if line.steps else {"marker": "o", "markersize": 4}
            axes.plot(line.x, line.y, color=key.color, linestyle=key.style, clip_on=False, **shape)
            if line.band is not None:
                lowest, highest = np.transpose(line.band)
                step = "pre" if line.steps else None
                axes.fill_between(line.x, lowest, highest, color=key.color, alpha=0.13, lw=0, step=step)
        if mark:
            axes.axvline(mark[0], color=MUTED, linestyle="dashed", linewidth=1.2)
            legend.append(Key(mark[1], MUTED, "dashed"))
        axes.set(xlabel=label(x_label), ylabel=label(y_label), ylim=(0, 1), xlim=(0, None))
        axes.locator_params(axis="x", nbins=6)
        as_percentages(axes.yaxis)
        return picture(axes, alt, legend)
