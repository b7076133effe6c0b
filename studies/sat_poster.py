"""The AUAC table of Bouniot, Audigier and Loesch (2020), under their attack and under our worst case."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

import swat_tf
from studies import command, figures, pages
from studies.study import Entry, Study
from swat_tf.experiments.experiment import announce
from swat_tf.methods import ATDA, PC, SAT, Madry, Mixed, Natural
from swat_tf.presets import Steps
from swat_tf.results.display import Table

TRAINING_PGD, TEST_PGD = Steps(7, 1 / 4), Steps(10, 1 / 4)
# The poster trains at 8/255, and attacks at every 2/255 up to 30/255.
MULTIPLES = np.arange(16) / 4


def entries(warmup: float) -> dict[str, Entry]:
    """As in the authors' code, where Mixed and ATDA train on PGD, and ATDA has no margin loss."""
    pgd = TRAINING_PGD.build()
    return {
        "natural": Entry("Non-defended", Natural()),
        "pgd": Entry("Madry", Madry(attack=pgd, warmup=warmup)),
        "mixed": Entry("Mixed", Mixed(1.0, attack=pgd, warmup=warmup)),
        "atda": Entry("ATDA", ATDA(0.5, margin=False, attack=pgd, warmup=warmup)),
        "sat": Entry("SAT", SAT(attack=pgd, warmup=warmup)),
        "pc": Entry("PC", PC()),
    }


def area_up_to(limit: float, epsilons: Sequence[float], accuracies: Sequence[float]) -> float:
    """The AUAC of the part of a curve that ends at `limit`, which is one of its epsilons."""
    end = list(epsilons).index(limit) + 1
    return swat_tf.auac(epsilons[:end], accuracies[:end])


def worst_of(*robust: np.ndarray) -> list[float]:
    """Accuracies from flags of shape (examples, epsilons). Any mistake counts at all larger epsilons too."""
    return np.logical_and.accumulate(np.all(robust, axis=0), axis=1).mean(axis=0).tolist()


def run(study: Study) -> Path:
    """Reproduce the SAT poster's AUAC table. If interrupted, run it again to go on."""
    listed = entries(study.warmup)
    subjects = study.train(study.chosen(listed)).values()
    grid, test = study.allowed(MULTIPLES * study.preset.epsilon), study.sample(study.budget.test_examples)
    curves: dict[str, dict[str, list[float]]] = {"PGD-10": {}, "Worst case": {}}
    remarks = []
    for each in subjects:
        theirs, ours = each.curve(test, TEST_PGD.build(), grid), each.worst_curve(test, grid)
        curves["PGD-10"][each.label] = theirs.accuracies
        curves["Worst case"][each.label] = worst_of(theirs.robust, ours.robust)
        remarks += [f"Warning for {each.label}, {warning}" for warning in ours.warnings]
        announce(f"{each.label}: measured")
    # The poster's 16/255 is twice its training epsilon.
    limits = sorted({grid[np.abs(np.array(grid) - 2 * study.preset.epsilon).argmin()], grid[-1]})
    columns = [(attack, limit) for attack in curves for limit in limits]
    table = Table(
        ("Method", *(f"{attack}, to {pages.epsilon_name(limit)}" for attack, limit in columns)),
        [
            (label, *(pages.percent(area_up_to(limit, grid, curves[by][label])) for by, limit in columns))
            for label in curves["PGD-10"]
        ],
    )
    figure = study.folder / "sat-curves.png"
    with figures.panels(figure, 1, 2, (10, 3.6)) as (row,):
        for axes, (attack, lines) in zip(row, curves.items(), strict=True):
            figures.accuracies(axes, grid, lines, title=attack, xlabel="L∞ epsilon")
        figures.legend(row[0])
    return pages.write(
        study.folder / "sat-poster.md",
        [
            "# The SAT poster",
            *pages.conditions(study, subjects, [("Methods", len(subjects), len(listed))]),
            "## AUAC",
            f"{len(test[1]):,} test examples, at every {pages.epsilon_name(grid[1])} of L∞. PGD-10 is the "
            f"poster's attack: {pages.steps_name(TEST_PGD)}, at each budget apart. The worst case adds the "
            "`quick` suite, and counts a mistake at every larger budget too.",
            table,
            *remarks,
            figures.link(figure, "Accuracy against epsilon, under PGD-10 and in the worst case"),
        ],
    )


if __name__ == "__main__":
    command.application(run)()
