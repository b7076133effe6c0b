"""The reports on many runs: a search's winner and Pareto front, and a comparison's table and curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.report import page, plots
from swat_tf.results import Evaluation
from swat_tf.results.comparison import Comparison
from swat_tf.results.trials import (
    COMPLETED,
    LAMBDA,
    LEARNING_RATE,
    OBJECTIVES,
    TRAINING_EPSILON,
    SearchResult,
    Trial,
)
from swat_tf.storage import atomic

_BLUE, _ORANGE, _GREEN, _RED = plots.COLORS[:4]
_PALE = "#aab3c0"
_AXES = {LAMBDA: "Lambda", TRAINING_EPSILON: "Training epsilon", LEARNING_RATE: "Learning rate"}


def write_search(
    path: atomic.Location,
    search: SearchResult,
    *,
    tests: Mapping[str, Evaluation] | None = None,
    title: str = "Search report",
    facts: Mapping[str, object] | None = None,
) -> Path:
    """Writes one HTML file, atomically. `tests` names evaluations on a test set, such as the winner's."""
    scored = [trial for trial in search.records if trial.measurement]
    varied = [name for name in _AXES if len({trial.hyperparameters.get(name) for trial in scored}) > 1]
    html = page.render(
        "search.html",
        title=title,
        facts=facts or {},
        search=search,
        objective=OBJECTIVES[search.objective],
        tests=tests or {},
        trade_off=_trade_off(search, scored) if scored else None,
        landscape=_landscape(scored) if {LAMBDA, TRAINING_EPSILON} <= set(varied) else None,
        by_setting=[_by_setting(search, scored, name) for name in varied],
    )
    return page.write(path, html)


def _trade_off(search: SearchResult, trials: Sequence[Trial]) -> plots.Picture:
    def place(trial: Any) -> tuple[float, float]:
        return trial.measurement.clean_accuracy, trial.measurement.robust_accuracy

    with plots.chart() as axes:
        legend = _scatter(axes, search, trials, place)
        if front := search.pareto_front:
            axes.plot(*zip(*map(place, front), strict=True), color=_BLUE, linewidth=1.2, zorder=1)
            legend.append(plots.Key("Pareto front", _BLUE))
        if search.min_clean_accuracy:
            axes.axvline(search.min_clean_accuracy, color=_RED, linestyle="dashed", linewidth=1.2)
            legend.append(plots.Key("Floor on clean accuracy", _RED, "dashed"))
        axes.set(xlabel="Clean accuracy", ylabel="Robust accuracy")
        axes.locator_params(nbins=6)
        for axis in (axes.xaxis, axes.yaxis):
            plots.as_percentages(axis)
        return plots.picture(axes, "Clean against robust accuracy, with the Pareto front", legend)


def _by_setting(search: SearchResult, trials: Sequence[Trial], name: str) -> plots.Picture:
    with plots.chart(height=3.0) as axes:
        legend = _scatter(axes, search, trials, lambda trial: (trial.hyperparameters[name], trial.score))
        _setting_axis(axes, "x", name, trials)
        axes.set_ylabel("Score")
        plots.as_percentages(axes.yaxis)
        return plots.picture(axes, f"Score by {_AXES[name].lower()}", legend)


def _landscape(trials: Sequence[Trial]) -> plots.Picture:
    places = [(trial.hyperparameters[LAMBDA], trial.hyperparameters[TRAINING_EPSILON]) for trial in trials]
    scores = [trial.score for trial in trials]
    with plots.chart() as axes:
        dots = axes.scatter(*zip(*places, strict=True), c=scores, s=90, edgecolors="white", zorder=2)
        for trial, place in zip(trials, places, strict=True):
            _number(axes, trial, place)
        _setting_axis(axes, "x", LAMBDA, trials)
        _setting_axis(axes, "y", TRAINING_EPSILON, trials)
        bar = axes.figure.colorbar(dots, label="Score")
        plots.as_percentages(bar.ax.yaxis)
        return plots.picture(axes, "Score by lambda and training epsilon")


def _scatter(axes: Any, search: SearchResult, trials: Sequence[Trial], place: Any) -> list[plots.Key]:
    best = search.best_trial

    def key(trial: Trial) -> plots.Key:
        if trial is best:
            return plots.Key("Winner", _GREEN, "dot")
        if trial.number == 0:
            return plots.Key("Default setting", _ORANGE, "dot")
        return plots.Key(*(("Trial", _BLUE) if trial.status == COMPLETED else ("Can't win", _PALE)), "dot")

    for trial in trials:
        axes.scatter(
            *place(trial), color=key(trial).color, edgecolors="white", s=60, zorder=2 + (trial is best)
        )
        _number(axes, trial, place(trial))
    return sorted(set(map(key, trials)), reverse=True)


def _number(axes: Any, trial: Trial, place: tuple[float, float]) -> None:
    axes.annotate(str(trial.number), place, (5, 4), textcoords="offset points", fontsize=8)


def _setting_axis(axes: Any, which: str, name: str, trials: Sequence[Trial]) -> None:
    values = [trial.hyperparameters[name] for trial in trials]
    axis = getattr(axes, f"{which}axis")
    axis.set_label_text(_AXES[name])
    if 0 < 5 * min(values) < max(values):
        from matplotlib import ticker

        axes.set(**{f"{which}scale": "log"})
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if max(values) < 300 * min(values) else (1,)))
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axes.locator_params(axis=which, nbins=6)
    axis.set_major_formatter("{x:g}")


def write_comparison(
    path: atomic.Location,
    comparison: Comparison,
    *,
    title: str = "Comparison of training methods",
    facts: Mapping[str, object] | None = None,
) -> Path:
    """Writes one HTML file, atomically."""
    html = page.render(
        "comparison.html", title=title, facts=facts or {}, comparison=comparison, curves=_curves(comparison)
    )
    return page.write(path, html)


def _curves(comparison: Comparison) -> plots.Picture | None:
    lines = [
        plots.Line(method, comparison.epsilons or [], runs.mean(0), np.stack([runs.min(0), runs.max(0)], 1))
        for method, runs in comparison.curves.items()
    ]
    if not lines:
        return None
    threat = comparison.threat
    per_feature = threat.is_per_feature
    return plots.accuracy_lines(
        lines,
        f"{'Multiple of the budgets' if per_feature else 'Epsilon'} ({threat.norm_name})",
        "Accuracy under attack",
        "Each method's accuracy against epsilon",
        mark=(1.0 if per_feature else threat.epsilon, "The training epsilon"),
    )
