"""The loops that iterative attacks share: keep the best point, and drop finished or stalled examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from swat_tf.core import objectives
from swat_tf.core.task import Task

# Tensors with one row per example.
type State = dict[str, tf.Tensor]


class Visit(NamedTuple):
    """A point that a step has shown to the model.

    Attributes:
        x: The point, one per example.
        logits: What the model said there.
        counts: Which examples' points are within the budget. None means all.
        hopeless: Which examples an evaluation may give up on. None means none.
        score: What makes one visit better than another. None leaves that to the task.
    """

    x: tf.Tensor
    logits: tf.Tensor
    counts: tf.Tensor | None = None
    hopeless: tf.Tensor | None = None
    score: tf.Tensor | None = None


class Best(NamedTuple):
    """Each example's best point so far. An infinite score means that the example is finished."""

    x: tf.Tensor
    score: tf.Tensor

    def updated(self, other: Best) -> Best:
        better = other.score > self.score
        return Best(choose(better, other.x, self.x), tf.where(better, other.score, self.score))

    def gather(self, rows: tf.Tensor) -> Best:
        return Best(tf.gather(self.x, rows), tf.gather(self.score, rows))

    def scatter(self, rows: tf.Tensor, part: Best) -> Best:
        return Best(
            *(tf.tensor_scatter_nd_update(a, rows[:, None], b) for a, b in zip(self, part, strict=True))
        )


type Step = Callable[[Task, tf.Tensor, State], tuple[Visit, State]]


def choose(condition: tf.Tensor, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """Picks whole examples. Much faster than a broadcasting `tf.where`."""
    return tf.raw_ops.Select(condition=condition, x=if_true, y=if_false)


def loop(condition: Callable[..., Any], body: Callable[..., Any], start: tuple[Any, ...]) -> tuple[Any, ...]:
    """A `tf.while_loop` whose tensors may change their number of rows."""
    start = tf.nest.map_structure(tf.convert_to_tensor, start)
    shapes = tf.nest.map_structure(lambda t: tf.TensorShape([None, *t.shape[1:]][: len(t.shape)]), start)

    def shaped_body(*values: Any) -> Any:
        return tf.nest.map_structure(tf.ensure_shape, tuple(body(*values)), shapes)

    return tf.while_loop(condition, shaped_body, start, shape_invariants=shapes, parallel_iterations=1)


def search(task: Task, step: Step, state: State, visits: Any) -> Best:
    """Calls `step(task, number, state)` up to `visits` times, and returns each example's best visit.

    In an evaluation an example leaves the batch once it is misclassified or hopeless, so `step` must take
    everything that has a row per example from its arguments.
    """
    everyone = tf.ones_like(task.labels, tf.bool)

    def visit_while(task: Task, worthwhile: Callable[[tf.Tensor], Any], *start: Any) -> tuple[Any, ...]:
        def visit(number: tf.Tensor, state: State, best: Best, active: tf.Tensor) -> tuple[Any, ...]:
            seen, state = step(task, number, state)
            counts = active if seen.counts is None else active & seen.counts
            score = _score(task, seen.logits) if seen.score is None else seen.score
            best = best.updated(Best(seen.x, tf.where(counts, score, -float("inf"))))
            if task.stop_early:
                active &= best.score < float("inf")
                active = active if seen.hopeless is None else active & ~seen.hopeless
            return number + 1, state, best, active

        return loop(lambda number, _, __, active: (number < visits) & worthwhile(active), visit, start)

    if not task.stop_early:
        return visit_while(task, lambda _: True, 0, state, _nothing_yet(task), everyone)[2]

    def shrink(number: tf.Tensor, state: State, best: Best, rows: tf.Tensor) -> tuple[Any, ...]:
        # Shrinking copies all the state, so it waits until a few examples have left.
        def mostly_active(active: tf.Tensor) -> tf.Tensor:
            return tf.reduce_mean(tf.cast(active, tf.float32)) > 0.95

        start = (number, state, best.gather(rows), tf.ones_like(rows, tf.bool))
        number, state, part, active = visit_while(task.gather(rows), mostly_active, *start)
        kept = _rows_where(active)
        state = {name: tf.gather(value, kept) for name, value in state.items()}
        return number, state, best.scatter(rows, part), tf.gather(rows, kept)

    start = (0, state, _nothing_yet(task), _rows_where(everyone))
    return loop(lambda number, _, __, rows: (number < visits) & (tf.size(rows) > 0), shrink, start)[2]


def best_of_runs(
    task: Task, run: Callable[[Task, State], Best], restarts: int, targets: int = 0
) -> tf.Tensor:
    """The best point over restarts and, if `targets` is not 0, over that many of the nearest wrong classes.

    `run(task, aim)` gets a fresh seed each time. `aim["clean"]` is the clean margin toward `aim["target"]`,
    or, with no target, toward the nearest wrong class.
    """
    logits = tf.stop_gradient(task.logits(task.ball.center))
    ranks = min(max(targets, 1), logits.shape[-1] - 1)
    rivals, classes = tf.math.top_k(objectives.rival_logits(logits, task.labels), ranks)
    margins = rivals - objectives.logit_of(logits, task.labels)[:, None]

    def one_run(number: Any, best: Best) -> tuple[Any, Best]:
        rank = number % ranks
        aim = {"target": tf.gather(classes, rank, axis=1), "clean": tf.gather(margins, rank, axis=1)}
        if not task.stop_early:
            return number + 1, best.updated(run(task.reseeded(number), aim))
        rows = _rows_where(best.score < float("inf"))
        found = run(task.gather(rows).reseeded(number), {k: tf.gather(v, rows) for k, v in aim.items()})
        return number + 1, best.scatter(rows, best.gather(rows).updated(found))

    def unfinished(number: tf.Tensor, best: Best) -> tf.Tensor:
        more = number < restarts * ranks
        return more & tf.reduce_any(best.score < float("inf")) if task.stop_early else more

    if restarts * ranks == 1:
        best = run(task.reseeded(0), {"target": classes[:, 0], "clean": margins[:, 0]})
    else:
        best = loop(unfinished, one_run, (0, _nothing_yet(task)))[1]
    return tf.ensure_shape(best.x, task.ball.center.shape)


def _score(task: Task, logits: tf.Tensor) -> tf.Tensor:
    if task.training and not task.validating:
        return task.objective(logits, task.labels)
    margin = objectives.margin(logits, task.labels)
    if task.stop_early:
        score = tf.where(objectives.is_clear_mistake(logits, task.labels), float("inf"), margin)
    else:
        # The highest loss, except that any mistake beats any right answer.
        loss = task.objective(logits, task.labels)
        score = tf.where(margin >= 0, tf.nn.softplus(loss), -tf.nn.softplus(-loss))
    # A point where the model gives NaN wins, so that the check after the attack reports it.
    return tf.where(tf.math.is_finite(tf.reduce_sum(logits, axis=1)), score, float("inf"))


def _nothing_yet(task: Task) -> Best:
    return Best(task.ball.center, tf.fill(tf.shape(task.labels), -float("inf")))


def _rows_where(condition: tf.Tensor) -> tf.Tensor:
    return tf.where(condition)[:, 0]


def progress(state: State, logits: tf.Tensor, labels: tf.Tensor, *, targeted: bool = False) -> tf.Tensor:
    """The largest share of the clean margin that the run has closed so far. 1 is a mistake."""
    margin = (objectives.toward(state["target"]) if targeted else objectives.margin)(logits, labels)
    return tf.maximum(state["progress"], 1.0 - tf.math.divide_no_nan(margin, state["clean"]))


def is_behind(
    progress: tf.Tensor, step: tf.Tensor, limits: dict[int, float], *, even_if_still: bool = False
) -> tf.Tensor:
    """Whether to give up on a run: most of an evaluation's time would go to runs that stall far below 1.

    `limits` gives the least progress to have made by a step. Each attack's lie well below the slowest
    successful runs that we have seen, and `benchmarks/evaluation_strength.py giving_up` counts the loss.
    Scores that have barely moved may be saturated, and so don't count as behind unless `even_if_still`.
    """
    behind = progress < tf.reduce_max(tf.where(step >= list(limits), list(limits.values()), 0.0))
    return behind if even_if_still else behind & (progress > 0.02)
