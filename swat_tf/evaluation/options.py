"""Clear errors for the options of `evaluate` that another measurement doesn't have."""

from typing import Any


def refuse(options: dict[str, Any], *names: str, because: str) -> None:
    """Takes `names` out of `options`. None, which means the default everywhere, is no error."""
    for name in names:
        if options.pop(name, None) is not None:
            raise ValueError(f"`{name}` doesn't apply here: {because}")


def only_l2(options: dict[str, Any], because: str) -> None:
    """Takes `norm` out of `options`, for a measurement that is in L2 whatever the model records."""
    if (norm := options.pop("norm", None)) not in (None, "l2"):
        raise ValueError(f"`norm` can only be 'l2' here: {because} Received: {norm!r}.")
