"""The SWAT paper's measures of robustness: figure 4, table 2 and figure 5."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import stats

from studies import figures, pages
from studies.budgets import Budget
from studies.study import Study
from studies.subject import Subject
from swat_tf.attacks import EAD, FGSM, CarliniWagner
from swat_tf.presets import Steps
from swat_tf.results import Certification, Distortion
from swat_tf.results.certification import ABSTAINED
from swat_tf.results.display import Block, Table

CONSTANTS = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
CW_STEPS = 100


class Attacked(NamedTuple):
    """One model's results. The lists hold accuracies."""

    fgsm: list[float]
    pgd: list[float]
    cw: list[float]
    ead: Distortion
    certification: Certification


def fixed_cw(constant: float) -> CarliniWagner:
    return CarliniWagner(CW_STEPS, search_steps=1, constant=constant)


def paper_pgd(study: Study) -> Steps:
    assert study.preset.test_pgd
    return study.preset.test_pgd


def certified_examples(study: Study, budget: Budget) -> int:
    return budget.certified_examples or max(len(study.test[1]) // 100, 1)


def _epsilons(study: Study) -> list[float]:
    return study.allowed(
        np.array(study.preset.test_epsilons) * study.preset.epsilon / study.published.epsilon
    )


def measure(study: Study, subject: Subject) -> Attacked:
    budget, grid = study.budget, _epsilons(study)
    test, for_cw = study.sample(budget.test_examples), study.sample(budget.cw_examples)
    sigma = 2.0 if study.preset.data == "fashion-mnist" else 0.25
    return Attacked(
        [subject.accuracy(test, FGSM(), epsilon) for epsilon in grid],
        subject.curve(test, paper_pgd(study).build(), grid).accuracies,
        [subject.distortion(for_cw, fixed_cw(constant)).accuracy for constant in CONSTANTS],
        subject.distortion(study.sample(budget.ead_examples), EAD()),
        subject.certification(study.sample(certified_examples(study, budget)), sigma, budget.draws),
    )


def figure_4(study: Study, results: Mapping[str, Attacked]) -> list[Block]:
    grid, count = _epsilons(study), pages.examples(study, study.budget.test_examples)
    fgsm = {label: each.fgsm for label, each in results.items()}
    pgd = {label: each.pgd for label, each in results.items()}
    cw = {label: each.cw for label, each in results.items()}
    path = study.folder / "swat-figure-4.png"
    with figures.panels(path, 1, 3, (12, 3.6)) as (row,):
        figures.accuracies(row[0], grid, fgsm, title="FGSM", xlabel="L∞ epsilon")
        figures.accuracies(row[1], grid, pgd, title="PGD", xlabel="L∞ epsilon")
        figures.accuracies(row[2], CONSTANTS, cw, title="C&W", xlabel="c", xscale="log")
        figures.plain_numbers(row[2].xaxis)
        figures.legend(row[0])
    by_epsilon = [f"ε {pages.epsilon_name(epsilon)}" for epsilon in grid]
    return [
        "## Figure 4: accuracy under FGSM, PGD and C&W",
        figures.link(path, "Accuracy under FGSM, PGD and C&W"),
        f"FGSM, on {count:,} test examples:",
        _percentages(by_epsilon, fgsm),
        f"PGD, {pages.steps_name(paper_pgd(study))}, on the same examples:",
        _percentages(by_epsilon, pgd),
        f"C&W, {CW_STEPS} steps at a fixed c, on {pages.examples(study, study.budget.cw_examples):,} test "
        "examples. It has no budget, so what it leaves is not a robust accuracy:",
        _percentages([f"c {constant:g}" for constant in CONSTANTS], cw),
    ]


def table_2(study: Study, results: Mapping[str, Attacked]) -> list[Block]:
    def mean(values: np.ndarray) -> str:
        return f"{values.mean():.3f} ± {stats.sem(values):.3f}" if len(values) > 1 else "too few"

    attack, count = EAD(), pages.examples(study, study.budget.ead_examples)
    rows = [
        (label, *map(mean, ead.distances[ead.success].T), f"{ead.success.sum()} of {ead.correct.sum()}")
        for label, ead in ((label, each.ead) for label, each in results.items())
    ]
    return [
        "## Table 2: distortion under EAD",
        f"{attack.search_steps} rounds of up to {attack.steps:,} steps, beta {attack.beta:g}, on the "
        f"correctly classified of {count:,} test examples. Means over the successes, ± one standard error.",
        Table(("Method", "L1", "L2", "L∞", "Broken"), rows),
    ]


def figure_5(study: Study, results: Mapping[str, Attacked]) -> list[Block]:
    def commonest(result: Certification) -> float:
        answers = result.predictions[result.predictions != ABSTAINED]
        return np.bincount(answers, minlength=1).max() / result.num_examples

    found = {label: each.certification for label, each in results.items()}
    first = next(iter(found.values()))
    radii, path = np.linspace(0, first.max_radius, 200), study.folder / "swat-figure-5.png"
    lines = {label: [each.accuracy_at(radius) for radius in radii.tolist()] for label, each in found.items()}
    with figures.panels(path, 1, 1, (7.5, 3.6)) as ((axes,),):
        figures.accuracies(
            axes, radii, lines, xlabel="L2 radius", ylabel="Certified accuracy", ylim=(0, None)
        )
        figures.legend(axes)
    return [
        "## Figure 5: certified accuracy",
        f"Smoothing with sigma {first.sigma:g}, {first.draws:,} draws and alpha {first.alpha:g}, on "
        f"{first.num_examples:,} test examples. The draws cap the radius at {first.max_radius:.3g}. "
        "No model was trained with noise. The last column is the share of the examples that get the "
        "commonest answer: a vote that always gives one class is certified too.",
        figures.link(path, "Certified accuracy against the L2 radius"),
        _percentages(
            [*(f"Radius {radius:g}" for radius, _ in first.certified_accuracy), "Abstained", "One class"],
            {
                label: [*dict(each.certified_accuracy).values(), each.abstention_rate, commonest(each)]
                for label, each in found.items()
            },
        ),
    ]


def _percentages(columns: list[str], rows: Mapping[str, list[float]]) -> Table:
    return Table(("Method", *columns), [(label, *map(pages.percent, row)) for label, row in rows.items()])
