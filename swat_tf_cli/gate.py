"""`--fail-under`: whether a result is good enough to release."""

import dataclasses
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

import typer

from swat_tf_cli import shell

if TYPE_CHECKING:
    from swat_tf.results import Result

FAILED_STATUS = 3


@dataclasses.dataclass(frozen=True)
class Verdict:
    passed: bool
    threshold: float
    reason: str

    def announce(self) -> None:
        if not self.passed:
            shell.say("Failed", "bold red", self.reason)
            raise typer.Exit(FAILED_STATUS)
        shell.say("Passed", "bold green", self.reason)


def threshold(text: str) -> float:
    """A fraction. A bare 1 or 70 is refused, since it may be meant as a percentage or not."""
    is_percentage = text.strip().endswith("%")
    try:
        value = Fraction(text.strip().removesuffix("%")) / (100 if is_percentage else 1)
    except ValueError, ZeroDivisionError:
        value = Fraction(-1)
    if not (0 <= value < 1 or (value == 1 and is_percentage)):
        raise ValueError(
            f"--fail-under takes a fraction below 1, such as 0.7, or a percentage with its sign, such as 70% "
            f"or 100%. Received: {text!r}."
        )
    return float(value)


def judge(
    results: Sequence[Result], name: str, accuracy: float, least: float, allowed: Collection[str] = ()
) -> Verdict:
    """Passes if `accuracy` reaches `least`, all results are complete, and no warning puts any in doubt."""
    from swat_tf.report import advice

    count = results[0].num_examples
    figure = f"{name} is {accuracy:.2%} ({round(accuracy * count):,} of {count:,})"
    goal = f"{100 * least:g}%"
    doubts = sorted({code for result in results for code in advice.doubts(result)} - set(allowed))
    if not all(result.complete for result in results):
        return Verdict(
            False, least, f"The evaluation is incomplete, so it can't show that {goal} is reached."
        )
    if accuracy < least:
        return Verdict(False, least, f"{figure}, under {goal}.")
    if doubts:
        return Verdict(False, least, f"{figure}, but these warnings put it in doubt: {', '.join(doubts)}.")
    return Verdict(True, least, f"{figure}, which reaches {goal}.")
