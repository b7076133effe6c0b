"""The SWAT paper's views of clean and adversarial logits: figures 6 and 7, and the t-SNE."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import stats

from studies import alignment, figures, pages, swat_attacks
from studies.study import Study
from studies.subject import Subject
from swat_tf import distances
from swat_tf.attacks import FGSM
from swat_tf.report import plots
from swat_tf.report.embedding import map_logits
from swat_tf.results.display import Block, Table
from swat_tf.storage.workspace import Workspace

_MOST_DRAWN = 48
_VIEWS = ("Clean", "FGSM", "PGD", "C&W")


class Batch(NamedTuple):
    """Logits, before and after FGSM, and a stateless seed for the directions."""

    clean: np.ndarray
    adversarial: np.ndarray
    labels: np.ndarray
    seed: tf.Tensor

    @property
    def directions(self) -> np.ndarray:
        return distances.random_directions(alignment.DIRECTIONS, self.clean.shape[1], self.seed).numpy()


class Logits(NamedTuple):
    """One model's. `views` has shape (clean and each attack, examples, classes), and `places` is its map."""

    batches: list[Batch]
    views: np.ndarray
    places: np.ndarray


def batches(study: Study, subject: Subject) -> list[Batch]:
    """Random test batches of the training size, under the attack that the paper trains on."""
    x, y = study.test
    size = min(study.preset.batch_size, len(y))
    count = min(study.budget.batches, len(y) // size)
    rows = np.random.default_rng(0).permutation(len(y))[: count * size]
    test = x[rows], y[rows]
    parts = subject.logits(test), subject.logits(test, FGSM(), study.preset.epsilon), test[1]
    clean, adversarial, labels = (np.split(part, count) for part in parts)
    return [Batch(clean[i], adversarial[i], labels[i], tf.constant([0, i])) for i in range(count)]


def measure(study: Study, subject: Subject) -> Logits:
    test = study.sample(study.budget.embedded_examples)
    attacks = None, FGSM(), swat_attacks.paper_pgd(study).build(), swat_attacks.fixed_cw(1.0)
    views = np.stack([subject.logits(test, attack, study.preset.epsilon) for attack in attacks])
    (places,) = Workspace(subject.place / "measured").recall(["t-SNE", views], lambda: (_embedded(views),))
    return Logits(batches(study, subject), views, places)


def _embedded(views: np.ndarray) -> np.ndarray:
    """One map for all the views, so that an example that no attack moved stays in one place."""
    places, shape = map_logits(np.concatenate(views), len(views)), (*views.shape[:2], 2)
    # A model that gives every input the same answer has no map.
    return np.zeros(shape) if places is None else places.reshape(shape)


def figure_6(study: Study, results: Mapping[str, Logits], shown: str) -> list[Block]:
    def row(of: list[Batch]) -> list[str]:
        share, paired, sliced, by_label = np.mean([_matching(batch) for batch in of], axis=0)
        return [pages.percent(share), *(f"{value:.3g}" for value in (paired, by_label, sliced))]

    drawn, path = results[shown].batches, study.folder / "swat-figure-6.png"
    _draw_matches(path, drawn[0])
    chance = np.mean([alignment.chance_of_same_label(batch.labels) for batch in drawn])
    return [
        "## Figure 6: how logits are matched",
        f"{_conditions(study, drawn)}, along {alignment.DIRECTIONS} random directions. A random matching "
        f"joins equal labels {chance:.1%} of the time. The last three columns are the mean squared length of "
        f"a match. The figure shows up to {_MOST_DRAWN} examples along one direction, for {shown}.",
        figures.link(path, "Clean and adversarial logits, matched in pairs, by rank, and by rank in a class"),
        Table(
            ("Method", "Matches by rank with equal labels", "In pairs", "By rank in a class", "By rank"),
            [(label, *row(each.batches)) for label, each in results.items()],
        ),
    ]


def _matching(batch: Batch) -> list[float]:
    a, b, directions = batch.clean, batch.adversarial, batch.directions
    return [
        alignment.same_label_share(a, b, batch.labels, directions),
        float(np.mean(((a - b) @ directions.T) ** 2)),
        float(distances.squared_sliced_wasserstein(a, b, directions)),
        float(distances.squared_sliced_wasserstein(a, b, directions, batch.labels)),
    ]


def _draw_matches(path: Path, batch: Batch) -> None:
    labels = batch.labels[:_MOST_DRAWN]
    a, b = (logits[:_MOST_DRAWN] @ batch.directions[0] for logits in (batch.clean, batch.adversarial))
    matchings = {
        "In pairs (ALP)": np.arange(len(a)),
        "By rank (SWAT)": alignment.sorted_partners(a, b),
        "By rank in a class (SWAT*)": alignment.sorted_partners(a, b, labels),
    }
    with figures.panels(path, 1, 3, (12, 2.4)) as (row,):
        for axes, (title, partners) in zip(row, matchings.items(), strict=True):
            axes.plot([a, b[partners]], [0, 1], color=plots.MUTED, linewidth=0.6)
            for height, values in enumerate((a, b)):
                axes.scatter(values, np.full(len(a), height), c=figures.class_colors(labels), zorder=3)
            axes.set(title=title, xlabel="Projected logits", yticks=[], ymargin=0.1)
            axes.grid(False)
        row[0].set_yticks([0, 1], ["Clean", "FGSM"])


def figure_7(study: Study, result: Logits, shown: str) -> list[Block]:
    values = {
        name: np.array([float(estimate(each.clean, each.adversarial, each.seed)) for each in result.batches])
        for name, estimate in alignment.estimators().items()
    }
    exact, path = values["Exact"], study.folder / "swat-figure-7.png"
    with figures.panels(path, 1, 1, (8, 3.4)) as ((axes,),):
        for (name, line), color in zip(values.items(), plots.COLORS, strict=False):
            axes.plot(np.arange(1, len(line) + 1), line, label=name, color=color, marker="o", markersize=3)
        axes.set(xlabel="Batch", ylabel="Squared distance", yscale="log")
        figures.plain_numbers(axes.yaxis)
        axes.locator_params(axis="x", integer=True)
        figures.legend(axes)
    rows = [
        (
            name,
            f"{line.mean():.3g}",
            f"{line.mean() / exact.mean():.3g}",
            f"{stats.spearmanr(line, exact).statistic:.2f}",
        )
        for name, line in values.items()
    ]
    return [
        "## Figure 7: sliced, generalized and exact distances",
        f"{_conditions(study, result.batches)}, for {shown} after its last epoch. Distances are squared. "
        "`python -m studies.distance_times` times them.",
        figures.link(path, "Four distances between clean and adversarial logits, batch by batch"),
        Table(("Distance", "Mean", "Ratio to exact", "Rank correlation with exact"), rows),
    ]


def embeddings(study: Study, results: Mapping[str, Logits]) -> list[Block]:
    labels, path = study.sample(study.budget.embedded_examples)[1], study.folder / "swat-t-sne.png"
    with figures.panels(path, len(_VIEWS), len(results), (0.4 + 1.3 * len(results), 5.6)) as grid:
        for column, (label, each) in zip(grid.T, results.items(), strict=True):
            column[0].set_title(label.strip("`").replace(" + ", " +\n"), fontsize=10)
            for axes, places in zip(column, each.places, strict=True):
                size = min(800 / len(labels), 8)
                axes.scatter(*places.T, c=figures.class_colors(labels), s=size, linewidths=0)
                axes.update_datalim(np.concatenate(each.places))
                axes.set(xticks=[], yticks=[])
        for axes, view in zip(grid[:, 0], _VIEWS, strict=True):
            axes.set_ylabel(view)
    rows = [
        (
            label,
            *(
                f"{alignment.relative_distance(each.views[0], view, classes):.3f}"
                for classes in (None, labels)
                for view in each.views[1:]
            ),
        )
        for label, each in results.items()
    ]
    return [
        "## The t-SNE of logits",
        f"{len(labels):,} test examples, coloured by class. FGSM and PGD are figure 4's at L∞ "
        f"{pages.epsilon_name(study.preset.epsilon)}, and C&W has c = 1. A column shares one map. The table "
        "gives the exact squared distance from the clean logits, over their variance: lower is closer.",
        figures.link(path, "t-SNE of each model's logits, clean and under three attacks"),
        Table(("Method", *_VIEWS[1:], *(f"{view}, in a class" for view in _VIEWS[1:])), rows),
    ]


def _conditions(study: Study, of: list[Batch]) -> str:
    attack = f"FGSM at L∞ {pages.epsilon_name(study.preset.epsilon)}"
    return f"{len(of)} test batches of {len(of[0].labels)}, clean and under {attack}"
