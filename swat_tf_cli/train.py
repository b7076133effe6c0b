"""`swat-tf train`: train, export, and attack the export."""

import dataclasses
import hashlib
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
    keep_best: Annotated[
        bool,
        typer.Option(
            "--keep-best",
            help="Set a tenth of the training data aside, and keep the epoch that is most robust on it.",
        ),
    ] = False,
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
    least, strategy = options.bars(fail_under), setup.strategy()

    from swat_tf.experiments import release
    from swat_tf.storage.workspace import Workspace
    from swat_tf.training.progress import Reporter

    workspace = Workspace(output / (_folder_name(request, method, weight, seed) + "-best" * keep_best))
    job = setup.prepare(request, method=method, weight=weight, folder=workspace)
    if least is not None:
        release.check_stated(request.threat, job.threat)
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
            keep_best=keep_best,
            callbacks=[Reporter(lambda share: progress(share, 1, "Training")), _epoch_lines()],
            attacks=attacks,
            jit_compile=request.xla and "auto",  # A refusal must not come after the training.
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
    fields = vars(request) | {"model_file": request.model, "xla": None}
    first = list(fields).index("image_shape")
    given = [
        (k, v) for place, (k, v) in enumerate(fields.items()) if place < first or v or (k, v) == ("crop", 0)
    ]
    settings = dict([*given[:3], ("method", method), ("weight", weight), *given[3:], ("seed", seed)])
    files = [
        path for path in (request.model, request.threat_file) if isinstance(path, Path) and path.is_file()
    ]
    contents = b"".join(path.read_bytes() for path in files)
    return f".training-{hashlib.sha256(repr(settings).encode() + contents).hexdigest()[:12]}"


def _epoch_lines() -> Any:
    import keras

    class EpochLines(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            figures = f"loss {logs['loss']:.3f}, clean accuracy {logs['accuracy']:.1%}"
            figures += f", attack steps {logs['attack_steps']:.0f}" if "attack_steps" in logs else ""
            if "val_robust_accuracy" in logs:
                figures += f", {logs['val_robust_accuracy']:.1%} of the held-out examples withstand PGD-10"
            shell.messages.print(f"Epoch {epoch + 1}/{self.params['epochs']}: {figures}")

    return EpochLines()
