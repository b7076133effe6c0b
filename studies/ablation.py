"""Does the transport term help, and what widens the gain?"""

import statistics
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

import typer

from studies import pages
from studies.ablation_runs import Figures, Runs
from studies.variants import TERMS, WIDENINGS, Variant
from swat_tf.results.display import Block, Table
from swat_tf.storage import fingerprint
from swat_tf.storage.workspace import Workspace
from swat_tf_cli import setup, shell


def terms(runs: Runs, seeds: range) -> list[Block]:
    """Each term gets three trials on validation data with the first seed. Its best goes on to test data."""

    def merit(variant: Variant) -> float:
        found = runs.on_validation(variant, seeds[0])
        return found["Clean"] + 2 * found["Robust"]

    trials: dict[str, list[Figures]] = {}
    rows = {}
    for first_two in TERMS.values():
        tried = [*first_two, max(first_two, key=merit).at_twice_the_rate()]
        trials |= {each.label: [runs.on_validation(each, seeds[0])] for each in tried}
        chosen = max(tried, key=merit)
        rows[chosen.label] = [runs.on_test(chosen, seed) for seed in seeds]
    return ["## Tuning, on validation data", _table(trials), "## The terms, on test data", _table(rows)]


def widenings(runs: Runs, seeds: range) -> list[Block]:
    rows = {
        name: [runs.on_validation(variant, seed) for seed in seeds] for name, variant in WIDENINGS.items()
    }
    return ["## Changes to the default, on validation data", _table(rows)]


def _table(rows: Mapping[str, list[Figures]]) -> Table:
    columns = list(next(iter(rows.values()))[0])
    cells = [
        (name, *(_spread(run[column] for run in runs) for column in columns)) for name, runs in rows.items()
    ]
    return Table(("Training", *columns), cells)


def _spread(values: Iterable[float]) -> str:
    """The mean, and the standard deviation between seeds."""
    values = list(values)
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"


def main(
    output: Annotated[Path, typer.Option(help="Keeps the runs, so that the same command goes on with them.")],
    data: str = "fashion-mnist",
    epsilon: str = "0.1",
    l2_epsilon: Annotated[float, typer.Option(min=0, help="For the attack in L2.")] = 1.0,
    epochs: Annotated[int, typer.Option(min=1, help="For the sliced term. The others get its time.")] = 10,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    widening_seeds: Annotated[int, typer.Option(min=1)] = 1,
) -> None:
    job = setup.prepare(setup.Request(data=data, epsilon=epsilon))
    runs = Runs(job.data, job.preset.epsilon, l2_epsilon, epochs, output / "runs")
    identity = {
        "data": [fingerprint.of_arrays(part) for part in (runs.validation, runs.test)],
        "settings": [runs.epsilon, l2_epsilon, epochs],
    }
    with Workspace(output).claimed("ablation", identity, ["runs", "ablation.md"]):
        blocks = [*terms(runs, range(seeds)), *widenings(runs, range(widening_seeds))]
    print(pages.write(output / "ablation.md", blocks).read_text(encoding="utf-8"))


if __name__ == "__main__":
    typer.run(shell.reporting_errors(main))
