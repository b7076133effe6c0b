"""What callbacks remember from one epoch to the next, in a file that is read without unpickling."""

import collections
import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.callbacks import Callback, CSVLogger, EarlyStopping, ModelCheckpoint

from swat_tf.storage import fingerprint

_KERAS_STATE = {
    "best",
    "best_epoch",
    "best_weights",
    "wait",
    "stopped_epoch",
    "cooldown_counter",
    "history",
    "epoch",
}
_VARIABLES = "/variables"


class CallbackStates:
    """Keras's own attributes, and whatever plain ones and variables a user's class changes.

    A callback gets an earlier one's state if it is of the same class, and watches and writes the same.

    Attributes:
        was_stopped: Whether any callback stopped the stored run.
    """

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        uses: collections.Counter[str] = collections.Counter()
        self._callbacks: dict[str, Callback] = {}
        for each in callbacks:
            path = os.path.relpath(each.filepath) if isinstance(each, ModelCheckpoint) else ""
            name = fingerprint.of_arrays([type(each).__name__, str(getattr(each, "monitor", "")), path])
            uses[name] += 1
            self._callbacks[f"{name}-{uses[name]}"] = each
        self._stored: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        self._settings: dict[tuple[str, str], str] = {}
        self.was_stopped = False

    @property
    def has_stopped_early(self) -> bool:
        """Any other callback that stops training may only mean to pause it, as at a time limit."""
        return any(
            self._stored[name].get("stopped_epoch") and self._stored[name]["wait"] >= each.patience
            for name, each in self._callbacks.items()
            if isinstance(each, EarlyStopping)
        )

    def save(self, path: Path, model: keras.Model) -> None:
        arrays: dict[str, Any] = {}

        def filed(array: Any) -> dict[str, Any]:
            arrays[key := f"array_{len(arrays)}"] = np.asarray(array)
            return {"/array": key, "is_tensor": isinstance(array, tf.Tensor)}

        states = {
            name: {
                attribute: value
                for attribute, value in _attributes(each).items()
                if attribute in _KERAS_STATE or _digest(value) != self._settings.get((name, attribute))
            }
            | {_VARIABLES: {key: variable.numpy() for key, variable in _variables(each, model).items()}}
            for name, each in self._callbacks.items()
        }
        text = json.dumps({"stopped": bool(model.stop_training), "states": states}, default=filed)
        np.savez(path, json=text, **arrays)

    def load(self, path: Path) -> None:
        def unfiled(item: dict[str, Any]) -> Any:
            if "/array" not in item:
                return item
            return tf.constant(file[item["/array"]]) if item["is_tensor"] else file[item["/array"]][()]

        with np.load(path) as file:
            stored = json.loads(file["json"].item(), object_hook=unfiled)
        self.was_stopped = stored["stopped"]
        self._stored |= stored["states"]

    def protect_files(self) -> None:
        """Call it before a run goes on, so that the callbacks overwrite nothing of its first part."""
        for name, each in self._callbacks.items():
            if isinstance(each, CSVLogger):
                each.append = True
            is_unknown = isinstance(each, ModelCheckpoint) and each.save_best_only and not self._stored[name]
            if is_unknown and (best := Path(each.filepath)).is_file():
                kept = best.with_name(f"before-resume-{best.name}")
                if not kept.exists():
                    best.copy(kept)
                warnings.warn(
                    f"The folder doesn't know the score of {best}, so a copy is kept as {kept}.", stacklevel=5
                )

    def restore(self, model: keras.Model) -> None:
        for name, each in self._callbacks.items():
            stored = dict(self._stored[name])
            values = stored.pop(_VARIABLES, {})
            for key, variable in _variables(each, model).items():
                if key in values:
                    variable.assign(values[key])
            self._settings |= {(name, k): _digest(v) for k, v in _attributes(each).items() if k not in stored}
            for attribute, value in stored.items():
                held = getattr(each, attribute, None)
                if isinstance(held, list) and isinstance(value, list):  # The user may hold it too.
                    held[:] = value
                elif isinstance(held, dict) and isinstance(value, dict):
                    held.clear()
                    held.update(value)
                else:
                    setattr(each, attribute, value)


def _own(callback: Callback) -> dict[str, Any]:
    """Keras gives `min_delta` its sign anew in each run."""
    is_keras = type(callback).__module__.startswith("keras.")
    names = _KERAS_STATE if is_keras else vars(callback).keys() - {"min_delta", "params", "_model"}
    return {name: value for name, value in vars(callback).items() if name in names}


def _attributes(callback: Callback) -> dict[str, Any]:
    return {name: value for name, value in _own(callback).items() if _is_plain(value)}


def _variables(callback: Callback, model: keras.Model) -> dict[str, Any]:
    """Those that it holds alone or in a list, less the model's, which are saved with it."""
    of_model = set(map(id, model.variables))
    return {
        f"{name}/{place}": item
        for name, value in _own(callback).items()
        for place, item in enumerate(value if isinstance(value, list | tuple) else [value])
        if isinstance(item, tf.Variable | keras.Variable) and id(item) not in of_model
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        return np.asarray(value).dtype.kind in "biuf"
    return isinstance(value, str | int | float | None)


def _digest(value: Any) -> str:
    return json.dumps(value, default=lambda array: fingerprint.of_arrays([array]))
