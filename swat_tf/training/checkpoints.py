"""Lets `fit(directory=...)` go on from its last finished epoch, as if it had never stopped."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras

from swat_tf.storage.workspace import Workspace
from swat_tf.training import replicas
from swat_tf.training.callback_state import CallbackStates

_KIND = "training run"
_OWNS = ("epoch.*.weights.h5", "epoch.*.callbacks.npz")


class Checkpoints(keras.callbacks.Callback):
    """Comes last among the callbacks. An epoch counts once its weights are there, and they are written last.

    Args:
        callbacks: Those whose state is kept with the weights.
    """

    def __init__(self, workspace: Workspace, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._workspace, self._states = workspace, CallbackStates(callbacks)

    @contextlib.contextmanager
    def resumed(
        self, model: keras.Model, identity: dict[str, Any], streams: Mapping[str, Callable[[], Any]]
    ) -> Iterator[int]:
        """Holds the folder, and loads its state into `model`. Yields the first epoch left to train.

        Args:
            streams: For the data that isn't arrays, by name, what gives its `feeding.digests`.
        """
        workspace, epochs = self._workspace, identity["epochs"]
        self._is_chief = replicas.is_chief(model.distribute_strategy)
        if self._is_chief or workspace.identity:  # Before the streams are read, which takes long.
            workspace.check(_KIND, identity, _OWNS)
        now = {name: read() for name, read in streams.items()}
        workspace.default("datasets", now)
        with workspace.claimed(_KIND, identity, _OWNS) if self._is_chief else contextlib.nullcontext():
            done = max(self._saved(), default=0)
            weights, states = (workspace.path / name for name in self._files(done))
            if states.exists():
                self._states.load(states)
            then = workspace.default("datasets", now)
            is_proven = [
                self._is_same(name, now[name], then.get(name), read) for name, read in streams.items()
            ]
            if done and (done >= epochs or self._states.was_stopped) and not all(is_proven):
                raise ValueError(
                    f"The {_KIND} in {workspace.path} has ended, and this dataset can't be shown to be the "
                    f"one that it used. Give a new folder. The last epoch's weights are in {weights}."
                )
            if done:
                model.load_weights(weights)
            if done and self._is_chief:
                self._states.protect_files()
            yield epochs if self._states.has_stopped_early else done

    def _is_same(self, name: str, now: Any, then: Any, read: Callable[[], Any]) -> bool:
        """Raises if a stream has changed. False if that can't be told, as under random augmentation."""
        if now and then and now != then:
            again = read()
            if any(now[part] == again[part] != then[part] for part in now):
                raise ValueError(
                    f"{self._workspace.path} holds another {_KIND}: it differs in {name}. Give a new folder."
                )
        return bool(now and now == then and now["is_whole"])

    def on_train_begin(self, logs: Any = None) -> None:
        self._states.restore(self.model)  # The others have just reset themselves.

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._is_chief:
            return
        weights, states = self._files(epoch + 1)
        with self._workspace.replacing(states) as scratch:
            self._states.save(scratch, self.model)
        with self._workspace.replacing(weights) as scratch:
            self.model.save_weights(scratch)
        for older in self._saved() - {epoch + 1}:
            for name in self._files(older):
                (self._workspace.path / name).unlink(missing_ok=True)

    def _saved(self) -> set[int]:
        return {int(path.name.split(".")[1]) for path in self._workspace.path.glob(_OWNS[0])}

    @staticmethod
    def _files(epoch: int) -> list[str]:
        return [pattern.replace("*", str(epoch)) for pattern in _OWNS]
