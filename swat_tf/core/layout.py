"""Where named columns and inputs lie in the one float32 row that attacks work on."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import tensorflow as tf

# What is under this name scope is no part of the model, and no gradient is meant to follow it.
PASSED_THROUGH = "passed_through"
# Float32 holds every whole number up to here.
EXACT = 2**24

type Form = Literal["array", "frame", "dict", "list"]


@dataclasses.dataclass(frozen=True)
class Field:
    """One column or input.

    Attributes:
        dtype: As the model takes it.
        values: For text and very large whole numbers, all that have been met. A row holds positions in it.
    """

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    values: tuple[Any, ...] | None = dataclasses.field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_real(self) -> bool:
        return "float" in self.dtype

    def including(self, given: Any) -> Field:
        """With a code for each of these values, if they need one. Earlier codes stay as they are."""
        if self.is_real:
            return self
        found = self._checked(given).ravel()
        if self.values is None and self.dtype != "string" and np.abs(found).max(initial=0) <= EXACT:
            return self
        new = set(pd.unique(found).tolist()).difference(self.values or ())
        values = (*(self.values or ()), *sorted(new))
        if len(values) > EXACT:
            raise ValueError(f"{self.name!r} has more than {EXACT:,} different values. Use fewer examples.")
        return copy.replace(self, values=values)

    def encoded(self, given: Any) -> np.ndarray:
        """One flat row of numbers for each example."""
        found = self._checked(given)
        if found.size != len(found) * self.size:
            raise ValueError(
                f"{self.name!r} must have the shape {self.shape} in every example, not {found.shape[1:]}."
            )
        if self.values is None:
            return found.reshape(len(found), self.size)
        codes = self._index.get_indexer(found.ravel())
        if codes.min(initial=0) < 0:
            raise ValueError(f"{self.name!r} holds a value that was not there when the data was first read.")
        return codes.reshape(len(found), self.size)

    def decoded(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.reshape(-1, *self.shape)
        if self.values is not None:
            return self._index.to_numpy()[rows.astype("int64")]
        return rows.astype("float32" if self.is_real else self.dtype)

    @functools.cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.values, dtype=object if self.dtype == "string" else self.dtype)

    def _checked(self, given: Any) -> np.ndarray:
        found = np.asarray(given)
        if self.dtype == "string":
            kind = pd.api.types.infer_dtype(found.ravel(), skipna=False)
            if kind == "bytes":
                return np.strings.decode(found.astype(bytes), "utf-8", "surrogateescape").astype(object)
            if kind not in ("string", "empty"):
                raise ValueError(f'{self.name!r} must hold text in every example. Fill any gaps with "".')
            return found.astype(object, copy=False)
        try:
            numbers = found if found.dtype.kind in "fiub" else found.astype("float64")
        except TypeError, ValueError:
            raise ValueError(
                f"The model takes {self.name!r} as numbers, and it holds something else. Encode text and "
                "categories first, or give the model a text input."
            ) from None
        if not np.isfinite(numbers).all():
            raise ValueError(f"{self.name!r} holds NaN or infinite values. Fill them in, or drop those rows.")
        if self.is_real:
            return numbers
        if not np.array_equal(whole := numbers.astype(self.dtype), numbers):
            raise ValueError(f"The model takes {self.name!r} as {self.dtype}, which some values don't fit.")
        return whole


@dataclasses.dataclass(frozen=True)
class Layout:
    """The fields of a row, in order.

    Attributes:
        form: What the user's examples came as.
        is_split: Whether the model takes each field as an input of its own. If not, it takes the row itself.
        given_shapes: Of one example as it came, which may lack an axis of length 1 that the model declares.
    """

    fields: tuple[Field, ...]
    form: Form
    is_split: bool = False
    given_shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(field.name for field in self.fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """A model's only input keeps its own shape."""
        is_alone = len(self.fields) == 1 and not self.is_split
        return (is_alone and self.fields[0].shape) or (sum(field.size for field in self.fields),)

    @functools.cached_property
    def spans(self) -> dict[str, slice]:
        ends = itertools.accumulate(field.size for field in self.fields)
        return {
            field.name: slice(end - field.size, end) for field, end in zip(self.fields, ends, strict=True)
        }

    @property
    def is_real(self) -> np.ndarray:
        """For each feature of the flat row."""
        return np.repeat([field.is_real for field in self.fields], [field.size for field in self.fields])

    def field(self, name: str) -> Field:
        return self.fields[self.names.index(name)]

    def including(self, columns: Mapping[str, Any]) -> Layout:
        fields = (
            each.including(columns[each.name]) if each.name in columns else each for each in self.fields
        )
        return copy.replace(self, fields=tuple(fields))

    def pack(self, columns: Mapping[str, Any]) -> np.ndarray:
        count = len(columns[self.fields[0].name])
        rows = np.empty((count, math.prod(self.shape)), "float32")
        for field in self.fields:
            if len(columns[field.name]) != count:
                raise ValueError(
                    f"{self.fields[0].name!r} has {count} examples, and {field.name!r} has "
                    f"{len(columns[field.name])}."
                )
            rows[:, self.spans[field.name]] = field.encoded(columns[field.name])
        return rows.reshape(count, *self.shape)

    def unpack(self, x: tf.Tensor) -> dict[str, tf.Tensor]:
        """The inputs of a model that takes several. Gradients reach the real numbers alone."""
        parts = tf.split(x, [field.size for field in self.fields], axis=1)
        return {field.name: _as_input(field, part) for field, part in zip(self.fields, parts, strict=True)}

    def restore(self, x: np.ndarray) -> Any:
        """Rows, in the form that the user's examples came in."""
        if self.form == "array":
            return x
        flat = x.reshape(len(x), math.prod(self.shape))
        columns = {field.name: field.decoded(flat[:, self.spans[field.name]]) for field in self.fields}
        if self.form == "frame":
            return pd.DataFrame({name: values.reshape(len(x)) for name, values in columns.items()})
        for name, shape in self.given_shapes.items():
            columns[name] = columns[name].reshape(len(x), *shape)
        return columns if self.form == "dict" else list(columns.values())

    def to_dict(self) -> dict[str, Any]:
        """Without the values, which are the user's data."""
        fields = [[field.name, list(field.shape), field.dtype] for field in self.fields]
        return {"fields": fields, "form": self.form, "is_split": self.is_split}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Layout:
        fields = (Field(name, tuple(shape), dtype) for name, shape, dtype in stored["fields"])
        return cls(tuple(fields), stored["form"], stored["is_split"])


def _as_input(field: Field, part: tf.Tensor) -> tf.Tensor:
    part = tf.reshape(part, [-1, *field.shape])
    if field.is_real:
        return tf.cast(part, field.dtype)
    with tf.name_scope(PASSED_THROUGH):
        whole = tf.cast(part, tf.int32)
        if field.dtype == "string":
            texts = [text.encode("utf-8", "surrogateescape") for text in field.values or ("",)]
            return tf.gather(tf.constant(texts), whole)
        if field.values is None:
            return tf.cast(whole, field.dtype)
        return tf.gather(np.array(field.values, field.dtype), whole)
