"""Traces each piece of work on a model once, for any batch size and any epsilon."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf import shortcuts
from swat_tf.classifiers import Classifier, frozen, xla
from swat_tf.classifiers.graphs import traced
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.classifiers.served.client import ServedClassifier
from swat_tf.classifiers.straight_through import with_slope_of
from swat_tf.core.goal import Goal
from swat_tf.data.sequences import at_own_lengths

NOT_FINITE = "The model gave NaN or infinite scores. Check its weights, and any logarithm, root or division."
_MOST_GRAPHS = 32
_CLEAR_LEAD = 1e-3
# oneDNN keeps memory for each batch size that it meets, and XLA compiles for each.
_SIZES = np.unique(np.outer(2 ** np.arange(2, 24), [1, 2, 3, 5, 7])).astype("int32")
_XLA_SIZES = 2 ** np.arange(4, 26, dtype="int32")


class View(NamedTuple):
    """How rows go into a model, and how its logits are read.

    Attributes:
        shift: As in `Goal`. The logits come out with it applied.
        filler: What pads sequences of several lengths.
        jit_compile: Whether attacks run the model under XLA. None is wherever XLA gives the same answers.
    """

    example_shape: tuple[int, ...]
    shift: float = 0.0
    filler: float | None = None
    jit_compile: bool | None = False


class Graphs:
    """A prepared classifier, and the graphs traced on it so far."""

    def __init__(self, classifier: Classifier, view: View) -> None:
        self.classifier, self.view = classifier, view
        self._traced: dict[Hashable, Any] = {}
        self._under_xla: dict[bool, Any] = {}
        self._frozen: dict[bool, Any] = {}
        self._answers_when_frozen: np.ndarray | None = None

    @property
    def guide(self) -> Graphs:
        """The graphs that gradients come from."""
        return self

    def run(self, key: Hashable, function: Callable[..., Any], batch: tuple[Any, ...], *shared: Any) -> Any:
        """Calls `function(*batch, *shared)` as a graph, and returns arrays. One key, one function."""
        specs = [tf.TensorSpec([None, *values.shape[1:]], values.dtype) for values in batch]
        specs += [tf.TensorSpec(values.shape, values.dtype) for values in shared]
        key = (key, *specs)
        was_frozen = any(self._frozen.values())
        graph = self._traced.pop(key, None) or traced(function, *specs)
        self._traced[key] = graph
        if any(self._frozen.values()) and not was_frozen:
            self._answers_when_frozen = self.answers()
        if len(self._traced) > _MOST_GRAPHS:
            del self._traced[next(iter(self._traced))]
        with self.classifier.errors():
            return tf.nest.map_structure(np.asarray, graph(*map(tf.constant, (*batch, *shared))))

    def forward(self, x: tf.Tensor, ramps: bool = False) -> tf.Tensor:
        """The model's logits inside a graph, with short cuts. For `ramps`, see `Classifier.logits`."""
        ramps = ramps and self.classifier.has_ramps
        faster = None
        if compiled := self._under_xla.get(ramps):
            return self._viewed(x, compiled, _XLA_SIZES)
        if (
            isinstance(self.classifier, LocalClassifier)
            and self.view.filler is None
            and shortcuts.apply_to([x])
        ):
            if ramps not in self._frozen:
                self._frozen[ramps] = frozen.logits(self.classifier, self.view.example_shape, ramps)
            faster = self._frozen[ramps]
        return self._viewed(x, faster or (lambda x: self.classifier.logits(x, ramps)))

    @property
    def clear_lead(self) -> float:
        """Attacks may see XLA's answers, and the mistake that they stop at must be the model's own too."""
        slack = 20 * self.classifier.precision if any(self.guide._under_xla.values()) else 0.0
        return max(self.classifier.clear_lead, slack)

    def try_xla(self) -> None:
        """Compiles the model for the attacks. Their loops drop examples as they go, which XLA can't."""
        if self.view.jit_compile is False or self._under_xla:
            return
        may_suit = self.classifier.is_in_tensorflow and self.view.filler is None
        found = {
            ramps: xla.logits(self.classifier, ramps) if may_suit else None
            for ramps in {False, self.classifier.has_ramps}
        }
        if self.view.jit_compile and not all(found.values()):
            raise ValueError("XLA can't run this model, or gives other answers. Leave out `jit_compile`.")
        self._under_xla = found

    def _as_it_is(self, x: tf.Tensor) -> tf.Tensor:
        return self._viewed(x, lambda x: self.classifier.logits(x, ramps=False))

    def _viewed(
        self, x: tf.Tensor, logits: Callable[[tf.Tensor], tf.Tensor], sizes: np.ndarray = _SIZES
    ) -> tf.Tensor:
        filler = self.view.filler
        found = self._padded(x, logits, sizes) if filler is None else at_own_lengths(logits, x, filler)
        return Goal(shift=self.view.shift).decided(found)

    def _padded(self, x: tf.Tensor, logits: Callable[[tf.Tensor], tf.Tensor], sizes: np.ndarray) -> tf.Tensor:
        """Pads a local model's batch to the next of a few sizes, since attacks drop examples as they go."""
        if not self.classifier.is_in_tensorflow:
            return self.classifier.logits(x)
        count = tf.shape(x)[0]
        size = tf.sign(count) * tf.reduce_min(tf.where(sizes >= count, sizes, sizes[-1]))
        padding = tf.gather(tf.stop_gradient(x), tf.zeros([size - count], tf.int32))
        return logits(tf.concat([x, padding], axis=0))[:count]

    def logits(self, x: np.ndarray) -> np.ndarray:
        """Asks the model itself, with no short cut. What is not a number is an error, never an answer."""
        logits = self.run("logits", self._as_it_is, (x,))
        if not np.isfinite(logits).all():
            raise ValueError(f"{NOT_FINITE} Set `bounds` to leave out inputs that it can't take.")
        return logits

    def answers(self, samples: np.ndarray | None = None) -> np.ndarray:
        """The logits on a few examples. They show a change that no list of weights does."""
        return self.run("logits", self._as_it_is, (self.classifier.samples if samples is None else samples,))

    def agrees_with(self, other: Graphs) -> bool:
        """Whether these graphs, and the weights that were frozen in them, give the other's answers."""
        own, expected = (self.answers(), self._answers_when_frozen), other.answers(self.classifier.samples)
        return all(answers is None or np.array_equal(answers, expected) for answers in own)


class Twinned(Graphs):
    """A model without gradients, which attacks find their way on with those of a near copy."""

    def __init__(self, own: Graphs, twin: Graphs) -> None:
        super().__init__(own.classifier, own.view)
        self._twin = twin

    @property
    def guide(self) -> Graphs:
        return self._twin

    def forward(self, x: tf.Tensor, ramps: bool = False) -> tf.Tensor:
        """With `ramps`, the twin's scores, which are finer. The winner is the model's own all the same."""
        own = super().forward(x)
        if not ramps:
            return own
        guiding = self._twin.forward(x, ramps)
        wins = own >= tf.reduce_max(own, axis=1, keepdims=True)
        best_loser = tf.reduce_max(tf.where(wins, tf.reduce_min(guiding), guiding), axis=1, keepdims=True)
        lead = _CLEAR_LEAD * tf.reduce_max(tf.abs(guiding), axis=1, keepdims=True)
        best = tf.maximum(best_loser + lead, tf.reduce_max(guiding, axis=1, keepdims=True))
        return with_slope_of(guiding, tf.where(wins, best, guiding))


_latest: list[tuple[Any, Graphs]] = []
_latest_served = threading.local()


def graphs_for(model: Any, classifier: Classifier, view: View, options: Any) -> Graphs:
    """Reuses the last call's graphs if the model is the same and unchanged, as in a loop over epsilons."""
    fresh = Graphs(classifier, view)
    if isinstance(classifier, ServedClassifier):
        return _served_graphs(fresh, classifier, options) if isinstance(model, str) else fresh
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else id(model)
    identity = (name, repr(options), view, classifier.layout, classifier.version, classifier.fingerprint())
    for known, graphs in _latest:
        if known == identity and graphs.agrees_with(fresh):
            return graphs
    _latest[:] = [(identity, fresh)]
    return fresh


def _served_graphs(fresh: Graphs, classifier: ServedClassifier, options: Any) -> Graphs:
    """The last call's graphs serve a new client, which has its own connection, count and budget."""
    identity = (fresh.view, classifier.layout, options.get("probabilities"), classifier.fingerprint())
    known, earlier, graphs = getattr(_latest_served, "entry", (None, classifier, {}))
    if known == identity:
        classifier.take_over(earlier)
        fresh._traced = graphs
    _latest_served.entry = identity, classifier, fresh._traced
    return fresh
