"""`swat-tf compare`: several methods and seeds on one network, data set and budget."""

from pathlib import Path
from typing import Annotated

import typer

from swat_tf_cli import options, setup, shell


@setup.taking_request
def compare(
    request: setup.Request,
    output: Annotated[Path, typer.Option(help="The folder for the runs, the table and the report.")],
    methods: Annotated[str, typer.Option(help="Names, with commas, or 'all'.")] = "swat,sat,pgd,natural",
    seeds: Annotated[int, typer.Option(min=1, help="Runs of each method, with seeds from --seed up.")] = 1,
    attacks: options.Suite = "standard",
    max_examples: options.MaxExamples = 2000,
    curve: Annotated[bool, typer.Option(help="Measure accuracy by epsilon, and its AUAC.")] = True,
    epsilons: Annotated[str | None, typer.Option(help="The curves' budgets: 0,4/255,8/255.")] = None,
    export_models: Annotated[bool, typer.Option("--export-models", help="Export every model.")] = False,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Train several methods alike and attack them alike. If interrupted, run it again to go on."""
    strategy = setup.strategy()

    import swat_tf
    from swat_tf.experiments.comparing import REPORT_FILE

    names = swat_tf.methods.NAMES if methods == "all" else [name.strip() for name in methods.split(",")]
    job = setup.prepare(request, folder=output)
    reports = setup.can_report()
    result = swat_tf.compare(
        job.build_classifier,
        *job.train,
        test_data=job.data.evaluation,
        methods=names,
        seeds=seeds,
        seed=seed,
        attacks=attacks,
        curve=curve,
        max_examples=max_examples,
        directory=output,
        export_models=export_models,
        strategy=strategy,
        **setup.library_arguments(job, request, epsilons),
    )
    if json:
        shell.print_json(result.to_dict())
    else:
        shell.results.print(result)
    if reports:
        path = swat_tf.report.write_comparison(output / REPORT_FILE, result, facts=setup.facts(job, request))
        shell.say("Report", "bold", path)
    if result.failures:
        raise RuntimeError(
            f"{len(result.failures)} of {len(result.records)} runs failed. The others are kept."
        )
