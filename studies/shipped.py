"""Trains the model in saved_models/fashion_mnist, on the training set alone."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import swat_tf
from swat_tf_cli import shell

STAGES = ("fashion-mnist-wide", "fashion-mnist-wide-finish")


def main(
    data: str = "fashion-mnist",
    output: Annotated[Path, typer.Option(help="Gets the checkpoints and the export.")] = Path("runs/shipped"),
) -> None:
    loaded, classifier = swat_tf.data.load(data), None
    assert loaded.train is not None
    for stage in STAGES:
        preset = swat_tf.presets.get(stage)
        model = preset.build_model(loaded, classifier, seed=0)
        preset.fit(model, *loaded.train, verbose=2, directory=output / stage)
        classifier = model.classifier
    print(swat_tf.export(model, output / "export"))


if __name__ == "__main__":
    typer.run(shell.reporting_errors(main))
