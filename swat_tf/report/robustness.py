"""The report on one model: any of its evaluations, curves, distortions and certificates."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.data import Data
from swat_tf.report import advice, page, plots
from swat_tf.report.embedding import embed
from swat_tf.report.gallery import exhibits
from swat_tf.results import Certification, Curve, Distortion, Evaluation, Result, interval
from swat_tf.storage import atomic

_KINDS = (Evaluation, Curve, Distortion, Certification)
_RADII_DRAWN = 200
_TITLE = "Robustness report"


def write(
    path: atomic.Location,
    *results: Result,
    title: str = _TITLE,
    data: Data | None = None,
    gallery: bool | None = None,
    facts: Mapping[str, object] | None = None,
    gate: tuple[bool, str] | None = None,
) -> Path:
    """Writes what `render` gives to one HTML file, atomically.

    Example:
        swat_tf.report.write("report.html", swat_tf.evaluate(model, x, y, epsilon=0.1), title="Fashion")
    """
    return page.write(path, render(*results, title=title, data=data, gallery=gallery, facts=facts, gate=gate))


def render(
    *results: Result,
    title: str = _TITLE,
    data: Data | None = None,
    gallery: bool | None = None,
    facts: Mapping[str, object] | None = None,
    gate: tuple[bool, str] | None = None,
) -> str:
    """A page that needs no other file and runs no script.

    Args:
        *results: From `evaluate`, `accuracy_curve`, `minimal_distortion` and `certify`, any number of each.
        title: The page's heading.
        data: What `swat_tf.data.load` gave. It names a table's features, and says if the data is public.
        gallery: Show some inputs, clean and attacked. By default, only if `data` is a public data set.
        facts: Labels and values to list under the title, such as the model's name.
        gate: Whether a release gate passed, and why.
    """
    if not results or not all(isinstance(result, _KINDS) for result in results):
        raise ValueError(
            "A report takes results of evaluate, accuracy_curve, minimal_distortion or certify. Received: "
            f"{[type(result).__name__ for result in results]}. `swat_tf.results.load` opens a saved one."
        )
    page.check_installed()
    show_inputs = bool(data and data.public) if gallery is None else gallery
    feature_names = data.feature_names if data else None
    sections: list[dict[str, Any]] = []
    for result in sorted(results, key=lambda result: _KINDS.index(type(result))):
        section: dict[str, Any] = {"result": result, "kind": type(result).__name__.lower()}
        if isinstance(result, Evaluation):
            section["embedding"] = embed(result)
            section["exhibits"] = exhibits(result, feature_names) if show_inputs else None
        elif isinstance(result, Curve):
            section["plot"] = _curve_plot(result)
        elif isinstance(result, Distortion):
            section |= _distortion(result)
        elif isinstance(result, Certification):
            section["plot"] = _certified_plot(result)
        sections.append(section)
    return page.render(
        "robustness.html",
        title=title,
        facts=facts or {},
        gate=gate,
        sections=sections,
        incomplete=not all(result.complete for result in results),
        in_doubt=any(result.doubts for result in results),
        warnings=list(dict.fromkeys(warning for result in results for warning in result.warnings)),
        advice=advice,
    )


def _curve_plot(curve: Curve) -> plots.Picture:
    epsilons, accuracies = zip(*curve.recall_points.items(), strict=True)
    band = [interval(accuracy, curve.num_attacked) for accuracy in accuracies]
    figure = "Accuracy" if curve.threat.target is None else "Recall"
    return plots.accuracy_lines(
        [plots.Line(f"{figure}, with its 95% interval", epsilons, accuracies, band)],
        f"Epsilon ({curve.threat.norm_name})",
        f"{figure} under attack",
        f"{figure} against epsilon",
    )


def _certified_plot(result: Certification) -> plots.Picture:
    # Each step has the accuracy at its right end, so the drawing never overstates.
    radii = np.linspace(0, result.max_radius * (1 - 1e-9), _RADII_DRAWN)
    accuracies = [result.accuracy_at(radius) for radius in radii]
    band = [interval(accuracy, result.num_examples) for accuracy in accuracies]
    return plots.accuracy_lines(
        [plots.Line("Certified accuracy, with its 95% interval", radii, accuracies, band, steps=True)],
        "Radius (L2)",
        "Certified accuracy",
        "Certified accuracy against radius",
        mark=(result.max_radius, f"The ceiling for {result.draws:,} draws"),
    )


def _distortion(result: Distortion) -> dict[str, Any]:
    found = result.distances[result.success].T
    if not found.size:
        return {"plot": None, "rows": []}
    with plots.chart() as axes:
        axes.hist(found[1], bins=20, range=(0, found[1].max()), color=plots.COLORS[0], edgecolor="white")
        axes.set(xlabel="Distortion (L2)", ylabel="Examples")
        axes.locator_params(axis="y", integer=True)
        axes.locator_params(axis="x", nbins=6)
        plot = plots.picture(axes, "Histogram of the L2 distortions")
    norms = zip(("L1", "L2", "L∞"), found, strict=True)
    return {"plot": plot, "rows": [(name, each.mean(), np.median(each), each.min()) for name, each in norms]}
