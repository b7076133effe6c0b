"""Examples that an attack broke: as pictures for images, and as the largest changes for anything else."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from swat_tf.core.layout import Field, Layout
from swat_tf.report.plots import Picture, data_uri
from swat_tf.results import Evaluation

_LARGEST_SIDE = 256
_SMALLEST_GREY_SIDE = 16
_FEATURES_SHOWN = 5
_LOWERED, _UNCHANGED, _RAISED = (0.12, 0.37, 0.75), (1.0, 1.0, 1.0), (0.79, 0.21, 0.25)


class Exhibit(NamedTuple):
    """`pictures` are clean, perturbation and attacked. `changes` are (feature, clean, attacked)."""

    position: int
    truth: str
    mistake: str
    distance: float
    pictures: list[Picture]
    changes: list[tuple[str, Any, Any]]


def exhibits(result: Evaluation, feature_names: Sequence[str] | None) -> list[Exhibit]:
    found = []
    *examples, layout = result.gallery or ((), (), (), None)
    for row, clean, attacked in zip(*examples, strict=True):
        label, answer = result.labels[row], result.adversarial_predictions[row]
        change = attacked.astype("float64") - clean
        is_image = _channels_last(clean) is not None
        found.append(
            Exhibit(
                position=int(result.indices[row]),
                truth=result.class_name(label),
                mistake="a tie" if answer == label else result.class_name(answer),
                distance=float(np.linalg.norm(change.ravel(), np.inf if result.norm == "linf" else 2)),
                pictures=_pictures(clean, attacked, result) if is_image else [],
                changes=[] if is_image else _changes(clean, attacked, feature_names, layout),
            )
        )
    return found


def _channels_last(example: np.ndarray) -> np.ndarray | None:
    """The example as (height, width, 1 or 3), or None if it isn't an image."""
    if example.ndim == 2 and min(example.shape) >= _SMALLEST_GREY_SIDE:
        return example[..., None]
    if example.ndim == 3 and example.shape[-1] in (1, 3):
        return example
    return np.moveaxis(example, 0, -1) if example.ndim == 3 and len(example) in (1, 3) else None


def _pictures(clean: np.ndarray, attacked: np.ndarray, result: Evaluation) -> list[Picture]:
    lower, upper = map(np.asarray, result.bounds if isinstance(result.bounds, tuple) else (-np.inf, np.inf))
    if not np.isfinite(upper - lower).all():
        lower, upper = np.minimum(clean, attacked).min(), np.maximum(clean, attacked).max()
    width = np.where(upper > lower, upper - lower, 1)
    before: Any = _channels_last((clean - lower) / width)
    after: Any = _channels_last((attacked - lower) / width)
    change = (after - before) / (np.abs(after - before).max() or 1)
    if change.shape[-1] == 1:
        levels = zip(_LOWERED, _UNCHANGED, _RAISED, strict=True)
        change = np.concatenate([np.interp(change, (-1, 0, 1), channel) for channel in levels], axis=-1)
    else:
        change = (change + 1) / 2
    return [_png(before, "Clean"), _png(change, "Perturbation"), _png(after, "Attacked")]


def _png(pixels: np.ndarray, alt: str) -> Picture:
    levels = np.round(255 * pixels.clip(0, 1)).astype("uint8")
    image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    file = io.BytesIO()
    image.save(file, "PNG")
    return Picture(data_uri("image/png", file.getvalue()), alt)


def _changes(
    clean: np.ndarray, attacked: np.ndarray, names: Sequence[str] | None, layout: Layout | None
) -> list[tuple[str, Any, Any]]:
    plain = map(Field, names) if names and len(names) == clean.size else [Field("x", clean.shape)]
    layout = layout or Layout(tuple(plain), "array")

    def change(position: int) -> tuple[str, Any, Any]:
        field = next(each for each in layout.fields if position < layout.spans[each.name].stop)
        index = np.unravel_index(position - layout.spans[field.name].start, field.shape or (1,))
        name = field.name if field.size == 1 else f"{field.name}[{', '.join(map(str, index))}]"
        before, after = float(clean.flat[position]), float(attacked.flat[position])
        if field.values is None:
            return name, before, after
        return name, str(field.values[int(before)]), str(field.values[int(after)])

    sizes = np.abs(attacked - clean).ravel()
    return [change(i) for i in np.argsort(-sizes, kind="stable")[:_FEATURES_SHOWN] if sizes[i] > 0]
