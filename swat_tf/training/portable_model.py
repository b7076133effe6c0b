"""What `keras.Model` lacks for long runs on several machines, whatever is being trained."""

import io
from typing import Any

import keras
import tensorflow as tf

from swat_tf.storage import atomic
from swat_tf.training import replicas


class _WeightsInMemory(io.BytesIO):
    """HDF5 can crash the process when a write to disk fails. Keras knows a weights file by its name."""

    def __str__(self) -> str:
        return "memory.weights.h5"


class PortableModel(keras.Model):
    """Fits under any strategy. A crash while saving leaves the old file whole, and only the chief writes."""

    def save(self, filepath: Any, overwrite: bool = True, **options: Any) -> None:
        self._write(super().save, filepath, overwrite, options)

    def save_weights(self, filepath: Any, overwrite: bool = True, **options: Any) -> None:
        self._write(super().save_weights, filepath, overwrite, options)

    def _write(self, save: Any, path: Any, overwrite: bool, options: dict[str, Any]) -> None:
        if not replicas.is_chief(self.distribute_strategy):
            return
        if options or not overwrite or "://" in str(path):
            save(path, overwrite=overwrite, **options)
        elif str(path).endswith(".weights.h5"):
            save(contents := _WeightsInMemory())
            atomic.write_bytes(path, contents.getvalue())
        else:
            with atomic.replacing(path) as scratch:
                save(scratch)

    def _reducible(self, logs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        # Keras averages the workers' logs along an axis that scalars lack.
        if replicas.are_several(self.distribute_strategy):
            return {name: tf.expand_dims(value, 0) for name, value in logs.items()}
        return logs

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras would add up the first batch's shards, which fails if they differ or are on other workers.
        if iterator is not None and self._distribute_strategy is not None:
            _, _, batches = next(iter(iterator))
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)
