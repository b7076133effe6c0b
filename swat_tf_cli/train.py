"""`swat-tf train`: train, export, and attack the export."""

import dataclasses
import hashlib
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
    fail_under: Annotated[
        str | None,
        typer.Option(help="Publish the export only if it passes this gate, as in `evaluate`: 0.7 or 70%."),
    ] = None,
    allow_warning: options.AllowWarning = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Train a robust classifier, attack its export, and publish it. If interrupted, run it again to go on."""
    least, strategy = options.threshold(fail_under), setup.strategy()

    from swat_tf.experiments import release
    from swat_tf.storage.workspace import Workspace

    workspace = Workspace(output / _folder_name(request, method, weight, seed))
    job = setup.prepare(request, method=method, weight=weight, folder=workspace)
    if least is not None:
        release.check_stated_norm(request.norm, job.norm)
    with shell.progress_bar() as progress:
        done = release.train_and_publish(
            job,
            output,
            workspace,
            strategy,
            seed=seed,
            gradients=gradients,
            fail_under=least,
            allow_warnings=allow_warning or (),
            callbacks=[_reporter(progress)],
            attacks=attacks,
            max_examples=max_examples,
            progress=progress,
        )
    if done is None:
        return
    is_published = done.gate is None or done.gate.passed
    shell.messages.print(
        f"{'Exported to' if is_published else 'Not published. The model is kept in'} {done.path}"
    )
    if json:
        judged = {} if done.gate is None else {"gate": dataclasses.asdict(done.gate)}
        shell.print_json({"path": str(done.path), **done.result.to_dict(), **judged, "history": done.history})
    else:
        shell.results.print(done.result)
    shell.announce(done.gate)


def _folder_name(request: setup.Request, method: str | None, weight: float | None, seed: int) -> str:
    """Named for the settings, so that the same command finds its checkpoints and another doesn't."""
    # Stored folders go by this name, so the order is fixed, and the later ones count only when given.
    later = ("image_shape", "class_names", "flip", "shift")
    given = [(k, v) for k, v in vars(request).items() if k not in later or v]
    settings = dict([*given[:3], ("method", method), ("weight", weight), *given[3:], ("seed", seed)])
    model = request.model_file.read_bytes() if request.model_file and request.model_file.is_file() else b""
    return f".training-{hashlib.sha256(repr(settings).encode() + model).hexdigest()[:12]}"


def _reporter(progress: Callable[[float, float | None, str], None]) -> Any:
    import keras

    class Reporter(keras.callbacks.Callback):
        async_safe = True

        def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
            self._epoch = epoch

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            steps = self.params["steps"]
            progress(self._epoch * steps + batch + 1, self.params["epochs"] * steps, "Training")

        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            guard = f", attack steps {logs['attack_steps']:.0f}" if "attack_steps" in logs else ""
            figures = f"loss {logs['loss']:.3f}, clean accuracy {logs['accuracy']:.1%}{guard}"
            shell.messages.print(f"Epoch {epoch + 1}/{self.params['epochs']}: {figures}")

    return Reporter()
