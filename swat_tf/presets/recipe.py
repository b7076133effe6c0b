"""One recipe's settings, and how they become a trained model."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

import keras
import numpy as np
import pandas as pd

from swat_tf import methods, networks
from swat_tf.attacks import PGD, Attack
from swat_tf.core.threat import Bounds
from swat_tf.data import Data, ImagesOnDisk, subsample
from swat_tf.presets import optimizers
from swat_tf.presets.augmentation import Augmentation, crop_and_flip
from swat_tf.presets.optimizers import FallingMuon, OptimizerSettings
from swat_tf.storage.atomic import Location
from swat_tf.storage.workspace import Workspace
from swat_tf.training import AdversarialModel
from swat_tf.training.feeding import ClassWeight

# What a folder records, so that a later release can improve it.
_DEFAULTS = ("epochs", "batch_size", "optimizer")
_DEFAULT_OPTIMIZER = FallingMuon()
# Of images on disk, to find their mean and deviation.
_MOST_VALUES = 2**26


class ModelOptions(TypedDict, total=False):
    """The arguments of `AdversarialModel` that a preset leaves open."""

    norm: str
    bounds: Bounds
    target: str | int | None
    threshold: float | None
    class_names: Sequence[str] | None
    validation_attack: Attack | None
    training_epsilon: Any
    name: str | None


@dataclasses.dataclass(frozen=True)
class Steps:
    """A PGD attack: `count` steps of `size` × epsilon, from a random start."""

    count: int
    size: float

    def build(self) -> PGD:
        return PGD(steps=self.count, step_size=self.size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preset:
    """The settings of one training run. The defaults are our default recipe.

    ```python
    preset = swat_tf.presets.get("fashion-mnist").replace(epochs=3)
    data = swat_tf.data.load(preset.data)
    model = preset.build_model(data, seed=0)
    preset.fit(model, *data.train)
    ```

    Attributes:
        data: A name for `swat_tf.data.load`.
        epsilon: The L-infinity training budget, in the units of the input.
        network, network_options: For `swat_tf.networks.build`.
        method, method_options: For `swat_tf.methods.get`.
        augment: How images are changed before the attack. True is the papers' `crop_and_flip`.
        class_weight: For `fit`: `"balanced"`, or a weight for some classes.
        jit_compile: For `compile`. False also keeps the attacks of searches and comparisons from XLA.
        baseline_pgd: The attack of the `pgd` method when it stands in for this preset's own.
        test_pgd, test_epsilons: The attack and the grid of the paper's accuracy curve.
        stated: The fields that a paper or its authors' code gives. We chose the others.
        given: The fields that `replace` has set. They are no longer left to our defaults.
    """

    name: str
    data: str | None
    epsilon: Any
    network: str = "small-cnn"
    network_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    method: str | methods.Method = "swat"
    method_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    epochs: int = 10
    batch_size: int = 128
    augment: bool | Augmentation = False
    optimizer: OptimizerSettings = _DEFAULT_OPTIMIZER
    class_weight: ClassWeight = None
    jit_compile: bool | str = "auto"
    baseline_pgd: Steps = Steps(7, 1 / 4)
    test_pgd: Steps | None = None
    test_epsilons: tuple[float, ...] | None = None
    stated: frozenset[str] = frozenset()
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch_size < 1:
            raise ValueError(
                f"`epochs` and `batch_size` must be at least 1. Received: {self.epochs}, {self.batch_size}."
            )

    def replace(self, *, learning_rate: float | None = None, **changes: Any) -> Preset:
        """A copy with other settings. None keeps a setting, and the schedule stretches to any `epochs`.

        Another method starts from its own defaults, since one method's options mean nothing to the next.
        Another network keeps only `mean` and `std`.
        """
        changes = {name: value for name, value in changes.items() if value is not None}
        given = self.given.union(changes)
        if learning_rate is not None:
            optimizer = changes.get("optimizer", self.optimizer)
            changes["optimizer"] = copy.replace(optimizer, learning_rate=learning_rate)
            # With only a rate given, the kind of optimizer is still left to us.
            given |= {"learning_rate"} if optimizer is Preset.optimizer else set()
        method = changes.get("method", self.method)
        if method != self.method and not all(m in _PAPER_SWAT for m in (method, self.method)):
            changes.setdefault("method_options", {})
        if changes.get("network", self.network) != self.network:
            scaling = {k: v for k, v in self.network_options.items() if k in ("mean", "std")}
            changes.setdefault("network_options", scaling)
        changed = copy.replace(self, **changes)
        kept = {name for name in self.stated if np.array_equal(getattr(self, name), getattr(changed, name))}
        return copy.replace(changed, stated=frozenset(kept), given=given)

    def as_begun_in(self, workspace: Workspace) -> Preset:
        """With the defaults that the folder began with, in place of today's. A new folder records today's."""
        today = {name: getattr(Preset, name) for name in _DEFAULTS}
        begun: Any = workspace.default(
            "recipe", today | {"optimizer": optimizers.to_dict(today["optimizer"])}
        )
        left = {name for name in today if getattr(self, name) is today[name]}
        stored = begun["optimizer"]
        if "learning_rate" in self.given:
            left, stored = left | {"optimizer"}, stored | {"learning_rate": self.optimizer.learning_rate}
        begun = begun | {"optimizer": optimizers.from_dict(stored)}
        options = {**self.method_options, **self.build_method().defaults_of(workspace)}
        chosen = {name: begun[name] for name in left - self.given}
        return copy.replace(self, method_options=options, given=self.given.union(today), **chosen)

    def build_classifier(self, data: Data) -> keras.Model:
        """A new network for `data`. It standardises tables and sequences, and encodes text."""
        options = dict(self.network_options)
        table = data.train and data.train[0]
        if isinstance(table, pd.DataFrame) and not all(map(pd.api.types.is_numeric_dtype, table.dtypes)):
            return networks.with_text_columns(
                table, lambda shape: networks.build(self.network, shape, data.num_classes, **options)
            )
        if (
            (data.bounds is None or data.feature_names)
            and data.train is not None
            and not {"mean", "std"} & set(options)
        ):
            is_on_disk = isinstance(data.train[0], ImagesOnDisk)
            x, _ = subsample(data.train, _MOST_VALUES // data.train[0][0].size + 1 if is_on_disk else None)
            rows = np.asarray(x).reshape(-1, data.input_shape[-1])
            options["mean"] = rows.mean(axis=0, dtype=float)
            options["std"] = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0, dtype=float), 1.0)
        return networks.build(self.network, data.input_shape, data.num_classes, **options)

    def build_method(self) -> methods.Method:
        attack = {"attack": self.baseline_pgd.build()} if self.method == "pgd" else {}
        return methods.get(self.method, **{**attack, **self.method_options})

    def build_optimizer(self, examples: int) -> keras.optimizers.Optimizer:
        """The optimizer, scheduled for `epochs` passes over this many training examples."""
        updates_per_batch = self.build_method().replays or 1
        optimizer = self.optimizer.build(
            steps=self.epochs * -(-examples // self.batch_size) * updates_per_batch
        )

        def as_begun_in(workspace: Workspace) -> keras.optimizers.Optimizer | None:
            begun = self.as_begun_in(workspace)
            is_same = all(getattr(begun, name) == getattr(self, name) for name in _DEFAULTS)
            return None if is_same else begun.build_optimizer(examples)

        optimizer.as_begun_in = as_begun_in
        return optimizer

    def build_model(
        self,
        data: Data,
        classifier: keras.Model | None = None,
        *,
        seed: int | None = None,
        **options: Unpack[ModelOptions],
    ) -> AdversarialModel:
        """A compiled model, scheduled for `data.train`. Hold out any validation examples from that first.

        Args:
            classifier: A network to train in place of the preset's.
            seed: Also fixes the new network's weights, through `keras.utils.set_random_seed`.
            **options: For `AdversarialModel`, such as `norm`. Bounds and class names default to the data's.
        """
        if data.train is None:
            raise ValueError("The data has a test part only. Give a source with training examples.")
        if self.augment and (data.bounds is None or data.feature_names):
            raise ValueError(f"The preset {self.name!r} flips or shifts images, and this data holds none.")
        if classifier is None:
            if seed is not None:
                keras.utils.set_random_seed(seed)
            classifier = self.build_classifier(data)
        chosen: Any = {"bounds": data.bounds, "class_names": data.class_names, **options}
        model = AdversarialModel(classifier, self.epsilon, method=self.build_method(), seed=seed, **chosen)
        model.compile(optimizer=self.build_optimizer(len(data.train[1])), jit_compile=self.jit_compile)
        return model

    def fit(
        self,
        model: AdversarialModel,
        x: np.ndarray,
        y: np.ndarray,
        *,
        directory: Location | None = None,
        **options: Any,
    ) -> keras.callbacks.History:
        """`model.fit` with the preset's length, batch size and augmentation, and any further `options`."""
        workspace = None if directory is None else Workspace.at(directory)
        if workspace:  # The model's own defaults go on record first, since they may be those for fine-tuning.
            model.method.defaults_of(workspace)
        begun = self.as_begun_in(workspace) if workspace else self
        options = {
            "epochs": begun.epochs,
            "batch_size": begun.batch_size,
            "class_weight": self.class_weight,
            **options,
        }
        augment = crop_and_flip if self.augment is True else self.augment or None
        return model.fit(x, y, augment=augment, directory=workspace, **options)


# The same recipe with and without labels, which share the paper's lambda.
_PAPER_SWAT = ("swat-paper", "swat-star-paper")
