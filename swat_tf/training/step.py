"""The one training step, whatever the method."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from swat_tf.attacks import Attack, Task
from swat_tf.core import seeds
from swat_tf.methods import Batch, Pass, Shard
from swat_tf.methods.base import Updates
from swat_tf.training import faults
from swat_tf.training.examples import Examples
from swat_tf.training.network import Forward, State

if TYPE_CHECKING:
    from swat_tf.training.model import AdversarialModel

_ATTACK, _LAYERS = range(2)


class Passes:
    """The forward passes of one loss. All see the same weights, dropout masks and augmentation."""

    def __init__(
        self, model: AdversarialModel, examples: Examples, perturbed: tf.Tensor, state: State
    ) -> None:
        self._model, self._examples, self._state = model, examples, state
        self._inputs = {"clean": examples.x, "adversarial": perturbed}
        self.forwards: dict[str, Forward] = {}
        self.changes: State = {}

    def run(self, name: str) -> Pass:
        if name not in self.forwards and self._model.method.joint_pass:
            both, count = (
                self._forward(tf.concat(list(self._inputs.values()), 0)),
                tf.shape(self._examples.x)[0],
            )
            self.forwards = {"clean": both.rows(slice(count)), "adversarial": both.rows(slice(count, None))}
        elif name not in self.forwards:
            self.forwards[name] = self._forward(self._inputs[name])
        forward, gather = self.forwards[name], self._examples.replicas.gather
        return Pass(
            self._examples.loss(forward), gather(forward.logits), [gather(f) for f in forward.features]
        )

    def _forward(self, x: tf.Tensor) -> Forward:
        statistics = {key: change for key, change in self.changes.items() if not change[0].trainable}
        forward = self._model.network(x, self._state | statistics, training=True)
        self.changes |= forward.changes
        return forward

    def updates(self) -> Updates:
        """What the passes would have assigned. Statistics are averaged, so that the replicas stay equal."""
        return [
            (variable, self._examples.mean(value) if variable.dtype == "float32" else value)
            for variable, value in self.changes.values()
        ]

    def penalty(self) -> tf.Tensor:
        """The classifier's regularisers, counted once however many passes ran."""
        return self._examples.mean(tf.reduce_mean([forward.penalty for forward in self.forwards.values()]))


class TrainingStep:
    """Perturbs one batch, takes the method's loss, and updates the model unless something is wrong."""

    def __init__(self, model: AdversarialModel, examples: Examples) -> None:
        self._model, self._method = model, model.method
        self._examples, self._replicas = examples, examples.replicas
        self._weights = model.classifier.trainable_weights
        self._seed = model.progress.step_seed()
        self._ball = examples.ball(model.training_threat).scaled(model.progress.epsilon_fraction())
        self._labels = self._replicas.gather(examples.labels)
        self._sample_weight = None if examples.weight is None else self._replicas.gather(examples.weight)
        self._attacked: tuple[Task, tf.Tensor] | None = None

    def run(self) -> None:
        batch = None
        replays = self._method.replays or 1
        # Replays unroll here, because an optimizer can't sit in a graph loop under a strategy.
        for replay in range(replays):
            batch = self._replay(self._seed + tf.constant([replay, 0]), batch, last=replay == replays - 1)

    def _replay(self, seed: tf.Tensor, previous: Batch | None, last: bool) -> Batch:
        model, method, replicas = self._model, self._method, self._replicas
        local_seed = seeds.fold(seed, replicas.index)
        tape = tf.GradientTape()
        with tape:
            state = model.network.read_weights()
        state |= model.network.random_state(seeds.fold(local_seed, _LAYERS))
        shard = self._shard(state, seeds.fold(local_seed, _ATTACK), previous)
        perturbed = tf.stop_gradient(method.perturb(shard))
        new_batch = functools.partial(Batch, self._labels, self._sample_weight, seed, shard, perturbed)
        moved = (
            self._perturb_weights(new_batch, perturbed, state, tape) if method.weight_perturbation else state
        )

        with tape:
            if method.replays:
                tape.watch(perturbed)
            passes = Passes(model, self._examples, perturbed, moved)
            batch = new_batch(passes.run)
            parts = method.loss(batch)
            loss = tf.add_n(list(parts.values())) + passes.penalty()
            # Every replica holds the whole loss, and the optimizer adds up their gradients.
            scaled = model.optimizer.scale_loss(loss / replicas.count)
        sources = [[state[id(weight)][1] for weight in self._weights], [perturbed] if method.replays else []]
        gradients, input_gradient = tape.gradient(scaled, sources)
        batch.input_gradient = input_gradient[0] if input_gradient else None

        updates = passes.updates()
        if last:
            self._log(loss, parts, passes, state)
            updates += self._probe(shard.task, perturbed) + method.update(batch)
            updates.append((model.progress.step, model.progress.step.value + 1))
        self._commit(
            gradients, updates, {f"loss term '{name}'": part for name, part in parts.items()} | {"loss": loss}
        )
        return batch

    def _shard(self, state: State, seed: tf.Tensor, previous: Batch | None) -> Shard:
        network, examples = self._model.network, self._examples
        logits = network.under_attack(state, network.attacks_in_training_mode)
        task = Task(logits, self._ball, examples.labels, seed, training=True)
        positions = self._replicas.offset + tf.range(tf.shape(examples.x)[0])
        self._attacked = None
        return Shard(task, self._attack, positions, self._replicas.gather, previous)

    def _attack(self, task: Task) -> tf.Tensor:
        attack = self._method.attack_in_force
        if attack is None:
            return task.ball.center
        perturbed = (attack if isinstance(attack, Attack) else self._model.guard).perturb(task)
        self._attacked = task, perturbed
        return perturbed

    def _perturb_weights(
        self, new_batch: Callable[..., Batch], perturbed: tf.Tensor, state: State, outer: tf.GradientTape
    ) -> State:
        kernels = {id(weight): state[id(weight)] for weight in self._weights if weight.ndim >= 2}
        values = [value for _, value in kernels.values()]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            batch = new_batch(Passes(self._model, self._examples, perturbed, state).run)
            loss = tf.add_n(list(self._method.loss(batch).values()))
        gradients = tape.gradient(loss, values, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        moved = dict(state)
        for (key, (weight, value)), gradient in zip(
            kernels.items(), self._replicas.sum(gradients), strict=True
        ):
            size = self._method.weight_perturbation * tf.math.divide_no_nan(tf.norm(value), tf.norm(gradient))
            shift = tf.stop_gradient(size * gradient)
            with outer:
                moved[key] = weight, value + shift
        return moved

    def _probe(self, task: Task, perturbed: tf.Tensor) -> Updates:
        if not self._model.is_attacked:
            return []
        task, perturbed = self._attacked or (task, perturbed)
        return self._model.guard.probe(task, perturbed, self._model.progress.step.value, self._replicas)

    def _log(self, loss: tf.Tensor, parts: dict[str, tf.Tensor], passes: Passes, state: State) -> None:
        clean = passes.forwards.get("clean") or self._model.network(self._examples.x, state, training=False)
        self._examples.log(clean, loss)
        self._model.logs.parts.update_state(parts, self._replicas.total)

    def _commit(
        self, gradients: list[tf.Tensor | None], updates: Updates, numbers: dict[str, tf.Tensor]
    ) -> None:
        model = self._model
        pairs = [(g, weight) for g, weight in zip(gradients, self._weights, strict=True) if g is not None]
        gradients = [tf.convert_to_tensor(gradient) for gradient, _ in pairs]
        # Loss scaling overflows now and then by design, and skips those steps itself.
        if not isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer):
            numbers["gradient"] = tf.stack([tf.cast(tf.reduce_sum(g), tf.float32) for g in gradients])
        checks = faults.of_data(
            self._examples.x, model.threat, self._examples.rows, model.network.num_classes
        )

        def apply(gradients: list[tf.Tensor], values: list[tf.Tensor]) -> None:
            for (variable, _), value in zip(updates, values, strict=True):
                variable.assign(value)
            model.optimizer.apply(gradients, [weight for _, weight in pairs])

        all_clear = model.faults.all_clear(checks + faults.of_numbers(numbers), self._replicas)
        self._replicas.run_if(all_clear, apply, gradients, [value for _, value in updates])
