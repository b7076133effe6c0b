"""The Keras model that users train."""

from __future__ import annotations

import io
import os
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from swat_tf import methods
from swat_tf.attacks import PGD, Attack
from swat_tf.configurable import constructor_arguments
from swat_tf.examples import as_inputs
from swat_tf.formats import atomic, documents
from swat_tf.formats.metadata import Metadata
from swat_tf.threat import Bounds, Threat
from swat_tf.training import feeding, workers
from swat_tf.training.checkpoints import Checkpoints
from swat_tf.training.examples import Examples
from swat_tf.training.faults import FaultRecord
from swat_tf.training.guard import CollapseGuard
from swat_tf.training.logs import Logs, maximise_accuracies
from swat_tf.training.network import Network, all_layers
from swat_tf.training.progress import Progress
from swat_tf.training.step import TrainingStep
from swat_tf.training.supervisor import Supervisor
from swat_tf.training.validation import validate

FORMAT = "adversarial model"


class _WeightsInMemory(io.BytesIO):
    """HDF5 can crash the process when a write to disk fails. Keras knows a weights file by its name."""

    def __str__(self) -> str:
        return "memory.weights.h5"


@keras.saving.register_keras_serializable(package="swat_tf")
class AdversarialModel(keras.Model):
    """Wraps a classifier so that `fit` trains it, in place, against adversarial examples.

    ```python
    model = swat_tf.AdversarialModel(classifier, epsilon=0.1)
    model.compile(optimizer="adam")
    model.fit(x, y, epochs=10, validation_data=(x_val, y_val))
    ```

    Args:
        classifier: A Keras model with one input and one output: logits, probabilities or one sigmoid unit.
        epsilon: The attacker's budget, in the units of the input: one number, or one per feature.
        norm: `"linf"` or `"l2"`.
        bounds: The lowest and highest valid input. None is unbounded.
        method: A name from `swat_tf.methods.NAMES`, or a `Method`.
        seed: Fixes the shuffle, the attack's noise, the projections and dropout, but not the initial weights.
        class_names: The class of each output, which exports record and text labels are looked up in.
        validation_attack: The multi-step attack behind `val_robust_accuracy`. PGD-10 by default.
    """

    def __init__(
        self,
        classifier: keras.Model,
        epsilon: Any,
        *,
        norm: str = "linf",
        bounds: Bounds = (0.0, 1.0),
        method: str | methods.Method = "swat",
        seed: int | None = None,
        class_names: Sequence[str] | None = None,
        validation_attack: Attack | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        if not isinstance(classifier, keras.Layer):
            raise ValueError(f"`classifier` must be a Keras 3 model. Received a {type(classifier).__name__}.")
        self.classifier = classifier
        self.threat = Threat(epsilon, norm, bounds)
        # A method that has trained another model brings that model's state.
        self.method = (
            method if isinstance(method, methods.Method) and not method.built else methods.get(method)
        )
        self.seed = seed
        self.class_names = None if class_names is None else tuple(str(name) for name in class_names)
        self.validation_attack = validation_attack or PGD(steps=10, step_size=0.25)
        if getattr(self.validation_attack, "steps", None) == 1:
            raise ValueError(
                "`validation_attack` must take several steps: resisting one step is not robustness."
            )
        self.progress = Progress(seed)
        self.guard = CollapseGuard(adapts=self.method.attack_in_force == methods.GUARDED)
        self.faults = FaultRecord()
        self.logs = Logs()
        self.example_shape: tuple[int, ...] | None = None
        self._validating = False

    @property
    def is_attacked(self) -> bool:
        """Whether the method trains on adversarial examples."""
        return self.method.attack_in_force is not None or bool(self.method.replays)

    @property
    def metadata(self) -> Metadata:
        settings = constructor_arguments(self.method, methods.Method)
        plain = {
            k: v if isinstance(v, int | float | str | None) else type(v).__name__ for k, v in settings.items()
        }
        return Metadata(
            self.threat, self.class_names, {"method": type(self.method).__name__, "settings": plain}
        )

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if self.example_shape is not None:
            return
        example_shape: Any = tuple(input_shape[1:])
        self.threat.check_shape(example_shape)
        with self.distribute_strategy.scope(), tf.init_scope():
            self.network = Network(self.classifier, self.method, example_shape)
            self.method.build_state(example_shape, self.network.num_classes, self.network.feature_sizes)
        if self.class_names and len(self.class_names) != self.network.num_classes:
            raise ValueError(
                f"There are {len(self.class_names)} class names for {self.network.num_classes} classes."
            )
        self.method.built = True
        self.example_shape = example_shape

    def call(self, x: tf.Tensor, training: bool = False) -> Any:
        return self.classifier(x, training=training)

    def compile(self, optimizer: Any = "adam", loss: Any = None, *args: Any, **options: Any) -> None:
        """As in Keras. The loss defaults to cross-entropy, and `accuracy` is always logged."""
        with self.distribute_strategy.scope():
            optimizer = keras.optimizers.get(optimizer)
            # Keras looks only at the wrapper's own policy.
            half = any(layer.compute_dtype == "float16" for layer in all_layers(self.classifier))
            scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            if half and not scaled and options.get("auto_scale_loss", True):
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            self.loss = loss
            super().compile(optimizer, loss, *args, **options)

    def get_compile_config(self) -> Any:
        return super().get_compile_config()

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.built:
            self.optimizer.build(self.trainable_variables)

    @property
    def losses(self) -> list[tf.Tensor]:
        # The step adds the classifier's regularisers itself: `compute_loss` runs once for each pass.
        return []

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: dict[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        *,
        directory: str | os.PathLike[str] | None = None,
        augment: feeding.Augment | None = None,
    ) -> keras.callbacks.History:
        """As in Keras, with two more arguments.

        Args:
            directory: Each epoch is saved there, and the same call goes on from the last.
            augment: For arrays, `augment(batch, stateless_seed)` changes each batch before the attack.
        """
        if not self.compiled:
            raise ValueError("You must call `compile()` before `fit()`.")
        train = self._checked(x, y, sample_weight, steps_per_epoch)
        if augment and not isinstance(train, feeding.Arrays):
            raise ValueError("`augment` needs arrays. Augment a dataset with its own `map`.")
        validation = None
        if validation_data is not None:
            parts = (validation_data,) if feeding.is_stream(validation_data) else validation_data
            validation = self._checked(*keras.utils.unpack_x_y_sample_weight(parts), validation_steps)
        elif validation_split:
            if not isinstance(train, feeding.Arrays):
                raise ValueError("`validation_split` needs arrays. With a dataset, give `validation_data`.")
            train, validation = feeding.split(train, validation_split)
        self.network.check_trainable(self.is_attacked)
        with self.distribute_strategy.scope():
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)

        supervisor = Supervisor()
        callbacks = [supervisor, *tf.nest.flatten(callbacks or [])]
        maximise_accuracies(callbacks)
        if directory is not None:
            callbacks.append(Checkpoints(directory))
            settings = {"epochs": epochs, "batch_size": batch_size, "steps_per_epoch": steps_per_epoch}
            settings |= {"shuffle": shuffle, "augment": bool(augment), "class_weight": repr(class_weight)}
            initial_epoch = max(initial_epoch, callbacks[-1].restore(self, train, settings))
        if isinstance(train, feeding.Arrays):
            if class_weight is not None:
                train, class_weight = (
                    feeding.weighted_by_class(train, class_weight, self.network.num_classes),
                    None,
                )
            batch_size = batch_size or (-(-len(train.x) // steps_per_epoch) if steps_per_epoch else 32)
            train = feeding.batches(train, batch_size, supervisor.epoch_seed, shuffle, augment)
        if isinstance(validation, feeding.Arrays):
            validation = feeding.batches(validation, validation_batch_size or batch_size or 32)
        history = super().fit(
            train,
            epochs=epochs,
            verbose=verbose,
            callbacks=workers.callbacks_for(self.distribute_strategy, callbacks),
            validation_data=validation,
            shuffle=shuffle and isinstance(train, keras.utils.PyDataset),
            class_weight=class_weight,
            initial_epoch=initial_epoch,
            steps_per_epoch=steps_per_epoch,
            validation_steps=validation_steps,
            validation_freq=validation_freq,
        )
        workers.wait_for_all(self.distribute_strategy)
        return history

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **options: Any,
    ) -> Any:
        """As in Keras, with `robust_accuracy` under PGD-10. `swat_tf.evaluate` attacks much harder."""
        if not options.get("_use_cached_eval_dataset"):
            x, y, sample_weight = self._checked(x, y, sample_weight, steps), None, None
            if isinstance(x, feeding.Arrays):
                x, batch_size = feeding.batches(x, batch_size or 32), None
        self._validating = True
        try:
            results = super().evaluate(
                x, y, batch_size, verbose, sample_weight, steps, callbacks, True, **options
            )
        finally:
            self._validating = False
        self.faults.raise_if_any()
        if self.logs.without_gradient.result() > 0.01:
            warnings.warn(
                "The classifier gives no gradient on some examples, so `robust_accuracy` doesn't count them. "
                "`swat_tf.evaluate` has attacks that need none.",
                stacklevel=2,
            )
        return results if return_dict else [results.pop("loss"), *results.values()]

    def train_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, *args: Any, **options: Any
    ) -> Any:
        logs = super().train_on_batch(*self._checked(x, y, sample_weight, None), *args, **options)
        self.faults.raise_if_any()
        return logs

    def _checked(self, x: Any, y: Any, weight: Any, steps: int | None) -> Any:
        """Valid `Arrays`, or a stream whose first batch is valid. Builds the model to fit them."""
        stream = None
        if feeding.is_stream(x):
            if y is not None or weight is not None:
                raise ValueError(
                    "A dataset brings its own labels and weights. Leave out `y` and `sample_weight`."
                )
            if isinstance(x, tf.data.Dataset):
                if steps is None and x.cardinality() == tf.data.INFINITE_CARDINALITY:
                    raise ValueError("The dataset is endless. Give the number of steps, or drop `repeat()`.")
                x = feeding.shared_by_example(x)
            stream, (x, y, weight) = feeding.first_batch(x, self.distribute_strategy)
        x = as_inputs(x)
        if self.built:
            self.network.inspect()
        else:
            self.build((None, *x.shape[1:]))
        if x.shape[1:] != self.example_shape:
            raise ValueError(
                f"The model was built for examples of shape {self.example_shape}, not {x.shape[1:]}."
            )
        arrays = feeding.checked(x, y, weight, self.metadata, self.network.num_classes)
        return arrays if stream is None else stream

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        TrainingStep(self, Examples(self, data)).run()
        return self._step_logs(validating=False)

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        validate(self, Examples(self, data))
        return self._step_logs(validating=True)

    def get_metrics_result(self) -> dict[str, tf.Tensor]:
        return self._logs(self._validating)

    def _logs(self, validating: bool) -> dict[str, tf.Tensor]:
        logs = self.logs.results(self.metrics, validating)
        if validating:
            return logs
        if self.is_attacked:
            logs["attack_gap"] = tf.identity(self.guard.gap.value)
        if self.guard.adapts:
            logs["attack_steps"] = tf.identity(self.guard.steps.value)
        return logs

    def _step_logs(self, validating: bool) -> dict[str, tf.Tensor]:
        logs = self._logs(validating)
        if workers.are_several(self.distribute_strategy):
            # Keras averages the workers' logs along an axis that scalars lack.
            return {name: tf.expand_dims(value, 0) for name, value in logs.items()}
        return logs

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras would add up the first batch's shards, which fails if they differ or are on other workers.
        if iterator is not None and self._distribute_strategy is not None:
            _, _, batches = next(iter(iterator))
            data_batch = self.distribute_strategy.experimental_local_results(next(batches))[0]
        super()._maybe_symbolic_build(data_batch=data_batch)

    def save(self, filepath: Any, overwrite: bool = True, **options: Any) -> None:
        """As in Keras, but a crash leaves the old file whole, and only the chief writes."""
        self._write(super().save, filepath, overwrite, options)

    def save_weights(self, filepath: Any, overwrite: bool = True, **options: Any) -> None:
        self._write(super().save_weights, filepath, overwrite, options)

    def _write(self, save: Any, path: Any, overwrite: bool, options: dict[str, Any]) -> None:
        if not workers.is_chief(self.distribute_strategy):
            return
        if options or not overwrite or "://" in str(path):
            save(path, overwrite=overwrite, **options)
        elif str(path).endswith(".weights.h5"):
            save(contents := _WeightsInMemory())
            atomic.write_bytes(path, contents.getvalue())
        else:
            with atomic.replacing(path) as scratch:
                save(scratch)

    def get_config(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("classifier", "method", "validation_attack")}
        config = {name: keras.saving.serialize_keras_object(part) for name, part in parts.items()}
        names = self.class_names and list(self.class_names)
        settings = {**self.threat.to_dict(), "seed": self.seed, "class_names": names, "name": self.name}
        return documents.stamp(FORMAT, config | settings)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AdversarialModel:
        config = documents.unstamp(FORMAT, config)
        return cls(**{name: keras.saving.deserialize_keras_object(value) for name, value in config.items()})
