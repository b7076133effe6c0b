"""Which examples training left out of a source that has no test part, by a rule that the export records.

An example's side depends on its own inputs alone. So rows may be added, dropped, relabelled or reordered, and
no training example is ever scored.
"""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from swat_tf.core.threat import Threat
from swat_tf.data import stream
from swat_tf.data.containers import Split
from swat_tf.data.sampling import hold_out
from swat_tf.storage import fingerprint
from swat_tf.storage.exports import Metadata

type Rule = dict[str, Any]

FRACTION = 0.2
_MARKS = 64
_IF_NEW = "If the model has seen none of these examples, say so with `unseen`."


def rule_for(examples: Split) -> Rule:
    """By content, unless there are so few different examples that a side would lack classes."""
    x, y = examples
    places, marks = _digests(x)
    held, classes = places < FRACTION * 2**64, len(np.unique(y))
    if len(np.unique(y[~held])) < classes or len(np.unique(y[held])) < min(classes, 2):
        return by_position(examples)
    rule = {"rule": "sha256", "fraction": FRACTION, "example_shape": list(x.shape[1:])}
    # Images that are cropped or resized in another way fall on other sides. A few marks show when they are.
    return rule | ({"marks": np.unique(marks[held])[:_MARKS].tolist()} if x.ndim == 4 else {})


def by_position(examples: Split) -> Rule:
    """A stratified sample. This rule holds only for exactly these examples, in this order."""
    return {"fraction": FRACTION, "of": fingerprint.of_arrays(examples)}


def divide(examples: Split, rule: Rule) -> tuple[Split, Split]:
    """The examples to train on, and those to test on."""
    if "rule" not in rule:
        return hold_out(examples, rule["fraction"])
    x, y = examples
    held = is_held_out(x, rule["fraction"])
    return (x[~held], y[~held]), (x[held], y[held])


def is_held_out(x: np.ndarray, fraction: float) -> np.ndarray:
    return _digests(x)[0] < fraction * 2**64


def _digests(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers for each example: one that decides its side, and a shorter one to know it by."""

    def digest(row: np.ndarray) -> bytes:
        # To eight bits, so that the last digits that a file was saved or an image scaled with don't count.
        mantissas, exponents = np.frexp(row.astype("float32"))
        # The odd offset keeps round numbers off the edge between two values. Adding zero removes -0.
        coarse = np.ldexp(np.floor(mantissas * 256 + 0.4321), exponents) + 0.0
        return hashlib.sha256(coarse.astype("<f4").tobytes()).digest()

    digests = np.frombuffer(b"".join(map(digest, x)), ">u8").reshape(-1, 4)
    return digests[:, 0], digests[:, 1] >> 16


@dataclasses.dataclass
class Selection:
    """The examples to score, and what a result must say of them once they have been read."""

    chunks: Iterator[stream.Examples]
    notes: Sequence[str] = ()
    doubt: str = ""


def select(
    chunks: Iterator[stream.Examples], source: stream.Source, record: Metadata, threat: Threat
) -> Selection:
    """Leaves out every example that the model may have been trained on, or warns that it can't."""
    rule = record.details.get("held_out")
    if not rule:
        return Selection(chunks)
    note = "The model was trained on part of a source, so only the examples on its held-out side were used."
    if "rule" in rule:
        # Images are scaled to the bounds as they are read.
        rescaled = len(source.example_shape) == 3 and threat.bounds != record.threat_at(0.0).bounds
        if rule["example_shape"] == list(source.example_shape) and not rescaled:
            selection = Selection(chunks, [f"{note} {_IF_NEW}"])
            if "marks" in rule:
                selection.doubt = _flattering(
                    "These images are new, or are not cropped and resized as in training"
                )
            selection.chunks = _held_out(chunks, rule, selection)
            return selection
        cause = "The examples have another shape or range than in training"
    else:
        cause = "This export knows its held-out examples only in exactly the data that it was trained on"
        if source.in_memory:
            (whole,) = chunks
            chunks = iter([whole])
            if rule == by_position((whole.x, whole.labels)):
                _, (x, labels) = divide((whole.x, whole.labels), rule)
                return Selection(iter([stream.Examples(x, labels, np.arange(len(x)))]), [note])
    return Selection(chunks, doubt=_flattering(cause))


def _flattering(cause: str) -> str:
    return f"{cause}, so these may include training examples, which would flatter it. {_IF_NEW}"


def _held_out(
    chunks: Iterator[stream.Examples], rule: Rule, selection: Selection
) -> Iterator[stream.Examples]:
    count = 0
    for chunk in chunks:
        places, marks = _digests(chunk.x)
        if np.isin(marks, np.array(rule.get("marks", []), "uint64")).any():
            selection.doubt = ""
        kept = chunk.rows(places < rule["fraction"] * 2**64)
        count += len(kept.x)
        if len(kept.x):
            yield kept
    if not count:
        raise ValueError(f"The model may have been trained on every one of these examples. {_IF_NEW}")
