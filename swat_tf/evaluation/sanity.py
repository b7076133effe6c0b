"""Signs that a figure is not about the model, or the data, that the user has in mind."""

import numpy as np

from swat_tf.core.goal import Goal
from swat_tf.results import ResultWarning
from swat_tf.results.trust import Tally

# Near chance is within this share of the way from chance to a perfect score.
_NEAR = 0.1
_FEWEST_EXAMPLES = 10


def near_chance(correct: np.ndarray, labels: np.ndarray, num_classes: int) -> list[ResultWarning]:
    """By the mean over the classes, since a model that is fed wrongly tends to give one answer."""
    tally, chance = Tally.of(correct, labels), 1 / num_classes
    if len(labels) < _FEWEST_EXAMPLES or tally.balanced > chance + _NEAR * (1 - chance):
        return []
    message = (
        f"Clean accuracy is {tally.balanced:.1%} as a mean over the classes, which is near chance. If the "
        "model is trained, it is probably fed wrongly: check the range of its inputs (`bounds`), the "
        "`preprocessing` that it expects, and the order of its classes (`class_names`)."
    )
    return [ResultWarning("near-chance", message)]


def check_attacked(goal: Goal, labels: np.ndarray) -> None:
    if not goal.is_attacked(labels).any():
        raise ValueError(
            f"All {len(labels):,} examples are of the `target` class, so none was attacked. Give examples of "
            "the classes to protect, or raise `max_examples`."
        )


def missing_classes(attacked: np.ndarray, everything: np.ndarray) -> list[ResultWarning]:
    if not (count := len(np.setdiff1d(everything, attacked))):
        return []
    message = (
        f"The time ran out before any example of {count:,} of the data's classes was attacked, so the "
        "figures say nothing of those. Give it more time."
    )
    return [ResultWarning("missing-classes", message)]
