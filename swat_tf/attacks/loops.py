"""The loops that iterative attacks share: keep the best point, and drop finished or stalled examples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf.core import objectives
from swat_tf.core.task import Task

# Tensors with one row per example.
type State = dict[str, tf.Tensor]

# Scores that have made less progress than this may be saturated, and say nothing of how near a mistake is.
STILL = 0.02
# Infinite as a float32. As a float64 it can still rank an earlier run's mistake above a later run's.
_FIRST_MISTAKE = 1e300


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


type Start = Callable[[Task, State], State]
type Step = Callable[[Task, tf.Tensor, State], tuple[Visit, State]]


def choose(condition: tf.Tensor, if_true: tf.Tensor, if_false: tf.Tensor) -> tf.Tensor:
    """Picks whole examples. Much faster than a broadcasting `tf.where`."""
    return tf.raw_ops.Select(condition=condition, x=if_true, y=if_false)


def loop(condition: Callable[..., Any], body: Callable[..., Any], start: tuple[Any, ...]) -> tuple[Any, ...]:
    """A `tf.while_loop` whose tensors may change their number of rows."""
    start = tf.nest.map_structure(tf.convert_to_tensor, start)
    shapes = tf.nest.map_structure(lambda t: tf.TensorShape([None, *t.shape[1:]][: len(t.shape)]), start)

    def shaped(value: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        return value if value.shape.is_subtype_of(shape) else tf.ensure_shape(value, shape)

    def shaped_body(*values: Any) -> Any:
        return tf.nest.map_structure(shaped, tuple(body(*values)), shapes)

    return tf.while_loop(condition, shaped_body, start, shape_invariants=shapes, parallel_iterations=1)


def search(task: Task, step: Step, state: State, visits: Any) -> Best:
    """Calls `step(task, number, state)` up to `visits` times, and returns each example's best visit.

    In an evaluation an example leaves the batch once it is misclassified or hopeless, so `step` must take
    everything that has a row per example from its arguments.
    """

    def in_step(task: Task, numbers: tf.Tensor, state: State) -> tuple[Visit, State]:
        return step(task, tf.reduce_max(numbers), state)

    return _runs(task, lambda _: state, lambda _, state: state, in_step, visits, 1)


def best_of_runs(
    task: Task, start: Start, step: Step, visits: int, restarts: int, targets: Any = 0
) -> tf.Tensor:
    """The best point over restarts and, if `targets` is not 0, over that many of the nearest wrong classes.

    `start(task, aim)` gives a run's first state, and gets a fresh seed for each run. `aim["clean"]` is the
    clean margin toward `aim["target"]`, or, with no target, toward the nearest wrong class. `step` is as for
    `search`, but runs of different ages share a batch, so its `number` may have a row for each.
    """
    logits = tf.stop_gradient(task.logits(task.ball.center))
    rivals, classes = tf.math.top_k(objectives.rival_logits(logits, task.labels), logits.shape[-1] - 1)
    ranks = tf.minimum(tf.maximum(targets, 1), logits.shape[-1] - 1)
    margins = rivals - objectives.logit_of(logits, task.labels)[:, None]

    def aim(run: Any) -> State:
        rank = run % ranks
        return {"target": tf.gather(classes, rank, axis=1), "clean": tf.gather(margins, rank, axis=1)}

    best = _runs(task, aim, start, step, visits, restarts * ranks)
    return tf.ensure_shape(best.x, task.ball.center.shape)


def _runs(task: Task, aim: Callable[[Any], State], start: Start, step: Step, visits: Any, count: Any) -> Best:
    if task.stop_early:
        return _pooled(task, aim, start, step, visits, count)

    def visit(number: tf.Tensor, state: State, best: Best) -> tuple[Any, ...]:
        seen, state = step(task, number, state)
        return number + 1, state, best.updated(_scored(task, seen))

    def one_run(run: Any, best: Best) -> tuple[Any, Best]:
        first = (0, start(task.reseeded(run), aim(run)), best)
        return run + 1, loop(lambda number, *_: number < visits, visit, first)[2]

    if tf.get_static_value(count) == 1:
        return one_run(0, _nothing_yet(task))[1]
    return loop(lambda run, _: run < count, one_run, (0, _nothing_yet(task)))[1]


class _Pool(NamedTuple):
    """The runs under way, one to a row. `number` counts the visits that each has made."""

    example: tf.Tensor
    run: tf.Tensor
    number: tf.Tensor
    best: Best
    state: State


def _pooled(
    task: Task, aim: Callable[[Any], State], start: Start, step: Step, visits: Any, count: Any
) -> Best:
    """Keeps one batch full of runs: as some end, those toward the next target take their rows.

    Most runs end within a few steps, so the few long ones would otherwise each have a batch to themselves.
    The result is that of taking the runs in turn, whatever the batch holds.
    """
    examples = tf.range(tf.size(task.labels))
    capacity = tf.maximum(tf.size(examples), task.batch_size)

    def begin(run: Any, rows: tf.Tensor) -> _Pool:
        part, zeros = task.gather(rows).reseeded(run), tf.zeros_like(rows)
        return _Pool(rows, zeros + run, zeros, _nothing_yet(part), start(part, _gather(aim(run), rows)))

    def turn(run: tf.Tensor, waiting: tf.Tensor, pool: _Pool, best: Best) -> tuple[Any, ...]:
        unbroken = best.score < _mistake_score(count)
        rows = _rows_where(waiting & unbroken)[: capacity - tf.size(pool.example)]
        pool = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), pool, begin(run, rows))
        waiting &= unbroken & (examples > tf.reduce_max(rows))
        moves_on = ~tf.reduce_any(waiting) & (run + 1 < count)
        part, size = task.gather(pool.example), tf.size(pool.example)

        def visit(pool: _Pool, active: tf.Tensor) -> tuple[Any, ...]:
            seen, state = step(part, pool.number, pool.state)
            best = pool.best.updated(_scored(part, seen, active))
            active &= (best.score < float("inf")) & (pool.number + 1 < visits)
            active = active if seen.hopeless is None else active & ~seen.hopeless
            number = pool.number + tf.cast(active, tf.int32)
            return pool._replace(number=number, best=best, state=state), active

        # Replacing rows copies all the state, so it waits until an eighth of them have ended.
        least = tf.where(moves_on & (size < capacity), size, size * 7 // 8)
        pool, active = loop(
            lambda _, active: tf.reduce_sum(tf.cast(active, tf.int32)) > least,
            visit,
            (pool, tf.ones_like(pool.example, tf.bool)),
        )
        best = _with_ended(best, pool, ~active)
        active &= tf.gather(best.score, pool.example) < _mistake_score(pool.run)
        return run + tf.cast(moves_on, tf.int32), waiting | moves_on, _gather(pool, _rows_where(active)), best

    def unfinished(_: tf.Tensor, waiting: tf.Tensor, pool: _Pool, __: Best) -> tf.Tensor:
        return tf.reduce_any(waiting) | (tf.size(pool.example) > 0)

    nothing = _nothing_yet(task)
    best = Best(nothing.x, tf.cast(nothing.score, tf.float64))
    best = loop(unfinished, turn, (0, tf.ones_like(examples, tf.bool), begin(0, examples[:0]), best))[3]
    return Best(best.x, tf.cast(best.score, tf.float32))


def _with_ended(best: Best, pool: _Pool, ended: tf.Tensor) -> Best:
    """Each example's best, given the runs that have just ended. It may have several among them."""
    scores = tf.cast(pool.best.score, tf.float64)
    scores = tf.where(pool.best.score < float("inf"), scores, _mistake_score(pool.run))
    better = ended & (scores > tf.gather(best.score, pool.example))
    rows = _rows_where(better)
    top = tf.tensor_scatter_nd_max(best.score, *_gather((pool.example[:, None], scores), rows))
    rows = _rows_where(better & (scores == tf.gather(top, pool.example)))
    return Best(
        tf.tensor_scatter_nd_update(best.x, *_gather((pool.example[:, None], pool.best.x), rows)), top
    )


def _mistake_score(run: Any) -> tf.Tensor:
    return _FIRST_MISTAKE / tf.cast(run + 1, tf.float64)


def _scored(task: Task, seen: Visit, counts: Any = True) -> Best:
    counts = counts if seen.counts is None else seen.counts & counts
    score = _score(task, seen.logits) if seen.score is None else seen.score
    return Best(seen.x, tf.where(counts, score, -float("inf")))


def _score(task: Task, logits: tf.Tensor) -> tf.Tensor:
    if task.training and not task.validating:
        return task.objective(logits, task.labels)
    margin = objectives.margin(logits, task.labels)
    if task.stop_early:
        score = tf.where(
            objectives.is_clear_mistake(logits, task.labels, task.clear_lead), float("inf"), margin
        )
    else:
        # The highest loss, except that any mistake beats any right answer.
        loss = task.objective(logits, task.labels)
        score = tf.where(margin >= 0, tf.nn.softplus(loss), -tf.nn.softplus(-loss))
    # A point where the model gives NaN wins, so that the check after the attack reports it.
    return tf.where(tf.math.is_finite(tf.reduce_sum(logits, axis=1)), score, float("inf"))


def _nothing_yet(task: Task) -> Best:
    return Best(task.ball.center, tf.fill(tf.shape(task.labels), -float("inf")))


def _rows_where(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(condition), [-1]), tf.int32)


def _gather(tensors: Any, rows: tf.Tensor) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), tensors)


def closed(margin: tf.Tensor, clean: tf.Tensor) -> tf.Tensor:
    """The share of the clean margin that is gone. 1 is a mistake."""
    return 1.0 - tf.math.divide_no_nan(margin, clean)


def is_behind(progress: tf.Tensor, step: tf.Tensor, limits: dict[int, float]) -> tf.Tensor:
    """Whether to give up on a run: most of an evaluation's time would go to runs that stall far below 1.

    `progress` is the most that a run has `closed`, and `limits` gives the least to have by a step. Each
    attack's lie well below the slowest successful runs that we have seen, and
    `benchmarks/evaluation_strength.py giving_up` counts the loss.
    """
    return progress < at_step(limits, step)


def at_step(values: dict[int, float], step: tf.Tensor) -> tf.Tensor:
    """The value of the last key that `step` has reached, or 0."""
    table = np.zeros(max(values) + 1, "float32")
    for first, value in values.items():
        table[first:] = value
    return tf.gather(table, tf.minimum(step, max(values)))
