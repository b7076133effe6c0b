"""The SWAT paper's t-SNE of clean and adversarial logits."""

from typing import NamedTuple

import numpy as np

from swat_tf.report import plots
from swat_tf.results import Evaluation

_MOST_EXAMPLES = 500
_FEWEST_POINTS = 10


class Embedding(NamedTuple):
    """Two views of one map, with the number of examples on it."""

    clean: plots.Picture
    attacked: plots.Picture
    legend: list[plots.Key]
    examples: int


def map_logits(logits: np.ndarray, fewest: int) -> np.ndarray | None:
    """A place in the plane for each row, or None if fewer than `fewest` rows differ."""
    from sklearn.manifold import TSNE

    # A constant added to all logits changes no answer. An unbroken example must stay one point.
    points, source = np.unique(logits - logits.mean(axis=1, keepdims=True), axis=0, return_inverse=True)
    if len(points) < fewest:
        return None
    tsne = TSNE(perplexity=min(30, len(points) / 4), init="random", max_iter=500, random_state=0)
    return tsne.fit_transform(points / np.abs(points).max())[source.ravel()]


def embed(result: Evaluation) -> Embedding | None:
    """A sample of the ten commonest classes. None without logits, or with too few that differ."""
    if result.clean_logits is None or result.adversarial_logits is None:
        return None
    present, counts = np.unique(result.labels, return_counts=True)
    classes = np.sort(present[np.argsort(-counts, kind="stable")[: len(plots.COLORS)]])
    rows = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(result.labels, classes)))
    rows = rows[:_MOST_EXAMPLES]
    logits = np.concatenate([result.clean_logits[rows], result.adversarial_logits[rows]]).astype("float64")
    places = map_logits(logits, _FEWEST_POINTS)
    if places is None:
        return None
    before, after = np.split(places, 2)
    colors = np.array(plots.COLORS)[np.searchsorted(classes, result.labels[rows])]

    def view(where: np.ndarray, crossed: np.ndarray, alt: str) -> plots.Picture:
        with plots.chart(5, 4) as axes:
            axes.scatter(*where[~crossed].T, c=colors[~crossed], s=20, alpha=0.75, linewidths=0)
            axes.scatter(*where[crossed].T, c=colors[crossed], s=30, marker="x", linewidths=1.5)
            axes.update_datalim(places)
            axes.set_axis_off()
            return plots.picture(axes, alt)

    broken = (before != after).any(axis=1)
    return Embedding(
        view(before, np.zeros_like(broken), "t-SNE of the clean logits"),
        view(after, broken, "t-SNE of the logits after the attacks"),
        [
            plots.Key(result.class_name(c), color, "dot")
            for c, color in zip(classes, plots.COLORS, strict=False)
        ],
        len(rows),
    )
