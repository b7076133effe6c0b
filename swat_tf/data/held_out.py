"""Which examples training left out of a source that has no test part, by a rule that the export records.

An example's side depends on its own inputs alone. So rows may be added, dropped, relabelled or reordered, and
no training example is ever scored.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from swat_tf.core.threat import Threat
from swat_tf.data import stream
from swat_tf.data.containers import Split
from swat_tf.data.packing import Packing
from swat_tf.data.sampling import hold_out, take
from swat_tf.storage import fingerprint
from swat_tf.storage.exports import Metadata

type Rule = dict[str, Any]

FRACTION = 0.2
_MARKS = 64
_BLOCK_VALUES = 2**18
_IF_NEW = "If the model has seen none of these examples, say so with `unseen`."


def rule_for(examples: Split) -> tuple[Rule, np.ndarray]:
    """The rule, and which examples it holds out.

    It goes by content, unless there are so few different examples that a side would lack classes.
    """
    x, y = _as_numbers(examples)
    held, marks = _sides(x, FRACTION)
    classes = len(np.unique(y))
    if len(np.unique(y[~held])) < classes or len(np.unique(y[held])) < min(classes, 2):
        return by_position(examples), held
    rule = {"rule": "sha256", "fraction": FRACTION, "example_shape": list(x.shape[1:])}
    # Images that are cropped or resized in another way fall on other sides. A few marks show when they are.
    return rule | ({"marks": np.unique(marks[held])[:_MARKS].tolist()} if x.ndim == 4 else {}), held


def by_position(examples: Split) -> Rule:
    """A stratified sample. This rule holds only for exactly these examples, in this order."""
    return {"fraction": FRACTION, "of": fingerprint.of_arrays(_as_numbers(examples))}


def divide(examples: Split, rule: Rule, held: np.ndarray | None = None) -> tuple[Split, Split]:
    """The examples to train on, and those to test on. `held` saves finding their sides again."""
    if "rule" not in rule:
        return hold_out(examples, rule["fraction"])
    x, y = examples
    held = is_held_out(_as_numbers(examples)[0], rule["fraction"]) if held is None else held
    return (take(x, ~held, len(y)), y[~held]), (take(x, held, len(y)), y[held])


def is_held_out(x: np.ndarray, fraction: float) -> np.ndarray:
    return _sides(x, fraction)[0]


def _as_numbers(examples: Split) -> Split:
    packing = Packing().including(examples[0], Threat(0.0))
    return packing.comparable(packing.pack(examples[0])), examples[1]


def _sides(x: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Whether each example is held out, and a short number to know it by."""

    def digests(block: np.ndarray) -> bytes:
        # To eight bits, so that the last digits that a file was saved or an image scaled with don't count.
        mantissas, exponents = np.frexp(np.asarray(block).astype("float32"))
        # The odd offset keeps round numbers off the edge between two values. Adding zero removes -0.
        coarse = np.ldexp(np.floor(mantissas * 256 + 0.4321), exponents) + 0.0
        return b"".join(hashlib.sha256(row.tobytes()).digest() for row in coarse.astype("<f4"))

    size = max(_BLOCK_VALUES // math.prod(x.shape[1:]), 1)
    joined = b"".join(digests(x[start : start + size]) for start in range(0, len(x), size))
    numbers = np.frombuffer(joined, ">u8").reshape(-1, 4)
    return numbers[:, 0] < fraction * 2**64, numbers[:, 1] >> 16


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
    numbers = source.packing.comparable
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
            selection.chunks = _held_out(chunks, rule, selection, numbers)
            return selection
        cause = "The examples have another shape or range than in training"
    else:
        cause = "This export knows its held-out examples only in exactly the data that it was trained on"
        if source.in_memory:
            (whole,) = chunks
            chunks = iter([whole])
            if rule == by_position((numbers(whole.x), whole.labels)):
                _, (rows, _) = divide((whole.indices, whole.labels), rule)
                return Selection(iter([whole.rows(rows)]), [note])
    return Selection(chunks, doubt=_flattering(cause))


def _flattering(cause: str) -> str:
    return f"{cause}, so these may include training examples, which would flatter it. {_IF_NEW}"


def _held_out(
    chunks: Iterator[stream.Examples], rule: Rule, selection: Selection, numbers: Callable[[Any], Any]
) -> Iterator[stream.Examples]:
    count = 0
    for chunk in chunks:
        held, marks = _sides(numbers(chunk.x), rule["fraction"])
        if np.isin(marks, np.array(rule.get("marks", []), "uint64")).any():
            selection.doubt = ""
        kept = chunk.rows(held)
        count += len(kept.x)
        if len(kept.x):
            yield kept
    if not count:
        raise ValueError(f"The model may have been trained on every one of these examples. {_IF_NEW}")
