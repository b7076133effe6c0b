"""Whether a second model is so like one without gradients that its gradients can stand in."""

import copy

import numpy as np
import scipy.special
import tensorflow as tf

from swat_tf.classifiers.traces import Graphs, Twinned
from swat_tf.core import objectives, reach
from swat_tf.session import Session

_EXAMPLES = 16
# Multiples of the budget. Two confident models agree on clean examples however unlike they are.
_REACHES = (0, 1, 2, 4, 8, 16)
_SHORT, _LONG = 0.5, 4.0
# Eight bits can't tell smaller probabilities apart, and float32 has none as small as the second.
_LEAST_PROBABILITY, _NO_PROBABILITY = 0.02, 1e-25
_MOST_DIFFERENCE, _MOST_HIDDEN_SLOPE = 0.1, 0.5


def pair(session: Session, twin: Graphs) -> str:
    """Lets the session use the twin's gradients, if the two models agree. Returns a note that says which."""
    trial = _Trial(session, twin)
    difference, hidden = trial.difference(), trial.hidden_slope()
    measured = f"their scores differ by {difference:.0%} of what an attack changes"
    if difference > _MOST_DIFFERENCE:
        cause = f"{measured}, and at most {_MOST_DIFFERENCE:.0%} is allowed"
    elif hidden > _MOST_HIDDEN_SLOPE:
        cause = "this one reacts to changes that the other ignores"
    else:
        session.graphs = Twinned(session.graphs, twin)
        return (
            f"A twin gave the gradients, and every answer is the model's own: {measured}. The figures hold "
            "if the model was converted from that twin."
        )
    return f"The model to transfer from is no twin of this one: {cause}. Attacks on it were only tried here."


class _Trial:
    """Asks both models about a few examples that have been moved."""

    def __init__(self, session: Session, twin: Graphs) -> None:
        self._session, self._twin, count = session, twin, len(session.first.x)
        self._x, self._labels, _ = session.first.rows(
            np.linspace(0, count - 1, min(count, _EXAMPLES)).astype(int)
        )

    def difference(self) -> float:
        """How far the scores are apart, as a share of how far an attack on the twin moves them.

        An attack on an unrelated model fools that one sooner, even if the two were trained alike.
        """

        def slopes(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(x)
                loss = objectives.error_log_odds(self._twin.forward(x, ramps=True), labels)
            return tape.gradient(loss, x)

        uphill = np.sign(np.nan_to_num(self._twin.run("uphill", slopes, (self._x, self._labels))))
        own, twins = np.maximum(self._answers(uphill, _REACHES), np.log(_LEAST_PROBABILITY))
        moved = np.linalg.norm(twins - twins.mean(axis=0))
        return float(np.linalg.norm(own - twins) / moved) if moved else np.inf

    def hidden_slope(self) -> float:
        """The part of the model's slope that the twin lacks, beside the twin's own, along random moves.

        What a slope changes grows with the move. What rounding changes grows at most with its root.
        """
        signs = np.random.default_rng(self._session.seed).choice(np.array([-1, 1], "float32"), self._x.shape)
        answers = self._answers(signs, (_SHORT, _LONG, -_SHORT, -_LONG))
        is_known = np.all(answers > np.log(_NO_PROBABILITY), axis=(0, 1))
        own, twins = (answers[:, :2] - answers[:, 2:]) * is_known
        short, long = np.square(own - twins).sum(axis=(1, 2))
        unexplained = max(long - 2 * _LONG / _SHORT * short, 0)
        return float(np.sqrt(unexplained / max(np.square(twins[1]).sum(), 1e-12)))

    def _answers(self, signs: np.ndarray, reaches: tuple[float, ...]) -> np.ndarray:
        """Log-probabilities, by model, reach, example and class."""
        x, threat = self._x, self._session.threat
        unit = reach.smooth_reach(threat, x) / (1 if threat.norm == "linf" else np.sqrt(x[0].size))
        _, lower, upper = threat.arrays()
        wide = copy.replace(threat, epsilon=max(_REACHES) * unit.max(axis=0), bounds=None, rules=None)
        ends = [np.clip(wide.confine(x, x + each * signs * unit), lower, upper) for each in reaches]
        logits = [[ask(points) for points in ends] for ask in (self._session.logits, self._twin.logits)]
        return scipy.special.log_softmax(np.array(logits, "float64"), axis=-1)
