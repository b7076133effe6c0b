"""Gives each class its number, the same in every part of a source."""

from collections.abc import Sequence

import numpy as np

from swat_tf.examples import as_labels

MAX_CLASSES = 100_000


def number_classes(
    labels: list[np.ndarray], stored_names: Sequence[str] | None, wanted_names: Sequence[str] | None
) -> tuple[list[np.ndarray], tuple[str, ...] | None]:
    """Class numbers for each array of labels, and the classes' names if they have any.

    Whole numbers from 0 up are kept, even with gaps: closing a gap would shift the classes of a test file
    that lacks one.
    """
    labels = [_flatten(y) for y in labels]
    names = stored_names if wanted_names is None else wanted_names
    names = None if names is None else tuple(map(str, names))
    if names is not None and len(set(names)) < len(names) and wanted_names is not None:
        if tuple(stored_names or ()) != names:
            raise ValueError(f"`class_names` must not repeat a name. Received: {list(names)}.")
        wanted_names = None
    if labels[0].dtype.kind in "US":
        names = names or tuple(np.unique(np.concatenate(labels).astype(str)).tolist())
    elif stored_names is not None:
        if wanted_names is not None:
            labels = [np.array(stored_names)[as_labels(y, len(y), len(stored_names))] for y in labels]
    elif names is None:
        values = np.unique(np.concatenate(labels))
        if values[0] < 0 or values[-1] >= MAX_CLASSES:
            # Codes such as −1 and 1 can't be outputs' positions, so they become names.
            return number_classes(labels, None, [_spell(value) for value in values])
    elif all(name.lstrip("-").isdecimal() for name in names):
        labels = [np.array([_spell(value) for value in y]) for y in labels]
    return [as_labels(y, len(y), len(names) if names else MAX_CLASSES, names) for y in labels], names


def _flatten(y: np.ndarray) -> np.ndarray:
    return y.reshape(-1) if y.size == len(y) else as_labels(y, len(y), y.shape[-1])


def _spell(value: float) -> str:
    if not float(value).is_integer():
        raise ValueError(f"Labels must be whole class numbers or names. Found {value:g}.")
    return str(int(value))
