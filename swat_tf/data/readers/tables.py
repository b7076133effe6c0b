"""CSV tables of numeric features and labels, as spreadsheets save them."""

import collections
import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from swat_tf.data.containers import Stored

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = (".csv", ".tsv")
_LABEL_NAMES = ("label", "labels", "class", "target", "y")


def find(path: Path) -> dict[str, Path]:
    """The file of each part: `path` itself, or a folder's train.csv and test.csv."""
    if path.is_file():
        return {"train": path} if path.suffix.lower() in _SUFFIXES else {}
    files = {file.stem.lower(): file for file in path.iterdir() if file.suffix.lower() in _SUFFIXES}
    return {part: files[part] for part in ("train", "test") if part in files}


def read(
    files: dict[str, Path],
    label_column: str | None,
    feature_columns: Sequence[str] | None,
    ignore_columns: Sequence[str],
    class_names: Sequence[str] | None,
) -> Stored:
    splits = {}
    for part, path in files.items():
        table = read_sheet(path)
        label = _label_column(table, path) if label_column is None else _column(label_column, table, path)
        if feature_columns is None:
            left_out = {label, *(_column(name, table, path) for name in ignore_columns)}
            feature_columns = [name for name in table.columns if name not in left_out]
        features = [_column(name, table, path) for name in feature_columns]
        if not features or label in features:
            raise ValueError(f"{path} needs feature columns apart from its labels, {label!r}.")
        y = _labels(table[label], path, class_names)
        columns = [_numbers(table[name], table.attrs["decimal"], path) for name in features]
        splits[part] = np.stack(columns, axis=1), y
    return Stored(splits, feature_names=tuple(feature_columns or ()))


def _column(name: str, table: pd.DataFrame, path: Path) -> str:
    if name in table.columns:
        return name
    alike = [column for column in table.columns if column.casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise ValueError(f"{path} has no column {name!r}. {_header(table)}")
    return alike[0]


def _label_column(table: pd.DataFrame, path: Path) -> str:
    found = [name for name in table.columns if name.casefold() in _LABEL_NAMES]
    y_is_coordinate = len(found) > 1 or (len(table.columns) > 2 and "x" in table.columns.str.casefold())
    if y_is_coordinate:
        found = [name for name in found if name.casefold() != "y"]
    if len(found) != 1:
        raise ValueError(
            f"Say which column of {path} holds the labels, with `label_column`. {_header(table)}"
        )
    return found[0]


def _header(table: pd.DataFrame) -> str:
    names = [repr(name) for name in table.columns]
    shown = names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]
    return f"Its header row, which must name the columns, reads: {', '.join(shown)}."


def _numbers(column: pd.Series, decimal: str, path: Path) -> np.ndarray:
    import pandas as pd

    _refuse(column.isna(), column, path, "Fill it in, or delete the row.")
    cells = column
    if decimal == "," and pd.api.types.infer_dtype(column) == "string":
        advice = "A point may separate thousands here. Remove those, or save with commas between the cells."
        _refuse(column.str.fullmatch(r"[-+]?[\d.]*\.[\d,]+\s*"), column, path, advice)
        cells = column.str.replace(",", ".")
    with np.errstate(over="ignore"):
        values = pd.to_numeric(cells, errors="coerce").to_numpy("float32", na_value=np.nan)
    advice = (
        "A feature must be a finite number, with no unit or thousands separator and one kind of decimal "
        "mark. Encode categories as numbers, or leave the column out with `ignore_columns`."
    )
    _refuse(~np.isfinite(values), column, path, advice)
    return values


def _labels(column: pd.Series, path: Path, class_names: Sequence[str] | None) -> np.ndarray:
    import pandas as pd

    _refuse(column.isna(), column, path, "Every row needs a label. Delete totals and notes under the table.")
    text = column.astype(str).str.strip()
    numbers = pd.to_numeric(text, errors="coerce")
    if numbers.notna().all():
        _refuse(numbers % 1 != 0, column, path, "A label must be a whole number or a name.")
        return numbers.to_numpy("int64")
    if class_names is None:
        advice = "Correct it. If it is a class, list all the classes in `class_names`."
        if numbers.notna().mean() > 0.5:
            _refuse(numbers.isna(), column, path, f"The other labels are numbers. {advice}")
        _refuse(text.str.fullmatch(r"(?i)#?n/a|nan|null|\?|-"), column, path, f"It looks missing. {advice}")
        if text.iloc[-1].casefold() in ("total", "totals", "sum") and (text == text.iloc[-1]).sum() == 1:
            _refuse(text == text.iloc[-1], column, path, "Delete the row of totals.")
        spelling = text.groupby(text.str.normalize("NFKC").str.casefold().str.rstrip(".")).transform("first")
        _refuse(text != spelling, column, path, f"An earlier label is spelled almost alike. {advice}")
    return text.to_numpy(str)


def _refuse(wrong: pd.Series | np.ndarray, column: pd.Series, path: Path, advice: str) -> None:
    if wrong.any():
        cells = column[wrong]
        found = "is empty" if cells.isna().iloc[0] else f"holds {str(cells.iloc[0])!r}"
        raise ValueError(f"{path}, row {cells.index[0]}: column {column.name!r} {found}. {advice}")


if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 4_000_000_000
_ROWS_TO_INSPECT = 200
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_DECIMAL_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")

type Rows = list[list[str]]


def read_sheet(path: Path) -> pd.DataFrame:
    """The table under the header, indexed by row number as a spreadsheet shows it.

    Empty cells are NaN. `attrs["decimal"]` is the decimal mark, by which to read numbers in columns of text.
    """
    import pandas as pd

    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Use fewer rows, or an .npz file.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(itertools.islice(file, _ROWS_TO_INSPECT))
        separator, rows = _split(lines)
        header = _header_row(rows, path)
        decimal = _decimal_mark(rows[header + 1 :], separator)
        table = pd.read_csv(
            path,
            sep=separator,
            decimal=decimal,
            encoding="utf-8-sig",
            names=range(max(map(len, rows[header:]))),
            skiprows=header + 1,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is not a regular table: {str(error).strip()}") from None
    table.index += header + 2
    table = _name_columns(table.dropna(how="all"), rows[header], path)
    table.attrs["decimal"] = decimal
    return table


def _split(lines: list[str]) -> tuple[str, Rows]:
    """The separator under which most rows agree on a width, and the rows' cells. Commas lose ties."""

    def agreement(candidate: tuple[str, Rows]) -> int:
        widths = collections.Counter(len(row) for row in candidate[1] if len(row) > 1)
        return max(widths.values(), default=0)

    candidates = [
        (
            mark,
            [
                [cell.strip() for cell in row]
                for row in csv.reader(lines, delimiter=mark, skipinitialspace=True)
            ],
        )
        for mark in "\t;|,"
    ]
    return max(candidates, key=agreement)


def _header_row(rows: Rows, path: Path) -> int:
    """The first row about as full as most rows are. Titles and notes above it fill a cell or two."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = collections.Counter(count for count in filled[::-1] if count > 1).most_common(1)
    if not usual:
        raise ValueError(f"{path} has no table: expected columns separated by commas, semicolons or tabs.")
    return next(number for number, count in enumerate(filled) if count > max(1, usual[0][0] / 2))


def _decimal_mark(rows: Rows, separator: str) -> str:
    """1,234 or 1.234 settles nothing. Where it has the other mark it stays text, and is refused by name."""
    cells = [cell for row in rows for cell in row if not _MAY_BE_THOUSANDS.fullmatch(cell)]
    if any(map(_DECIMAL_COMMA.fullmatch, cells)):
        return ","
    # Spreadsheets separate with semicolons where a point separates thousands.
    doubtful = any("." in cell and _MAY_BE_THOUSANDS.fullmatch(cell) for row in rows for cell in row)
    return "," if separator == ";" and doubtful and not any(map(_DECIMAL_POINT.fullmatch, cells)) else "."


def _name_columns(table: pd.DataFrame, header: list[str], path: Path) -> pd.DataFrame:
    if table.empty:
        raise ValueError(f"{path} has a header but no examples.")
    names = dict.fromkeys(table.columns, "") | dict(enumerate(header))
    # An unnamed first column is the row index that pandas and R write. As a feature it could leak the label.
    if names[0] in ("", "Unnamed: 0") and table[0].is_unique:
        del names[0]
    for column in [column for column, name in names.items() if not name]:
        if (row := table[column].first_valid_index()) is not None:
            raise ValueError(
                f"{path}, row {row}: column {column + 1} has a value but no name. Name the column, and "
                "remove any notes above the header."
            )
        del names[column]
    if repeated := [name for name, count in collections.Counter(names.values()).items() if count > 1]:
        raise ValueError(f"{path} has several columns named {repeated[0]!r}. Give each its own name.")
    return table[list(names)].rename(columns=names)
