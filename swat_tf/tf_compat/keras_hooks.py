"""The undocumented parts of Keras's models, and of Keras Tuner's oracles, that we rely on."""

import io
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def attached_logits(output: tf.Tensor) -> tf.Tensor | None:
    """What Keras leaves on a softmax or sigmoid, so that its losses take no logarithm of a saturated one."""
    return getattr(output, "_keras_logits", None)


@tf.autograph.experimental.do_not_convert
def logits_for_losses(output: tf.Tensor) -> list[tf.Tensor]:
    """What Keras's losses may read in place of `output`."""
    if (logits := attached_logits(output)) is not None:
        return [logits]
    shows = tf.is_symbolic_tensor(output) and output.op.type in ("Softmax", "Sigmoid")
    return list(output.op.inputs) if shows else []


def with_logits(output: tf.Tensor, logits: tf.Tensor | None = None) -> tf.Tensor:
    if logits is not None:
        output._keras_logits = logits
    return output


def rows_with_logits(output: tf.Tensor, rows: slice) -> tf.Tensor:
    logits = attached_logits(output)
    return with_logits(output[rows], None if logits is None else logits[rows])


def is_random_state(variable: keras.Variable) -> bool:
    """Whether it is the state of a layer's `SeedGenerator`."""
    return variable.name == "seed_generator_state"


def is_called_by_fit(options: dict[str, Any]) -> bool:
    """Whether these are the options with which `fit` calls `evaluate`."""
    return bool(options.get("_use_cached_eval_dataset"))


def weights_file(save_weights: Callable[[Any], None]) -> bytes:
    """What `save_weights` would write. HDF5 can crash the process when a write to disk fails."""

    class InMemory(io.BytesIO):
        def __str__(self) -> str:  # Keras knows a weights file by its name.
            return "memory.weights.h5"

    save_weights(contents := InMemory())
    return contents.getvalue()


class ShardedModel(keras.Model):
    """Builds from one shard. Keras adds up the first batch's, which fails if they differ or are elsewhere."""

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and self._distribute_strategy is not None:
            _, _, batches = next(iter(iterator))
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)

    def _make_function(self, step_function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Traces once, for the declared shapes. Keras traces for a full batch, and again for a short one."""
        run = super()._make_function(step_function)
        if self.run_eagerly or self.steps_per_execution != 1:
            return run
        step = tf.function(lambda data: run([data]), autograph=False)
        traced: list[Any] = []

        def function(iterator: Any) -> Any:
            if not isinstance(iterator, tf.distribute.DistributedIterator):
                return run(iterator)
            if (declared := iterator.element_spec) not in traced:
                if not _has_example_shapes(declared):
                    return run(iterator)
                step.get_concrete_function(declared)
                traced.append(declared)
            if not (batch := iterator.get_next_as_optional()).has_value():
                raise StopIteration
            return step(batch.get_value())

        return function


def _has_example_shapes(declared: Any) -> bool:
    """`numpy_function` and decoders leave them open."""
    specs = tf.nest.flatten(declared, expand_composites=True)
    return all(isinstance(spec, tf.TensorSpec) and spec.shape[1:].is_fully_defined() for spec in specs)


class NoTrialFiles:
    """Keeps an oracle from writing a file for each trial, which a kill can tear."""

    def _save_trial(self, trial: Any) -> None:
        pass
