"""Reads a column's cells as numbers or as text. The work stays in Arrow, whose patterns are RE2's."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from swat_tf.data.readers.sheets import Sheet

_CELLS_TO_INSPECT = 1000

# A number under each decimal mark, and the marks that may then separate thousands.
_GAP = r"[ '\x{2019}\x{A0}\x{202F}\x{2009}]"
_SPACED = rf"[1-9]\d?\d?({_GAP}\d{{3}})+"
_NUMBER = {
    ".": rf"[-+]?((\d+|{_SPACED}|[1-9]\d?\d?(,\d\d)*(,\d{{3}})+)(\.\d*)?|\.\d+)(e[-+]?\d+)?",
    ",": rf"[-+]?((\d+|{_SPACED}|[1-9]\d?\d?(\.\d{{3}})+)(,\d*)?|,\d+)(e[-+]?\d+)?",
}
_THOUSANDS = {".": f",|{_GAP}", ",": rf"\.|{_GAP}"}
_EITHER_WAY = r"[-+]?[1-9]\d?\d?[{}]\d\d\d"

_TRUTH = "true|false"
_MISSING = r"|#?n/?a|nan|null|none|unknown|missing|[\p{Pd}?.]+|#[a-z/0]+[!?]"
_CURRENCY = r"[a-z]{0,2}\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|sek|nok|dkk|pln|brl|kr\.?|rs\.?"
_DIGITS = rf"[-+(]?[.,]?\d([\d.,]|{_GAP})*(e[-+]?\d+)?\)?"
_UNIT = r"""[\pL\p{Sc}%‰°²³/.'"]{1,12}"""
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_AMOUNT = rf"[-+(<>≤≥~]? ?(({_CURRENCY}){_GAP}?)?{_DIGITS}({_UNIT}( ?{_DIGITS}({_UNIT})?)?)?\)?"
_DATE = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ t,].*)?|\d{4}[-/]\d\d|\d\d?/\d{4}|\d+:\d\d.*"
    rf"|(\pL+, )?(\d\d?[-. ]*{_MONTH}|{_MONTH}[- ]\d)[-\d ,:]*([ap]m)?"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    sheet: Sheet
    name: str

    @functools.cached_property
    def stored(self) -> pa.ChunkedArray:
        return pa.chunked_array(pa.array(self.sheet.table[self.name]))

    @property
    def is_typed(self) -> bool:
        """Whether the file stores numbers here, and not their spelling."""
        return pa.types.is_integer(self.stored.type) or pa.types.is_floating(self.stored.type)

    def text(self) -> pa.ChunkedArray:
        """Stripped, and "" where empty."""
        try:
            return pc.utf8_trim_whitespace(self.stored.cast(pa.string())).fill_null("")
        except pa.ArrowException:
            raise ValueError(
                f"{self.sheet.path}: column {self.name!r} holds neither numbers nor text. Leave it out with "
                "`ignore_columns`."
            ) from None

    def refuse(self, wrong: np.ndarray, advice: str) -> None:
        """Raises for the first cell that is `wrong`, if any is."""
        if wrong.any():
            at = int(wrong.argmax())
            cell = self.text()[at].as_py()
            found = f"holds {cell[:60]!r}" if cell else "is empty"
            row = self.sheet.table.index[at]
            raise ValueError(f"{self.sheet.path}, row {row}: column {self.name!r} {found}. {advice}")


def matches(cells: pa.ChunkedArray, pattern: str) -> np.ndarray:
    if not len(cells):
        return np.zeros(0, bool)
    return pc.match_substring_regex(cells, f"(?i)^(?:{pattern})$").to_numpy()


def are_numbers(cells: pa.ChunkedArray) -> np.ndarray:
    """Under either decimal mark."""
    return matches(_respelled(cells), "|".join(_NUMBER.values()))


def composed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """macOS stores an accent apart from its letter, which would make another category."""
    return pc.utf8_normalize(cells, "NFC")


def holds_text(parts: Sequence[Column]) -> bool:
    """Whether most cells are words, in the first part and over all parts.

    Amounts and dates count as numbers, so that they are refused and don't become categories.
    """
    # The long patterns take milliseconds to compile, which a wide table would pay for every column.
    if (
        parts[0].is_typed
        or matches(_sample(parts[0].text()), r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?").mean() > 0.5
    ):
        return False
    shares, sizes = [], []
    for column in parts:
        cells = column.text()
        cells = cells.filter(pc.not_equal(cells, ""))
        sample = _sample(cells)
        words = ~matches(_respelled(sample), f"{_AMOUNT}|{_DATE}|{_TRUTH}|[-+]?inf(inity)?")
        words = words[~matches(sample, _MISSING)]
        if len(words):
            shares.append(words.mean())
            sizes.append(len(cells) * len(words) / len(sample))
    return bool(shares and shares[0] > 0.5 and np.average(shares, weights=sizes) > 0.5)


def decimal_mark(sheet: Sheet, numeric: Sequence[str]) -> str | None:
    """The mark that most numbers in the file show. None if all could have either, as 1.234 could."""
    # Between commas, a stray "1,2" in a column that isn't read must not turn 1.234 into 1234.
    others = [] if sheet.separator in (",", "") else [name for name in sheet.table if name not in numeric]
    for names in (numeric, others):
        votes = 0, 0
        for column in (Column(sheet, name) for name in names):
            if not column.is_typed:
                point, comma = _evidence(column.text())
                votes = votes[0] + point, votes[1] + comma
        if any(votes):
            return "," if votes[1] > votes[0] and sheet.separator else "."
    return None


def _evidence(cells: pa.ChunkedArray) -> tuple[int, int]:
    """How many cells are numbers only with a decimal point, and only with a decimal comma."""
    for inspected in (_sample(cells), cells):
        marked = _respelled(inspected.filter(pc.match_substring_regex(inspected, "[.,]")))
        point, comma = (matches(marked, pattern) for pattern in _NUMBER.values())
        if (point != comma).any():
            break
    return int((point & ~comma).sum()), int((comma & ~point).sum())


def numbers(column: Column, mark: str | None) -> np.ndarray:
    """As float64, with NaN for a cell that is no number. TRUE and FALSE are 1 and 0."""
    if column.is_typed:
        return column.stored.cast(pa.float64(), safe=False).to_numpy()
    cells = column.text()
    if mark is None or (mark == "," and column.sheet.separator == ","):
        _check_thousands(column, cells, mark)
    mark = mark or "."
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.float64()).to_numpy()
    valid = matches(cells, _NUMBER[mark])
    if not valid.all():
        if matches(cells, f"{_TRUTH}|0|1").mean() > 0.5 and matches(cells, _TRUTH).any():
            return np.select([matches(cells, "true|1"), matches(cells, "false|0")], [1, 0], np.nan)
        cells = _respelled(cells)
        valid = matches(cells, _NUMBER[mark])
    plain = pc.replace_substring_regex(pc.if_else(valid, cells, "nan"), _THOUSANDS[mark], "")
    return pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy()


def _check_thousands(column: Column, cells: pa.ChunkedArray, mark: str | None) -> None:
    """For 1,234 and 1.234, where the other numbers don't settle them."""
    if not pc.any(pc.match_substring_regex(cells, "[.,]")).as_py():
        return
    cells, separator = _respelled(cells), column.sheet.separator
    if mark is None and separator in (",", ""):
        if (grouped := matches(cells, _EITHER_WAY.format(","))).any():
            warnings.warn(
                f"In column {column.name!r} of {column.sheet.path}, the comma of "
                f"{cells[int(grouped.argmax())].as_py()!r} was read as a thousands separator.",
                stacklevel=2,
            )
        return
    # Where a point separates thousands, spreadsheets write semicolons, and 640 stands beside 52.000.
    point_is_doubtful = separator == ";" or matches(cells, r"[-+]?\d{1,3}").any()
    doubtful = "." if mark else ".," if point_is_doubtful else ","
    column.refuse(
        matches(cells, _EITHER_WAY.format(doubtful)),
        "That mark may separate thousands or decimals. Save the file as .xlsx, or with commas between the "
        "cells, decimal points and no thousands separators.",
    )


def _respelled(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Brings full-width digits and the negatives of typographers and accountants into the usual form."""
    is_wide = pc.match_substring_regex(cells, r"[\x{FF10}-\x{FF19}]")
    if pc.any(is_wide).as_py():
        cells = pc.if_else(is_wide, pc.utf8_normalize(cells, "NFKC"), cells)
    negative = r"^(?:[−\x{2013}]([\d.,].*)|\(([\d.,].*)\)|([\d.,].*)-)$"
    return pc.replace_substring_regex(cells, negative, r"-\1\2\3")


def _sample(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if len(cells) <= _CELLS_TO_INSPECT:
        return cells
    return cells.take(np.random.default_rng(0).integers(len(cells), size=_CELLS_TO_INSPECT))
