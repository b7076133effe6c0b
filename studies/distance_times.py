"""The times that the SWAT paper gives with its figure 7. They need an idle machine, so they stand apart."""

import os
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from studies import alignment, command, pages, swat_logits, swat_paper
from studies.study import Study
from swat_tf.results.display import Table

ROUNDS = 3


def run(study: Study) -> Path:
    """Time the distances of the SWAT paper's figure 7, on the logits of its own method."""
    entry = swat_paper.entries(study.preset, study.warmup)["swat-paper"]
    (subject,) = study.train({"swat-paper": entry}).values()
    batches = swat_logits.batches(study, subject)
    estimators = alignment.estimators()
    seconds: dict[str, list[float]] = {name: [] for name in estimators}
    # The distances take turns, so that a busy moment slows them all.
    for batch in [batches[0], *batches * ROUNDS]:
        a, b = tf.constant(batch.clean), tf.constant(batch.adversarial)
        for name, estimate in estimators.items():
            start = time.perf_counter()
            float(estimate(a, b, batch.seed))
            seconds[name].append(time.perf_counter() - start)
    medians = {name: float(np.median(times[1:])) for name, times in seconds.items()}
    rows = [(name, f"{1000 * each:.2f}", f"{each / medians['Sliced']:.1f}") for name, each in medians.items()]
    count, classes = batches[0].clean.shape
    return pages.write(
        study.folder / "distance-times.md",
        [
            "# The times of figure 7",
            f"The median of {ROUNDS * len(batches)} calls on {count} clean and {count} adversarial rows of "
            f"{classes} logits, with {os.cpu_count()} CPU cores. SciPy solves the exact distance. The others "
            "are TensorFlow graphs, timed after tracing and without gradients.",
            Table(("Distance", "Milliseconds", "Ratio to sliced"), rows),
        ],
    )


if __name__ == "__main__":
    command.application(run)()
