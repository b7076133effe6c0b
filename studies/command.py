"""The options that the papers' commands share."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from studies.budgets import BUDGETS
from studies.study import Study
from swat_tf import presets
from swat_tf_cli import setup, shell

PRESETS = [name for name, preset in presets.PRESETS.items() if preset.test_pgd]


def application(run: Callable[[Study], Path]) -> typer.Typer:
    """A command that hands `run` its study, and prints the page that it writes."""

    def command(
        preset: Annotated[str, typer.Option(help=", ".join(PRESETS))] = "swat-paper-fashion-mnist",
        data: setup.DataOrPreset = None,
        budget: Annotated[str, typer.Option(help=", ".join(BUDGETS))] = "two-core",
        output: Annotated[Path | None, typer.Option(help="By default, a folder in runs/papers.")] = None,
        methods: Annotated[str | None, typer.Option(help="Names, with commas, for the paper's own.")] = None,
        epsilon: Annotated[str | None, typer.Option(help="For the preset's. Its grid scales along.")] = None,
        network: setup.Network = None,
        epochs: Annotated[int | None, typer.Option(min=1, help="For every method.")] = None,
        train_examples: setup.TrainExamples = None,
        test_examples: Annotated[int | None, typer.Option(min=1, help="For the L-infinity attacks.")] = None,
        seed: Annotated[int, typer.Option(min=0, help="Fixes the initial weights and the batches.")] = 0,
    ) -> None:
        for option, value, known in (("--preset", preset, PRESETS), ("--budget", budget, list(BUDGETS))):
            if value not in known:
                raise ValueError(f"{option} must be one of {', '.join(known)}. Received: {value!r}.")
        strategy = setup.strategy()
        limits, published = BUDGETS[budget], presets.get(preset)
        limits = copy.replace(
            limits,
            epochs=epochs or limits.epochs,
            pgd_epochs=epochs or limits.pgd_epochs,
            train_examples=train_examples or limits.train_examples,
            test_examples=test_examples or limits.test_examples,
        )
        job = setup.prepare(
            setup.Request(data=data, preset=preset, epsilon=epsilon, train_examples=limits.train_examples)
        )
        if not isinstance(job.preset.epsilon, float):
            raise ValueError("--epsilon must be one number: the papers have no budget for each feature.")
        job = copy.replace(job, preset=limits.applied_to(job.preset).replace(network=network))
        source = Path(data or published.data or "").resolve().name
        folder = output or Path("runs", "papers", preset, f"{Path(source).stem}-{budget}")
        names = [name.strip() for name in methods.split(",")] if methods else None
        study = Study(job, published, limits, source, folder, seed, names, strategy)
        page = run(study)
        print(page.read_text(encoding="utf-8"))
        shell.say("Written", "bold", page)
        if study.failures:
            raise RuntimeError(f"{len(study.failures)} of the runs failed. The others are kept.")

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=run.__doc__)(shell.reporting_errors(command))
    return app
