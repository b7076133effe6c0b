"""One model and one stream of examples: what evaluation, curves, distortion and certification start from."""

import contextlib
import copy
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf import classifiers
from swat_tf.classifiers.traces import Graphs, graphs_for
from swat_tf.core import seeds
from swat_tf.core.ball import Ball
from swat_tf.core.checks import whole_number
from swat_tf.core.task import Task
from swat_tf.core.threat import Threat
from swat_tf.data import held_out, stream
from swat_tf.data.examples import as_labels
from swat_tf.results import ResultWarning
from swat_tf.storage import atomic, fingerprint, workspace
from swat_tf.storage.exports import RECORDED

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


@contextlib.contextmanager
def open_job(
    kind: str,
    model: Any,
    x: Any,
    y: Any,
    epsilon: Any,
    norm: str | None,
    bounds: Any,
    settings: dict[str, Any],
    *,
    batch_size: int | None = None,
    max_examples: int | None = None,
    seed: int | None = 0,
    class_names: Sequence[str] | None = None,
    directory: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    transfer_from: Any = None,
    unseen: bool = False,
    **options: Any,
) -> Iterator[Job]:
    """Opens the model, and refuses bad input before any long work. `settings` must match to resume."""
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    max_examples = None if max_examples is None else whole_number("max_examples", max_examples)
    directory = None if directory is None else workspace.as_folder(directory)
    classifier = classifiers.load(model, **options)
    if bounds is RECORDED:
        classifier.check_default_bounds()
    threat = classifier.metadata.threat_at(epsilon, norm, bounds)
    names = classifier.metadata.class_names if class_names is None else tuple(map(str, class_names))
    threat.check_columns(x)
    source = stream.Source(x, y, classifier.input_shape, max_examples)
    shape = source.example_shape

    def checked(chunk: stream.Chunk) -> stream.Chunk:
        threat.check_inputs(chunk.x)
        if classifier.takes_float64:
            threat.check_resolution(chunk.x)
        _, lower, upper = threat.arrays()
        inside = np.all(chunk.x.min(axis=0) >= lower) and np.all(chunk.x.max(axis=0) <= upper)
        return chunk if inside else chunk._replace(x=np.clip(chunk.x, lower, upper))

    with classifier.errors():
        classifier.prepare(shape)
        classes = classifier.num_classes
        if names is not None and len(names) != classes:
            raise ValueError(f"There are {len(names)} class names, but the model has {classes} classes.")
        surrogate = None if transfer_from is None else _open_source(transfer_from, shape, classifier)
        read = source.read(lambda y, count: as_labels(y, count, classes, names))
        selection = (
            held_out.Selection(read) if unseen else held_out.select(read, source, classifier.metadata, threat)
        )
        examples: Any = map(checked, selection.chunks)
        examples = list(examples) if source.in_memory else examples
        graphs = graphs_for(model, classifier, shape, options)
        chosen: dict[str, Any] = {"seed": seeds.resolve(seed)}
        if directory is not None:
            identity = {
                "model": classifier.fingerprint(),
                "transfer_from": surrogate and surrogate.classifier.fingerprint(),
                "outputs": {name: options.get(name) for name in ("signature", "output", "probabilities")},
                "data": fingerprint.of_arrays(examples[0]) if source.in_memory else "dataset",
                "max_examples": max_examples,
                "seed": seed,
                **threat.to_dict(),
                **settings,
            }
            chosen = _open_folder(directory, kind, identity, chosen, graphs)
        if max_examples is not None:
            chunks = stream.rechunk(examples, shape)
            examples = [stream.stratified_sample(chunks, max_examples, classes, chosen["seed"])]
        yield Job(
            graphs,
            copy.replace(threat, padding=classifier.padding),
            names,
            shape,
            examples,
            total=len(examples[0].x) if isinstance(examples, list) else None,
            batch_size=batch_size or default_batch_size(shape),
            seed=chosen["seed"],
            journal=None if directory is None else Journal(directory),
            progress=progress,
            source=surrogate,
            notes=selection.notes,
            warnings=selection.warnings,
        )


def _open_folder(
    directory: str | os.PathLike[str],
    kind: str,
    identity: dict[str, Any],
    chosen: dict[str, Any],
    graphs: Graphs,
) -> dict[str, Any]:
    """Also compares a Keras model's answers, as it may use variables that it doesn't list as weights."""
    if not hasattr(graphs.classifier.model, "get_weights"):
        return workspace.open_folder(directory, kind, identity, chosen)
    answers = graphs.answers()
    chosen = workspace.open_folder(directory, kind, identity, {**chosen, "answers": answers.tolist()})
    is_random = not np.array_equal(answers, graphs.answers(), equal_nan=True)
    stored = np.array(chosen["answers"], "float32")
    if not is_random and not np.allclose(answers, stored, rtol=1e-4, atol=1e-4, equal_nan=True):
        raise ValueError(f"{directory} holds another {kind}: it differs in model. Give a new folder.")
    return chosen


def default_batch_size(example_shape: tuple[int, ...]) -> int:
    """Large enough to hide the cost of calling each operation, and small enough for a CPU's cache."""
    return int(np.clip(2**18 // math.prod(example_shape), 16, 1024))


def _open_source(model: Any, shape: tuple[int, ...], target: classifiers.Classifier) -> Graphs:
    source = classifiers.load(model)
    source.prepare(shape)
    names = {each.metadata.class_names for each in (source, target)} - {None}
    if source.num_classes != target.num_classes or len(names) > 1:
        raise ValueError("`transfer_from` must have the same classes as the model, in the same order.")
    if not source.has_gradients:
        raise ValueError("`transfer_from` must be a model that gives gradients.")
    return Graphs(source, shape)


type Arrays = tuple[np.ndarray, ...]


class Journal:
    """Answers are filed under a digest of the question, so none can be mistaken for another's."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder)

    def check_chunk(self, arrays: Sequence[np.ndarray], first_index: int) -> None:
        """Refuses a dataset that gives other examples than it did in the first run."""
        path, digest = self._folder / "data" / str(first_index), fingerprint.of_arrays(arrays).encode()
        if not path.exists():
            atomic.write_bytes(path, digest)
        elif path.read_bytes() != digest:
            raise ValueError(
                f"{self._folder} holds work on other data. Use the same examples in the same order "
                "(without shuffling) to go on with it, or give a new folder."
            )

    def recall(self, question: Sequence[Any], compute: Callable[[], Arrays]) -> Arrays:
        path = self._folder / "batches" / f"{fingerprint.of_arrays(question)}.npz"
        if path.exists():
            with np.load(path, allow_pickle=False) as stored:
                return tuple(stored.values())
        answer = compute()
        with atomic.replacing(path) as scratch:
            np.savez(scratch, *answer)
        return answer


class Columns:
    """Named arrays that grow together, one row per example."""

    def __init__(self) -> None:
        self._parts: list[dict[str, np.ndarray]] = []
        self._rows = 0

    def __len__(self) -> int:
        return self._rows

    def add(self, **columns: np.ndarray) -> None:
        self._parts.append(columns)
        self._rows += len(next(iter(columns.values())))

    def joined(self) -> dict[str, Any]:
        return {name: np.concatenate([part[name] for part in self._parts]) for name in self._parts[0]}
