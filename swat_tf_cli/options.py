"""The options that several commands take, and how their text becomes values."""

import csv
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

type Command = Callable[..., None]

DATA_HELP = (
    "A data set's name (fashion-mnist, fashion-mnist-sample, cifar10...), a folder of images by class or of "
    "IDX files, an .npz, or a table (.csv, .xlsx, .parquet)."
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
LabelColumn = Annotated[str | None, typer.Option(help="A table's column of labels.")]
IgnoreColumns = Annotated[
    list[str] | None, typer.Option("--ignore-column", help="A table's column to leave out.")
]
TextColumns = Annotated[
    list[str] | None,
    typer.Option("--text-column", help="A table's column to read as text, such as a postcode."),
]
ThreatFile = Annotated[
    Path | None,
    typer.Option("--threat", help="A TOML file with budgets by name, and any bounds, target and threshold."),
]
Target = Annotated[
    str | None, typer.Option(help="The class that the attacker wants. Its own examples are not attacked.")
]
Untargeted = Annotated[
    bool, typer.Option("--untargeted", help="Count every mistake, whatever target the model records.")
]
Threshold = Annotated[
    float | None, typer.Option(help="Of two classes, class 1 is the answer above this probability.")
]
ImageShape = Annotated[
    str | None, typer.Option(help="Resize images to HEIGHTxWIDTH, such as 64x64. Default: the model's.")
]
Crop = Annotated[
    float | None,
    typer.Option(
        min=0, max=1, help="Keep the centre of each image: 1 for as much as fits, or 0.875. 0 stretches it."
    ),
]
CLASS_NAMES_HELP = (
    "The classes in the order of the outputs, with commas, or a text or JSON file that lists them."
)
Preprocessing = Annotated[
    str | None,
    typer.Option(
        help="The keras.applications family whose preprocessing the model expects: resnet50, vgg16..."
    ),
]
Mean = Annotated[
    str | None, typer.Option(help="Or the mean that it expects to be taken off: 0.485,0.456,0.406.")
]
Deviation = Annotated[str | None, typer.Option(help="And the deviation to divide by: 0.229,0.224,0.225.")]
Modules = Annotated[
    list[str] | None, typer.Option("--import", help="A Python module with the model's custom layers.")
]
MaxExamples = Annotated[
    int | None, typer.Option(min=1, help="Attack only this many test examples: a seeded, stratified sample.")
]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Examples in a batch.")]
Suite = Annotated[
    Literal["quick", "standard"], typer.Option(help="standard is AutoAttack's four attacks and one more.")
]
Xla = Annotated[
    bool | None,
    typer.Option("--xla/--no-xla", help="Compile the model with XLA. Default: on a GPU, if XLA can take it."),
]
Gradients = Annotated[bool, typer.Option(help="Export a signature that gives input gradients.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes every random draw.")]
AllowWarning = Annotated[
    list[str] | None, typer.Option(help="The code of a warning that --fail-under should let pass.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def numbers(text: str, option: str) -> list[float]:
    try:
        return [float(Fraction(part)) for part in text.split(",")]
    except ValueError, ZeroDivisionError:
        raise ValueError(f"{option} takes numbers such as 0.1 or 8/255. Received: {text!r}.") from None


def epsilon(text: str | None) -> float | list[float] | None:
    if text is None:
        return None
    values = numbers(text, "--epsilon")
    return values[0] if len(values) == 1 else values


def bounds(text: str | None) -> Any:
    if text is None:
        from swat_tf.storage.exports import RECORDED

        return RECORDED
    if text.lower() == "none":
        return None
    if ":" not in text:
        return tuple(map(_bound, text.split(",")))
    ranges = [[_bound(end) for end in feature.split(":")] for feature in text.split(",")]
    if any(len(ends) != 2 for ends in ranges):
        raise ValueError(f"--bounds takes LOWEST:HIGHEST for each feature. Received: {text!r}.")
    return tuple(map(list, zip(*ranges, strict=True)))


def threat(file: Path | None, untargeted: bool = False, **flags: Any) -> dict[str, Any]:
    """`epsilon`, `norm`, `bounds`, `target` and `threshold`: from their options, else from the file."""
    parsers: dict[str, Any] = {"epsilon": epsilon, "bounds": bounds}
    given = {name: parsers.get(name, lambda it: it)(it) for name, it in flags.items() if it is not None}
    if untargeted and "target" in given:
        raise ValueError("Give --target or --untargeted, not both.")
    from swat_tf.storage import threat_files
    from swat_tf.storage.exports import RECORDED

    unsaid = {"epsilon": None, "norm": None, "bounds": RECORDED, "target": RECORDED, "threshold": RECORDED}
    return (
        unsaid | (threat_files.read(file) if file else {}) | given | ({"target": None} if untargeted else {})
    )


def _bound(text: str) -> float:
    return float(text) if text.strip().lower() in ("inf", "-inf") else numbers(text, "--bounds")[0]


def image_shape(text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+[x,]\d+([x,]\d)?", text):
        raise ValueError(f"--image-shape takes a size such as 64x64 or 64x64x1. Received: {text!r}.")
    return tuple(map(int, re.split("[x,]", text)))


def class_names(text: str | None) -> tuple[str, ...] | Path | None:
    """No model has one class, so a single name is a file's."""
    if text is None:
        return None
    names = tuple(next(csv.reader([text], skipinitialspace=True)))
    return Path(text) if len(names) == 1 else names


def class_weight(text: str | None) -> str | dict[str, float] | None:
    if text is None or "=" not in text:
        return text
    pairs = (pair.rpartition("=") for pair in next(csv.reader([text], skipinitialspace=True)))
    return {name: numbers(weight, "--class-weight, after NAME=,")[0] for name, _, weight in pairs}


def preprocessing(family: str | None, mean: str | None, deviation: str | None) -> Any:
    if mean is None and deviation is None:
        return family
    if family is not None or mean is None or deviation is None:
        raise ValueError("Give either --preprocessing, or both --mean and --std.")
    return numbers(mean, "--mean"), numbers(deviation, "--std")


def seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h|)", text)) or not float(match[1]):
        raise ValueError(f"--time-budget takes a time such as 90s, 10m or 2h. Received: {text!r}.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


def import_modules(names: list[str] | None) -> None:
    """Imports from the current folder too, and lets Keras find what the modules define by its name."""
    import keras

    for name in names or ():
        sys.path.append(str(Path.cwd()))
        try:
            module = importlib.import_module(name.removesuffix(".py"))
        except Exception as error:  # It is the user's code, and may raise anything.
            raise ValueError(f"--import {name} failed: {type(error).__name__}: {error}") from error
        for key, value in vars(module).items():
            if callable(value) and getattr(value, "__module__", "").startswith(module.__name__):
                keras.saving.get_custom_objects().setdefault(key, value)


def threshold(text: str | None) -> float | None:
    """A fraction. A bare 1 or 70 is refused, since it may be meant as a percentage or not."""
    if text is None:
        return None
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


def bars(text: str | None) -> float | dict[Any, float] | None:
    """One bar, or some for named classes: 70%,fraud=60%."""
    if text is None or "=" not in text:
        return threshold(text)
    pairs = (pair.rpartition("=") for pair in next(csv.reader([text], skipinitialspace=True)))
    return {name or None: threshold(least) or 0.0 for name, _, least in pairs}


def taking(shared: type, leading: int, other_flags: Mapping[str, str]) -> Callable[[Command], Command]:
    """Shows Typer the fields of `shared` in place of a command's first parameter.

    The first `leading` of them come before the command's own options, and the others after. The library's
    errors name its arguments: each becomes the option of the same name, or that in `other_flags`.
    """
    fields = inspect.signature(shared).parameters
    common = list(fields.values())

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*common[:leading], *own, *common[leading:])]
        flags = {p.name: "--" + p.name.replace("_", "-") for p in parameters} | {
            "threat": "--threat",
            "jit_compile": "--xla",
            **other_flags,
        }

        @functools.wraps(command)
        def run(**values: Any) -> None:
            try:
                command(shared(**{name: values.pop(name) for name in fields}), **values)
            except ValueError as error:
                message = re.sub(r"`([\w=]+?)=?`", lambda name: flags.get(name[1], name[0]), str(error))
                raise ValueError(message) from error

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
