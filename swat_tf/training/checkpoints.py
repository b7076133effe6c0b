"""Lets `fit(directory=...)` go on from its last finished epoch, as if it had never stopped."""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from swat_tf.storage import fingerprint
from swat_tf.storage.workspace import Workspace
from swat_tf.training import feeding, replicas

_KIND = "training run"
_OWNS = ("epoch.*.weights.h5", "epoch.*.callbacks.npz")
# What Keras's callbacks carry from one epoch to the next.
_KERAS_STATE = (
    "best",
    "best_epoch",
    "best_weights",
    "wait",
    "stopped_epoch",
    "cooldown_counter",
    "history",
    "epoch",
)


class Checkpoints(keras.callbacks.Callback):
    """Comes last among the callbacks. An epoch counts once its weights are there, and they are written last.

    Args:
        callbacks: Those whose state is kept with the weights.
    """

    def __init__(self, workspace: Workspace, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        super().__init__()
        self._workspace = workspace
        self._states = _named(callbacks)

    @contextlib.contextmanager
    def resumed(self, model: keras.Model, data: Any, identity: dict[str, Any]) -> Iterator[int]:
        """Holds the folder, and loads its state into `model`. Yields the first epoch left to train."""
        workspace, epochs = self._workspace, identity["epochs"]
        self._is_chief = replicas.is_chief(model.distribute_strategy)
        read = functools.partial(feeding.digests, data, identity["steps_per_epoch"], epochs)
        if self._is_chief or workspace.identity:
            workspace.check(_KIND, identity, _OWNS)
        digests = read()
        workspace.default("dataset", digests)
        with workspace.claimed(_KIND, identity, _OWNS) if self._is_chief else contextlib.nullcontext():
            done = max(self._saved(), default=0)
            weights, states = self._files(done)
            if (workspace.path / states).exists():
                with np.load(workspace.path / states) as file:
                    stored = json.loads(file["json"].item(), object_hook=lambda item: _loaded(item, file))
                for name, state in self._states.items():
                    state.stored = stored.get(name, {})
            is_finished = done >= epochs or any(state.has_stopped_early for state in self._states.values())
            if not isinstance(data, feeding.Arrays):
                self._check_stream(read, digests, is_finished and weights)
            if done:
                model.load_weights(workspace.path / weights)
                for state in self._states.values():
                    state.prepare()
            yield epochs if is_finished else done

    def _check_stream(self, read: Callable[[], Any], now: Any, finished_weights: Any) -> None:
        """Where random augmentation hides whether data is the same, only unfinished work goes on."""
        path, then = self._workspace.path, self._workspace.default("dataset", now)
        if now and then and now != then:
            again = read()
            if any(now[part] == again[part] != then[part] for part in now):
                raise ValueError(f"{path} holds another {_KIND}: it differs in data. Give a new folder.")
        if finished_weights and not (now and now == then and now["is_whole"]):
            raise ValueError(
                f"The {_KIND} in {path} has finished, and this dataset can't be shown to be the one that it "
                f"used. Give a new folder to train again, or take its result "
                f"with `load_weights` from {finished_weights}."
            )

    def on_train_begin(self, logs: Any = None) -> None:
        # The others have just reset themselves.
        for state in self._states.values():
            state.restore()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not self._is_chief:
            return
        weights, states = self._files(epoch + 1)
        arrays: dict[str, Any] = {}
        stored = {name: state.current() for name, state in self._states.items()}
        text = json.dumps(stored, default=lambda value: _stored(value, arrays))
        with self._workspace.replacing(states) as scratch:
            np.savez(scratch, json=text, **arrays)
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


class _State:
    """What one callback remembers: Keras's own attributes, and any plain one that a user's class changes."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self._settings: dict[str, str] = {}
        self.stored: dict[str, Any] = {}

    @property
    def has_stopped_early(self) -> bool:
        """Any other callback that stops training may only mean to pause it, as at a time limit."""
        is_stopper = isinstance(self._callback, keras.callbacks.EarlyStopping)
        return bool(
            is_stopper and self.stored.get("stopped_epoch") and self.stored["wait"] >= self._callback.patience
        )

    def prepare(self) -> None:
        if isinstance(self._callback, keras.callbacks.CSVLogger):
            self._callback.append = True

    def restore(self) -> None:
        stored = self.stored
        self._settings = {name: _digest(value) for name, value in self._plain().items() if name not in stored}
        for name, value in stored.items():
            held = getattr(self._callback, name, None)
            if isinstance(held, list | dict) and isinstance(value, list | dict):  # The user may hold it too.
                held.clear()
                held.extend(value) if isinstance(held, list) else held.update(value)
            else:
                setattr(self._callback, name, value)

    def current(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._plain().items()
            if name in _KERAS_STATE or _digest(value) != self._settings.get(name)
        }

    def _plain(self) -> dict[str, Any]:
        attributes = vars(self._callback)
        if type(self._callback).__module__.startswith("keras."):
            names = set(_KERAS_STATE)
        else:  # Keras gives `min_delta` its sign anew in each run.
            names = attributes.keys() - {"min_delta", "params"}
        return {name: value for name, value in attributes.items() if name in names and _is_plain(value)}


def _named(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, _State]:
    """A callback gets an earlier one's state if it is of the same class, and watches and writes the same."""
    uses: collections.Counter[str] = collections.Counter()
    states = {}
    for each in callbacks:
        name = fingerprint.of_arrays(
            [type(each).__name__, *(str(getattr(each, key, "")) for key in ("monitor", "filepath"))]
        )
        uses[name] += 1
        states[f"{name}-{uses[name]}"] = _State(each)
    return states


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    is_array = isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value)
    return np.asarray(value).dtype.kind in "biuf" if is_array else isinstance(value, str | int | float | None)


def _digest(value: Any) -> str:
    return json.dumps(value, default=lambda array: fingerprint.of_arrays([array]))


def _stored(array: Any, arrays: dict[str, Any]) -> dict[str, str]:
    name = f"array_{len(arrays)}"
    arrays[name] = np.asarray(array)
    return {"swat_tf_array": name}


def _loaded(item: dict[str, Any], arrays: Any) -> Any:
    return arrays[item["swat_tf_array"]][()] if list(item) == ["swat_tf_array"] else item
