"""Turns a caller's model, data and options into a `Job`, new or resumed."""

import contextlib
import copy
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from swat_tf import classifiers, held_out, seeds, stream
from swat_tf.arguments import whole_number
from swat_tf.attacks.graphs import Graphs, graphs_for
from swat_tf.attacks.job import Job, Progress
from swat_tf.attacks.journal import Journal
from swat_tf.examples import as_labels
from swat_tf.formats import fingerprint, resume
from swat_tf.formats.metadata import RECORDED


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
    directory = None if directory is None else resume.as_folder(directory)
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
        return resume.open_folder(directory, kind, identity, chosen)
    answers = graphs.answers()
    chosen = resume.open_folder(directory, kind, identity, {**chosen, "answers": answers.tolist()})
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
