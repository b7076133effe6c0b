"""What an attacker may do to one named column or input."""

import copy
import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from swat_tf.core.checks import positive_number

_ANY = "any"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """How far a number may move.

    Args:
        down, up: The most that it may fall and rise.
        step: It moves only by whole multiples of this, in its own units.
        relative: `down` and `up` are fractions of each example's own value.

    Example:
        epsilon = {"age": Change(down=0, up=2, step=1), "income": Change(down=0.1, up=0.1, relative=True)}
    """

    down: float
    up: float
    step: float | None = None
    relative: bool = False

    def __post_init__(self) -> None:
        for name in ("down", "up"):
            object.__setattr__(self, name, positive_number(name, getattr(self, name), or_zero=True))
        if self.step is not None:
            object.__setattr__(self, "step", positive_number("step", self.step))
        if not isinstance(self.relative, bool):
            raise ValueError(f"`relative` must be true or false. Received: {self.relative!r}.")

    def __str__(self) -> str:
        down, up = (
            f"{100 * size:.6g}%" if self.relative else f"{size:,.6g}" for size in (self.down, self.up)
        )
        if not (self.down or self.up):
            return "fixed"
        if self.down == self.up:
            text = f"up or down by at most {up}"
        else:
            sides = [f"down by at most {down}"] * bool(self.down) + [f"up by at most {up}"] * bool(self.up)
            text = " or ".join(sides)
        return text if self.step is None else f"{text}, in steps of {self.step:,.6g}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnyCategory:
    """A free choice among the categories that the data has, or that the model was trained on.

    It suits a text column, a column of codes, and a one-hot input. Under the name `colour`, it also finds
    one-hot columns such as `colour_red` and `colour_blue`.

    Args:
        among: The only categories that the attacker may change to.
        columns: The one-hot columns, if their names don't begin with this budget's name.
    """

    among: Sequence[Any] | None = None
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name in ("among", "columns"):
            if (given := getattr(self, name)) is None:
                continue
            if isinstance(given, str) or not np.ndim(given) or not len(given):
                raise ValueError(f"`{name}` must be a list that is not empty. Received: {given!r}.")
            object.__setattr__(self, name, np.asarray(given).tolist())

    def __str__(self) -> str:
        return "any category" if self.among is None else f"any of {', '.join(map(str, self.among))}"


type Budget = float | Change | AnyCategory


def parsed(name: str, given: Any) -> Budget:
    """From a budget, or from its form in JSON and TOML."""
    try:
        if isinstance(given, Change | AnyCategory):
            return given
        if isinstance(given, Mapping):
            return AnyCategory(**given) if given.keys() & {"among", "columns"} else Change(**given)
        if isinstance(given, str) and given == _ANY:
            return AnyCategory()
        if isinstance(given, numbers.Real) and not isinstance(given, bool):
            return positive_number("epsilon", given, or_zero=True)
    except ValueError as error:
        raise ValueError(f"The budget of {name!r} is not valid: {error}") from None
    except TypeError:
        pass
    raise ValueError(
        f"The budget of {name!r} must be a number, a change with `down` and `up` (and perhaps `step` and "
        f"`relative`), or a choice of category (AnyCategory(), or {_ANY!r} in a file). Received: {given!r}."
    )


def plain(budget: Budget) -> Any:
    """The form that `parsed` reads."""
    if isinstance(budget, float):
        return budget
    return {k: v for k, v in vars(budget).items() if v is not None and v is not False} or _ANY


def as_change(budget: Budget) -> Change:
    """A choice of category moves no number."""
    size = budget if isinstance(budget, float) else 0.0
    return budget if isinstance(budget, Change) else Change(down=size, up=size)


def scaled(budget: Budget, factor: float) -> Budget:
    """Steps keep their size, and a choice stays free."""
    if isinstance(budget, Change):
        return copy.replace(budget, down=budget.down * factor, up=budget.up * factor)
    return budget * factor if isinstance(budget, float) else budget


def describe(budget: Budget) -> str:
    return str(budget if isinstance(budget, AnyCategory) else as_change(budget))
