"""Frees the graphs of a finished run, so that memory stays level over many."""

import contextlib
import gc
import inspect
from collections.abc import Iterator
from typing import Any

from tensorflow.python.framework import ops


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Wraps the whole life of a model.

    Under a strategy, each `all_reduce` and `all_gather` registers its gradient for good, and that keeps the
    whole training graph alive. TensorFlow has no public way to take one back.
    """
    registry = ops.gradient_registry._registry
    before = set(registry)
    try:
        yield
    finally:
        for name in registry.keys() - before:
            if name.startswith("CustomGradient") and _is_of_a_collective(ops.gradient_registry.lookup(name)):
                del registry[name]
        gc.collect()


def _is_of_a_collective(registered: Any) -> bool:
    """A user's own custom gradient may belong to a function that outlives the model."""
    wrapper = inspect.getclosurevars(registered).nonlocals.get("tape_grad_fn", registered)
    gradient = inspect.getclosurevars(wrapper).nonlocals.get("grad_fn")
    return getattr(gradient, "__module__", "").startswith("tensorflow.python.distribute")
