"""One model and one stream of examples: what evaluation, curves, distortion and certification start from."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf import classifiers, stream
from swat_tf.attacks.graphs import Graphs
from swat_tf.attacks.journal import Arrays, Journal
from swat_tf.attacks.task import Task
from swat_tf.ball import Ball
from swat_tf.formats import fingerprint
from swat_tf.results import ResultWarning
from swat_tf.threat import Threat

if TYPE_CHECKING:
    from swat_tf.attacks.base import Attack

type Progress = Callable[[int, int | None, str], None]


class Attacked(NamedTuple):
    """Inputs that are known to be within the threat, and the model's answers when asked again."""

    x: np.ndarray
    logits: np.ndarray


@dataclasses.dataclass
class Job:
    """Runs work in batches, reports progress, and resumes. Made by `open_job`."""

    graphs: Graphs
    threat: Threat
    class_names: tuple[str, ...] | None
    example_shape: tuple[int, ...]
    examples: Iterable[stream.Chunk]
    total: int | None
    batch_size: int
    seed: int
    journal: Journal | None
    progress: Progress | None
    source: Graphs | None
    notes: Sequence[str] = ()
    warnings: Sequence[ResultWarning] = ()
    is_random: bool = False
    gradient_samples: int = 1
    _token: object = dataclasses.field(default_factory=object)
    _done: int = 0
    _chunk_size: int = 0
    _phase: tuple[str, float, float] = ("", 0.0, 1.0)

    @property
    def classifier(self) -> classifiers.Classifier:
        return self.graphs.classifier

    def chunks(self) -> Iterator[stream.Chunk]:
        for chunk in stream.rechunk(self.examples, self.example_shape):
            if self.journal:
                self.journal.check_chunk(chunk, self._done)
            self._chunk_size = len(chunk.x)
            self.begin("clean examples", 0, math.inf)
            yield chunk
            self._done, self._chunk_size = self._done + len(chunk.x), 0
            self._report(1.0)

    def begin(self, label: str, number: int = 0, count: float = 1) -> None:
        """Names the work that follows: part `number` of the `count` parts that each chunk goes through."""
        self._phase = (label, number / count, 1 / count)
        self._report(0.0)

    def in_batches(
        self, question: Any, compute: Callable[..., Arrays], *arrays: np.ndarray, size: int | None = None
    ) -> Arrays:
        """Joins `compute(*batch)` over batches of even size. `question` tells this work from all other."""
        count = math.ceil(len(arrays[0]) / (size or self.batch_size))
        # Work that was done without ramps, or on the padding, is another question's answer.
        asked = (
            repr(question)
            + "ramps" * self.classifier.has_ramps
            + "padded" * (self.threat.padding is not None)
        )
        answers = []
        for batch in zip(*(np.array_split(values, count) for values in arrays), strict=True):
            if self.journal:
                answers.append(self.journal.recall([asked, *batch], lambda: compute(*batch)))  # noqa: B023
            else:
                answers.append(compute(*batch))
            self._report(len(answers) / count)
        return tuple(np.concatenate(parts) for parts in zip(*answers, strict=True))

    def logits(self, x: np.ndarray) -> np.ndarray:
        return self.in_batches("logits", lambda batch: (self.graphs.logits(batch),), x)[0]

    def attack(
        self,
        attack: Attack,
        x: np.ndarray,
        labels: np.ndarray,
        *,
        threat: Threat | None = None,
        stop_early: bool = True,
        transfer: bool = False,
        ramps: bool = True,
        stream_number: int = 0,
        keep_inputs: bool = True,
    ) -> Attacked:
        """Runs an attack, on the source model if `transfer`, and trusts nothing that it returns.

        This is the one place that holds candidates to the budget and the bounds, and asks the model again.
        """
        threat = threat or self.threat
        graphs = self.source if transfer and self.source else self.graphs
        if attack.uses_gradients and not graphs.classifier.has_gradients:
            raise ValueError(
                f"{type(attack).__name__} needs gradients, and this model gives none. Use a black-box "
                "attack, or export the model with `gradients=True`."
            )
        norm, padding = threat.norm, threat.padding
        logits_of = functools.partial(graphs.forward, ramps=ramps and attack.uses_gradients)
        samples = 1 if transfer else self.gradient_samples
        # A first mistake may be a random model's bad luck, and seldom carries over to another model.
        stop_early = stop_early and samples == 1 and not (self.is_random or transfer)

        def perturb(x: tf.Tensor, labels: tf.Tensor, seed: tf.Tensor, *limits: tf.Tensor) -> tf.Tensor:
            epsilon, lower, upper = limits
            ball = Ball(x, norm, epsilon, lower, upper, padding, exact=True)
            return attack.perturb(
                Task(logits_of, ball, labels, seed, stop_early=stop_early, gradient_samples=samples)
            )

        mode: tuple[Any, ...] = (
            attack.describe() + fingerprint.of_own_code([attack]),
            norm,
            stop_early,
            samples,
        )
        mode += () if ramps else ("own gradient",)
        # A user's attack may depend on more than its settings, so its graph lasts for this job only.
        owner = None if type(attack).__module__.startswith("swat_tf.") else (id(attack), self._token)
        # The attack must keep to the budget to the last bit. Behind rounding, a mistake that it finds just
        # outside is gone once the point is moved in, and the example would count as robust.
        epsilon, *bounds = threat.arrays()
        epsilon = np.where(
            epsilon > np.asarray(threat.epsilon), np.nextafter(epsilon, np.float32(0)), epsilon
        )
        shared = (np.array([self.seed, stream_number], "int32"), epsilon, *bounds)

        def compute(x: np.ndarray, labels: np.ndarray) -> Arrays:
            candidates = graphs.run((mode, owner), perturb, (x, labels), *shared)
            if candidates.shape != x.shape or not np.isfinite(candidates).all():
                raise ValueError(f"{type(attack).__name__} must return one finite input for each example.")
            candidates = threat.confine(x, candidates)
            return candidates if keep_inputs else candidates[:, :0], self.graphs.logits(candidates)

        question = (mode, threat, stream_number, transfer, keep_inputs)
        return Attacked(*self.in_batches(question, compute, x, labels))

    def facts(self, warnings: Sequence[ResultWarning] = (), notes: Sequence[str] = ()) -> dict[str, Any]:
        """What every result states about the work, with the measurement's own warnings and notes."""
        return {
            "warnings": [*self.warnings, *warnings],
            "notes": [*notes, *self.notes],
            "threat": self.threat,
            "class_names": self.class_names,
            "seed": self.seed,
            "queries": self.classifier.queries,
            "version": self.classifier.version,
        }

    def _report(self, fraction: float) -> None:
        if self.progress:
            label, start, width = self._phase
            self.progress(self._done + int(self._chunk_size * (start + width * fraction)), self.total, label)
