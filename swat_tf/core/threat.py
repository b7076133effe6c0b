"""What the attacker may do and wants: a norm, a budget, the range of valid inputs, and a goal."""

import copy
import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from swat_tf.core import budgets
from swat_tf.core.rules import Rules

NORMS = ("linf", "l2")
_OPTIONAL = ("padding", "target", "threshold")

type Bounds = tuple[ArrayLike, ArrayLike] | Mapping[str, tuple[float | None, float | None]] | None


@dataclasses.dataclass(frozen=True)
class Threat:
    """A validated threat model. Its fields are plain values, so it compares and saves as is.

    Args:
        epsilon: The budget, in the units of the input. An array gives one budget per feature: the norm then
            applies to the perturbation divided by it, and a zero holds its feature fixed. A mapping gives
            budgets by name, and `Packing.bind` turns those into arrays and `rules`.
        norm: `"linf"` or `"l2"`.
        bounds: The lowest and highest valid input, as numbers, per feature or by name. `None`, for both or
            for one of them, is unbounded.
        padding: A step of a sequence that holds only this value is not there to be changed. It is read from
            the model.
        target: The class that the attacker wants, by name or number. None is any wrong class.
        threshold: Of two classes, class 1 is the answer above this probability.
        rules: If set, they are the budgets, and `epsilon` is a multiple of them.
    """

    epsilon: Any
    norm: str = "linf"
    bounds: Any = (0.0, 1.0)
    padding: float | None = dataclasses.field(default=None, repr=False)
    target: Any = None
    threshold: float | None = None
    rules: Rules | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise ValueError(f"`norm` must be 'linf' or 'l2'. Received: {self.norm!r}.")
        # Not a field: it is only checked against the data, and neither compared nor saved.
        given = (self.epsilon, *(self.bounds if isinstance(self.bounds, tuple | list) else ()))
        object.__setattr__(self, "_orders", [list(each.keys()) for each in given if _is_series(each)])
        object.__setattr__(self, "epsilon", _checked_epsilon(self.epsilon, self.norm))
        object.__setattr__(self, "bounds", _checked_bounds(self.bounds))
        self._check_goal()
        if self.bounds is None or self.is_named or self.rules:
            return
        epsilon, lower, upper = map(np.asarray, (self.epsilon, *self.bounds))
        covers_range = (epsilon >= upper - lower) | (epsilon == 0)
        if self.norm == "linf" and np.all(covers_range) and np.any(epsilon > 0):
            raise ValueError(
                f"An L-infinity epsilon of {self.epsilon} covers the whole input range {self.bounds}, so any "
                "input could become any other. Epsilon is in the units of the input: for 8 grey levels on "
                "images in [0, 1], pass 8/255."
            )

    def _check_goal(self) -> None:
        if not isinstance(self.target, str | numbers.Integral | np.bool_ | None):
            raise ValueError(f"`target` must be one class, by name or number. Received: {self.target!r}.")
        if self.target is not None:
            object.__setattr__(self, "target", (str if isinstance(self.target, str) else int)(self.target))
        if self.threshold is not None:
            if not (isinstance(self.threshold, numbers.Real) and 0 < float(self.threshold) < 1):
                raise ValueError(
                    f"`threshold` is a probability between 0 and 1. Received: {self.threshold!r}."
                )
            object.__setattr__(self, "threshold", float(self.threshold))

    @property
    def is_named(self) -> bool:
        """Whether it needs to know the names of the features."""
        return isinstance(self.epsilon, dict) or isinstance(self.bounds, dict)

    @property
    def is_per_feature(self) -> bool:
        return isinstance(self.epsilon, dict | list)

    @property
    def sizes(self) -> np.ndarray:
        """The numbers in the budget."""
        if not isinstance(self.epsilon, dict):
            return np.asarray(self.epsilon)
        changes = (budgets.as_change(self.epsilon[name]) for name in sorted(self.epsilon))
        return np.array([(change.down, change.up) for change in changes])

    @property
    def choices(self) -> dict[str, budgets.AnyCategory]:
        named = self.epsilon if isinstance(self.epsilon, dict) else {}
        return {name: each for name, each in named.items() if isinstance(each, budgets.AnyCategory)}

    @property
    def rules_apart_from_size(self) -> Any:
        """Two threats that agree in this can be compared by their `sizes`."""
        return self.epsilon_times(0.0) if isinstance(self.epsilon, dict) else None

    @property
    def allows_change(self) -> bool:
        return bool(self.sizes.any() or self.choices)

    def epsilon_times(self, factor: float) -> Any:
        if isinstance(self.epsilon, dict):
            return {name: budgets.scaled(budget, factor) for name, budget in self.epsilon.items()}
        return factor * np.asarray(self.epsilon)

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Epsilon and the lower and upper bound as float32 arrays. A missing bound is infinite."""
        lower, upper = self.bounds or (-np.inf, np.inf)
        return np.asarray(self.epsilon, "float32"), np.asarray(lower, "float32"), np.asarray(upper, "float32")

    def exact_arrays(self) -> tuple[np.ndarray, ...]:
        """`arrays`, with epsilon rounded down.

        An attack must keep to the budget to the last bit. Behind rounding, a mistake that it finds just
        outside is gone once the point is moved in, and the example would count as robust.
        """
        epsilon, *bounds = self.arrays()
        return np.where(
            epsilon > np.asarray(self.epsilon), np.nextafter(epsilon, np.float32(0)), epsilon
        ), *bounds

    def check_shape(self, example_shape: tuple[int, ...]) -> None:
        """Refuses per-feature settings that don't fit one example."""
        for name, values in zip(("epsilon", "bounds", "bounds"), self.arrays(), strict=True):
            try:
                np.broadcast_to(values, example_shape)
            except ValueError:
                raise ValueError(
                    f"`{name}` has shape {values.shape}, which doesn't fit examples of shape "
                    f"{example_shape}. Give one number, or one per feature."
                ) from None

    def check_columns(self, names: Sequence[Any]) -> None:
        """Refuses a pandas Series of settings that lists a DataFrame's columns in another order."""
        columns = list(names)
        for order in vars(self)["_orders"]:
            if order != columns and set(order) == set(columns):
                raise ValueError(
                    "`epsilon` or `bounds` lists the features in another order than the table's columns, and "
                    "they are matched by position. Give it by name, as in `epsilon.to_dict()`."
                )

    @property
    def rounding(self) -> np.ndarray:
        """How far past the bounds float32 arithmetic, as in resizing an image, can carry a valid input."""
        lower, upper = (np.where(np.isfinite(bound), np.abs(bound), 0) for bound in self.arrays()[1:])
        return np.float32(1e-6) * np.maximum(lower, upper)

    def check_inputs(self, x: np.ndarray) -> None:
        """Refuses examples that an attack would have to clip: that would measure another problem."""
        self.check_shape(x.shape[1:])
        _, lower, upper = self.arrays()
        lowest, highest = x.min(axis=0), x.max(axis=0)
        if not (np.isfinite(lowest).all() and np.isfinite(highest).all()):
            raise ValueError("The inputs hold NaN or infinite values. Fill them in, or drop those examples.")
        if np.any(lowest < lower - self.rounding) or np.any(highest > upper + self.rounding):
            raise ValueError(
                f"The inputs range from {lowest.min():.9g} to {highest.max():.9g}, outside the bounds "
                f"{self.bounds}. Rescale them, or pass their true range as `bounds` (None is unbounded) with "
                "epsilon in the same units."
            )
        self.check_units(x, "epsilon", float(np.max(self.epsilon)))

    def check_units(self, x: np.ndarray, name: str, size: float) -> None:
        """Refuses a size that was meant for pixels in [0, 1], on pixels from 0 to 255."""
        _, lower, upper = self.arrays()
        width = np.max(upper - lower)
        may_be_pixels = np.isinf(width) or 250 < width < 300
        if 0 < size < 1 and (self.bounds == (0, 255) or (may_be_pixels and _look_like_pixels(x))):
            raise ValueError(
                f"The inputs look like pixels from 0 to 255, so {name} {size:.4g} is less than one level, "
                f"and any model would seem robust. If you mean {255 * size:.4g} levels, give that. If you "
                f"do mean {size:.4g} of a level, divide the inputs by 255 and give {size / 255:.4g}. If they "
                "are no pixels, give their true range as `bounds`."
            )

    def check_resolution(self, x: np.ndarray) -> None:
        """Refuses a budget of which float32 would round away more than a hundredth."""
        epsilon, largest = self.arrays()[0], np.maximum(-x.min(axis=0), x.max(axis=0))
        if rules := self.rules:
            epsilon = epsilon * np.maximum(rules.down, rules.up) * (rules.is_smooth & ~rules.relative)
        if np.any((epsilon > 0) & (epsilon < 100 * np.spacing(largest))):
            raise ValueError(
                "The model takes float64, but attacks work in float32, which is too coarse for this epsilon "
                f"on inputs as large as {largest.max():.3g}. Centre the features before the model."
            )

    def confine(self, x: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Float32 `candidates`, moved where needed to be within the budget of `x` and the bounds, exactly."""
        _, lower, upper = self.arrays()
        epsilon = np.asarray(self.epsilon)
        move = np.clip(np.clip(candidates, lower, upper).astype("float64") - x, -epsilon, epsilon)
        if self.padding is not None:
            move *= np.any(x != np.float32(self.padding), axis=-1, keepdims=True)
        if self.norm == "l2":
            scaled = np.divide(move, epsilon, out=np.zeros_like(move), where=epsilon > 0)
            length = np.sqrt(np.square(scaled).sum(axis=tuple(range(1, x.ndim)), keepdims=True))
            move /= np.maximum(length, 1.0)
        rounded = (x + move).astype("float32")
        return np.where(
            np.abs(rounded.astype("float64") - x) > np.abs(move), np.nextafter(rounded, x), rounded
        )

    def __str__(self) -> str:
        budget = "budgets by name" if isinstance(self.epsilon, dict) else "epsilon per feature"
        budget = budget if self.is_per_feature else f"epsilon {self.epsilon:.4g}"
        return f"{self.norm_name}, {budget}, {self.describe_bounds()}{self.describe_goal()}"

    def describe_goal(self) -> str:
        """What follows the rest of a description. Nothing, if any mistake will do."""
        target = "" if self.target is None else f", target {self.target}"
        return target + ("" if self.threshold is None else f", threshold {self.threshold:g}")

    def describe_budgets(self) -> dict[str, str]:
        """What may happen to each named feature."""
        named = self.epsilon if isinstance(self.epsilon, dict) else {}
        bounds = self.bounds if isinstance(self.bounds, dict) else {}
        within = {name: ", within [{:g}, {:g}]".format(*ends) for name, ends in bounds.items()}
        return {name: budgets.describe(budget) + within.get(name, "") for name, budget in named.items()}

    @property
    def norm_name(self) -> str:
        return "L∞" if self.norm == "linf" else "L2"

    def describe_bounds(self) -> str:
        if self.bounds is None:
            text = "unbounded inputs"
        elif isinstance(self.bounds, dict) or np.ndim(self.bounds[0]) or np.ndim(self.bounds[1]):
            text = "bounds per feature"
        else:
            text = "inputs in [{:g}, {:g}]".format(*self.bounds)
        return text if self.padding is None else f"{text}, padding left alone"

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, fit for JSON, which has no infinity."""
        epsilon = self.epsilon
        if isinstance(epsilon, dict):
            epsilon = {name: budgets.plain(budget) for name, budget in epsilon.items()}
        optional = {name: value for name in _OPTIONAL if (value := getattr(self, name)) is not None}
        bounds = self.bounds and _finite_or_text(self.bounds)
        return {"epsilon": epsilon, "norm": self.norm, "bounds": bounds, **optional}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Threat:
        """From a document that may hold more."""
        return cls(stored["epsilon"], stored["norm"], stored["bounds"], *map(stored.get, _OPTIONAL))


def only_l2(norm: str | None, because: str) -> str:
    """The norm of a measurement that is in L2 whatever the model records."""
    if norm not in (None, "l2"):
        raise ValueError(f"`norm` can only be 'l2' here: {because} Received: {norm!r}.")
    return "l2"


def _checked_epsilon(given: Any, norm: str) -> Any:
    if not isinstance(given, Mapping):
        epsilon = _numbers(given, "epsilon")
        if not np.all(np.isfinite(epsilon) & (epsilon >= 0)):
            raise ValueError(f"`epsilon` must be finite and not negative. Received: {given!r}.")
        return epsilon.tolist()
    if not given:
        raise ValueError("`epsilon` names no feature, so the attacker could change nothing.")
    named = {str(name): budgets.parsed(name, budget) for name, budget in given.items()}
    ruled = [name for name, budget in named.items() if not isinstance(budget, float)]
    if ruled and norm == "l2":
        raise ValueError(
            f"The budget of {ruled[0]!r} is a rule for that feature alone, which the `norm` 'l2' can't "
            "honour. Use 'linf', or give it a plain number."
        )
    return named


def _checked_bounds(given: Any, name: str = "`bounds`") -> Any:
    if given is None:
        return None
    if isinstance(given, Mapping) and name == "`bounds`":
        named = {str(key): _checked_bounds(ends, f"The `bounds` of {key!r}") for key, ends in given.items()}
        if any(ends and np.ndim(ends[0]) + np.ndim(ends[1]) for ends in named.values()):
            raise ValueError("`bounds` by name must be two numbers for each name.")
        return {key: ends for key, ends in named.items() if ends} or None
    if isinstance(given, Mapping) or not hasattr(given, "__len__") or len(given) != 2:
        raise ValueError(f"{name} must be (lowest, highest) or None. Received: {given!r}.")
    lower, upper = (
        _numbers(side if bound is None else bound, "bounds")
        for bound, side in zip(given, (-np.inf, np.inf), strict=True)
    )
    if not (np.all(lower <= upper) and np.any(lower < upper)):
        raise ValueError(f"{name} must be (lowest, highest), in that order. Received: {given!r}.")
    return lower.tolist(), upper.tolist()


def _look_like_pixels(x: np.ndarray) -> bool:
    lowest, highest = x.min(), x.max()
    if x.ndim >= 4:  # The channels may have been centred.
        return bool(100 < highest - lowest < 300)
    if x.ndim == 2:
        return bool(x.shape[1] >= 64 and lowest == 0 and highest == 255)
    # Grey images have the shape of sequences, whose values may be anything.
    return bool(lowest >= 0 and (100 if np.array_equal(x, np.round(x)) else 200) < highest <= 255)


def _is_series(value: Any) -> bool:
    return hasattr(value, "keys") and np.ndim(value) == 1


def _numbers(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value, "float64")
    except TypeError, ValueError:
        raise ValueError(f"`{name}` must hold numbers. Received: {value!r}.") from None


def _finite_or_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite_or_text(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite_or_text(item) for item in value]
    return value if np.isfinite(value) else str(value)


@dataclasses.dataclass(frozen=True)
class Axis:
    """Names other budgets by one number: epsilon or, with an epsilon per feature, a multiple of it."""

    threat: Threat

    @property
    def unit(self) -> float:
        """The number for the threat's own budget."""
        return 1.0 if self.threat.is_per_feature else self.threat.epsilon

    @property
    def feature_scale(self) -> Any:
        """For `accuracy_curve`."""
        return self.threat.epsilon if self.threat.is_per_feature else 1.0

    def threat_at(self, epsilon: float) -> Threat:
        """Raises for a budget as wide as the input range."""
        threat = self.threat
        return copy.replace(
            threat, epsilon=threat.epsilon_times(epsilon) if threat.is_per_feature else epsilon
        )

    def allows(self, epsilon: float) -> bool:
        try:
            return bool(self.threat_at(epsilon))
        except ValueError:
            return False

    def multiples(self, factors: Iterable[float]) -> list[float]:
        """These multiples of the threat's budget, as far as they are allowed."""
        return list(filter(self.allows, (factor * self.unit for factor in factors)))
