"""Reads a CSV file as spreadsheets save it: any usual separator, a title above the header, empty rows."""

import collections
import csv
import itertools
import re
from pathlib import Path
from typing import TYPE_CHECKING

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
