"""Runs one of the definitions beside this file: searches, reports, and attacks the winner on the test set."""

import argparse
from pathlib import Path

import swat_tf


def run(preset, build_classifier, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default=preset.data, help="a local copy of the data set")
    parser.add_argument("--output", type=Path, default=Path("searches", preset.name))
    parser.add_argument("--max-trials", type=int, default=12)
    parser.add_argument("--epochs", type=int, default=preset.epochs)
    parser.add_argument(
        "--max-examples", type=int, default=2000, help="held-out, and test, examples to attack"
    )
    arguments = parser.parse_args()

    data = swat_tf.data.load(arguments.data)
    if data.train is None or data.test is None:
        parser.error("--data needs a training part and a test part.")
    search = swat_tf.tune(
        lambda hp: build_classifier(hp, data),
        *data.train,
        preset=preset,
        class_names=data.class_names,
        epochs=arguments.epochs,
        max_trials=arguments.max_trials,
        max_examples=arguments.max_examples,
        directory=arguments.output,
    )
    if search.best_path is None:  # A worker of a parallel search.
        return
    test = swat_tf.evaluate(
        search.best_path, *data.test, epsilon=preset.epsilon, max_examples=arguments.max_examples
    )
    print(search, test, sep="\n\n")
    print(swat_tf.report.write_search(arguments.output / "report.html", search, tests={"winner": test}))
