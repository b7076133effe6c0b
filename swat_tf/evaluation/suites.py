"""Which attacks run, in what order, and on which examples."""

import collections
import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from swat_tf.attacks import APGD, FAB, FGSM, Attack, FiniteDifferences, ShrinkingPGD, Square
from swat_tf.attacks.choices import ChoiceSearch, EveryChoice
from swat_tf.core.rules import Rules
from swat_tf.session import Session
from swat_tf.storage import fingerprint

type Attacks = str | Attack | Sequence[Attack]

# How much of its work an attack does, as a rule, if it may give up and if it has a focus.
_PERSISTING_SHARE, _FOCUSED_SHARE = 0.08, 0.3
# Under rules: the most combinations that are all tried, and how many searches start from random ones.
_CHOICE_EFFORT = {"standard": (4096, 16), "quick": (256, 4), "custom": (256, 4)}


@dataclasses.dataclass(frozen=True)
class Focus:
    """Keeps a long attack for the examples that are near a mistake, by the share of their margin closed.

    Attributes:
        near: An example is attacked if the earlier stages have closed this share.
        scout: A short attack, which runs first on every example.
        promising: An example is also attacked if the scout closes this share.
    """

    near: float
    scout: Attack | None = None
    promising: float = 0.5


@dataclasses.dataclass(frozen=True)
class Stage:
    """One attack's place in a plan.

    Attributes:
        takes: `"standing"` is the examples that no earlier stage broke, and `"blind"` those of them that have
            no gradient. `"all"` is every correctly classified example, which gives the attack's own accuracy.
        transfer: Attack the source model, and try the result on the real one.
        ramps: Let the gradient pass straight through rounding and the like.
        focus: Narrows what the stage takes.
    """

    attack: Attack
    takes: Literal["all", "standing", "blind"] = "standing"
    transfer: bool = False
    ramps: bool = True
    name: str = ""
    focus: Focus | None = None

    @property
    def is_white_box(self) -> bool:
        return self.attack.uses_gradients and not self.transfer

    @property
    def passes(self) -> float:
        """About how many gradients an example costs. It serves only to estimate the time left."""
        settings = vars(self.attack)
        most = math.prod(settings.get(name) or 1 for name in ("steps", "restarts", "targets", "queries"))
        most *= (1 if self.attack.uses_gradients else 0.4) * (_FOCUSED_SHARE if self.focus else 1)
        return 1 + most * (_PERSISTING_SHARE if settings.get("give_up") else 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    suite: str
    stages: tuple[Stage, ...]
    notes: tuple[str, ...]
    is_exhaustive: bool = False

    def first_multi_step(self) -> int | None:
        """The position of the white-box attack that the masking checks compare with and repeat."""
        return next((i for i, s in enumerate(self.stages) if s.is_white_box and s.attack.multi_step), None)


def _quick() -> list[Stage]:
    return [
        Stage(FGSM(), "all"),
        Stage(APGD(100, give_up=True), "all"),
        Stage(APGD(60, targets=9, give_up=True)),
        Stage(ShrinkingPGD(30, targets=3, give_up=True)),
    ]


def _standard() -> list[Stage]:
    short = ShrinkingPGD(30, targets=3, give_up=True)
    return [
        Stage(FGSM(), "all"),
        Stage(APGD(100, give_up=True), "all"),
        Stage(APGD(100, targets=9, give_up=True)),
        Stage(ShrinkingPGD(60, targets=9, give_up=True), focus=Focus(0.5, short)),
        Stage(FAB(100, targets=9, give_up=True), focus=Focus(0.4)),
        Stage(Square(5000, give_up=True), focus=Focus(0.8, Square(100), promising=0.4)),
    ]


def _for_random_model(suite: str) -> list[Stage]:
    """Fewer steps, since each averages many passes. FAB and Square would chase lucky draws."""
    steps = {"standard": 40, "quick": 20}[suite]
    return [Stage(FGSM(), "all"), Stage(APGD(steps), "all"), Stage(APGD(steps // 2, targets=3))]


SUITES = {"standard": _standard, "quick": _quick}


def requested(attacks: Attacks) -> Plan:
    """The plan that the user asked for, before the model is known."""
    if isinstance(attacks, str):
        if attacks not in SUITES:
            raise ValueError(
                f"`attacks` must be 'standard', 'quick' or a list of attacks. Received: {attacks!r}."
            )
        return Plan(attacks, tuple(SUITES[attacks]()), ())
    chosen: list[Any] = list(attacks) if isinstance(attacks, Sequence) else [attacks]
    if not chosen or not all(isinstance(attack, Attack) for attack in chosen):
        raise ValueError(
            f"`attacks` must list attacks, such as [swat_tf.attacks.PGD()]. Received: {attacks!r}."
        )
    stages = [Stage(attack, "all") for attack in chosen]
    if any(attack.multi_step for attack in chosen):
        return Plan("custom", tuple(stages), ())
    added = [Stage(stage.attack, "all") for stage in _quick() if isinstance(stage.attack, APGD)]
    note = "Robust accuracy needs a multi-step attack, so apgd-ce and apgd-t were added."
    return Plan("custom", (*stages, *added), (note,))


def exhaustive(plan: Plan, rules: Rules | None) -> Plan | None:
    """In place of a suite, where an attacker has so few inputs to choose from that all can be tried."""
    most = _CHOICE_EFFORT[plan.suite][0]
    if rules is None or plan.suite == "custom" or rules.combinations > most:
        return None
    note = "Every input that the threat allows was tried, so no attack can do better on these examples."
    return Plan(plan.suite, tuple(_named([Stage(EveryChoice(most))])), (*plan.notes, note), True)


def _under_rules(stages: list[Stage], suite: str, rules: Rules, rivals: int) -> list[Stage]:
    """FAB and the shrinking attack work from outside the budget, and Square can't search categories."""
    if suite != "custom":
        stages = [s for s in stages if not isinstance(s.attack, FAB | ShrinkingPGD | Square)]
    if not rules.choices:
        return stages
    most, runs = _CHOICE_EFFORT[suite]
    searches = [ChoiceSearch(max(runs // rivals, 1 + (suite == "standard")), rivals), EveryChoice(most)]
    return [*stages, *map(Stage, searches)]


def fitted(plan: Plan, session: Session, misleading: bool, is_random: bool, gradient_samples: int) -> Plan:
    """The plan as it will run on this model. `misleading` says that its gradients failed their check."""
    stages, notes, classifier = list(plan.stages), list(plan.notes), session.graphs.guide.classifier
    if is_random and plan.suite != "custom":
        stages = _for_random_model(plan.suite)
    if not classifier.has_gradients:
        stages = [stage for stage in stages if plan.suite == "custom" and not stage.is_white_box]
    if rules := session.threat.rules:
        rivals = 1 if session.goal.target is not None else min(classifier.num_classes - 1, 9)
        stages = _under_rules(stages, plan.suite, rules, rivals)
    if classifier.has_ramps:
        notes.append("Gradients pass straight through the model's rounding, casts or `stop_gradient`.")
    if misleading:
        notes.append("The gradients miss part of what the scores do, so black-box attacks were added.")
        # How near such gradients lead says nothing of where a mistake is.
        kept = (s for s in stages if plan.suite == "custom" or not isinstance(s.attack, Square))
        stages = [copy.replace(stage, focus=None) for stage in kept]
    if misleading and classifier.has_ramps and classifier.has_own_gradients:
        # A ramp can cancel a true slope, as in x - floor(x).
        stages += [Stage(APGD(30, targets=n), ramps=False, name="own-gradient") for n in (0, 3)]
    if session.source and classifier is session.classifier:
        where = next((i for i, stage in enumerate(stages) if not stage.is_white_box), len(stages))
        stages[where:where] = [
            Stage(APGD(30), transfer=True, name="transfer"),
            Stage(APGD(30, targets=3), transfer=True, name="transfer-t"),
        ]
    # Where these are the only attacks that work, they never give up.
    fallbacks = (
        [Square(), FiniteDifferences()] if plan.suite != "quick" else [Square(1000), FiniteDifferences(2500)]
    )
    named = [type(stage.attack) for stage in stages] if plan.suite == "custom" else []
    takes: Any = "blind" if classifier.has_gradients and not misleading else "standing"
    stages += [Stage(attack, takes) for attack in fallbacks if type(attack) not in named]
    is_aimed = session.goal.target is not None
    if (
        classifier.num_classes < 4
        and not is_aimed
        and any(isinstance(s.attack, APGD) and s.attack.targets for s in stages)
    ):
        notes.append("With fewer than four classes, apgd-t maximises the margin instead of the logit ratio.")
    if len(session.example_shape) != 3 and any(
        isinstance(s.attack, Square) and s.takes != "blind" for s in stages
    ):
        notes.append(
            "The inputs are not images with channels, so square changes blocks of neighbouring features."
        )
    if gradient_samples > 1:
        notes.append(f"Each gradient is the average of {gradient_samples} passes.")
    return Plan(plan.suite, tuple(_named(stages)), tuple(notes))


def describe(plan: Plan) -> str | list[str]:
    """What a folder records. A suite goes by its name, so that a later release can strengthen it."""
    return [stage.attack.describe() for stage in plan.stages] if plan.suite == "custom" else plan.suite


def revision(plan: Plan) -> str:
    """Changes with our attacks' code, and with that of the user's own in the plan."""
    return fingerprint.of_attacks() + fingerprint.of_own_code(stage.attack for stage in plan.stages)


def _named(stages: list[Stage]) -> list[Stage]:
    uses: collections.Counter[str] = collections.Counter()
    named = []
    for stage in stages:
        name = stage.name or stage.attack.name
        uses[name] += 1
        named.append(copy.replace(stage, name=name if uses[name] == 1 else f"{name}-{uses[name]}"))
    return named
