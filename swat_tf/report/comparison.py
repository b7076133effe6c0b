"""The report on a comparison: one table, and every method's curve on one chart."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from swat_tf.formats import atomic
from swat_tf.report import page, plots
from swat_tf.results.comparison import Comparison


def write_comparison(
    path: str | os.PathLike[str],
    comparison: Comparison,
    *,
    title: str = "Comparison of training methods",
    facts: Mapping[str, object] | None = None,
) -> Path:
    """Writes one HTML file, atomically."""
    html = page.render(
        "comparison.html", title=title, facts=facts or {}, comparison=comparison, curves=_curves(comparison)
    )
    atomic.write_bytes(path, html.encode())
    return Path(path)


def _curves(comparison: Comparison) -> plots.Picture | None:
    lines = [
        plots.Line(method, comparison.epsilons or [], runs.mean(0), np.stack([runs.min(0), runs.max(0)], 1))
        for method, runs in comparison.curves.items()
    ]
    if not lines:
        return None
    threat = comparison.threat
    per_feature = np.ndim(threat.epsilon) > 0
    return plots.accuracy_lines(
        lines,
        f"{'Multiple of the budgets' if per_feature else 'Epsilon'} ({threat.norm_name})",
        "Accuracy under attack",
        "Each method's accuracy against epsilon",
        mark=(1.0 if per_feature else threat.epsilon, "The training epsilon"),
    )
