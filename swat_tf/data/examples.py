"""Turns inputs and labels, as users bring them, into float32 examples and class indices."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from swat_tf.data.on_disk import ImagesOnDisk

ONE_HOT_TOLERANCE = 1e-2
_MOST_LISTED = 20
SEVERAL_LABELS = "One-hot labels must sum to 1 in each row: an example belongs to one class."


def as_inputs(x: Any) -> Any:
    """One float32 array with a row per example. Values are converted, never rescaled."""
    try:
        x = x if isinstance(x, ImagesOnDisk) else np.asarray(dense(x), "float32")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`x` must be one array of numbers ({error}). Encode text and categories first."
        ) from None
    if x.size == 0:
        raise ValueError("There are no examples.")
    if x.ndim < 2:
        raise ValueError(f"`x` must have a row per example and a feature axis. Received shape {x.shape}.")
    return x


def only_output(y: Any) -> Any:
    """Keras also takes labels under the name of the model's output."""
    return next(iter(y.values())) if isinstance(y, Mapping) and len(y) == 1 else y


def count_of(y: Any) -> int:
    return y.shape[0] if scipy.sparse.issparse(y) else len(np.atleast_1d(y))


def as_labels(
    y: Any,
    count: int,
    num_classes: int,
    class_names: Sequence[str] | None = None,
    lowest: float | None = None,
) -> np.ndarray:
    """`count` int32 class indices, from integers, a column, one-hot rows or class names.

    With `lowest`, a label of two classes may be any number from there to 1, as some losses allow.
    """
    if y is None:
        raise ValueError("The labels `y` are missing.")
    y = np.atleast_1d(np.asarray(dense(y)))
    if len(y) != count:
        raise ValueError(f"There are {count} examples but {len(y)} labels.")
    if y.size == count:
        y = y.reshape(count)
    if y.dtype.kind in "OSUT" and isinstance(y.flat[0], str | bytes):
        return _indices_of_names(y.astype(str), class_names)
    y = y.astype("float64")
    if not np.isfinite(y).all():
        raise ValueError("The labels hold NaN or infinite values. Drop those examples.")
    if y.ndim > 1:
        return _indices_of_one_hot(y, num_classes)
    if lowest is not None and lowest <= y.min() and y.max() <= 1:
        return (y > 0.5).astype("int32")
    if np.any(y != np.round(y)):
        raise ValueError(f"Labels must be whole class numbers. Found {y[y != np.round(y)][0]:g}.")
    if y.min() < 0 or y.max() >= num_classes:
        raise ValueError(
            f"The labels range from {y.min():g} to {y.max():g}, but the model has {num_classes} classes. "
            f"Number them from 0 to {num_classes - 1}, or give them as text, with `class_names`."
        )
    return y.astype("int32")


def dense(values: Any) -> Any:
    """Converts the arrays whose meaning `np.asarray` would lose: scikit-learn's sparse ones, and masks."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.ma.filled(values.astype("float64"), np.nan)
    return values.toarray() if scipy.sparse.issparse(values) else values


def _indices_of_one_hot(y: np.ndarray, num_classes: int) -> np.ndarray:
    if y.shape[1:] != (num_classes,):
        raise ValueError(
            f"The labels have shape {y.shape}, but the model has {num_classes} classes. "
            "Give one class number per example, or one-hot rows."
        )
    if y.min() < 0 or not np.allclose(y.sum(axis=1), 1, atol=ONE_HOT_TOLERANCE):
        raise ValueError(SEVERAL_LABELS)
    return y.argmax(axis=1).astype("int32")


def _indices_of_names(y: np.ndarray, class_names: Sequence[str] | None) -> np.ndarray:
    if class_names is None or y.ndim != 1:
        raise ValueError(
            "The labels are text, and the model doesn't record which output is which class. "
            "Pass `class_names` in the order of the outputs, or give class numbers."
        )
    index = {name: number for number, name in enumerate(class_names)}
    if len(index) < len(class_names):
        raise ValueError(f"`class_names` must not repeat a name. Received: {list(class_names)}.")
    unknown = sorted(set(y.tolist()) - set(index))
    if unknown:
        more = len(class_names) - _MOST_LISTED
        known = f"{list(class_names[:_MOST_LISTED])}{f' and {more:,} more' * (more > 0)}"
        raise ValueError(f"The labels {unknown[:5]} are not among the model's classes {known}.")
    return np.array([index[name] for name in y.tolist()], "int32")
