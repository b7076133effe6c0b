"""Chooses a table's labels and features, and gives each column one kind across the parts."""

import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from swat_tf.data.containers import Stored
from swat_tf.data.readers import cells, sheets
from swat_tf.data.readers.cells import Column
from swat_tf.data.readers.sheets import Sheet

_LABEL_NAMES = ("label", "labels", "class", "target", "y")
_ID_NAME = re.compile(
    r"(?i:(.*[ _.-])?id|id[ _.-].*|index|idx|row([ _]?(number|num|no))?|n[or]\.?|#)|.*[a-z]I[dD]"
)
# In fewer rows, a real feature may count up or never repeat by chance.
_SIZEABLE = 20


def read(
    files: dict[str, list[Path]],
    label_column: str | None,
    feature_columns: Sequence[str] | None,
    ignore_columns: Sequence[str],
    text_columns: Sequence[str],
    class_names: Sequence[str] | None,
) -> Stored:
    labelled = _choose_files(files, label_column)
    labels = list(labelled.values())
    first = labels[0].sheet
    forced = {_column(name, first).name for name in text_columns}
    if feature_columns is None:
        left_out = {labels[0].name, *(_column(name, first).name for name in ignore_columns)}
        feature_columns = _without_ids([name for name in first.table if name not in left_out], first, forced)
    features = {name: [_column(name, label.sheet) for label in labels] for name in feature_columns}
    if not features or any(parts[0].name == labels[0].name for parts in features.values()):
        raise ValueError(f"{first.path} needs feature columns apart from its labels, {labels[0].name!r}.")
    if len(features) < len(feature_columns):
        raise ValueError(f"`feature_columns` must not repeat a name. Received: {list(feature_columns)}.")
    ys = _labels(labels, class_names, labels[0].name in forced)
    xs = _inputs(features, [label.sheet for label in labels], forced)
    splits = dict(zip(labelled, zip(xs, ys, strict=True), strict=True))
    return Stored(splits, feature_names=tuple(features))


def _choose_files(files: dict[str, list[Path]], label_column: str | None) -> dict[str, Column]:
    """The labels of each part, from the first of its files that has any."""
    names = _LABEL_NAMES if label_column is None else (label_column.strip().casefold(),)
    labelled = {}
    for part, paths in files.items():
        for path in paths:
            sheet = sheets.read(path, names)
            if part == "train" or any(name.casefold() in names for name in sheet.table):
                break
        labelled[part] = _label_column(sheet) if label_column is None else _column(label_column, sheet)
        if others := [other.name for other in paths if other != path]:
            warnings.warn(f"Read {path} as the {part} part, and left out {', '.join(others)}.", stacklevel=4)
    return labelled


def _column(name: str, sheet: Sheet) -> Column:
    if name in sheet.table:
        return Column(sheet, name)
    alike = [column for column in sheet.table if _folded(column) == _folded(name)]
    if len(alike) != 1:
        raise ValueError(f"{sheet.path} has no column {name!r}. {_header(sheet)}")
    return Column(sheet, alike[0])


def _label_column(sheet: Sheet) -> Column:
    names = sheet.table.columns
    found = [name for name in names if name.casefold() in _LABEL_NAMES]
    y_is_coordinate = len(found) > 1 or (len(names) > 2 and "x" in names.str.casefold())
    if y_is_coordinate:
        found = [name for name in found if name.casefold() != "y"]
    if len(found) != 1:
        raise ValueError(
            f"Say which column of {sheet.path} holds the labels, with `label_column`. {_header(sheet)}"
        )
    return Column(sheet, found[0])


def _header(sheet: Sheet) -> str:
    names = [repr(name) for name in sheet.table]
    shown = names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]
    return f"Its header row, which must name the columns, reads: {', '.join(shown)}."


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _without_ids(names: list[str], sheet: Sheet, forced: Collection[str]) -> list[str]:
    """A model would learn such a column by heart, and in a sorted file it gives the label away."""
    ids = [name for name in names if name not in forced and _is_id(Column(sheet, name))]
    for name in ids:
        warnings.warn(
            f"Left out column {name!r} of {sheet.path}: it differs in every row, as an ID does. To keep it, "
            "list it in `feature_columns`.",
            stacklevel=4,
        )
    return [name for name in names if name not in ids]


def _is_id(column: Column) -> bool:
    rows, is_named = len(column.sheet.table), _ID_NAME.fullmatch(column.name)
    if rows < (2 if is_named else _SIZEABLE):
        return False
    text = column.text()
    if is_named:
        has_fractions = cells.matches(text, r"[-+]?\d*[.,]\d*[1-9]\d*").any()
        return _is_distinct(text) and not has_fractions
    if (start := text[0].as_py()) in ("0", "1") and text[-1].as_py() == str(int(start) + rows - 1):
        return bool(text.equals(pa.chunked_array([np.arange(rows) + int(start)]).cast(pa.string())))
    # The first rows settle most columns cheaply.
    return _is_distinct(text[:1000]) and cells.holds_text([column]) and _is_distinct(text)


def _is_distinct(text: pa.ChunkedArray) -> bool:
    return len(text.unique()) == len(text)


def _inputs(features: dict[str, list[Column]], parts: list[Sheet], forced: Collection[str]) -> list[Any]:
    """A float32 array for each part, or a DataFrame if any feature is text."""
    numeric = {
        name: columns
        for name, columns in features.items()
        if columns[0].name not in forced and not cells.holds_text(columns)
    }
    marks = [
        cells.decimal_mark(sheet, [columns[at].name for columns in numeric.values()])
        for at, sheet in enumerate(parts)
    ]
    # A short test file may not show its mark, but one program saved both.
    shown = {sheet.separator: mark for sheet, mark in zip(parts, marks, strict=True) if mark}
    marks = [mark or shown.get(sheet.separator) for sheet, mark in zip(parts, marks, strict=True)]
    values = [
        _numbers(columns, marks)
        if name in numeric
        else [pd.array(cells.composed(column.text()), dtype="str") for column in columns]
        for name, columns in features.items()
    ]
    if len(numeric) == len(features):
        return [np.stack(part, axis=1) for part in zip(*values, strict=True)]
    return [pd.DataFrame(dict(zip(features, part, strict=True))) for part in zip(*values, strict=True)]


def _numbers(parts: list[Column], marks: list[str | None]) -> list[np.ndarray]:
    exact = [cells.numbers(column, mark) for column, mark in zip(parts, marks, strict=True)]
    with np.errstate(over="ignore"):
        rounded = [values.astype("float32") for values in exact]
    for column, values in zip(parts, rounded, strict=True):
        if (wrong := ~np.isfinite(values)).any():
            column.refuse(
                wrong,
                "Write a finite number there, with the file's decimal mark and no unit, currency sign or "
                "date. Otherwise list the column in `text_columns` if it holds categories, or leave it out "
                "with `ignore_columns`."
                if column.text()[int(wrong.argmax())].as_py()
                else "Fill it in, delete the row, or leave the column out with `ignore_columns`.",
            )
    if all((values == values.round()).all() for values in exact):
        for column, before, after in zip(parts, exact, rounded, strict=True):
            column.refuse(
                before != after,
                "float32 would round this whole number. Use a larger unit or count from a nearer start, list "
                "the column in `text_columns` if it holds codes, or leave it out with `ignore_columns`.",
            )
    return rounded


def _labels(parts: list[Column], class_names: Sequence[str] | None, is_text: bool) -> list[np.ndarray]:
    """Each part's labels: whole numbers, or names with one spelling for each class."""
    known = [str(name) for name in (() if class_names is None else class_names)]
    spellings, places = _distinct(parts)
    names = np.array(spellings.to_pylist(), str)

    def refuse(wrong: np.ndarray, advice: str) -> None:
        for column, place in zip(parts, places, strict=True):
            column.refuse(wrong[place], advice)

    refuse(names == "", "Every row needs a label. Delete rows of units, totals and notes.")
    is_number = cells.are_numbers(spellings)
    if is_number.all() and not is_text and not set(names) <= set(known):
        return [_whole_numbers(column) for column in parts]
    if cells.matches(spellings, "true|false").all() and not known:
        # Each format spells them in its own way.
        names = np.strings.capitalize(names)
    counts = np.bincount(np.concatenate(places))
    if not known:
        advice = "Correct it. If it is a class, list all the classes in `class_names`."
        if not is_text and counts[is_number].sum() > counts.sum() / 2:
            refuse(~is_number, f"The other labels are numbers. {advice}")
        refuse(cells.matches(spellings, r"#?n/a|nan|null|\?|-"), f"It looks missing. {advice}")
        is_last = np.isin(np.arange(len(names)), [place[-1] for place in places])
        is_total = cells.matches(spellings, "totals?|sum") & is_last & (counts <= len(parts))
        refuse(is_total, "Delete the row of totals.")
        folded = [_folded(name) for name in names]
        is_alike = np.array([name.endswith(".") and name.rstrip(".") in folded for name in folded])
        refuse(is_alike, f"Another label is spelled almost alike. {advice}")
    names = _one_spelling(names, counts, known, parts[0])
    return [names[place] for place in places]


def _distinct(parts: list[Column]) -> tuple[pa.ChunkedArray, list[np.ndarray]]:
    """The different cells in order of appearance, and where each row's cell is among them."""
    texts = [cells.composed(column.text()) for column in parts]
    found = pa.chunked_array([chunk for text in texts for chunk in text.chunks]).unique()
    return pa.chunked_array([found]), [pc.index_in(text, found).to_numpy() for text in texts]


def _whole_numbers(column: Column) -> np.ndarray:
    is_plain = cells.matches(column.text(), r"\d+").all()
    values = cells.numbers(column, "." if is_plain else cells.decimal_mark(column.sheet, [column.name]))
    is_whole = (values == values.round()) & (abs(values) < 2**53)
    column.refuse(~is_whole, "A label must be a whole number or a name.")
    return values.astype("int64")


def _one_spelling(names: np.ndarray, counts: np.ndarray, known: list[str], column: Column) -> np.ndarray:
    """`Yes` is `yes`, as `known` or else most rows spell it, unless `known` tells the two apart."""
    chosen: dict[str, str] = {}
    for name in known or names[np.argsort(-counts, kind="stable")].tolist():
        chosen.setdefault(_folded(name), name)
    listed = set(known)
    merged = [name if name in listed else chosen.get(_folded(name), name) for name in names.tolist()]
    changed = [(old, new) for old, new in zip(names.tolist(), merged, strict=True) if old != new]
    if changed and not known:
        warnings.warn(
            f"In column {column.name!r}, labels that differ only in case are one class: {changed[0][0]!r} "
            f"was read as {changed[0][1]!r}. To keep them apart, list all the classes in `class_names`.",
            stacklevel=5,
        )
    return np.array(merged)
