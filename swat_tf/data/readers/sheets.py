"""Finds the files of a table, and the header and the rows in each."""

import collections
import csv
import dataclasses
import io
import itertools
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from swat_tf.data.readers import pixels

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 4_000_000_000
# Both are in order of preference.
_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".txt")
_PARTS = {"train": ("train",), "test": ("test", "val", "valid", "validation", "dev", "eval")}
_ROWS_TO_INSPECT = 200
_CHARACTERS_TO_INSPECT = 20_000


@dataclasses.dataclass(frozen=True, eq=False)
class Sheet:
    """A file's examples.

    Attributes:
        table: Arrow columns under their names, indexed by row number as a spreadsheet shows it.
        separator: Empty for a format that has none.
    """

    path: Path
    table: pd.DataFrame
    separator: str = ""


def find(path: Path) -> dict[str, list[Path]]:
    """The files that could be "train" and "test", the best first. Empty if `path` holds no table."""
    if path.is_file():
        return {"train": [path]} if path.suffix.lower() in _SUFFIXES else {}
    files = sorted(path.iterdir())
    named = {(file.stem.lower(), file.suffix.lower()): file for file in files if file.is_file()}
    parts = {
        part: found
        for part, stems in _PARTS.items()
        if (found := [named[name] for name in itertools.product(stems, _SUFFIXES) if name in named])
    }
    is_plain = any(name in named for name in itertools.product(_PARTS, (".csv", ".tsv")))
    # Folders of images often come with lists of their files, such as train.txt.
    return parts if is_plain or not (parts and _holds_images(path)) else {}


def _holds_images(folder: Path) -> bool:
    files = (file for depth in (1, 2, 3) for file in folder.glob("*/" * depth + "*"))
    return any(file.name.lower().endswith(pixels.SUFFIXES) for file in files)


def read(path: Path, label_names: Collection[str]) -> Sheet:
    """The table in a file. `label_names`, in lower case, help to tell its header from a title."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Use fewer rows, or an .npz file.")
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        table = _parquet(path)
        return Sheet(path, _name_columns(table, [str(name).strip() for name in table.columns], path))
    grid, separator = (_workbook(path), "") if suffix == ".xlsx" else _delimited(path)
    grid = _without_empty_rows(grid.set_axis(range(1, len(grid) + 1)))
    rows = [[cell.strip() for cell in row] for row in grid.head(_ROWS_TO_INSPECT).to_numpy(object)]
    header = _header_row(rows, label_names, path)
    return Sheet(path, _name_columns(grid.iloc[header + 1 :], rows[header], path), separator)


def _delimited(path: Path) -> tuple[pd.DataFrame, str]:
    import clevercsv
    import pandas as pd
    import pyarrow as pa

    content = _as_utf8(path)
    stream = io.TextIOWrapper(io.BytesIO(content), "utf-8")
    lines = list(itertools.islice(stream, _ROWS_TO_INSPECT))
    # Detection is slow on long lines, and a few of them are enough.
    size = max(_CHARACTERS_TO_INSPECT, sum(map(len, lines[:10])))
    sample = "".join(io.StringIO("".join(lines)).readlines(size))
    separators = list(",;\t|" + " " * (path.suffix.lower() == ".txt"))
    try:
        dialect = clevercsv.Detector().detect(sample, separators) if sample.strip() else None
        if dialect is None or not dialect.delimiter:
            raise _no_table(path)
        width = max(map(len, csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=True)))
        # Arrow's strings keep each cell's spelling, at a few bytes a cell.
        grid = pd.read_csv(
            io.BytesIO(content),
            sep=dialect.delimiter,
            names=range(width),
            dtype=pd.ArrowDtype(pa.string()),
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (csv.Error, clevercsv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{path} is not a regular table: {' '.join(str(error).split())}") from None
    return grid, dialect.delimiter


def _as_utf8(path: Path) -> bytes:
    from bs4 import UnicodeDammit

    # It takes the first encoding that fits. Statistical detectors mistake short files, even valid UTF-8.
    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf"):
        warnings.warn(
            f'Read {path} as {encoding} text. If its letters look wrong, save it as "CSV UTF-8".',
            stacklevel=2,
        )
    # Fixed-width exports pad cells with NULs.
    return (decoded.unicode_markup or "").replace("\0", "").encode()


def _workbook(path: Path) -> pd.DataFrame:
    import pandas as pd
    import pyarrow as pa
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            shown = [
                each.name
                for each in book.sheets_metadata
                if each.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in shown)
            filled = [sheet for sheet in sheets if sheet.width > 1]
            rows = filled[0].to_python(skip_empty_area=False) if filled else []
    except calamine.CalamineError:
        raise ValueError(
            f"{path} is cut short, has a password or is not an .xlsx file. Save it again."
        ) from None
    if len(filled) > 1:
        others = ", ".join(repr(sheet.name) for sheet in filled[1:])
        warnings.warn(f"Read the sheet {filled[0].name!r} of {path}, and left out {others}.", stacklevel=2)
    columns = (pa.array(map(_spell, column), pa.string()) for column in zip(*rows, strict=True))
    return pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowExtensionArray, columns))))


def _spell(cell: object) -> str:
    """A workbook stores 7 as 7.0."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _parquet(path: Path) -> pd.DataFrame:
    import pandas as pd
    import pyarrow as pa
    import pyarrow.parquet

    try:
        stored = pyarrow.parquet.read_table(path)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} can't be read as Parquet: {' '.join(str(error).split())}") from None
    stored = stored.drop_columns([name for name in stored.column_names if name.startswith("__index_level_")])
    table = stored.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
    return table.set_axis(range(1, len(table) + 1))


def _without_empty_rows(grid: pd.DataFrame) -> pd.DataFrame:
    empty = grid.index
    for column in grid.columns:
        # A table that was copied from Markdown has a fence around it.
        empty = empty[grid[column].loc[empty].str.fullmatch(r"\s*(```\w*\s*)?").to_numpy(bool)]
        if empty.empty:
            return grid
    return grid.drop(empty)


def _header_row(rows: list[list[str]], label_names: Collection[str], path: Path) -> int:
    """Titles and notes leave columns empty, so the header is no later than the first row that fills all."""
    wide = [row for row in rows if sum(map(bool, row)) > 1]
    if not wide:
        raise _no_table(path)
    used = [at for at, cells in enumerate(zip(*wide, strict=True)) if sum(map(bool, cells)) > len(wide) / 2]
    full = next((number for number, row in enumerate(rows) if all(row[at] for at in used)), len(rows))

    def rank(number: int) -> tuple[bool, int]:
        words = [cell.casefold() for cell in rows[number] if any(map(str.isalpha, cell))]
        # "y" is also a common answer.
        return len(words) > 1 and any(word in label_names and word != "y" for word in words), len(words)

    best = max((number for number, row in enumerate(rows[: full + 1]) if row in wide), key=rank, default=0)
    if len(used) == 2 and not any(cell.casefold() in label_names for cell in rows[best]):
        # A title in two cells fills a table of two columns.
        return next((number for number in range(len(rows)) if rank(number)[0]), best)
    return best


def _no_table(path: Path) -> ValueError:
    return ValueError(f"{path} has no table: expected columns separated by commas, semicolons or tabs.")


def _name_columns(table: pd.DataFrame, names: list[str], path: Path) -> pd.DataFrame:
    if table.empty:
        raise ValueError(f"{path} has a header but no examples.")
    # An unnamed first column is the row index that pandas and R write. As a feature it could leak the label.
    start = int(names[0] in ("", "Unnamed: 0") and table.iloc[:, 0].is_unique)
    for at in range(start, len(names)):
        if not names[at] and (filled := table.iloc[:, at].astype("str").str.strip() != "").any():
            raise ValueError(
                f"{path}, row {filled.idxmax()}: column {at + 1} has a value but no name. Name the column, "
                "and remove any notes above the header."
            )
    kept = {at: name for at, name in enumerate(names) if name and at >= start}
    if repeated := [name for name, count in collections.Counter(kept.values()).items() if count > 1]:
        raise ValueError(f"{path} has several columns named {repeated[0]!r}. Give each its own name.")
    return table.iloc[:, list(kept)].set_axis(list(kept.values()), axis=1)
