"""Figures in the reports' style, as PNG files small enough for the manual."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from swat_tf.report import plots
from swat_tf.storage import atomic


@contextlib.contextmanager
def panels(path: Path, rows: int, columns: int, size: tuple[float, float]) -> Iterator[np.ndarray]:
    """Yields axes of shape (rows, columns), in a figure of `size` inches that is saved after the block."""
    picture = io.BytesIO()
    with plots.chart(*size) as first:
        figure = first.figure
        first.remove()
        yield figure.subplots(rows, columns, squeeze=False)
        figure.savefig(picture, format="png", dpi=90)
    with atomic.replacing(path) as scratch:
        # A palette makes the file a third of the size.
        Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(
            scratch, optimize=True
        )


def accuracies(axes: Any, x: ArrayLike, lines: Mapping[str, ArrayLike], **labels: Any) -> None:
    looks = itertools.cycle(itertools.product(("solid", "dashed"), plots.COLORS))
    for (name, y), (dashes, color) in zip(lines.items(), looks, strict=False):
        axes.plot(x, y, label=name.strip("`"), color=color, linestyle=dashes, clip_on=False)
    axes.set(**{"ylim": (0, 1), "xmargin": 0} | labels)
    plots.as_percentages(axes.yaxis)


def plain_numbers(axis: Any) -> None:
    """For a logarithmic axis, whose usual labels need the math text that the style turns off."""
    axis.set_major_formatter("{x:g}")
    axis.set_ticks([], minor=True)


def legend(axes: Any) -> None:
    """One legend for the whole figure, from the lines of this panel."""
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)


def class_colors(labels: np.ndarray) -> np.ndarray:
    return np.array(plots.COLORS)[labels % len(plots.COLORS)]


def link(path: Path, description: str) -> str:
    return f"![{description}]({path.name})"
