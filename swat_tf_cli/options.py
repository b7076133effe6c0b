"""Options that several commands take."""

import csv
import math
import re
from fractions import Fraction
from typing import Annotated, Any, Literal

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
    str | None,
    typer.Option(help="The range of valid inputs: 0,255 or 0,inf or 'none'. Per feature: 18:90,0:inf,0:1."),
]
LabelColumn = Annotated[str | None, typer.Option(help="A CSV's column of labels.")]
IgnoreColumns = Annotated[
    list[str] | None, typer.Option("--ignore-column", help="A CSV column to leave out.")
]
ImageShape = Annotated[
    str | None, typer.Option(help="Resize images to HEIGHTxWIDTH, such as 64x64. Default: the model's.")
]
MaxExamples = Annotated[
    int | None, typer.Option(min=1, help="Attack only this many test examples: a seeded, stratified sample.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Examples in a batch.")]
Suite = Annotated[
    Literal["quick", "standard"], typer.Option(help="standard is AutoAttack's four attacks and one more.")
]
Gradients = Annotated[bool, typer.Option(help="Export a signature that gives input gradients.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes every random draw.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def numbers(text: str, option: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except ValueError, ZeroDivisionError:
        raise ValueError(f"{option} takes numbers such as 0.1 or 8/255. Received: {text!r}.") from None


def epsilon(text: str) -> float | list[float]:
    values = numbers(text, "--epsilon")
    return values[0] if len(values) == 1 else values


def bounds(text: str | None, default: Any) -> Any:
    if text is None:
        return default
    if text.lower() == "none":
        return None
    if ":" not in text:
        return tuple(map(_bound, text.split(",")))
    ranges = [[_bound(end) for end in feature.split(":")] for feature in text.split(",")]
    if any(len(ends) != 2 for ends in ranges):
        raise ValueError(f"--bounds takes LOWEST:HIGHEST for each feature. Received: {text!r}.")
    return tuple(map(list, zip(*ranges, strict=True)))


def _bound(text: str) -> float:
    return float(text) if text.strip().lower() in ("inf", "-inf") else numbers(text, "--bounds")[0]


def image_shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+[x,]\d+([x,]\d)?", text):
        raise ValueError(f"--image-shape takes a size such as 64x64 or 64x64x1. Received: {text!r}.")
    return tuple(map(int, re.split("[x,]", text)))


def class_names(text: str | None, default: Any) -> Any:
    return default if text is None else tuple(next(csv.reader([text], skipinitialspace=True)))


def pixel_range(*choices: Any) -> tuple[float, float]:
    """What 8-bit images are scaled to: the first of these bounds that is one finite range, else (0, 1)."""
    finite = (c for c in choices if c and all(isinstance(end, float) and math.isfinite(end) for end in c))
    return next(finite, (0.0, 1.0))
