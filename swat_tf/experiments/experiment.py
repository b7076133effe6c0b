"""What searches and comparisons hold fixed while they train many models: a network, a recipe and a threat."""

import contextlib
import hashlib
import re
import secrets
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import keras
import numpy as np
import tensorflow as tf

from swat_tf import presets
from swat_tf.core import seeds
from swat_tf.core.checks import positive_number, whole_number
from swat_tf.core.configurable import parameters_of
from swat_tf.core.progress import Lines, Progress
from swat_tf.core.threat import Axis, Bounds
from swat_tf.data import Split, stream
from swat_tf.data.packing import Packing
from swat_tf.methods import Method
from swat_tf.results import display
from swat_tf.results.curve import sorted_epsilons
from swat_tf.storage import fingerprint
from swat_tf.storage.exports import RECORDED, Default, Metadata
from swat_tf.storage.workspace import Workspace
from swat_tf.training import AdversarialModel, replicas
from swat_tf.training.progress import Reporter

# Of a run's time, as a rule. Its attack takes the rest.
_TRAINING_SHARE = 0.75


class TrainingOptions(TypedDict, total=False):
    """The arguments of `Experiment` that a hypermodel passes on."""

    preset: str | presets.Preset | None
    method: str | Method | None
    epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    norm: str
    bounds: Bounds | Default
    target: str | int | None
    threshold: float | None
    class_names: Sequence[str] | None
    strategy: tf.distribute.Strategy | None
    workspace: Workspace | None


class Experiment:
    """Builds and feeds models that differ only in what is under study.

    Args:
        build_classifier: Returns a new Keras classifier. It takes nothing, or Keras Tuner's `hp`.
        epsilon: The budget that models are attacked with. Defaults to the preset's.
        preset: A `Preset` or its name, for the method, optimizer, augmentation and length. Ours by default.
        method, epochs, batch_size, learning_rate: Replace the preset's.
        norm, bounds, target, threshold, class_names: As for `AdversarialModel`.
        strategy: A distribution strategy on this machine. Defaults to the one in scope.
        workspace: The folder whose recorded defaults apply.
    """

    def __init__(
        self,
        build_classifier: Callable[..., keras.Model],
        epsilon: Any = None,
        *,
        preset: str | presets.Preset | None = None,
        method: str | Method | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        norm: str = "linf",
        bounds: Bounds | Default = RECORDED,
        target: str | int | None = None,
        threshold: float | None = None,
        class_names: Sequence[str] | None = None,
        strategy: tf.distribute.Strategy | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        if isinstance(build_classifier, keras.Layer) or not callable(build_classifier):
            raise ValueError("`build_classifier` must be a function that returns a new model at each call.")
        if epsilon is None and preset is None:
            raise ValueError("Give `epsilon`, or a `preset` that has one.")
        preset = presets.get(preset) if isinstance(preset, str) else preset
        epsilon = preset.epsilon if preset and epsilon is None else epsilon
        self.threat = Metadata().threat_at(epsilon, norm, bounds, target, threshold)
        self.packing: Packing | None = None
        self.example_shape: tuple[int, ...] | None = None
        if not self.threat.allows_change:
            raise ValueError("`epsilon` must be above zero: there is no robustness to measure at zero.")
        self.axis = Axis(self.threat)
        self.preset = (preset or presets.Preset(name="default", data=None, epsilon=0.0)).replace(
            epsilon=self.threat.epsilon,
            method=method,
            epochs=whole_number("epochs", epochs, or_none=True),
            batch_size=whole_number("batch_size", batch_size, or_none=True),
            learning_rate=None if learning_rate is None else positive_number("learning_rate", learning_rate),
        )
        self.preset = self.preset.as_begun_in(workspace) if workspace else self.preset
        self.class_names = None if class_names is None else tuple(map(str, class_names))
        self.strategy = strategy or (tf.distribute.get_strategy() if tf.distribute.has_strategy() else None)
        if self.strategy and replicas.are_several(self.strategy):
            raise ValueError(
                "Each model is trained on one machine here, so MultiWorkerMirroredStrategy and TF_CONFIG "
                "don't apply. To spread a search over machines, run a chief and workers."
            )
        self._build_classifier = build_classifier
        # Keras Tuner resets the policy before each trial.
        self._dtype_policy = keras.config.dtype_policy()

    def grid(self, epsilons: Sequence[float] | None, multiples: Sequence[float]) -> list[float]:
        """A curve's budgets from zero: those given, else these multiples of the budget."""
        if epsilons is None:
            epsilons = self.axis.multiples(multiples)
        grid = sorted({0.0, *sorted_epsilons(epsilons)})
        self.axis.threat_at(grid[-1])
        return grid

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def classifier(self, seed: int, hp: Any = None) -> keras.Model:
        """A new network. One seed gives every run the same initial weights."""
        keras.utils.set_random_seed(seed)
        keras.config.set_dtype_policy(self._dtype_policy)
        if not _takes_hp(self._build_classifier):
            return self._build_classifier()
        import keras_tuner

        return self._build_classifier(keras_tuner.HyperParameters() if hp is None else hp)

    def wrap(self, classifier: keras.Model, preset: presets.Preset, seed: int) -> AdversarialModel:
        model = AdversarialModel(
            classifier,
            self.threat.epsilon,
            training_epsilon=preset.epsilon,
            norm=self.threat.norm,
            bounds=self.threat.bounds,
            target=self.threat.target,
            threshold=self.threat.threshold,
            method=preset.build_method(),
            seed=seed,
            class_names=self.class_names,
        )
        # A model whose weights are only loaded must still know its columns and categories.
        model.packing = self.packing or model.packing
        return model

    def read(self, *parts: tuple[Any, Any]) -> tuple[list[Split], dict[str, Any]]:
        """Checks each `(x, y)` against the network. Returns them in memory, and the identity of it all."""
        with self.scope():
            models: list[AdversarialModel] = []
            read: list[tuple[Split, Split]] = []
            for seed in range(2):
                models.append(self.wrap(self.classifier(seed), self.preset.replace(method="natural"), seed))
                if not read:
                    read = [self._arrays(models[0], *part) for part in parts]
                    self.packing, self.example_shape = models[0].packing, models[0].example_shape
                models[-1].build((None, *read[0][0][0].shape[1:]))
        first, second = (model.classifier for model in models)
        if {id(weight) for weight in first.trainable_weights} & {id(w) for w in second.trainable_weights}:
            raise ValueError(
                "`build_classifier` returned the same weights twice, so each run would go on from the last. "
                "Make, or load, the model inside the function."
            )
        # What two seeds agree on is pretrained, and so is part of the network.
        pairs = zip(first.get_weights(), second.get_weights(), strict=False)
        pretrained = fingerprint.of_arrays(a for a, b in pairs if np.array_equal(a, b))
        recipe = {
            name: getattr(self.preset, name) for name in ("epochs", "batch_size", "augment", "optimizer")
        }
        recipe |= {"class_weight": self.preset.class_weight} if self.preset.class_weight else {}
        return [own for _, own in read], {
            "data": [fingerprint.of_arrays(rows) for rows, _ in read],
            **models[0].packing.identity,
            "network": [fingerprint.of_config(first), pretrained],
            "class_names": self.class_names,
            **self.threat.to_dict(),
            **recipe,
        }

    def _arrays(self, model: AdversarialModel, x: Any, y: Any) -> tuple[Split, Split]:
        """As packed rows, and in the form that they came in."""
        before = model.example_shape
        self.threat.check_columns(getattr(x, "columns", ()))
        inputs, labels, _ = model.read(x, y)
        if before not in (None, inputs.shape[1:]):
            raise ValueError(f"The examples differ in shape: {before} and {inputs.shape[1:]}.")
        if isinstance(x, stream.Dataset):
            # A dataset may shuffle itself, and must still be the same data when the work resumes.
            order = np.lexsort(
                (labels, np.array([hashlib.sha256(row.tobytes()).hexdigest() for row in inputs]))
            )
            inputs, labels = inputs[order], labels[order]
        return (inputs, labels), (model.packing.restore(inputs), labels)


def _takes_hp(function: Callable[..., Any]) -> bool:
    return any(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and (p.default is p.empty or p.name == "hp")
        for p in parameters_of(function)
    )


def as_pair(name: str, data: Any) -> tuple[Any, Any]:
    if isinstance(data, stream.Dataset):
        return data, None
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(f"`{name}` must be a pair `(x, y)`, or a tf.data.Dataset of pairs.")
    return data[0], data[1]


def seed_of(seed: int | None, workspace: Workspace | None) -> int:
    """For None, the one that the folder began with, or one from the system, which no seeding fixes."""
    chosen = secrets.randbits(31) if seed is None else seeds.resolve(seed)
    return workspace.default("seed", chosen) if workspace else chosen


class Runs:
    """Tells `progress` when each run begins and, if `verbose`, prints the time left while it trains."""

    def __init__(self, total: int | None, progress: Progress | None, verbose: bool) -> None:
        self._total, self._progress, self._lines = total, progress, Lines() if verbose else None

    def begin(self, number: int, label: str) -> Reporter:
        """Returns a callback for the run's `fit`."""
        if self._progress:
            self._progress(number, self._total, label)

        def report(share: float) -> None:
            if self._lines:
                self._lines(number + _TRAINING_SHARE * share, self._total, label)

        return Reporter(report)


def describe_failure(error: Exception) -> str:
    """One line with no absolute paths, since it goes into results and reports."""
    message = re.sub(r"\x1b\[\d+m|(?<![\w.)<])(?:[A-Z]:)?(?:[/\\][\w.@+-]+)+[/\\]", "", str(error))
    return textwrap.shorten(f"{type(error).__name__}: {message}", 400, placeholder="...")


def announce(line: object) -> None:
    print(*display.to_text([str(line)]).splitlines(), file=sys.stderr, flush=True)
