"""Takes many training steps in each call into the graph, when no callback could tell.

Between two calls Python works and the other cores wait, which costs a small network a fifth of its time.
Keras's `steps_per_execution` is fixed, so it would make a large network deaf to Ctrl-C for minutes.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

BURST_SECONDS = 0.2
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def possible(model: keras.Model, data: Any) -> bool:
    """Whether whole epochs of `data` can run in bursts: on one device, with the steps left to us."""
    return (
        isinstance(data, tf.data.Dataset)
        and bool(data.cardinality() > 0)
        and all(map(_has_example_shape, tf.nest.flatten(data.element_spec)))
        and model.steps_per_execution == 1
        and type(model).make_train_function is keras.Model.make_train_function
        and model.distribute_strategy is tf.distribute.get_strategy()
        and not (model.run_eagerly or tf.config.functions_run_eagerly() or tf.distribute.has_strategy())
    )


def _has_example_shape(spec: tf.TypeSpec) -> bool:
    """A burst is traced for the declared shapes, which `numpy_function` and decoders leave open."""
    return isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined()


def _watches_batches(callback: keras.callbacks.Callback) -> bool:
    """Keras lets a callback say, with `async_safe`, that it needn't keep in step with training."""
    return not getattr(callback, "async_safe", False) and any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(keras.callbacks.Callback, hook)
        for hook in _BATCH_HOOKS
    )


class Bursts:
    """Stands in for a model's `train_function`. One call runs ahead, and the next few repeat its logs."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self.replaced = model.train_function
        self._step = tf.function(model.train_step, autograph=False, jit_compile=model.jit_compile)
        self._burst = tf.function(self._steps, autograph=False)
        self._epoch: tf.data.Iterator | None = None

    @contextlib.contextmanager
    def installed(
        self, steps_per_epoch: int, callbacks: Sequence[keras.callbacks.Callback]
    ) -> Iterator[None]:
        self._steps_per_epoch, self._length = steps_per_epoch, 1
        self._longest = 1 if any(map(_watches_batches, callbacks)) else steps_per_epoch
        self._model.train_function = self
        try:
            yield
        finally:
            self._epoch = None
            if self._model.train_function is self:  # A callback may have compiled the model again.
                self._model.train_function = self.replaced

    def __call__(self, iterator: Any) -> dict[str, Any]:
        if not isinstance(iterator, tf.data.Iterator):  # A callback's `train_on_batch`.
            return self.replaced(iterator)
        if iterator is not self._epoch:
            self._epoch, self._left, self._ahead = iterator, self._steps_per_epoch, 0
        if not self._ahead:
            count, start = min(self._length, self._longest, self._left), time.perf_counter()
            logs = self._burst(iterator, tf.constant(count))
            self._logs = tf.nest.map_structure(lambda value: value.numpy(), logs)
            # Growth is gradual, because a few prefetched batches hide how slowly the next will come.
            fitting = int(count * BURST_SECONDS / (time.perf_counter() - start))
            self._length = max(min(fitting, 2 * self._length), 1)
            self._left, self._ahead = self._left - count, count
        self._ahead -= 1
        return self._logs

    def _steps(self, iterator: tf.data.Iterator, count: tf.Tensor) -> dict[str, tf.Tensor]:
        logs = self._step.get_concrete_function(iterator.element_spec).structured_outputs
        start = (0, tf.nest.map_structure(lambda value: tf.zeros((), value.dtype), logs))
        return tf.while_loop(
            lambda done, _: done < count,
            lambda done, _: (done + 1, self._step(iterator.get_next())),
            start,
            shape_invariants=(
                tf.TensorShape(()),
                tf.nest.map_structure(lambda _: tf.TensorShape(None), logs),
            ),
            parallel_iterations=1,
        )[1]
