"""The one engine behind accuracy, curves, distortion and certificates.

A session holds one model and one stream of examples. It cuts work into batches, holds every attack to its
budget, asks the model again, reports progress, and keeps each finished batch so that the work can resume.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import tensorflow as tf

from swat_tf import classifiers
from swat_tf.classifiers.traces import Graphs, View, graphs_for
from swat_tf.core import devices, objectives, reach, seeds
from swat_tf.core.checks import whole_number
from swat_tf.core.goal import Goal
from swat_tf.core.pacing import Pace
from swat_tf.core.progress import Lines, Progress
from swat_tf.core.task import Task
from swat_tf.core.threat import Threat
from swat_tf.data import coverage, held_out, sequences, stream
from swat_tf.data.packing import Packing
from swat_tf.data.sampling import random_order
from swat_tf.data.stream import Examples
from swat_tf.results import ResultWarning
from swat_tf.storage import fingerprint
from swat_tf.storage.atomic import Location
from swat_tf.storage.exports import RECORDED
from swat_tf.storage.workspace import Arrays, Workspace


class Options(NamedTuple):
    """What every measurement takes. `evaluate` describes each."""

    norm: str | None
    bounds: Any
    batch_size: int | None
    max_examples: int | None
    seed: int | None
    class_names: Sequence[str] | None
    directory: Location | None
    progress: Progress | None
    unseen: bool
    loading: classifiers.LoadOptions
    target: Any = None
    threshold: Any = RECORDED


class Perturbs(Protocol):
    """What a session needs of an attack."""

    uses_gradients: bool
    open_settings: tuple[str, ...]

    def describe(self) -> str: ...

    def obeying_rules(self, task: Task) -> tf.Tensor: ...


class Attacked(NamedTuple):
    """Inputs that are known to be within the threat, the model's answers there, and how far they moved.

    `x` has no columns unless it was kept. `distances` has the L1, L2 and L-infinity length of each move.
    """

    x: np.ndarray
    logits: np.ndarray
    distances: np.ndarray


class Session(contextlib.ExitStack):
    """Opens the model, and refuses bad input before any long work. Use it in a `with` block.

    Args:
        kind, settings: With the model, the data and the threat, what a folder must match to be resumed.
        pace: With a time budget, the examples come in a random order, and stop when the time is up.

    Attributes:
        stated: The threat as the user gave it, which results record.
        threat: The same, over the rows that attacks work on.
        first: The first chunk of examples, for trying the model before the work begins.
        source: The graphs of the model that `transfer_from` names.
        labels: Of all the examples that there are to measure. None for a dataset that is still being read.
        is_cut_short: Set it when the work stops early without an error, so that the folder keeps all of it.
    """

    def __init__(
        self,
        kind: str,
        model: Any,
        x: Any,
        y: Any,
        epsilon: Any,
        settings: dict[str, Any],
        options: Options,
        transfer_from: Any = None,
        pace: Pace | None = None,
    ) -> None:
        super().__init__()
        batch_size = whole_number("batch_size", options.batch_size, or_none=True)
        most = whole_number("max_examples", options.max_examples, or_none=True)
        self._workspace = None if options.directory is None else Workspace.at(options.directory)
        classifier = classifiers.load(model, **options.loading)
        twin = None if transfer_from is None else classifiers.load(transfer_from)
        if twin:
            classifier.take_record_of(twin)
        wanted = {"target": options.target, "threshold": options.threshold}
        threat = classifier.threat_at(epsilon, options.norm, options.bounds, **wanted)
        names = classifier.metadata.class_names if options.class_names is None else options.class_names
        self.class_names = None if names is None else tuple(map(str, names))
        # A function doesn't say what it takes, and must take what its twin does.
        follows_twin = twin and not classifier.inputs and twin.packing.has_several_inputs
        packing = twin.packing if twin and follows_twin else classifier.packing
        self.data = source = stream.Source(x, y, threat, classifier.input_shape, most, packing)
        coverage.check_order(x, source.packing, threat, options.bounds is not RECORDED)
        self._coverage = coverage.remarks(threat, source.packing, classifier.metadata.details)
        self._table = x if isinstance(x, pd.DataFrame) else None
        if pace and (self._workspace or not (source.in_memory or most)):
            raise ValueError(
                "`time_budget` draws its own sample, so it can't resume in a `directory`, and needs "
                "`max_examples` with a dataset."
            )
        self.example_shape = shape = source.example_shape
        self.batch_size = batch_size or default_batch_size(
            shape, devices.has_gpu() and classifier.is_in_tensorflow
        )
        self.seed, self.is_cut_short = seeds.resolve(options.seed), False
        self._progress, self._token = options.progress or Lines(), object()
        self._pace, self._done, self._shown, self._phase = pace, 0, 0.0, ("checking the model", 0.0, 0.0)

        with contextlib.ExitStack() as stack:
            stack.enter_context(classifier.errors())
            stack.enter_context(devices.full_float32())
            # A folder knows a function by its answers, so it must be asked what it was asked then.
            is_real = not self._workspace or self._workspace.default("tries_real_examples", True)
            classifier.prepare(
                shape, source.packing if is_real else copy.replace(source.packing, samples=None)
            )
            classes = classifier.num_classes
            if names is not None and len(names) != classes:
                raise ValueError(f"There are {len(names)} class names, but the model has {classes} classes.")
            self.goal, padding = Goal.of(threat, self.class_names, classes), classifier.padding
            if threat.threshold is not None:
                classifier.check_threshold()
            if source.sequences:
                padding = source.filler = _filler(source.sequences, classifier)
            is_unsaid = classifier.jit_compile is None and devices.has_gpu()
            view = View(
                shape, self.goal.shift, source.filler, None if is_unsaid else bool(classifier.jit_compile)
            )
            self.source = _open_source(twin, view, source.packing, classifier) if twin else None
            self.graphs = graphs_for(model, classifier, view, options.loading)
            for graphs in filter(None, (self.graphs, self.source)):
                graphs.try_xla()
            self.threat = copy.replace(source.threat, padding=padding)
            target: Any = self.goal.target
            target = self.class_names[target] if self.class_names and target is not None else target
            self.stated = copy.replace(threat, padding=classifier.padding, target=target)
            read = source.read(classes, self.class_names)
            self._selection = (
                held_out.Selection(read)
                if options.unseen
                else held_out.select(read, source, classifier.metadata, threat)
            )
            parts: Any = map(self._fitted, self._selection.chunks)
            parts = list(parts) if source.in_memory else parts
            if self._workspace:
                identity = {
                    "model": classifier.fingerprint(),
                    "transfer_from": self.source and self.source.classifier.fingerprint(),
                    "outputs": {
                        name: options.loading.get(name) for name in ("signature", "output", "probabilities")
                    },
                    "data": fingerprint.of_arrays(parts[0]) if source.in_memory else "dataset",
                    "max_examples": most,
                    "seed": options.seed,
                    **source.packing.identity,
                }
                stack.enter_context(
                    self._resumed(self._workspace, kind, identity | threat.to_dict() | settings)
                )
            if most is not None:
                parts = [stream.stratified_sample(stream.rechunk(parts, shape), most, classes, self.seed)]
            if pace:
                parts = [parts[0].rows(random_order(parts[0].labels, self.seed))]
            self.labels = parts[0].labels if isinstance(parts, list) else None
            self._chunks = map(
                self._same_as_before, map(Examples.read, stream.rechunk(parts, shape)), itertools.count()
            )
            self.first: Examples = next(self._chunks)
            self._chunk_size = len(self.first.x)
            classifier.check_predictions(self.first.x)
            self.push(stack.pop_all())

    @property
    def classifier(self) -> classifiers.Classifier:
        return self.graphs.classifier

    @property
    def has_gradients(self) -> bool:
        """Its own, or a twin's."""
        return self.graphs.guide.classifier.has_gradients

    def chunks(self) -> Iterator[Examples]:
        """The examples, in chunks that bound memory. It can be read once."""
        for rest in itertools.chain([self.first], self._chunks):
            while len(rest.x):
                size = self._pace.next_size(self._done) if self._pace else len(rest.x)
                if not size:
                    return
                chunk, rest = rest.rows(slice(size)), rest.rows(slice(size, None))
                self._chunk_size = len(chunk.x)
                self.begin("clean examples", 0, 0)
                yield chunk
                self._done, self._chunk_size = self._done + len(chunk.x), 0
                self._report(1.0)

    def begin(self, label: str, start: float = 0.0, share: float = 1.0) -> None:
        """Names the work that follows: this `share` of all that a chunk goes through, from `start` on."""
        self._phase = (label, start, share)
        self._report(0.0)

    def in_batches(
        self,
        question: Any,
        compute: Callable[..., Arrays],
        *arrays: np.ndarray,
        size: int | None = None,
        holds_inputs: bool = False,
    ) -> Arrays:
        """Joins `compute(*batch)` over batches of even size. `question` tells this work from all other.

        If the first array of an answer `holds_inputs`, a folder keeps it only until the work has finished.
        When the device runs out of memory, `batch_size` is halved and the batch is tried again.
        """
        answers, question, done, total = [], self._workspace and repr(question), 0, len(arrays[0])
        while done < total:
            count = math.ceil((total - done) / math.ceil((total - done) / (size or self.batch_size)))
            batch = [values[done : done + count] for values in arrays]
            try:
                answers.append(
                    self._answer([question, *batch], functools.partial(compute, *batch), holds_inputs)
                )
            except tf.errors.ResourceExhaustedError:
                if self.batch_size == 1:
                    raise
                self.batch_size //= 2
                continue
            done += count
            self._report(done / total)
        return tuple(np.concatenate(parts) for parts in zip(*answers, strict=True))

    def _answer(self, question: list[Any], compute: Callable[[], Arrays], holds_inputs: bool) -> Arrays:
        if self._workspace is None:
            return compute()
        question = [fingerprint.of_attacks(), *question]
        if not holds_inputs:
            return self._workspace.recall(question, compute)
        inputs, *figures = self._workspace.recall(question, compute, holds_inputs=True)
        # The figures outlast the inputs.
        self._workspace.recall(question, lambda: (inputs[:, :0], *figures))
        return inputs, *figures

    def logits(self, x: np.ndarray, attempt: int = 0) -> np.ndarray:
        """A folder keeps one answer for each `attempt`."""
        return self.in_batches(("logits", attempt), lambda batch: (self.graphs.logits(batch),), x)[0]

    def withstands(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Whether each answer denies the attacker's goal."""
        return np.asarray(objectives.is_correct(*self.goal.contest(tf.constant(logits), tf.constant(labels))))

    def restore(self, x: np.ndarray, indices: np.ndarray) -> Any:
        """Rows as the examples at these positions came, unless one array is all that the call deals in."""
        if own := self.data.sequences:
            return [row[: len(own[index])] for row, index in zip(x, indices, strict=True)]
        packing = self.data.packing
        if not (self.stated.is_named or packing.split):
            return x
        return packing.restore(x) if self._table is None else packing.changed(self._table.iloc[indices], x)

    def refuse_packed(self, because: str) -> None:
        """For a measurement that can't hold some features fixed."""
        if self.data.packing.split or self.data.sequences:
            raise ValueError(
                f"Several inputs, or sequences of several lengths, can't be used here: {because}"
            )

    def attack(
        self,
        attack: Perturbs,
        examples: Examples,
        threat: Threat,
        *,
        keep_inputs: bool,
        epsilons: np.ndarray | None = None,
        stop_early: bool = True,
        gradient_samples: int = 1,
        transfer: bool = False,
        ramps: bool = True,
        stream_number: int = 0,
    ) -> Attacked:
        """Runs an attack, on the source model if `transfer`, and trusts nothing that it returns.

        This is the one place that holds candidates to the budget and the bounds, and asks the model again.
        `epsilons` gives each example its own budget in place of the threat's, and has the inputs' rank.
        """
        graphs = self.source if transfer and self.source else self.graphs
        if attack.uses_gradients and not graphs.guide.classifier.has_gradients:
            raise ValueError(
                f"{type(attack).__name__} needs gradients, and this model gives none. Use a black-box "
                "attack, or export the model with `gradients=True`."
            )
        logits_of = functools.partial(graphs.forward, ramps=ramps and attack.uses_gradients)

        own_code = fingerprint.of_own_code([attack])
        names = () if own_code else attack.open_settings

        def perturb(x: tf.Tensor, labels: tf.Tensor, *given: tf.Tensor) -> tf.Tensor:
            *limits, numbers = given
            ball, (size, *settings) = reach.ball_around(x, threat, limits), tf.unstack(numbers[2:])
            task = self.goal.task(Task(logits_of, ball, labels, numbers[:2], batch_size=size))
            task = copy.replace(task, clear_lead=graphs.clear_lead)
            task = copy.replace(task, stop_early=stop_early, gradient_samples=gradient_samples)
            return _with_settings(attack, names, settings).obeying_rules(task)

        template = _with_settings(attack, names, [None] * len(names))
        mode: tuple[Any, ...] = (
            template.describe() + own_code,
            threat.norm,
            stop_early,
            gradient_samples,
            ramps,
        )
        mode += (self.goal.target, threat.rules and threat.rules.digest)
        # A user's attack may depend on more than its settings, so its graph lasts for this session only.
        owner = (id(attack), self._token) if own_code else None
        values = [getattr(attack, name) for name in names]

        def compute(x: np.ndarray, labels: np.ndarray, *epsilon: np.ndarray) -> Arrays:
            numbers = np.array([self.seed, stream_number, self.batch_size, *values], "int32")
            own = copy.replace(threat, epsilon=epsilon[0]) if epsilon else threat
            given, batched = (x, labels, *own.exact_arrays(), numbers), 2 + len(epsilon)
            candidates = graphs.run((mode, owner), perturb, given[:batched], *given[batched:])
            if candidates.shape != x.shape or not np.isfinite(candidates).all():
                raise ValueError(f"{type(attack).__name__} must return one finite input for each example.")
            candidates = reach.confine(own, x, candidates)
            moves = (candidates.astype("float64") - x).reshape(len(x), -1)
            distances = np.stack([np.linalg.norm(moves, order, axis=1) for order in (1, 2, np.inf)], axis=1)
            return (
                candidates if keep_inputs else candidates[:, :0].copy(),
                self.graphs.logits(candidates),
                distances,
            )

        question = (mode, values, threat, stream_number, transfer)
        arrays = (examples.x, examples.labels, *([] if epsilons is None else [epsilons]))
        return Attacked(*self.in_batches(question, compute, *arrays, holds_inputs=keep_inputs))

    def facts(self, warnings: Sequence[ResultWarning] = (), notes: Sequence[str] = ()) -> dict[str, Any]:
        """What every result states about the work, with the measurement's own warnings and notes."""
        own_notes, missing = self._coverage
        doubts = {"training-examples": self._selection.doubt, "missing-categories": missing}
        return {
            "warnings": [*(ResultWarning(code, text) for code, text in doubts.items() if text), *warnings],
            "notes": [*notes, *own_notes, *self._selection.notes],
            "threat": self.stated,
            "class_names": self.class_names,
            "seed": self.seed,
            "queries": self.classifier.queries,
            "version": self.classifier.version,
        }

    def _fitted(self, chunk: Examples) -> Examples:
        """Clips the inputs that rounding has carried just past the bounds."""
        if self.classifier.takes_float64:
            self.threat.check_resolution(chunk.x)
        if self.data.sequences:
            return chunk
        _, lower, upper = self.threat.arrays()
        inside = np.all(chunk.x.min(axis=0) >= lower) and np.all(chunk.x.max(axis=0) <= upper)
        return chunk if inside else chunk._replace(x=np.clip(chunk.x, lower, upper))

    @contextlib.contextmanager
    def _resumed(self, workspace: Workspace, kind: str, identity: dict[str, Any]) -> Iterator[None]:
        workspace.default("seed", self.seed)
        # A Keras model may use variables that it doesn't list as weights, so its answers are compared too.
        if hasattr(self.classifier.model, "get_weights"):
            workspace.check(kind, identity)
            answers = self.graphs.answers()
            stored = np.array(workspace.default("answers_on_examples", answers.tolist()), "float32")
            is_steady = np.array_equal(answers, self.graphs.answers(), equal_nan=True)
            if is_steady and not np.allclose(answers, stored, rtol=1e-4, atol=1e-4, equal_nan=True):
                raise ValueError(
                    f"{workspace.path} holds another {kind}: it differs in model. Give a new folder."
                )
        with workspace.claimed(kind, identity):
            self.seed = workspace.default("seed", self.seed)
            yield
            if not self.is_cut_short:
                workspace.finish()

    def _same_as_before(self, chunk: Examples, number: int) -> Examples:
        """Refuses a dataset that gives other examples than it did in the first run."""
        if self._workspace:
            digest = np.array(fingerprint.of_arrays(chunk))
            if self._workspace.recall(["data", number], lambda: (digest,))[0] != digest:
                raise ValueError(
                    f"{self._workspace.path} holds work on other data. Use the same examples in the same "
                    "order (without shuffling) to go on with it, or give a new folder."
                )
        return chunk

    def _report(self, fraction: float) -> None:
        label, start, share = self._phase
        total = None if self.labels is None else len(self.labels)
        done = self._done + self._chunk_size * (start + share * fraction)
        if self._pace and total:
            done = max(self._done, total * min(self._pace.spent, 1))
        # A part may take several rounds of batches, and progress never falls.
        self._shown = max(self._shown, done)
        self._progress(self._shown, total, label)


@dataclasses.dataclass
class Columns:
    """Named arrays that grow together, chunk by chunk, with one row per example."""

    parts: list[dict[str, np.ndarray]] = dataclasses.field(default_factory=list)
    count: int = 0

    def add(self, **columns: np.ndarray) -> None:
        self.parts.append(columns)
        self.count += len(next(iter(columns.values())))

    def joined(self) -> dict[str, Any]:
        return {name: np.concatenate([part[name] for part in self.parts]) for name in self.parts[0]}


def default_batch_size(example_shape: tuple[int, ...], on_gpu: bool = False) -> int:
    """Large enough to hide the cost of calling each operation, and on a CPU small enough for its cache.

    It is a power of two, which needs no padding.
    """
    values, least = (24, 5) if on_gpu else (19, 3)
    return 2 ** int(np.clip(values - math.log2(math.prod(example_shape)), least, 10))


def _with_settings(attack: Perturbs, names: Sequence[str], values: Sequence[Any]) -> Perturbs:
    if names:
        attack = copy.copy(attack)
        vars(attack).update(zip(names, values, strict=True))
    return attack


def _filler(examples: list[np.ndarray], classifier: classifiers.Classifier) -> float:
    if classifier.input_shape and classifier.input_shape[0] is not None:
        raise ValueError(f"The sequences differ in length, and the model takes {classifier.input_shape}.")
    return sequences.unused_value(examples) if classifier.padding is None else classifier.padding


def _open_source(
    source: classifiers.Classifier, view: View, packing: Packing, target: classifiers.Classifier
) -> Graphs:
    own = source.packing
    takes = list(own.inputs or ()) if own.has_several_inputs else own.columns
    if takes and packing.layout and tuple(takes) != packing.layout.names:
        raise ValueError("`transfer_from` must take the same columns or inputs as the model, in its order.")
    source.prepare(view.example_shape, packing)
    names = {each.metadata.class_names for each in (source, target)} - {None}
    if source.num_classes != target.num_classes or len(names) > 1:
        raise ValueError("`transfer_from` must have the same classes as the model, in the same order.")
    if not source.has_gradients:
        raise ValueError("`transfer_from` must be a model that gives gradients.")
    return Graphs(source, view)
