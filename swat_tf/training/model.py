"""The Keras model that users train."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import pandas as pd
import tensorflow as tf

from swat_tf import methods
from swat_tf.attacks import PGD, Attack
from swat_tf.attacks.sweeps import with_best_choices
from swat_tf.classifiers.live import (
    all_layers,
    as_given,
    declared_input_shape,
    declared_inputs,
    with_preprocessor,
)
from swat_tf.core import seeds
from swat_tf.core.ball import example_sum
from swat_tf.core.configurable import constructor_arguments
from swat_tf.core.goal import Goal
from swat_tf.core.layout import Layout
from swat_tf.core.objectives import is_correct
from swat_tf.core.task import Task
from swat_tf.core.threat import Bounds, Threat
from swat_tf.data.examples import only_output
from swat_tf.data.packing import Packing
from swat_tf.data.stream import Examples, Source
from swat_tf.methods.base import Updates
from swat_tf.optimizers import is_pretrained
from swat_tf.storage import atomic, documents, fingerprint
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED, Default, Metadata, first_reading
from swat_tf.storage.workspace import Workspace
from swat_tf.tf_compat import keras_hooks
from swat_tf.training import bursts, faults, feeding, recipe, replicas, resuming
from swat_tf.training.checkpoints import Checkpoints
from swat_tf.training.guard import CollapseGuard
from swat_tf.training.local_batch import LocalBatch
from swat_tf.training.logs import Logs, RobustByClass, aim_callbacks
from swat_tf.training.network import Forward, Network
from swat_tf.training.progress import BetweenSteps, Progress
from swat_tf.training.step import Step

FORMAT, FORMAT_VERSION = "adversarial model", 2
# Stands in for an axis whose length varies.
TRIAL_LENGTH = 32
_PARTS = ("classifier", "method", "validation_attack")


@keras.saving.register_keras_serializable(package="swat_tf")
class AdversarialModel(keras_hooks.ShardedModel):
    """Wraps a classifier so that `fit` trains it, in place, against adversarial examples.

    ```python
    model = swat_tf.AdversarialModel(classifier, epsilon=0.1)
    model.compile()
    model.fit(x, y, epochs=2, validation_data=(x_val, y_val))
    ```

    Args:
        classifier: A Keras model with one output: logits, probabilities or one sigmoid unit.
        epsilon: The attacker's budget, in the units of the input: one number, one per feature, or budgets
            by name, as for `swat_tf.evaluate`.
        norm: `"linf"` or `"l2"`.
        bounds: The lowest and highest valid input. None is unbounded. The default is (0, 1), or None with
            budgets by name.
        target: The class that the attacker wants, by name or number. Its own examples are not attacked.
        threshold: Of two classes, class 1 is the answer above this probability. It decides what the logs and
            evaluations count as correct, and leaves the loss and the model's outputs as they are.
        method: A name from `swat_tf.methods.NAMES`, or a `Method`.
        seed: Fixes the shuffle, the attack's noise, the projections and dropout, but not the initial weights.
        class_names: The class of each output, which exports record and text labels are looked up in.
        validation_attack: The multi-step attack behind `val_robust_accuracy`. PGD-10 by default.
        training_epsilon: Another budget to train against. Validation and exports keep to `epsilon`.
    """

    jit_compile: bool

    def __init__(
        self,
        classifier: keras.Model,
        epsilon: Any,
        *,
        norm: str = "linf",
        bounds: Bounds | Default = RECORDED,
        target: str | int | None = None,
        threshold: float | None = None,
        method: str | methods.Method = "swat",
        seed: int | None = None,
        class_names: Sequence[str] | None = None,
        validation_attack: Attack | None = None,
        training_epsilon: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, dtype="float32", autocast=False)
        if not isinstance(classifier, keras.Layer):
            raise ValueError(f"`classifier` must be a Keras 3 model. Received a {type(classifier).__name__}.")
        self.classifier = classifier
        self.threat = Metadata().threat_at(epsilon, norm, bounds, target, threshold)
        self.packing = Packing(declared_inputs(classifier))
        self.training_threat = (
            self.threat if training_epsilon is None else copy.replace(self.threat, epsilon=training_epsilon)
        )
        if self.training_threat.choices != self.threat.choices or (
            self.training_threat.is_named and not self.threat.is_named
        ):
            raise ValueError(
                "`training_epsilon` may go by name only if `epsilon` does, with the same categories."
            )
        # A method that another model uses holds that model's state.
        is_free = isinstance(method, methods.Method) and not method.in_use
        self.method: methods.Method = method if is_free else methods.get(method)  # type: ignore[assignment]
        self.method.in_use = True
        if is_pretrained(classifier):
            self.method.suit_pretrained()
        # Taken before training changes them: what a folder must share with this run to resume it.
        self.identity: dict[str, str | None] = {"method": fingerprint.of_config(self.method)}
        self.seed = seed
        self.class_names = None if class_names is None else tuple(str(name) for name in class_names)
        self.validation_attack = validation_attack or PGD(steps=10, step_size=0.25)
        if not self.validation_attack.multi_step:
            raise ValueError("`validation_attack` must be a multi-step attack, such as PGD(steps=10).")
        self.progress = Progress(seed)
        self.guard = CollapseGuard(adapts=self.method.attack_in_force == methods.GUARDED)
        self.faults = faults.FaultRecord()
        self.logs = Logs()
        self.example_shape: tuple[int, ...] | None = None
        self._has_first_reading = False
        self._validating = False
        self.xla_choice: Any = "auto"
        self._bursts: bursts.Bursts | None = None

    @property
    def is_attacked(self) -> bool:
        """Whether the method trains on adversarial examples."""
        return self.method.is_attacked

    @property
    def _needs_gradient(self) -> bool:
        rules = self.packing.bind(self.threat).rules
        return self.is_attacked and (rules is None or rules.needs_gradient)

    @property
    def _lowest_label(self) -> float | None:
        """Losses for two classes take soft labels, and all but cross-entropy may take −1 for class 0."""
        loss = only_output(self.loss)
        name = str(getattr(loss, "__name__", loss if isinstance(loss, str) else type(loss).__name__)).lower()
        if loss is None or self.network.num_classes != 2 or "sparse" in name:
            return None
        return 0.0 if "entropy" in name or name == "bce" else -1.0

    @property
    def metadata(self) -> Metadata:
        settings = constructor_arguments(self.method, methods.Method)
        plain = {name: _plain(value) for name, value in settings.items()}
        details: dict[str, Any] = {"method": type(self.method).__name__, "settings": plain}
        if self._has_first_reading:
            details |= first_reading(self.example_shape or ())
        return Metadata(self.threat, self.class_names, details | self.packing.record)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        # `predict` builds with the shapes of several inputs. Only training needs more than the classifier.
        if self.example_shape is not None or not all(isinstance(size, int | None) for size in input_shape):
            return
        example_shape = tuple(size or TRIAL_LENGTH for size in input_shape[1:])
        for threat in (self.threat, self.training_threat):
            if not threat.is_named:
                threat.check_shape(example_shape)
        with self.distribute_strategy.scope(), tf.init_scope():
            self.network = Network(self.classifier, self.method, example_shape, self.packing)
            self.goal = Goal.of(self.threat, self.class_names, self.network.num_classes)
            self.method.build_state(example_shape, self.network.num_classes, self.network.feature_sizes)
            self.by_class = RobustByClass(self.network.num_classes, self.goal.target)
        in_scope = self.distribute_strategy.extended.variable_created_in_scope
        if not all(in_scope(weight.value) for weight in self.classifier.weights):
            raise ValueError("Make the classifier and the wrapper inside the same `strategy.scope()`.")
        if self.class_names and len(self.class_names) != self.network.num_classes:
            raise ValueError(
                f"There are {len(self.class_names)} class names for {self.network.num_classes} classes."
            )
        self.method.built = True
        self.example_shape = example_shape

    @property
    def _intake(self) -> feeding.Intake:
        return feeding.Intake(self.distribute_strategy, self.read, lambda: self.packing, self._avoid_xla)

    def read(self, x: Any, y: Any) -> Examples:
        """Checks examples against the threat and the classifier, and packs them. It builds the model."""
        before = self.packing
        source = Source(x, y, self.threat, declared_input_shape(self.classifier), packing=before)
        try:
            self.packing = source.packing
            examples = source.read_all(
                self.prepare(source.example_shape), self.class_names, self._lowest_label
            )
            self.network.check_predictions(examples.x)
        except BaseException:
            self.packing = before
            raise
        # Traced steps hold the texts and categories as constants.
        if (before.split, before.categories) != (self.packing.split, self.packing.categories):
            self.train_function = self.test_function = None
        self.network.uses_xla = self.xla_choice is True and self.distribute_strategy.num_replicas_in_sync > 1
        if self.xla_choice == "auto" and self.jit_compile and not self.network.suits_xla:
            self._avoid_xla()
        return examples

    def _avoid_xla(self) -> None:
        """Keras turns it on for any model on a GPU."""
        if self.xla_choice == "auto" and self.jit_compile:
            self.jit_compile, self.train_function, self.test_function = False, None, None

    def prepare(self, example_shape: tuple[int, ...]) -> int:
        """Builds the model for such examples, or checks that it takes them. Returns the number of classes."""
        self.build((None, *example_shape))
        self.network.inspect(self.packing)
        return self.network.num_classes

    def call(self, x: tf.Tensor, training: bool = False) -> Any:
        if (layout := self.packing.split) and not keras.tree.is_nested(x):
            x = as_given(layout.unpack(x), layout)
        return with_preprocessor(self.classifier)(x, training=training)

    def predict(self, x: Any, *args: Any, **options: Any) -> Any:
        """As in Keras. A DataFrame's columns are matched to the model's by name."""
        if isinstance(x, pd.DataFrame | dict):
            packing = self.packing.including(x, Threat(0.0))
            x = packing.pack(x)
            x = as_given(layout.unpack(tf.constant(x)), layout) if (layout := packing.split) else x
        return super().predict(x, *args, **options)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Algorithm 1 of the SWAT paper. Other methods bring another attack or another loss."""
        examples, method, batch = self._local_batch(data), self.method, None
        ball = self.network.ball(examples.x, self.packing.bind(self.training_threat))
        ball = ball.scaled(self.progress.epsilon_fraction())
        seed, replays = self.progress.step_seed(), method.replays or 1
        # Replays unroll, because an optimizer can't sit in a graph loop under a strategy.
        for replay in range(replays):
            own_seed = seed + tf.constant([replay, 0])
            step = Step(self.network, method, self.guard, examples, ball, self.goal, own_seed, batch)
            # Attack the present weights, along the input's gradient from a `GradientTape`.
            adversarial = step.perturbed()
            batch, passes = step.passes(adversarial)
            with tf.GradientTape() as tape:
                tape.watch(passes.sources)
                # For SWAT: the clean loss, the adversarial loss, and lambda times the sliced Wasserstein
                # distance between the clean and the adversarial logits.
                parts = method.loss(batch)
                loss = tf.add_n(list(parts.values())) + passes.penalty()
                # Every replica holds the whole loss, and the optimizer adds up their gradients.
                scaled = self.optimizer.scale_loss(loss / examples.replicas.count)
            gradients, at_input = tape.gradient(scaled, passes.sources)
            batch.input_gradient = at_input[0] if at_input else None

            updates = [passes.updates()]
            if replay == replays - 1:
                self._log_clean(step.clean, step.clean_pass(passes))
                self.logs.loss.update_state(loss, sample_weight=examples.replicas.total)
                self.logs.parts.update_state(parts, examples.replicas.total)
                number = self.progress.step.value
                updates += [step.probe(adversarial, number)] if self.is_attacked else []
                updates.append([*method.update(batch), (self.progress.step, number + 1)].copy)
            losses = {f"loss term '{name}'": part for name, part in parts.items()} | {"loss": loss}
            self._apply(examples, gradients, updates, losses)
        return replicas.reducible(self.distribute_strategy, self._logs(validating=False))

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        """Accuracy on clean examples, and under a multi-step attack at the full epsilon."""
        examples, network = self._local_batch(data), self.network
        labels, real, state = examples.labels, examples.replicas.real, network.read_weights()
        clean = network(examples.x, state, training=False)
        ball = network.ball(examples.x, threat := self.packing.bind(self.threat))
        # One seed for every epoch, so that they differ only in their weights.
        task = Task(
            network.under_attack(state, False), ball, labels, seeds.fold(0), training=True, validating=True
        )
        task = with_best_choices(self.goal.task(self.goal.deciding(task)))
        attacked = task.ball.as_seen(task.ball.project(self.validation_attack.perturb(task)))
        logits, gradient = task.gradient(attacked)
        losses, penalty = [examples.loss(clean)], examples.mean(clean.penalty)
        if self.is_attacked:
            # Callbacks select on this by default, and the clean loss alone is lowest during the warm-up.
            losses.append(examples.loss(network(attacked, state, training=False)))
        self._all_clear(examples, {})
        loss = tf.reduce_mean([later() for later in losses]) + penalty()
        self._log_clean(examples, clean)
        self.logs.loss.update_state(loss, sample_weight=examples.replicas.total)
        survived = is_correct(self.goal.decided(clean.logits), labels) & is_correct(logits, task.labels)
        # Surviving an attack that had no gradient to follow shows nothing.
        tested = tf.reshape(example_sum(tf.abs(gradient)), [-1]) > 0
        tested |= ~self.goal.is_attacked(labels) | bool(threat.rules and not threat.rules.needs_gradient)
        self.logs.robust_accuracy.count_in(real(survived & tested))
        self.by_class.count_in(real(labels), real(survived & tested))
        self.logs.without_gradient.count_in(real(survived & ~tested))
        return replicas.reducible(self.distribute_strategy, self._logs(validating=True))

    def compile(self, optimizer: Any = None, loss: Any = None, *args: Any, **options: Any) -> None:
        """As in Keras. The defaults are `ScheduledMuon` and cross-entropy. `accuracy` is always logged.

        `jit_compile="auto"` leaves XLA off for a classifier or labels that it can't take. With several
        replicas, True compiles the classifier's passes, since XLA can't span the replicas.
        """
        self.xla_choice = options.get("jit_compile", "auto")
        several = self.distribute_strategy.num_replicas_in_sync > 1
        with self.distribute_strategy.scope():
            optimizer = recipe.default_optimizer() if optimizer is None else keras.optimizers.get(optimizer)
            # Keras looks only at the wrapper's own policy.
            half = any(layer.compute_dtype == "float16" for layer in all_layers(self.classifier))
            scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
            if half and not scaled and options.get("auto_scale_loss", True):
                optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
            self.loss = loss
            super().compile(optimizer, loss, *args, **options | ({"jit_compile": False} if several else {}))
        # A function, because Keras would track and save any metrics that an attribute held.
        self.compile_again = lambda optimizer: self.compile(optimizer, loss, *args, **options)
        self.identity["optimizer"] = fingerprint.of_config(optimizer)
        self.identity["loss"] = loss if isinstance(loss, str | None) else fingerprint.of_config(loss)

    def get_compile_config(self) -> dict[str, Any]:
        # Keras would save what "auto" came to on this machine.
        config = super().get_compile_config()
        return config and config | {"jit_compile": self.xla_choice}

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
        class_weight: feeding.ClassWeight = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
        *,
        directory: Location | None = None,
        augment: feeding.Augment | None = None,
    ) -> keras.callbacks.History:
        """As in Keras, with two more arguments.

        Args:
            class_weight: With arrays, it may also go by the classes' names, or be `"balanced"`.
            directory: Keeps each epoch with the callbacks' state. The same call goes on from the last.
            augment: For arrays, `augment(batch, stateless_seed)` changes each batch before the attack.
        """
        if not self.compiled:
            raise ValueError("You must call `compile()` before `fit()`.")
        train = self._intake.checked(x, y, sample_weight, steps_per_epoch)
        if augment and not isinstance(train, feeding.Arrays):
            raise ValueError("`augment` needs arrays. Augment a dataset with its own `map`.")
        if augment and self.packing.split:
            raise ValueError("`augment` is for a model with one input. Augment a dataset with its own `map`.")
        if isinstance(class_weight, str) and not isinstance(train, feeding.Arrays):
            raise ValueError("With a dataset, give `class_weight` as a weight for each class's number.")
        coded = self.packing.coded
        train, validation = self._intake.with_validation(
            train, validation_data, validation_split, validation_steps
        )
        if self.packing.coded != coded:  # The validation data has the first very large whole numbers.
            train = self._intake.checked(x, y, sample_weight, steps_per_epoch)
        self.network.prepare_to_train(self._needs_gradient)
        workspace = None if directory is None else Workspace.at(directory)
        callbacks = tf.nest.flatten(callbacks or [])
        aim_callbacks(callbacks)
        with contextlib.ExitStack() as stack:
            with resuming.defaults_of(workspace, self) if workspace else contextlib.nullcontext():
                with self.distribute_strategy.scope():
                    if not self.optimizer.built:
                        self.optimizer.build(self.trainable_variables)
                usual_size = recipe.default_batch_size(self.optimizer, train, epochs, workspace)
                if workspace:
                    call = resuming.Call(
                        train=train,
                        validation=validation,
                        epochs=epochs,
                        batch_size=batch_size,
                        shuffle=shuffle,
                        augment=augment,
                        class_weight=class_weight,
                        steps_per_epoch=steps_per_epoch,
                        validation_steps=validation_steps,
                        validation_freq=validation_freq,
                    )
                    callbacks = [*callbacks, keras.callbacks.History()]
                    callbacks.append(checkpoints := Checkpoints(workspace, callbacks))
                    resumed = checkpoints.resumed(self, call.identity(self), call.streams())
                    initial_epoch = max(initial_epoch, stack.enter_context(resumed))
            schedule = recipe.Schedule(recipe.variants(self.classifier, train, augment, steps_per_epoch))
            between_steps = BetweenSteps(self.progress, self.method.warmup, self.faults, self.guard)
            if isinstance(train, feeding.Arrays):
                train = feeding.weighted_by_class(
                    train, class_weight, self.class_names, self.network.num_classes
                )
                class_weight = None
                batch_size = batch_size or (
                    -(-len(train.x) // steps_per_epoch) if steps_per_epoch else usual_size
                )
                train = feeding.batches(train, batch_size, between_steps.epoch_seed, shuffle, augment)
            if isinstance(validation, feeding.Arrays):
                validation = feeding.batches(validation, validation_batch_size or batch_size or usual_size)
            if steps_per_epoch is None and bursts.possible(self, train):
                # Whatever makes Keras trace its step again must do the same for bursts.
                self.make_train_function()
                if self._bursts is None or self._bursts.replaced is not self.train_function:
                    self._bursts = bursts.Bursts(self)
                stack.enter_context(self._bursts.installed(len(train), callbacks))
            history = super().fit(
                train,
                epochs=epochs,
                verbose=verbose,
                callbacks=replicas.callbacks_for(
                    self.distribute_strategy, [between_steps, schedule, *callbacks]
                ),
                validation_data=validation,
                shuffle=shuffle and isinstance(train, keras.utils.PyDataset),
                class_weight=class_weight,
                initial_epoch=initial_epoch,
                steps_per_epoch=steps_per_epoch,
                validation_steps=validation_steps,
                validation_freq=validation_freq,
            )
        replicas.wait_for_all(self.distribute_strategy)
        if self.is_attacked and self.progress.is_warming_up():
            warnings.warn(
                "These weights are from before epsilon had warmed up to its full size. Train for longer, or "
                "give the method a smaller `warmup`.",
                stacklevel=2,
            )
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
        if not keras_hooks.is_called_by_fit(options):
            x, y, sample_weight = self._intake.checked(x, y, sample_weight, steps), None, None
            if isinstance(x, feeding.Arrays):
                x, batch_size = feeding.batches(x, batch_size or 32), None
        with self._validation():
            logs = super().evaluate(
                x, y, batch_size, verbose, sample_weight, steps, callbacks, True, **options
            )
        return self._as_asked(logs, return_dict)

    def test_on_batch(
        self, x: Any, y: Any = None, sample_weight: Any = None, return_dict: bool = False
    ) -> Any:
        batch = self._intake.checked(x, y, sample_weight)
        with self._validation():
            logs = super().test_on_batch(*batch[:3], return_dict=True)
        return self._as_asked(logs, return_dict)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        batch = self._intake.checked(x, y, sample_weight)
        if self.train_function is None:
            self.network.prepare_to_train(self._needs_gradient)
        logs = super().train_on_batch(*batch[:3], class_weight, return_dict=True)
        self.faults.raise_if_any()
        return self._as_asked(logs, return_dict)

    @property
    def metrics_names(self) -> list[str]:
        """The order of `evaluate`'s list: the loss, the compiled metrics, and then ours."""
        return self.logs.names(self.metrics)

    def _as_asked(self, logs: dict[str, Any], return_dict: bool) -> Any:
        # A metric that returns a dictionary adds names of its own, as do the training logs.
        listed = dict.fromkeys([*self.metrics_names, *logs])
        return (
            logs if return_dict else [logs[n] for n in listed if n in logs and n not in RobustByClass.NAMES]
        )

    @contextlib.contextmanager
    def _validation(self) -> Iterator[None]:
        self._validating = True
        try:
            yield
        finally:
            self._validating = False
        self.faults.raise_if_any()
        if self.logs.without_gradient.result() > 0.01:
            warnings.warn(
                "The classifier gives no gradient on some examples, so `robust_accuracy` doesn't count them. "
                "`swat_tf.evaluate` has attacks that need none.",
                stacklevel=4,
            )

    def _local_batch(self, data: Any) -> LocalBatch:
        return LocalBatch(data, self.class_names, self.loss, self.compute_loss)

    def _log_clean(self, examples: LocalBatch, clean: Forward) -> None:
        """Adds a batch to the accuracy and the user's metrics."""
        real = examples.replicas.real
        self.logs.accuracy.count_in(real(is_correct(self.goal.decided(clean.logits), examples.labels)))
        weight = None if examples.weight is None else real(examples.weight)
        self.compute_metrics(examples.x, real(examples.y), real(clean.output), weight)

    def _apply(
        self,
        examples: LocalBatch,
        gradients: list[Any],
        pending: list[replicas.Later[Updates]],
        losses: dict[str, tf.Tensor],
    ) -> None:
        """Changes the weights and all other state together, or nothing if anything is wrong."""
        pairs = [
            (g, w) for g, w in zip(gradients, self.classifier.trainable_weights, strict=True) if g is not None
        ]
        gradients = [tf.convert_to_tensor(gradient) for gradient, _ in pairs]
        # Loss scaling overflows now and then by design, and skips those steps itself.
        if not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
            losses = losses | {
                "gradient": tf.stack([tf.cast(tf.reduce_sum(g), tf.float32) for g in gradients])
            }

        all_clear = self._all_clear(examples, losses)
        updates = [update for later in pending for update in later()]

        def apply(gradients: list[tf.Tensor], values: list[tf.Tensor]) -> None:
            for (variable, _), value in zip(updates, values, strict=True):
                variable.assign(value)
            self.optimizer.apply(gradients, [weight for _, weight in pairs])

        examples.replicas.run_if(all_clear, apply, gradients, [value for _, value in updates])

    def _all_clear(self, examples: LocalBatch, numbers: dict[str, tf.Tensor]) -> tf.Tensor:
        threat, classes = self.packing.bind(self.threat), self.network.num_classes
        checks = faults.of_data(examples.x, threat, examples.rows, classes, self._lowest_label)
        return self.faults.all_clear(checks + faults.of_numbers(numbers), examples.replicas)

    def reset_metrics(self) -> None:
        super().reset_metrics()
        if self.example_shape is not None:
            self.by_class.reset()

    def get_metrics_result(self) -> dict[str, tf.Tensor]:
        return self._logs(self._validating)

    def _logs(self, validating: bool) -> dict[str, tf.Tensor]:
        logs = self.logs.results(self.metrics, validating)
        if validating:
            return logs | self.by_class.results()
        if self.is_attacked:
            logs["attack_gap"] = tf.identity(self.guard.gap.value)
        if self.guard.adapts:
            logs["attack_steps"] = tf.identity(self.guard.steps.value)
        return logs

    def save(self, filepath: Any, overwrite: bool = True, **options: Any) -> None:
        self._write(super().save, filepath, overwrite, options)

    def save_weights(self, filepath: Any, overwrite: bool = True, **options: Any) -> None:
        self._write(super().save_weights, filepath, overwrite, options)

    def _write(self, save: Any, path: Any, overwrite: bool, options: dict[str, Any]) -> None:
        """A crash while saving leaves the old file whole, and only the chief writes."""
        if not replicas.is_chief(self.distribute_strategy):
            return
        if options or not overwrite or "://" in str(path):
            save(path, overwrite=overwrite, **options)
        elif str(path).endswith(".weights.h5"):
            atomic.write_bytes(path, keras_hooks.weights_file(save))
        else:
            with atomic.replacing(path) as scratch:
                save(scratch)

    def load_weights(self, *args: Any, **options: Any) -> None:
        shape = split.shape if (split := self.packing.split) else declared_input_shape(self.classifier)
        if self.example_shape is None and shape is not None:
            self.build((None, *shape))
            if self.compiled:
                self.optimizer.build(self.trainable_variables)
        super().load_weights(*args, **options)

    def get_config(self) -> dict[str, Any]:
        config = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in _PARTS}
        names = self.class_names and list(self.class_names)
        settings = {**self.threat.to_dict(), "seed": self.seed, "class_names": names, "name": self.name}
        if self.training_threat != self.threat:
            settings["training_epsilon"] = self.training_threat.to_dict()["epsilon"]
        layout = {"layout": self.packing.split.to_dict()} if self.packing.split else {}
        if inputs := self.packing.record | layout:
            settings["inputs"] = inputs
        # The formats differ only in how image files were read for the model.
        return documents.stamp(FORMAT, config | settings, 1 if self._has_first_reading else FORMAT_VERSION)

    def get_build_config(self) -> dict[str, Any] | None:
        if self.packing.split is None:
            return super().get_build_config()
        return self.example_shape and {"input_shape": (None, *self.example_shape)}  # type: ignore[return-value]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AdversarialModel:
        stored = documents.unstamp(FORMAT, config, FORMAT_VERSION)
        inputs = stored.pop("inputs", {})
        model = cls(**stored | {name: keras.saving.deserialize_keras_object(stored[name]) for name in _PARTS})
        layout = Layout.from_dict(inputs["layout"]) if "layout" in inputs else None
        model.packing = Packing.of(model.packing.inputs, inputs, layout=layout)
        model._has_first_reading = config["format_version"] == 1
        return model


def _plain(setting: Any) -> Any:
    if isinstance(setting, float):
        return float(setting)
    return setting if isinstance(setting, int | str | None) else type(setting).__name__
