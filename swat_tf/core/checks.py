"""Checks of numeric arguments, and of the packages that optional features need."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Mapping
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1, *, or_none: bool = False) -> Any:
    if value is None and or_none:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be a whole number, at least {minimum}. Received: {value!r}.")
    return int(value)


def positive_number(name: str, value: Any, *, or_zero: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < 0 or not (value or or_zero):
        wanted = "zero or more" if or_zero else "above zero"
        raise ValueError(f"`{name}` must be a finite number, {wanted}. Received: {value!r}.")
    return float(value)


def refuse(options: Mapping[str, object], *names: str, because: str) -> None:
    """For the arguments of `evaluate` that another measurement doesn't have. None is no error."""
    for name in names:
        if options.get(name) is not None:
            raise ValueError(f"`{name}` doesn't apply here: {because}")


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional feature, such as `"serve"` or `"report"`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs the package {error.name}. In a clone of swat-tf, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
