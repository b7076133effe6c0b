"""`swat-tf tune`: search, export the winner, and attack it beside the default setting."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from swat_tf_cli import options, setup, shell

if TYPE_CHECKING:
    from swat_tf.results import Evaluation
    from swat_tf.tuning import Search


@setup.taking_request
def tune(
    request: setup.Request,
    output: Annotated[Path, typer.Option(help="The folder for the trials, the export and the report.")],
    max_trials: Annotated[int | None, typer.Option(min=1, help="12, or all of Hyperband's brackets.")] = None,
    algorithm: Annotated[Literal["bayesian", "hyperband", "random"], typer.Option()] = "bayesian",
    objective: Annotated[Literal["robust-accuracy", "auac"], typer.Option()] = "robust-accuracy",
    min_clean_accuracy: Annotated[
        str | None, typer.Option(help="A trial under this (0.85 or 85%) can't win.")
    ] = None,
    epsilons: Annotated[str | None, typer.Option(help="The budgets behind AUAC: 0,4/255,8/255.")] = None,
    ranges: Annotated[
        list[str] | None,
        typer.Option("--range", help="lambda=1,20 or, fixed, training_epsilon=0.1. Also learning_rate."),
    ] = None,
    method: Annotated[str | None, typer.Option(help="swat (the default), sat, trades...")] = None,
    held_out: Annotated[
        int,
        typer.Option(min=1, help="Score trials on this many of the training examples, or a fifth if fewer."),
    ] = 2000,
    save_held_out: Annotated[
        Path | None, typer.Option(help="Write those examples to this .npz file.")
    ] = None,
    attacks: options.Suite = "quick",
    max_examples: options.MaxExamples = 2000,
    gradients: options.Gradients = False,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Search lambda, training epsilon and learning rate, and export the winner. Run it again to go on."""
    space = dict(map(_range, ranges or []))
    floor = None if min_clean_accuracy is None else _fraction(min_clean_accuracy)
    if save_held_out and (
        save_held_out.suffix not in (".npz", ".parquet")
        or save_held_out.resolve() == Path(request.data or "").resolve()
    ):
        raise ValueError("--save-held-out takes the name of an .npz or .parquet file, other than the data's.")

    import swat_tf
    from swat_tf.tuning.folder import REPORT_FILE
    from swat_tf.tuning.search import take_role

    take_role()  # Before the strategy starts TensorFlow.
    strategy = setup.strategy()
    job = setup.prepare(request, method=method, folder=output)
    reports, no_winner = setup.can_report(), None
    try:
        search = swat_tf.tune(
            job.build_classifier,
            *job.train,
            max_trials=max_trials,
            directory=output,
            algorithm=algorithm,
            objective=objective.replace("-", "_"),
            min_clean_accuracy=floor,
            attacks=attacks,
            space=space,
            max_examples=held_out,
            seed=seed,
            gradients=gradients,
            strategy=strategy,
            **setup.library_arguments(job, request, epsilons),
        )
    except swat_tf.tuning.NoWinner as error:
        search, no_winner = error.search, error
    if search.best_path is None and no_winner is None:  # A worker: the rest is the chief's.
        return
    with shell.progress_bar() as progress:
        tests = search.test(*job.data.evaluation, max_examples=max_examples, progress=progress)

    _print(search, tests, json)
    if save_held_out:
        search.save_validation_data(save_held_out)
    if reports:
        facts = setup.facts(job, request)
        shell.say(
            "Report",
            "bold",
            swat_tf.report.write_search(output / REPORT_FILE, search, tests=tests, facts=facts),
        )
    if no_winner:
        raise no_winner
    shell.say("Exported", "bold", search.best_path)


def _range(text: str) -> tuple[str, Any]:
    name, _, ends = text.partition("=")
    values = options.numbers(ends, "--range, after NAME=,")
    return name.strip().replace("-", "_"), values[0] if len(values) == 1 else values


def _fraction(text: str) -> float:
    value, *others = options.numbers(text.removesuffix("%"), "--min-clean-accuracy")
    if others:
        raise ValueError(f"--min-clean-accuracy takes one number, such as 0.85 or 85%. Received: {text!r}.")
    return value / 100 if text.endswith("%") else value


def _print(search: Search, tests: dict[str, Evaluation], json: bool) -> None:
    from swat_tf.results import display

    if json:
        found = {name: result.to_dict() for name, result in tests.items()}
        shell.print_json(
            {"path": search.best_path and str(search.best_path), **search.to_dict(), "test": found}
        )
        return
    blocks = search.blocks()
    if tests:
        rows = [
            (
                name if r.reliable else f"{name} (in doubt)",
                display.percent(r.clean_accuracy),
                display.percent(r.robust_accuracy),
                " to ".join(map(display.percent, r.robust_interval)),
                display.percent(r.balanced_robust_accuracy),
            )
            for name, r in tests.items()
        ]
        header = (
            f"On {tests['winner'].num_examples:,} test examples",
            "Clean",
            "Robust",
            "95% interval",
            "Balanced",
        )
        blocks += [display.Table(header, rows)]
        blocks += [
            f"Warning for the {name}, {warning}" for name, r in tests.items() for warning in r.warnings
        ]
    shell.results.print(display.to_rich(blocks))
