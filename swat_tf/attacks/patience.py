"""When to give up on a run.

Progress is 0 at the clean example and 1 at a mistake. Most runs against a robust model stall far below 1, and
nearly all of an evaluation's time would go to them. Each table gives the least progress that a run must have
made by a given step. They lie well below the slowest successful runs that we have seen, and
`benchmarks/evaluation_strength.py patience` counts what they lose.
"""

import tensorflow as tf

from swat_tf.attacks import objectives
from swat_tf.attacks.search import State

type Limits = dict[int, float]

APGD: Limits = {3: 0.15, 5: 0.25, 10: 0.3, 25: 0.4, 45: 0.55, 60: 0.7}
SHRINKING: Limits = {4: 0.45, 12: 0.6}
FAB: Limits = {5: 0.25, 10: 0.4, 20: 0.55, 40: 0.75}
SQUARE: Limits = {300: 0.2, 1000: 0.4, 2000: 0.6, 3500: 0.75}


def progress(state: State, logits: tf.Tensor, labels: tf.Tensor, *, targeted: bool = False) -> tf.Tensor:
    """The largest share of the clean margin that the run has closed so far."""
    margin = (objectives.toward(state["target"]) if targeted else objectives.margin)(logits, labels)
    return tf.maximum(state["progress"], 1.0 - tf.math.divide_no_nan(margin, state["clean"]))


def is_behind(
    progress: tf.Tensor, step: tf.Tensor, limits: Limits, *, even_if_still: bool = False
) -> tf.Tensor:
    """Scores that have barely moved may be saturated, and so don't count as behind unless `even_if_still`."""
    behind = progress < tf.reduce_max(tf.where(step >= list(limits), list(limits.values()), 0.0))
    return behind if even_if_still else behind & (progress > 0.02)
