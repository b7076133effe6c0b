"""The validation step: accuracy on clean examples and under a multi-step attack at the full epsilon."""

from typing import TYPE_CHECKING

import tensorflow as tf

from swat_tf.attacks import Task
from swat_tf.core import seeds
from swat_tf.core.ball import example_sum
from swat_tf.core.objectives import is_correct
from swat_tf.training import faults
from swat_tf.training.examples import Examples

if TYPE_CHECKING:
    from swat_tf.training.model import AdversarialModel


def validate(model: AdversarialModel, examples: Examples) -> None:
    replicas, labels = examples.replicas, examples.labels
    state = model.network.read_weights()
    clean = model.network(examples.x, state, training=False)

    ball = examples.ball(model.threat)
    model.faults.all_clear(
        faults.of_data(examples.x, model.threat, examples.rows, model.network.num_classes), replicas
    )
    # One seed for every epoch, so that they differ only in their weights.
    task = Task(
        model.network.under_attack(state, training=False),
        ball,
        labels,
        seeds.fold(0),
        training=True,
        validating=True,
    )
    attacked = ball.project(model.validation_attack.perturb(task))
    logits, gradient = task.gradient(attacked)
    loss = examples.loss(clean)
    if model.is_attacked:
        # Callbacks select on this by default, and the clean loss alone is lowest during the warm-up.
        loss = (loss + examples.loss(model.network(attacked, state, training=False))) / 2
    examples.log(clean, loss + examples.mean(clean.penalty))
    survived = is_correct(clean.logits, labels) & is_correct(logits, labels)
    # Surviving an attack that had no gradient to follow shows nothing.
    tested = tf.reshape(example_sum(tf.abs(gradient)), [-1]) > 0
    model.logs.robust_accuracy.count_in(replicas.real(survived & tested))
    model.by_class.count_in(replicas.real(labels), replicas.real(survived & tested))
    model.logs.without_gradient.count_in(replicas.real(survived & ~tested))
