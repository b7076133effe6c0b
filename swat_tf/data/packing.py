"""Matches the user's columns or inputs to the model's by name, and packs them into rows for the attacks."""

import copy
import dataclasses
import hashlib
import unicodedata
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import pandas as pd
import tensorflow as tf

from swat_tf.core.layout import Field, Form, Layout
from swat_tf.core.threat import Threat
from swat_tf.data import binding

# The keys of a model's record.
COLUMNS, HIDDEN_COLUMNS, CATEGORIES, INPUTS = "feature_names", "feature_order", "categories", "input_names"
CATEGORY_COUNTS = "category_counts"


@dataclasses.dataclass(frozen=True, eq=False)
class Packing:
    """What is known of a model's inputs, from the model, its record, and the data met so far.

    Attributes:
        inputs: What the model declares, by name. None if it doesn't say.
        is_ordered: Whether `inputs` has the order in which a list gives them.
        columns: The names of a table's features, in the model's order.
        hidden_columns: In their place, for a served model: see `hidden`.
        categories: For each free choice, what the data has had.
        layout: None for one plain array, which needs no packing.
        samples: A few packed examples, for trying the model.
    """

    inputs: Mapping[str, tf.TensorSpec] | None = None
    is_ordered: bool = True
    columns: tuple[str, ...] | None = None
    hidden_columns: Mapping[str, Any] | None = None
    categories: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)
    layout: Layout | None = None
    samples: np.ndarray | None = None

    @classmethod
    def of(
        cls, inputs: Mapping[str, tf.TensorSpec] | None, record: Mapping[str, Any], **more: Any
    ) -> Packing:
        """`record` is the `details` of a model's metadata."""
        columns = tuple(record[COLUMNS]) if record.get(COLUMNS) else None
        known = {"hidden_columns": record.get(HIDDEN_COLUMNS), "categories": record.get(CATEGORIES, {})}
        return cls(inputs, columns=columns, **known, **more)

    @property
    def record(self) -> dict[str, Any]:
        known = {COLUMNS: self.columns and list(self.columns), CATEGORIES: dict(self.categories)}
        return {key: value for key, value in known.items() if value}

    @property
    def identity(self) -> dict[str, str]:
        """What packed rows leave unsaid about the data, for a folder that resumes."""
        meanings = [field.values for field in self.split.fields] if self.split else []
        text = repr((meanings, sorted(self.categories.items()))).encode()
        return {"categories": hashlib.sha256(text).hexdigest()[:32]} if meanings or self.categories else {}

    @property
    def coded(self) -> list[str]:
        """The inputs that rows hold as positions in a list."""
        return [field.name for field in self.split.fields if field.values is not None] if self.split else []

    @property
    def has_several_inputs(self) -> bool:
        return len(self.inputs or ()) > 1

    @property
    def split(self) -> Layout | None:
        """How to make the model's inputs of a row, unless it takes the row itself."""
        if self.layout:
            return self.layout if self.layout.is_split else None
        if not self.has_several_inputs:
            return None
        fields = (_declared_field(name, spec, None) for name, spec in (self.inputs or {}).items())
        return Layout(tuple(fields), "dict", is_split=True)

    def including(self, x: Any, threat: Threat, count: int | None = None) -> Packing:
        """Ready to pack these `count` examples too. Earlier rows stay valid unless `coded` grows."""
        if (named := self._named(x, threat, count)) is None:
            threat.check_columns(getattr(x, "columns", ()))
            return copy.replace(self, layout=None)
        form, columns = named
        layout = self._layout(form, columns)
        if self.layout and self.layout.is_split and self.layout.names == layout.names:
            layout = copy.replace(self.layout, form=form)
        if missing := [name for name in layout.names if name not in columns]:
            raise ValueError(
                f"The model takes {missing[:10]}, which the data lacks. It has {[*columns][:20]}."
            )
        layout = copy.replace(
            layout, given_shapes={name: np.shape(columns[name])[1:] for name in layout.names}
        )
        threat.check_columns(layout.names)
        layout, categories = binding.with_categories(
            layout.including(columns), threat, columns, self.categories
        )
        is_table = form == "frame" or (not layout.is_split and len(layout.fields) > 1)
        names = layout.names if is_table else self.columns
        return copy.replace(self, layout=layout, categories=categories, columns=names)

    def pack(self, x: Any) -> Any:
        """Examples like those that were included last. A plain array stays as it is."""
        if self.layout is None or self.layout.form == "array":
            return x
        is_list = self.layout.form == "list"
        return self.layout.pack(dict(zip(self.layout.names, x, strict=True)) if is_list else _by_name(x))

    def restore(self, rows: Any) -> Any:
        """Undoes `pack`."""
        return self.layout.restore(rows) if self.layout else rows

    def changed(self, table: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
        """The table with the cells that differ in these packed rows. Float32 may round the others."""
        new, is_same = self.restore(rows).set_axis(table.index), (rows == self.pack(table)).T
        moved = ((name, same) for name, same in zip(new, is_same, strict=True) if not same.all())
        table = table.copy()
        for name, same in moved:
            table[name] = np.where(same, table[name], new[name])
        return table

    def bind(self, threat: Threat) -> Threat:
        """The threat over packed rows."""
        # Where the model declares nothing, only the data's type says that they are codes and not amounts.
        whole = [each.name for each in self.split.fields if "int" in each.dtype] if self.split else []
        if whole and not self.inputs and threat.allows_change and not threat.is_per_feature:
            raise ValueError(
                f"{whole} hold whole numbers, which one `epsilon` for all inputs would not attack. Give the "
                "budgets by name, or make amounts float32."
            )
        return binding.bound(threat, self.layout, self.categories) if self.layout else threat

    def comparable(self, rows: np.ndarray) -> np.ndarray:
        """Packed rows as numbers that depend neither on the other rows nor on the order of the inputs."""
        if not (layout := self.split):
            return rows
        parts = []
        for name in sorted(layout.names):
            part, values = rows[:, layout.spans[name]], layout.field(name).values
            if values is not None:
                # As the reader of files cleans a cell.
                texts = (unicodedata.normalize("NFC", str(each).strip()) for each in values)
                part = np.array([zlib.crc32(repr(text).encode()) for text in texts], "f4")[part.astype(int)]
            parts.append(part)
        return np.concatenate(parts, axis=1)

    def _named(self, x: Any, threat: Threat, count: int | None) -> tuple[Form, dict[str, Any]] | None:
        names = list(self.inputs or ())
        if isinstance(x, Mapping):
            return "dict", _by_name(x)
        if isinstance(x, pd.DataFrame) and all(isinstance(name, str) for name in x.columns):
            if not x.columns.is_unique:
                raise ValueError(f"Several columns are named {x.columns[x.columns.duplicated()][0]!r}.")
            return "frame", _by_name(x)
        is_list = isinstance(x, list | tuple)
        if self.has_several_inputs and not (is_list and len(x) == len(names) and self.is_ordered):
            forms = "a dictionary or a DataFrame" + ", or a list in that order" * self.is_ordered
            raise ValueError(f"The model has {len(names)} inputs: {names}. Give the examples as {forms}.")
        if self.has_several_inputs or (is_list and not names and _holds_inputs(x, count)):
            return "list", dict(zip(names or map(str, range(len(x))), x, strict=True))
        if not threat.is_named:
            return None
        rows = np.asarray(x)
        if self.columns and rows.shape[1:] == (len(self.columns),):
            return "array", dict(zip(self.columns, rows.T, strict=True))
        raise ValueError(
            "`epsilon` or `bounds` goes by name, and these examples have no names. Give a DataFrame, or a "
            "dictionary of inputs."
        )

    def _layout(self, form: Form, columns: dict[str, Any]) -> Layout:
        inputs = self.inputs or {}
        if self.has_several_inputs:
            fields = (_declared_field(name, spec, columns.get(name)) for name, spec in inputs.items())
            return Layout(tuple(fields), form, is_split=True)
        only = next(iter(columns)) if len(columns) == 1 else next(iter(inputs), None)
        if inputs and form == "dict" and only in columns and np.ndim(columns[only]) > 1:
            return Layout((Field(only, np.shape(columns[only])[1:]),), form)
        names = self.columns or self._revealed(list(columns))
        present = [name for name in names if name in columns]
        if inputs or (form in ("frame", "array") and not any(_is_text(columns[name]) for name in present)):
            return Layout(tuple(map(Field, names)), form)
        own = {name: _own_field(name, columns[name]) for name in present}
        return Layout(tuple(own.get(name, Field(name)) for name in names), form, is_split=True)

    def _revealed(self, names: list[str]) -> list[str]:
        if not self.hidden_columns:
            return names
        if hidden(names)["digest"] != self.hidden_columns["digest"]:
            raise ValueError(
                f"These are not the {len(self.hidden_columns['ranks'])} columns that the model was trained "
                "on. Its server doesn't name them, so give exactly those, in any order."
            )
        ordered = sorted(names)
        return [ordered[rank] for rank in self.hidden_columns["ranks"]]


def hidden(columns: Sequence[str]) -> dict[str, Any]:
    """Enough to put these columns in order, for someone who already knows every one of their names."""
    ordered = sorted(columns)
    ranks = {name: rank for rank, name in enumerate(ordered)}
    return {"digest": hashlib.sha256(orjson.dumps(ordered)).hexdigest(), "ranks": [ranks[n] for n in columns]}


def category_counts(record: Mapping[str, Any]) -> dict[str, int]:
    """By a column's position, how many categories the model was trained on. It names neither."""
    names = record.get(INPUTS) or record.get(COLUMNS) or []
    known = record.get(CATEGORIES, {})
    return {str(place): len(known[name]) for place, name in enumerate(names) if name in known}


def _by_name(x: Any) -> dict[str, Any]:
    return {str(name): values for name, values in x.items()}


def _holds_inputs(x: Sequence[Any], count: int | None) -> bool:
    """Whether a list has an entry for each input, rather than for each example."""
    return len(x) != count and all(np.shape(each)[:1] == (count,) for each in x) and len(x) > 0


def _is_text(values: Any) -> bool:
    values = np.asarray(values)
    return values.dtype.kind in "OSUT" and any(isinstance(each, str | bytes) for each in values.flat)


def _own_field(name: str, values: Any) -> Field:
    values = np.asarray(values)
    dtype = values.dtype.name if values.dtype.kind in "iub" else "string" if _is_text(values) else "float32"
    return Field(name, values.shape[1:], dtype)


def _declared_field(name: str, spec: tf.TensorSpec, values: Any) -> Field:
    declared = spec.shape[1:]
    if values is not None and not declared.is_fully_defined():
        return Field(name, np.shape(values)[1:], spec.dtype.name)
    return Field(name, tuple(size or 1 for size in declared) if declared.rank else (), spec.dtype.name)
