"""The targeted fast adaptive boundary attack."""

import keras
import tensorflow as tf

from swat_tf.attacks import loops
from swat_tf.attacks.base import Attack
from swat_tf.attacks.loops import State, Visit, best_of_runs, choose
from swat_tf.core import objectives
from swat_tf.core.ball import Ball, example_sum, largest_one, per_example
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task

_OVERSHOOT, _PULL_BACK, _MOST_BIAS = 1.05, 0.9, 0.1
_LEAST_PROGRESS = {5: 0.25, 10: 0.4, 20: 0.55, 40: 0.75}


@keras.saving.register_keras_serializable(package="swat_tf")
class FAB(Attack):
    """Targeted FAB (Croce and Hein 2020, "Minimally distorted adversarial examples").

    It walks along the decision boundary toward the clean example, and succeeds once it is inside the ball.
    Coming from outside, it passes gradients that mislead only near the example.

    Args:
        steps: Steps toward each target. A step costs a gradient and a forward pass.
        targets: How many of the nearest wrong classes to aim at.
        give_up: In an evaluation, end a run that is far behind where successful runs are at that step.
    """

    def __init__(self, steps: int = 100, *, targets: int = 9, give_up: bool = False) -> None:
        self.steps = whole_number("steps", steps)
        self.targets = whole_number("targets", targets)
        self.give_up = give_up

    @property
    def name(self) -> str:
        return "fab-t"

    @property
    def multi_step(self) -> bool:
        return self.steps >= 5

    def perturb(self, task: Task) -> tf.Tensor:
        return best_of_runs(task, self._start, self._step, self.steps, 1, self.targets)

    def _start(self, task: Task, aim: State) -> State:
        return {**aim, "x": task.ball.center, "progress": tf.zeros_like(aim["clean"])}

    def _step(self, task: Task, number: tf.Tensor, state: State) -> tuple[Visit, State]:
        ball, x, objective = task.ball, state["x"], objectives.toward(state["target"])
        logits, gradient = task.gradient(x, objective)
        gap = -per_example(objective(logits, task.labels), x)
        from_here = move_onto_plane(ball, x, gradient, gap)
        from_clean = move_onto_plane(
            ball, ball.center, gradient, gap + example_sum(gradient * (x - ball.center))
        )
        near, far = ball.length(from_here), ball.length(from_clean)
        bias = per_example(tf.minimum(tf.math.divide_no_nan(near, near + far), _MOST_BIAS), x)
        here, clean = x + _OVERSHOOT * from_here, ball.center + _OVERSHOOT * from_clean
        x = ball.clip_to_bounds(here + bias * (clean - here))

        logits, move = task.logits(x), x - ball.center
        distance, wrong = ball.length(move), ~objectives.is_correct(logits, task.labels)
        # Progress is epsilon over the distance to the boundary: the least seen, or the plane's estimate.
        progress = tf.maximum(state["progress"], tf.where(wrong, tf.math.reciprocal_no_nan(distance), 0.0))
        hope = tf.maximum(progress, tf.math.reciprocal_no_nan(tf.maximum(distance, far)))
        hopeless = (
            loops.is_behind(hope, number, _LEAST_PROGRESS) & (hope > loops.STILL) if self.give_up else None
        )
        visit = Visit(x, logits, counts=distance <= 1.0, hopeless=hopeless)
        x = choose(wrong, ball.center + _PULL_BACK * move, x)
        return visit, {**state, "x": x, "progress": hope}


def move_onto_plane(ball: Ball, x: tf.Tensor, gradient: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
    """The shortest move within the bounds whose product with `gradient` is `gain`, or the nearest miss.

    Each feature moves by min(t * rate, room). The product is concave in t, so Newton's method climbs to the
    answer from below, without the sort that an exact solution needs.
    """
    slope, direction = tf.abs(gradient), tf.sign(gradient) * tf.sign(gain)
    room = tf.where(direction > 0, ball.upper - x, x - ball.lower)
    rate = ball.epsilon * (1.0 if ball.norm == "linf" else largest_one(slope * ball.epsilon))
    speed, wanted = slope * rate, tf.abs(gain)
    time, reached, move = tf.zeros_like(gain), tf.zeros_like(gain), tf.zeros_like(x)
    for _ in range(3):
        time += tf.math.divide_no_nan(wanted - reached, example_sum(speed * tf.cast(move < room, tf.float32)))
        # The cap keeps a vanishing gradient from sending an unbounded input to infinity.
        move = tf.minimum(tf.minimum(time, 1e3) * rate, room)
        reached = example_sum(slope * move)
    return direction * move
