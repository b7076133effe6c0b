"""Lets `fit(directory=...)` go on from its last finished epoch."""

import os
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from swat_tf.storage import fingerprint, workspace
from swat_tf.training import replicas
from swat_tf.training.feeding import Arrays


class Checkpoints(keras.callbacks.Callback):
    """Keeps one file, named for its epoch, so that the weights and the epoch can't disagree."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self._directory = workspace.as_folder(directory)

    def restore(self, model: Any, data: Any, settings: dict[str, Any]) -> int:
        """Loads the folder's latest state into `model`, and returns the number of finished epochs."""
        identity = {
            "network": fingerprint.of_config(model.classifier),
            **model.identity,
            "threat": model.training_threat.to_dict(),
            "seed": model.seed,
            "data": _fingerprint_of(data),
            **settings,
        }
        if replicas.is_chief(model.distribute_strategy) or (self._directory / workspace.MANIFEST).exists():
            workspace.refuse_other_work(self._directory, [path.name for path in self._saved().values()])
            workspace.open_folder(self._directory, "training run", identity)
        saved = self._saved()
        if saved:
            model.load_weights(saved[max(saved)])
        return max(saved, default=0)

    def _saved(self) -> dict[int, Path]:
        return {int(path.name.split(".")[1]): path for path in self._directory.glob("epoch.*.weights.h5")}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        older = [path for number, path in self._saved().items() if number != epoch + 1]
        self.model.save_weights(self._directory / f"epoch.{epoch + 1}.weights.h5")
        if replicas.is_chief(self.model.distribute_strategy):
            for path in older:
                path.unlink()


def _fingerprint_of(data: Any) -> str:
    if isinstance(data, Arrays):
        return fingerprint.of_arrays(column for column in data if column is not None)
    # A stream may be shuffled, augmented or endless, so only its form can be compared.
    if isinstance(data, tf.data.Dataset):
        return f"{data.element_spec}, {int(data.cardinality())} batches"
    return type(data).__name__
