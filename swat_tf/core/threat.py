"""What the attacker may do: a norm, a budget and the range of valid inputs."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

NORMS = ("linf", "l2")

type Bounds = tuple[ArrayLike, ArrayLike] | None


@dataclasses.dataclass(frozen=True)
class Threat:
    """A validated threat model. Its fields are plain floats and lists, so it compares and saves as is.

    Args:
        epsilon: The budget, in the units of the input. An array gives one budget per feature: the norm then
            applies to the perturbation divided by it, and a zero holds its feature fixed.
        norm: `"linf"` or `"l2"`.
        bounds: The lowest and highest valid input, as numbers or per feature. `None`, for both or for
            one of them, is unbounded.
        padding: A step of a sequence that holds only this value is not there to be changed. It is read from
            the model.
    """

    epsilon: Any
    norm: str = "linf"
    bounds: Any = (0.0, 1.0)
    padding: float | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.norm not in NORMS:
            raise ValueError(f"`norm` must be 'linf' or 'l2'. Received: {self.norm!r}.")
        # Not a field: it is only checked against the data, and neither compared nor saved.
        given = (self.epsilon, *(self.bounds if isinstance(self.bounds, tuple | list) else ()))
        object.__setattr__(self, "_orders", [list(each.keys()) for each in given if _is_series(each)])
        epsilon = _numbers(self.epsilon, "epsilon")
        if not np.all(np.isfinite(epsilon) & (epsilon >= 0)):
            raise ValueError(f"`epsilon` must be finite and not negative. Received: {self.epsilon!r}.")
        object.__setattr__(self, "epsilon", epsilon.tolist())
        if self.bounds is None:
            return
        if not hasattr(self.bounds, "__len__") or len(self.bounds) != 2:
            raise ValueError(f"`bounds` must be (lowest, highest) or None. Received: {self.bounds!r}.")
        lower, upper = (
            _numbers(side if bound is None else bound, "bounds")
            for bound, side in zip(self.bounds, (-np.inf, np.inf), strict=True)
        )
        if not (np.all(lower <= upper) and np.any(lower < upper)):
            raise ValueError(f"`bounds` must be (lowest, highest), in that order. Received: {self.bounds!r}.")
        object.__setattr__(self, "bounds", (lower.tolist(), upper.tolist()))
        covers_range = (epsilon >= upper - lower) | (epsilon == 0)
        if self.norm == "linf" and np.all(covers_range) and np.any(epsilon > 0):
            raise ValueError(
                f"An L-infinity epsilon of {self.epsilon} covers the whole input range {self.bounds}, so any "
                "input could become any other. Epsilon is in the units of the input: for 8 grey levels on "
                "images in [0, 1], pass 8/255."
            )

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

    def check_columns(self, x: Any) -> None:
        """Refuses a pandas Series of settings that lists a DataFrame's columns in another order."""
        columns = list(getattr(x, "columns", ()))
        for order in vars(self)["_orders"]:
            if order != columns and set(order) == set(columns):
                raise ValueError(
                    "`epsilon` or `bounds` lists the features in another order than the table's columns, and "
                    "they are matched by position. Reorder it, as in `epsilon[x.columns]`."
                )

    @property
    def rounding(self) -> float:
        """How far past the bounds float32 arithmetic, as in resizing an image, can carry a valid input."""
        limits = np.abs(np.concatenate([bound.ravel() for bound in self.arrays()[1:]]))
        return 1e-6 * float(limits[np.isfinite(limits)].max(initial=0))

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
        epsilon = "per feature" if np.ndim(self.epsilon) else f"{self.epsilon:.4g}"
        return f"{self.norm_name}, epsilon {epsilon}, {self.describe_bounds()}"

    @property
    def norm_name(self) -> str:
        return "L∞" if self.norm == "linf" else "L2"

    def describe_bounds(self) -> str:
        if self.bounds is None:
            text = "unbounded inputs"
        elif np.ndim(self.bounds[0]) or np.ndim(self.bounds[1]):
            text = "bounds per feature"
        else:
            text = "inputs in [{:g}, {:g}]".format(*self.bounds)
        return text if self.padding is None else f"{text}, padding left alone"

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments, fit for JSON, which has no infinity."""
        bounds = self.bounds and [_finite_or_text(bound) for bound in self.bounds]
        padding = {} if self.padding is None else {"padding": self.padding}
        return {"epsilon": self.epsilon, "norm": self.norm, "bounds": bounds, **padding}


def only_l2(norm: str | None, because: str) -> str:
    """The norm of a measurement that is in L2 whatever the model records."""
    if norm not in (None, "l2"):
        raise ValueError(f"`norm` can only be 'l2' here: {because} Received: {norm!r}.")
    return "l2"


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
    if isinstance(value, list):
        return [_finite_or_text(item) for item in value]
    return value if np.isfinite(value) else str(value)


@dataclasses.dataclass(frozen=True)
class Axis:
    """Names other budgets by one number: epsilon or, with an epsilon per feature, a multiple of it."""

    threat: Threat

    @property
    def unit(self) -> float:
        """The number for the threat's own budget."""
        return 1.0 if np.ndim(self.threat.epsilon) else self.threat.epsilon

    @property
    def feature_scale(self) -> Any:
        """For `accuracy_curve`."""
        return self.threat.epsilon if np.ndim(self.threat.epsilon) else 1.0

    def threat_at(self, epsilon: float) -> Threat:
        """Raises for a budget as wide as the input range."""
        return copy.replace(self.threat, epsilon=epsilon * np.asarray(self.feature_scale))

    def allows(self, epsilon: float) -> bool:
        try:
            return bool(self.threat_at(epsilon))
        except ValueError:
            return False

    def multiples(self, factors: Iterable[float]) -> list[float]:
        """These multiples of the threat's budget, as far as they are allowed."""
        return list(filter(self.allows, (factor * self.unit for factor in factors)))
