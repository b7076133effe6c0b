"""A study's Markdown page: its tables, and what it says about its budget and its models."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from studies.study import Study
from studies.subject import Subject
from swat_tf.presets import Steps
from swat_tf.results.base import interval
from swat_tf.results.display import Block, Table
from swat_tf.storage import atomic

# What was set, its value here, and its value at the full budget.
type Setting = tuple[str, object, object]


def write(path: Path, blocks: Iterable[Block]) -> Path:
    atomic.write_bytes(path, ("\n\n".join(map(_markdown, blocks)) + "\n").encode())
    return path


def _markdown(block: Block) -> str:
    if isinstance(block, str):
        return block
    header, *rows = (f"| {' | '.join(row)} |".replace("*", r"\*") for row in (block.header, *block.rows))
    return "\n".join([header, "|---" * len(block.header) + "|", *rows])


def percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:.1f}"


def epsilon_name(epsilon: float) -> str:
    """As the papers write it: 0.1, or 8/255."""
    levels = 255 * epsilon
    in_levels = abs(levels - round(levels)) < 1e-6 and abs(epsilon - round(epsilon, 4)) > 1e-9
    return f"{levels:.0f}/255" if in_levels else f"{epsilon:.4g}"


def steps_name(steps: Steps) -> str:
    return f"{steps.count} steps of ε/{1 / steps.size:g}"


def examples(study: Study, count: int | None) -> int:
    return min(count or len(study.test[1]), len(study.test[1]))


def conditions(study: Study, subjects: Iterable[Subject], settings: Sequence[Setting]) -> list[Block]:
    """The data, every setting that isn't the full budget's, and how robust each model is."""
    preset, published, data, subjects = study.preset, study.published, study.setup.data, list(subjects)
    assert data.train
    count, lengths = examples(study, study.budget.test_examples), sorted({each.epochs for each in subjects})
    settings = [
        ("Network", preset.network, published.network),
        ("Optimizer", type(preset.optimizer).__name__, type(published.optimizer).__name__),
        ("Epsilon", epsilon_name(preset.epsilon), epsilon_name(published.epsilon)),
        ("Epochs", " or ".join(map(str, lengths)), str(published.epochs)),
        ("Training examples", study.budget.train_examples or "all", "all"),
        ("Test examples under L∞ attacks", count, len(study.test[1])),
        *settings,
    ]
    reduced = [(name, _cell(here), _cell(full)) for name, here, full in settings if here != full]
    rows = [
        (
            each.label,
            str(each.epochs),
            percent(each.worst_case.clean_accuracy),
            percent(each.worst_case.fgsm_accuracy),
            percent(each.worst_case.robust_accuracy),
            " to ".join(map(percent, interval(each.worst_case.robust_accuracy, count))),
            ", ".join(warning.code for warning in each.worst_case.warnings),
        )
        for each in subjects
    ]
    return [
        f"Data: `{study.source}`, {len(data.train[1]):,} training and {len(study.test[1]):,} test examples. "
        f"Preset: `{preset.name}`, written for `{published.data}`. Network: `{preset.network}`. "
        f"One run of each method, with seed {study.seed}, and an epsilon warm-up over {study.warmup:.0%} of "
        "training. Accuracies are in %.",
        "## Budget",
        Table(("Reduced or changed", "Here", "Full budget"), reduced) if reduced else "Nothing is reduced.",
        "## The models",
        f"L∞ {epsilon_name(preset.epsilon)}, {count:,} test examples. Robust accuracy is the worst case of "
        f"the `{study.budget.suite}` suite. A replay of the batches counts as an epoch.",
        Table(("Method", "Epochs", "Clean", "FGSM", "Robust", "95% interval", "Warnings"), rows),
        *(f"Warning: {run}" for run in study.failures),
    ]


def _cell(value: object) -> str:
    return f"{value:,}" if isinstance(value, int) else str(value)
