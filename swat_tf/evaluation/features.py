"""Which of a threat's named features the attacks relied on."""

import numpy as np

from swat_tf.data import binding
from swat_tf.data.stream import Examples
from swat_tf.session import Session


def needed(session: Session, clean: Examples, mistakes: np.ndarray) -> dict[str, int]:
    """For each name, how many of these mistakes are gone once that feature alone is put back.

    An attack moves every feature that it may, so counting the changed ones would say nothing.
    """
    layout = session.data.packing.layout
    groups = binding.groups(session.stated, layout) if layout else {}
    counts = dict.fromkeys(groups, 0)
    for name, positions in groups.items() if len(mistakes) else ():
        undone = mistakes.reshape(len(mistakes), -1).copy()
        undone[:, positions] = clean.x.reshape(len(mistakes), -1)[:, positions]
        logits = session.logits(undone.reshape(mistakes.shape))
        counts[name] = int(session.withstands(logits, clean.labels).sum())
    return counts
