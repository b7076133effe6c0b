"""`swat-tf train`: train, export, and attack the export."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from swat_tf_cli import options, setup, shell


@setup.taking_request
def train(
    request: setup.Request,
    output: Annotated[Path, typer.Option(help="The folder in which the export gets the next version.")],
    method: Annotated[str | None, typer.Option(help="swat (the default), sat, pgd, trades...")] = None,
    weight: Annotated[
        float | None, typer.Option(help="The weight, lambda, of the method's extra term.")
    ] = None,
    attacks: options.Suite = "quick",
    max_examples: options.MaxExamples = 2000,
    gradients: options.Gradients = False,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Train a robust classifier, export it, and attack the export. If interrupted, run it again to go on."""
    strategy = setup.strategy()

    import keras

    import swat_tf
    from swat_tf.configurable import constructor_arguments
    from swat_tf.formats import exports
    from swat_tf.training import workers

    job = setup.prepare(**vars(request), method=method)
    recipe = job.preset
    if weight is not None:
        if "weight" not in constructor_arguments(recipe.build_method(), swat_tf.methods.Method):
            raise ValueError(f"The method {recipe.method} has no --weight.")
        recipe = recipe.replace(method_options={**recipe.method_options, "weight": weight})
    if exports.is_saved_model(output):
        raise ValueError(f"{output} is itself a SavedModel. Give the folder that holds the versions.")
    checkpoints = output / _folder_name(request, method, weight, seed)

    keras.utils.set_random_seed(seed)
    with strategy.scope():
        model = recipe.build_model(job.data, job.build_classifier(), seed=seed, norm=job.norm)
    assert job.data.train and job.data.test
    with shell.progress_bar() as progress:
        reporter = _reporter(progress, recipe.epochs, -(-len(job.data.train[1]) // recipe.batch_size))
        history = recipe.fit(model, *job.data.train, verbose=0, callbacks=[reporter], directory=checkpoints)
        if not workers.is_chief(strategy):
            return
        path = _export_once(model, output, checkpoints, gradients=gradients, details=job.details)
        shell.messages.print(f"Exported to {path}")
        result = swat_tf.evaluate(
            path,
            *job.data.test,
            epsilon=recipe.epsilon,
            attacks=attacks,
            max_examples=max_examples,
            keep_examples=False,
            seed=seed,
            progress=progress,
        )
    shutil.rmtree(checkpoints)
    if json:
        shell.print_json({"path": str(path), **result.to_dict(), "history": history.history})
    else:
        shell.results.print(result)


def _export_once(model: Any, output: Path, checkpoints: Path, **settings: Any) -> Path:
    """After an interrupted attack, finds its export by the metadata, which has the weights' fingerprint."""
    import swat_tf
    from swat_tf.formats import atomic, exports

    note = checkpoints / ("export-with-gradients.json" if settings["gradients"] else "export.json")
    if note.exists():
        for path in exports.versions(output).values():
            metadata = path / exports.METADATA_FILE
            if metadata.exists() and metadata.read_bytes() == note.read_bytes():
                return path
    path = swat_tf.export(model, output, **settings)
    atomic.write_bytes(note, (path / exports.METADATA_FILE).read_bytes())
    return path


def _folder_name(request: setup.Request, method: str | None, weight: float | None, seed: int) -> str:
    """Named for the settings, so that the same command finds its checkpoints and another doesn't."""
    # Stored folders go by this name, so the order is fixed, and these two count only when given.
    given = [(k, v) for k, v in vars(request).items() if v or k not in ("image_shape", "class_names")]
    settings = dict([*given[:3], ("method", method), ("weight", weight), *given[3:], ("seed", seed)])
    model = request.model_file.read_bytes() if request.model_file else b""
    return f".training-{hashlib.sha256(repr(settings).encode() + model).hexdigest()[:12]}"


def _reporter(progress: Callable[[float, float | None, str], None], epochs: int, steps: int) -> Any:
    import keras

    class Reporter(keras.callbacks.Callback):
        async_safe = True

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self.done = epoch * steps

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            progress(self.done + batch + 1, epochs * steps, "Training")

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            guard = f", attack steps {logs['attack_steps']:.0f}" if "attack_steps" in logs else ""
            figures = f"loss {logs['loss']:.3f}, clean accuracy {logs['accuracy']:.1%}{guard}"
            shell.messages.print(f"Epoch {epoch + 1}/{epochs}: {figures}")

    return Reporter()
