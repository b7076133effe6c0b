"""The parts of one weight update, whatever the method. They change nothing: `train_step` applies them."""

import tensorflow as tf

from swat_tf.attacks import Attack
from swat_tf.attacks.sweeps import with_best_choices
from swat_tf.core import seeds
from swat_tf.core.ball import Ball
from swat_tf.core.goal import Goal
from swat_tf.core.task import Task
from swat_tf.methods import Batch, Method, Pass, Shard
from swat_tf.methods.base import Updates
from swat_tf.training.guard import CollapseGuard
from swat_tf.training.local_batch import LocalBatch
from swat_tf.training.network import Forward, Network, State
from swat_tf.training.replicas import Later

_ATTACK, _LAYERS = range(2)


class Passes:
    """The forward passes of one loss. All see the same weights, dropout masks and augmentation.

    Attributes:
        sources: What the loss is differentiated by: the weights and, for a method with replays, the inputs.
    """

    def __init__(
        self,
        network: Network,
        method: Method,
        examples: LocalBatch,
        clean: LocalBatch,
        adversarial: tf.Tensor,
        state: State,
    ) -> None:
        self._network, self._joint, self._examples, self._state = network, method.joint_pass, examples, state
        self._batches = {"clean": clean, "adversarial": examples}
        self._inputs = {"clean": clean.x, "adversarial": adversarial}
        self._reads_both = method.reads_both_passes or method.joint_pass
        self._changes: State = {}
        self._joined: dict[str, list[Later[tf.Tensor]]] = {}
        self._penalties: list[Later[tf.Tensor]] = []
        self.forwards: dict[str, Forward] = {}
        weights = [state[id(weight)][1] for weight in network.classifier.trainable_weights]
        self.sources = weights, [adversarial] if method.replays else []

    def run(self, name: str) -> Pass:
        # Passes that are both read go to the other replicas together.
        for each in self._inputs if self._reads_both else [name]:
            if each not in self._joined:
                self._join(each)
        loss, logits, *features = (later() for later in self._joined[name])
        return Pass(loss, logits, features)

    def _join(self, name: str) -> None:
        if name not in self.forwards and self._joint:
            both = self._forward(tf.concat(list(self._inputs.values()), 0))
            count = tf.shape(self._inputs["clean"])[0]
            self.forwards = {"clean": both.rows(slice(count)), "adversarial": both.rows(slice(count, None))}
        elif name not in self.forwards:
            self.forwards[name] = self._forward(self._inputs[name], self._batches[name] is self._examples)
        forward, examples = self.forwards[name], self._batches[name]
        gathered = map(examples.replicas.gather, [forward.logits, *forward.features])
        self._joined[name] = [examples.loss(forward), *gathered]
        self._penalties.append(self._examples.mean(forward.penalty))

    def _forward(self, x: tf.Tensor, is_whole: bool = True) -> Forward:
        statistics = {key: change for key, change in self._changes.items() if not change[0].trainable}
        forward = self._network(x, self._state | statistics, training=True)
        if is_whole:  # A part of the batch may leave a replica with no examples to take statistics of.
            self._changes |= forward.changes
        return forward

    def updates(self) -> Later[Updates]:
        """What the passes would have assigned. Statistics are averaged, so that the replicas stay equal."""
        changes = self._changes
        means = {
            key: self._examples.mean(value) for key, (v, value) in changes.items() if v.dtype == "float32"
        }
        return lambda: [(v, means[key]() if key in means else value) for key, (v, value) in changes.items()]

    def penalty(self) -> tf.Tensor:
        """The classifier's regularisers, counted once however many passes ran."""
        return tf.reduce_mean([penalty() for penalty in self._penalties])


class Step:
    """One batch, the weights as they are now, and the random draws that follow from `seed`.

    Args:
        ball: What the training attack may reach.
        goal: What it aims at.
        previous: The last replay of this batch, if any.

    Attributes:
        shard: What `Method.perturb` is given.
        clean: The examples of the clean pass.
    """

    def __init__(
        self,
        network: Network,
        method: Method,
        guard: CollapseGuard,
        examples: LocalBatch,
        ball: Ball,
        goal: Goal,
        seed: tf.Tensor,
        previous: Batch | None,
    ) -> None:
        self._network, self._method, self._guard = network, method, guard
        self._examples, self._seed, replicas = examples, seed, examples.replicas
        self.clean = examples.leading(method.clean_share)
        local_seed = seeds.fold(seed, replicas.index)
        self._state = network.read_weights() | network.random_state(seeds.fold(local_seed, _LAYERS))
        logits = network.under_attack(self._state, network.attacks_in_training_mode)
        task = Task(logits, ball, examples.labels, seeds.fold(local_seed, _ATTACK), training=True)
        task = goal.task(goal.deciding(task))
        task = with_best_choices(task) if method.is_attacked else task
        positions = replicas.offset + tf.range(tf.shape(examples.x)[0])
        self.shard = Shard(task, self._attack, positions, lambda rows: replicas.gather(rows)(), previous)
        self._attacked: tuple[Task, tf.Tensor] | None = None

    def perturbed(self) -> tf.Tensor:
        """The examples to train on, made to obey any rules."""
        return tf.stop_gradient(self.shard.task.ball.as_seen(self._method.perturb(self.shard)))

    def _attack(self, task: Task) -> tf.Tensor:
        attack = self._method.attack_in_force
        if attack is None:
            return task.ball.center
        self._attacked = task, (attack if isinstance(attack, Attack) else self._guard).perturb(task)
        return self._attacked[1]

    def passes(self, adversarial: tf.Tensor) -> tuple[Batch, Passes]:
        """What `Method.loss` is given, and the passes behind it, which run when it reads them."""
        state = self._moved_uphill(adversarial) if self._method.weight_perturbation else self._state
        return self._passes(adversarial, state)

    def _passes(self, adversarial: tf.Tensor, state: State) -> tuple[Batch, Passes]:
        passes = Passes(self._network, self._method, self._examples, self.clean, adversarial, state)
        return Batch(
            self._examples.of_all_replicas(), self._seed, self.shard, adversarial, passes.run
        ), passes

    def _moved_uphill(self, adversarial: tf.Tensor) -> State:
        batch, passes = self._passes(adversarial, self._state)
        kernels = [
            (w, v)
            for w, v in zip(self._network.classifier.trainable_weights, passes.sources[0], strict=True)
            if w.ndim >= 2
        ]
        values = [value for _, value in kernels]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            loss = tf.add_n(list(self._method.loss(batch).values()))
        gradients = tape.gradient(loss, values, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        moved = dict(self._state)
        sums = [self._examples.replicas.sum(tf.convert_to_tensor(gradient)) for gradient in gradients]
        for (weight, value), gradient in zip(kernels, (later() for later in sums), strict=True):
            size = self._method.weight_perturbation * tf.math.divide_no_nan(tf.norm(value), tf.norm(gradient))
            moved[id(weight)] = weight, value + size * gradient
        return moved

    def clean_pass(self, passes: Passes) -> Forward:
        """For the logs: the loss's own, if it made one."""
        return passes.forwards.get("clean") or self._network(self.clean.x, self._state, training=False)

    def probe(self, adversarial: tf.Tensor, number: tf.Tensor) -> Later[Updates]:
        """The collapse guard's next state."""
        task, attacked = self._attacked or (self.shard.task, adversarial)
        return self._guard.probe(task, attacked, number, self._examples.replicas)
