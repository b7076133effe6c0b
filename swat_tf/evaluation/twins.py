"""Whether a second model is so like one without gradients that its gradients can stand in."""

import copy

import numpy as np
import scipy.special
import tensorflow as tf

from swat_tf.classifiers.traces import Graphs, Twinned
from swat_tf.core import objectives
from swat_tf.session import Session

_EXAMPLES = 16
# Multiples of the budget. Two confident models agree on clean examples however unlike they are.
_REACHES, _RANDOM_REACHES = (0, 1, 2, 4, 8, 16), (2, 8)
# Eight bits can't tell smaller probabilities apart.
_LEAST_PROBABILITY = 0.02
_MOST_DIFFERENCE = 0.1


def pair(session: Session, twin: Graphs) -> str:
    """Lets the session use the twin's gradients, if the two models agree. Returns a note that says which."""
    found = difference(session, twin)
    measured = f"their scores differ by {found:.0%} of what an attack changes"
    if found > _MOST_DIFFERENCE:
        return (
            f"The model to transfer from is no twin of this one: {measured}, and at most "
            f"{_MOST_DIFFERENCE:.0%} is allowed. Attacks on it were only tried on this one."
        )
    session.graphs = Twinned(session.graphs, twin)
    return f"A twin gave the gradients, and every answer is the model's own: {measured}."


def difference(session: Session, twin: Graphs) -> float:
    """How far the two models' scores are apart, as a share of how far an attack on the twin moves them.

    An attack on an unrelated model fools that one sooner, even if the two were trained alike.
    """
    first, threat = session.first, session.threat
    x, labels, _ = first.rows(np.linspace(0, len(first.x) - 1, min(len(first.x), _EXAMPLES)).astype(int))

    def slopes(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            loss = objectives.error_log_odds(twin.forward(x, ramps=True), labels)
        return tape.gradient(loss, x)

    uphill = np.sign(np.nan_to_num(twin.run("uphill", slopes, (x, labels))))
    # Random moves show what the model minds and the twin doesn't.
    aside = np.random.default_rng(session.seed).choice(np.array([-1, 1], "float32"), x.shape)
    moves = [reach * uphill for reach in _REACHES] + [reach * aside for reach in _RANDOM_REACHES]
    epsilon, *bounds = threat.arrays()
    step = epsilon / (1 if threat.norm == "linf" else np.sqrt(x[0].size))
    anywhere = copy.replace(threat, epsilon=max(_REACHES) * np.asarray(threat.epsilon), bounds=None)
    ends = [np.clip(anywhere.confine(x, x + move * step), *bounds) for move in moves]
    own, twins = (
        _log_probabilities(np.stack([logits(points) for points in ends]))
        for logits in (session.logits, twin.logits)
    )
    moved = np.linalg.norm(twins - twins.mean(axis=0))
    return float(np.linalg.norm(own - twins) / moved) if moved else np.inf


def _log_probabilities(logits: np.ndarray) -> np.ndarray:
    return np.maximum(scipy.special.log_softmax(logits, axis=-1), np.log(_LEAST_PROBABILITY))
