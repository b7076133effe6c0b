"""Recovers logits from whatever a classifier returns.

Attacks on a saturated softmax get zero gradients, which makes a model look robust.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import log_space
from swat_tf.classifiers.straight_through import with_slope_of
from swat_tf.data.stream import SAMPLES
from swat_tf.tf_compat.keras_hooks import attached_logits

_SMALLEST_PROBABILITY = 1e-30
_WEIGHTED_SUMS, _AFFINE = ("MatMul", "Einsum", "Conv2D"), ("BiasAdd", "AddV2", "Sub", "Mul", "Mean")
# Half precision rounds a probability by this much.
ROUNDING = 2e-2


def pick_name(names: Sequence[Any], choice: str | int | None) -> Any:
    """The name of the output that holds the class scores. `choice` is a name or a position."""
    if choice is None and len(names) != 1:
        raise ValueError(
            f"The model has several outputs: {list(names)}. To attack it, pick the class scores with "
            "`output=`; to train it, make a model that returns only those."
        )
    if choice in names:
        return choice
    positions = [str(position) for position in range(len(names))]
    if str(choice or 0) not in positions:
        raise ValueError(f"The model has no output {choice!r}. Its outputs are {list(names)}.")
    return names[int(choice or 0)]


@tf.autograph.experimental.do_not_convert
def single_output(output: Any, choice: str | int | None = None, names: Sequence[str] = ()) -> tf.Tensor:
    """The one tensor in a model's output, which may come in a list or dictionary, or the chosen one."""
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if not isinstance(output, dict):
        tensors = tf.nest.flatten(output)
        output = dict(
            zip(names if len(set(names)) == len(tensors) else range(len(tensors)), tensors, strict=True)
        )
    picked = output[pick_name(list(output), choice)]
    return single_output(picked) if tf.nest.is_nested(picked) else picked


def exact_logits(output: tf.Tensor, probabilities: bool = False) -> tf.Tensor | None:
    """Unsaturated scores that rank the classes as `output` does, if its graph shows any."""
    if not tf.is_symbolic_tensor(output):
        return attached_logits(output)
    units = _units(output)
    activation, source = log_space.activation(output), log_space.source(output)
    if units == 1:
        if activation and activation.type == "Sigmoid":
            return activation.inputs[0]
        return _log_odds(output) if probabilities else None
    last = activation or source
    if last.type in ("Softmax", "LogSoftmax") and last.inputs[0].shape[-1:].is_compatible_with([units]):
        # A softmax is sometimes applied to what already is one.
        deeper = exact_logits(last.inputs[0])
        return last.inputs[0] if deeper is None else deeper
    if last.type == "Sigmoid":
        return _with_winners_of(output, last.inputs[0])
    if last.type == "Log" and (inner := exact_logits(last.inputs[0])) is not None:
        return inner
    logarithm = log_space.log_of(output)
    return None if logarithm is None else _with_winners_of(output, logarithm)


@tf.autograph.experimental.do_not_convert
def to_logits(output: tf.Tensor, probabilities: bool) -> tf.Tensor:
    """Float32 logits of shape (examples, classes). One output unit becomes two classes."""
    exact = exact_logits(output, probabilities)
    scores = _as_rows(output if exact is None else exact, output)
    single_unit = scores.shape[-1] == 1
    if exact is None and probabilities:
        scores = tf.concat([1.0 - scores, scores], axis=1) if single_unit else scores
        # `where` keeps a NaN, which `maximum` may turn into a number.
        return tf.math.log(tf.where(scores < _SMALLEST_PROBABILITY, _SMALLEST_PROBABILITY, scores))
    return tf.concat([tf.zeros_like(scores), scores], axis=1) if single_unit else scores


def probe_outputs(forward: Callable[[tf.Tensor], tf.Tensor], samples: np.ndarray) -> tuple[int, bool]:
    """The number of classes, and whether `forward` seems to return probabilities."""
    scores = _probe(forward, samples)
    units = scores.shape[1]
    sums_to_one = units == 1 or np.allclose(scores.sum(axis=1), 1, atol=ROUNDING)
    return max(units, 2), _in_unit_range(scores) and sums_to_one


def made_up(example_shape: tuple[int, ...]) -> np.ndarray:
    """Inputs to try a model on where there is no data."""
    return np.random.default_rng(0).uniform(0, 1, (SAMPLES, *example_shape)).astype("float32")


def is_lone_logit(output: tf.Tensor) -> bool:
    """Whether a graph's one score is a weighted sum, which can lie in [0, 1] on a few examples by chance."""
    if _units(output) != 1:
        return False
    pending = [log_space.source(output)]
    while pending:
        op = pending.pop()
        if op.type in _WEIGHTED_SUMS:
            return True
        if op.type in _AFFINE:
            pending += map(log_space.source, op.inputs)
    return False


def _probe(forward: Callable[[tf.Tensor], tf.Tensor], probes: np.ndarray) -> np.ndarray:
    """The finite rows among the model's answers."""
    output = tf.convert_to_tensor(forward(tf.constant(probes, tf.float32)))
    shape = tuple(output.shape)
    if shape[:1] != (len(probes),) or sum(size > 1 for size in shape[1:]) > 1:
        raise ValueError(
            f"A classifier gives one row of class scores per example. For {len(probes)} examples, this model "
            f"gave shape {shape}."
        )
    if not output.dtype.is_floating:
        raise ValueError(
            f"The model returns {output.dtype.name} values, such as class numbers. Attacks need its class "
            "scores: logits or probabilities."
        )
    scores = np.asarray(tf.cast(output, tf.float32)).reshape(len(probes), -1)
    return scores[np.isfinite(scores).all(axis=1)]


def _in_unit_range(scores: np.ndarray) -> bool:
    return bool(len(scores) > 0 and scores.min() >= 0 and scores.max() <= 1 + ROUNDING)


def _units(output: tf.Tensor) -> int | None:
    return output.shape[1:].num_elements()


def _as_rows(scores: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    scores = tf.cast(scores, tf.float32)
    if output.shape.rank == 2 and scores.shape.rank == 2 and scores.shape[1] == output.shape[1]:
        return scores
    return tf.reshape(scores, [tf.shape(output)[0], _units(output) or -1])


def _log_odds(output: tf.Tensor) -> tf.Tensor | None:
    """The logit of a lone probability, such as an average of sigmoids. Keeps the model's own verdict."""
    log, log_complement = log_space.log_of(output), log_space.log_of(output, mirrored=True)
    if log is None or log_complement is None:
        return None
    odds, lead = log - log_complement, tf.cast(output, tf.float32) - 0.5
    values = tf.where(odds * lead > 0, odds, lead)
    return with_slope_of(odds, values)


def _with_winners_of(output: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Keeps the model's own verdict: where its outputs tie for first place or are NaN, so do the logits."""
    own, logits = _as_rows(output, output), _as_rows(logits, output)
    wins = own >= tf.reduce_max(own, axis=1, keepdims=True)
    values = tf.where(wins, tf.reduce_max(logits, axis=1, keepdims=True), logits)
    values = tf.where(tf.math.is_nan(own), own, values)
    return with_slope_of(logits, values)
