"""Signs that a model defeats the attacks without being robust (Athalye et al. 2018).

Each check is a function from evidence to a warning or None. docs/warnings.md says what to do about each.
"""

import dataclasses

from swat_tf.results import ResultWarning


@dataclasses.dataclass
class Evidence:
    """Counts of examples, added up over an evaluation. None means that the attack didn't run.

    Attributes:
        blind: Correctly classified, with a gradient of zero.
        blind_and_robust: Those of them that no attack broke.
        broken_without_gradients: Broken by a black-box or transfer attack, where white-box attacks failed.
        after_one_step: Left by FGSM on its own.
        after_many_steps: Left by the first multi-step white-box attack on its own.
        unbounded_tried: Robust examples that were attacked again with no real limit.
        unbounded_left: Those of them that stayed correct.
    """

    has_gradients: bool = True
    is_random: bool = False
    examples: int = 0
    correct: int = 0
    robust: int = 0
    blind: int = 0
    blind_and_robust: int = 0
    broken_without_gradients: int = 0
    after_one_step: int | None = None
    after_many_steps: int | None = None
    unbounded_tried: int = 0
    unbounded_left: int = 0

    def exceeds(self, count: int, share: float) -> bool:
        """Whether `count` is more than that share of the examples, and too many to be one or two oddities."""
        return count > max(share * self.examples, 2)

    def percent(self, count: int) -> str:
        return f"{count / self.examples:.1%}"


def no_gradients(evidence: Evidence) -> ResultWarning | None:
    if evidence.has_gradients:
        return None
    return ResultWarning(
        "no-gradients",
        "The model gives no gradients, so only black-box and transfer attacks ran. True robust accuracy may "
        "be much lower. Evaluate a differentiable form of the model (serve an export made with "
        "`gradients=True`), or pass its float original as `transfer_from`.",
    )


def zero_gradients(evidence: Evidence) -> ResultWarning | None:
    common = evidence.blind > 0.05 * evidence.correct or evidence.blind_and_robust > 0.01 * evidence.examples
    if not (evidence.has_gradients and common):
        return None
    return ResultWarning(
        "zero-gradients",
        f"The gradient is zero on {evidence.blind} of {evidence.correct} correctly classified examples, so "
        "white-box attacks are blind there, and the model may be much less robust than it seems. Look for "
        "a saturated activation or a dead layer.",
    )


def black_box_beats_white_box(evidence: Evidence) -> ResultWarning | None:
    count = evidence.broken_without_gradients
    if count <= max(0.002 * evidence.examples, 1):  # The reference AutoAttack warns at the same share.
        return None
    return ResultWarning(
        "black-box-beats-white-box",
        f"Attacks without the model's gradients broke {evidence.percent(count)} of the examples that every "
        "white-box attack had left. The gradients mislead, so a tailored attack would probably find more.",
    )


def one_step_beats_many(evidence: Evidence) -> ResultWarning | None:
    one, many = evidence.after_one_step, evidence.after_many_steps
    if one is None or many is None or not evidence.exceeds(many - one, 0.01):
        return None
    return ResultWarning(
        "one-step-beats-many",
        f"FGSM leaves {evidence.percent(one)}, and a multi-step attack {evidence.percent(many)}. More steps "
        "should never do worse: the gradients are noisy or misleading, or the attack's steps are too short.",
    )


def fgsm_gap(evidence: Evidence) -> ResultWarning | None:
    one = evidence.after_one_step
    if one is None or not evidence.exceeds(one - evidence.robust, 0.15):
        return None
    return ResultWarning(
        "fgsm-gap",
        f"Accuracy under FGSM is {evidence.percent(one)}, but robust accuracy is "
        f"{evidence.percent(evidence.robust)}. Don't quote the FGSM figure. After adversarial training, this "
        "means that the model learned to defeat one-step attacks: train with more steps.",
    )


def unbounded_accuracy(evidence: Evidence) -> ResultWarning | None:
    if evidence.unbounded_left <= max(0.1 * evidence.unbounded_tried, 1):
        return None
    return ResultWarning(
        "unbounded-accuracy",
        f"{evidence.unbounded_left} of {evidence.unbounded_tried} robust examples stayed correct when the "
        "attack could change them at will. The gradients are useless, or the model predicts one class.",
    )


def random_outputs(evidence: Evidence) -> ResultWarning | None:
    if not evidence.is_random:
        return None
    return ResultWarning(
        "random-outputs",
        "The model gave different scores for the same inputs, so these figures are for one try at each "
        "example, and an attacker who can try again does better. If that isn't intended, look for dropout "
        "or augmentation left in training mode.",
    )


CHECKS = (
    no_gradients,
    zero_gradients,
    black_box_beats_white_box,
    one_step_beats_many,
    fgsm_gap,
    unbounded_accuracy,
    random_outputs,
)


def warnings(evidence: Evidence) -> list[ResultWarning]:
    return [warning for check in CHECKS if (warning := check(evidence))]


def gradients_are_usable(evidence: Evidence) -> bool:
    return not (no_gradients(evidence) or zero_gradients(evidence))
