"""`--fail-under`: whether a result is good enough to release."""

from fractions import Fraction
from typing import TYPE_CHECKING, Annotated

import typer

from swat_tf_cli import shell

if TYPE_CHECKING:
    from swat_tf.results import Gate

FAILED_STATUS = 3

AllowWarning = Annotated[
    list[str] | None, typer.Option(help="The code of a warning that --fail-under should let pass.")
]


def check_norm(stated: str | None, used: str) -> None:
    if stated is None and used != "linf":
        raise ValueError(
            f"The model records the norm {used}, in which the same epsilon allows far less than in linf. "
            "With --fail-under, give --norm too."
        )


def announce(gate: Gate) -> None:
    if not gate.passed:
        shell.say("Failed", "bold red", gate.reason)
        raise typer.Exit(FAILED_STATUS)
    shell.say("Passed", "bold green", gate.reason)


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
