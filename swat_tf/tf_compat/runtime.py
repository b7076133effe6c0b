"""What TensorFlow and Keras keep for the whole process: gradients, random generators and sessions."""

import contextlib
import gc
import inspect
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.saved_model.loader_impl import SavedModelLoader


@contextlib.contextmanager
def graphs_released() -> Iterator[None]:
    """Wraps the whole life of a model, so that memory stays level over many.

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


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Afterwards every generator that `keras.utils.set_random_seed` seeds is as it was."""
    eager = context.context()
    of_keras = {name: get_global_attribute(name) for name in ("global_random_seed", "global_seed_generator")}
    of_python, of_numpy = random.getstate(), np.random.get_state()
    seed, generator = eager._seed, vars(eager).get("_rng")
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        tf.random.set_seed(seed)
        eager._rng = generator or eager._rng
        for name, value in of_keras.items():
            set_global_attribute(name, value)


def load_into_session(session: tf.compat.v1.Session, path: Path) -> Any:
    """Returns the SavedModel's `MetaGraphDef`. The public function for this is deprecated."""
    with session.graph.as_default():
        return SavedModelLoader(str(path)).load(session, [tf.saved_model.SERVING])
