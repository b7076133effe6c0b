"""Budgets by name, laid over the features of a row: one-sided, relative, in steps, or a free choice."""

import dataclasses
import functools
import hashlib
import itertools
import math
from typing import NamedTuple

import numpy as np

# Float32 holds neither a step of 0.1 nor a multiple of the budget exactly.
STEP_TOLERANCE = 1 + 2.5e-7


class Choice(NamedTuple):
    """What is chosen at once: one number, or all the features of one category.

    Attributes:
        positions: In the flat row.
        options: For a category, a row for each. NaN stands for the example's own value.
        is_blind: No gradient shows which way to go.
    """

    positions: np.ndarray
    options: np.ndarray | None = None
    is_blind: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
    """Each array has the shape of one example. A step of zero lets a feature take any value in its range.

    Attributes:
        choices: What a search can set directly. The features of a large input are left to its gradient.
    """

    down: np.ndarray
    up: np.ndarray
    step: np.ndarray
    relative: np.ndarray
    choices: tuple[Choice, ...]

    @functools.cached_property
    def digest(self) -> str:
        """Graphs hold the rules as constants, so this tells one graph from another."""
        arrays = [self.down, self.up, self.step, self.relative, *itertools.chain(*self.choices)]
        return hashlib.sha256(repr([np.asarray(each).tolist() for each in arrays]).encode()).hexdigest()

    @property
    def is_smooth(self) -> np.ndarray:
        """Which features can move by any small amount."""
        return (self.down + self.up > 0) & (self.step == 0)

    @functools.cached_property
    def owners(self) -> np.ndarray:
        """The number of each feature's choice, or one past the last."""
        owners = np.full(self.step.size, len(self.choices), "int32")
        for number, choice in enumerate(self.choices):
            owners[choice.positions] = number
        return owners.reshape(self.step.shape)

    @property
    def is_blind(self) -> np.ndarray:
        return np.array([*(choice.is_blind for choice in self.choices), False])[self.owners]

    @property
    def needs_gradient(self) -> bool:
        return bool(np.any((self.down + self.up > 0) & ~self.is_blind))

    def most_options(self, choice: Choice) -> float:
        if choice.options is not None:
            return len(choice.options)
        down, up, step, relative = (
            each.flat[choice.positions[0]] for each in (self.down, self.up, self.step, self.relative)
        )
        if relative or not step:
            return math.inf
        return 1 + sum(math.floor(size / step * STEP_TOLERANCE) for size in (down, up))

    @property
    def combinations(self) -> float:
        """The most inputs that an attacker can make of one example."""
        if np.any((self.down + self.up > 0) & (self.owners == len(self.choices))):
            return math.inf
        return math.prod(float(self.most_options(choice)) for choice in self.choices)
