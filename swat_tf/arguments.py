"""Checks of numeric arguments."""

import math
import numbers
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number, at least {minimum}. Received: {value!r}.")
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < 0 or not (value or or_zero):
        wanted = "zero or more" if or_zero else "above zero"
        raise ValueError(f"`{name}` must be a finite number, {wanted}. Received: {value!r}.")
    return float(value)
