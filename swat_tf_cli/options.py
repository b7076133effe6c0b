"""Options that several commands take."""

from __future__ import annotations

from fractions import Fraction
from typing import Annotated, Any

import typer

DATA_HELP = (
    "A data set's name (fashion-mnist, fashion-mnist-sample, cifar10...), a folder of images by class or of "
    "IDX files, an .npz or a .csv."
)
Data = Annotated[str, typer.Option("--data", help=DATA_HELP)]
Epsilon = Annotated[
    str | None,
    typer.Option(help="The budget, in the input's units: 0.1, 8/255, or one per feature, with commas."),
]
Norm = Annotated[str | None, typer.Option(help="linf or l2.")]
Bounds = Annotated[
    str | None, typer.Option(help="The range of valid inputs, as LOWEST,HIGHEST, or 'none' for unbounded.")
]
LabelColumn = Annotated[str | None, typer.Option(help="A CSV's column of labels.")]
IgnoreColumns = Annotated[
    list[str] | None, typer.Option("--ignore-column", help="A CSV column to leave out.")
]
MaxExamples = Annotated[
    int | None, typer.Option(min=1, help="Attack only this many test examples: a seeded, stratified sample.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Examples in a batch.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes every random draw.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def numbers(text: str, option: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{option} takes numbers such as 0.1 or 8/255. Received: {text!r}.") from None


def epsilon(text: str) -> float | list[float]:
    values = numbers(text, "--epsilon")
    return values[0] if len(values) == 1 else values


def bounds(text: str | None, default: Any) -> Any:
    if text is None:
        return default
    return None if text.lower() == "none" else tuple(numbers(text, "--bounds"))
