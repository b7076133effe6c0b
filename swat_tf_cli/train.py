"""`swat-tf train`: train, export, and attack the export."""

import dataclasses
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from swat_tf_cli import gate, options, setup, shell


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
    fail_under: Annotated[
        str | None,
        typer.Option(help="Publish the export only if it passes this gate, as in `evaluate`: 0.7 or 70%."),
    ] = None,
    allow_warning: gate.AllowWarning = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Train a robust classifier, attack its export, and publish it. If interrupted, run it again to go on."""
    least = None if fail_under is None else gate.threshold(fail_under)
    strategy = setup.strategy()

    import keras

    import swat_tf
    from swat_tf.core.configurable import constructor_arguments
    from swat_tf.serving.exporting import publish
    from swat_tf.storage import exports
    from swat_tf.training import replicas

    checkpoints = output / _folder_name(request, method, weight, seed)
    job = setup.prepare(**vars(request), method=method, folder=checkpoints)
    recipe = job.preset
    if least is not None:
        gate.check_norm(request.norm, job.norm)
    if weight is not None:
        if "weight" not in constructor_arguments(recipe.build_method(), swat_tf.methods.Method):
            raise ValueError(f"The method {recipe.method} has no --weight.")
        recipe = recipe.replace(method_options={**recipe.method_options, "weight": weight})
    if exports.is_saved_model(output):
        raise ValueError(f"{output} is itself a SavedModel. Give the folder that holds the versions.")

    keras.utils.set_random_seed(seed)
    with strategy.scope():
        model = recipe.build_model(job.data, job.build_classifier(), seed=seed, norm=job.norm)
    assert job.data.train and job.data.test
    with shell.progress_bar() as progress:
        reporter = _reporter(progress, recipe.epochs, -(-len(job.data.train[1]) // recipe.batch_size))
        history = recipe.fit(model, *job.data.train, verbose=0, callbacks=[reporter], directory=checkpoints)
        if not replicas.is_chief(strategy):
            return
        # A server that watches `output` must not find the model before it has been attacked.
        waiting = checkpoints / ("export-with-gradients" if gradients else "export") / "1"
        if not waiting.exists():
            swat_tf.export(model, waiting.parent, gradients=gradients, details=job.details)
        result = swat_tf.evaluate(
            waiting,
            *job.data.test,
            epsilon=recipe.epsilon,
            attacks=attacks,
            max_examples=max_examples,
            keep_examples=False,
            seed=seed,
            progress=progress,
            unseen=True,
        )
    verdict = None if least is None else result.gate(least, allow_warning or ())
    if verdict is None or verdict.passed:
        path = publish(waiting, output)
        result.version = exports.version_of(path)
        shutil.rmtree(checkpoints)
        shell.messages.print(f"Exported to {path}")
    else:
        path, result.version = waiting, None
        shell.messages.print(f"Not published. The model is kept in {path}")
    if json:
        judged = {} if verdict is None else {"gate": dataclasses.asdict(verdict)}
        shell.print_json({"path": str(path), **result.to_dict(), **judged, "history": history.history})
    else:
        shell.results.print(result)
    if verdict is not None:
        gate.announce(verdict)


def _folder_name(request: setup.Request, method: str | None, weight: float | None, seed: int) -> str:
    """Named for the settings, so that the same command finds its checkpoints and another doesn't."""
    # Stored folders go by this name, so the order is fixed, and these two count only when given.
    given = [(k, v) for k, v in vars(request).items() if v or k not in ("image_shape", "class_names")]
    settings = dict([*given[:3], ("method", method), ("weight", weight), *given[3:], ("seed", seed)])
    model = request.model_file.read_bytes() if request.model_file and request.model_file.is_file() else b""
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
