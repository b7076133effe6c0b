"""What `train`, `tune` and `compare` share."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from swat_tf_cli import options, shell

if TYPE_CHECKING:
    import tensorflow as tf

    from swat_tf.experiments.setup import Setup

DataOrPreset = Annotated[
    str | None, typer.Option("--data", help=f"{options.DATA_HELP} By default, the preset's.")
]
Network = Annotated[str | None, typer.Option(help="small-cnn (for images), mlp (for tables), resnet-20...")]
TrainExamples = Annotated[int | None, typer.Option(min=1, help="Train on a stratified sample of this size.")]


@dataclasses.dataclass(kw_only=True)
class Request:
    """The options of every command that trains."""

    data: DataOrPreset = None
    epsilon: options.Epsilon = None
    preset: Annotated[str | None, typer.Option(help="Named settings, such as sat-cifar10-resnet-20.")] = None
    network: Network = None
    model_file: Annotated[
        str | None,
        typer.Option(
            "--model",
            help="Your own classifier, as a .keras file. Or a pretrained backbone, such as hf://timm/resnet18.a1_in1k.",
        ),
    ] = None
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the data: 10, or the preset's.")] = (
        None
    )
    batch_size: options.BatchSize = None
    learning_rate: Annotated[
        float | None, typer.Option(min=0, help="The peak rate: 0.01, or the preset's.")
    ] = None
    norm: options.Norm = None
    bounds: options.Bounds = None
    label_column: options.LabelColumn = None
    ignore_columns: options.IgnoreColumns = None
    train_examples: TrainExamples = None
    image_shape: options.ImageShape = None
    class_names: Annotated[str | None, typer.Option(help=options.CLASS_NAMES_HELP)] = None
    flip: Annotated[
        bool, typer.Option("--flip", help="Mirror half of the training images. Not for digits or text.")
    ] = False
    shift: Annotated[
        int | None, typer.Option(min=0, help="Move each training image by up to this many pixels.")
    ] = None
    crop: options.Crop = None
    class_weight: Annotated[
        str | None, typer.Option(help="'balanced', or weights for some classes: cat=3,dog=0.5.")
    ] = None
    freeze: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=1,
            help="Keep this share of the model's first layers as they are. 1 trains only the head.",
        ),
    ] = None
    preprocessing: options.Preprocessing = None
    mean: options.Mean = None
    std: options.Deviation = None
    modules: options.Modules = None
    text_columns: options.TextColumns = None
    threat_file: options.ThreatFile = None
    target: options.Target = None
    untargeted: options.Untargeted = False
    threshold: options.Threshold = None
    xla: options.Xla = None

    @property
    def threat(self) -> dict[str, Any]:
        flags = {name: getattr(self, name) for name in ("epsilon", "norm", "bounds", "target", "threshold")}
        return options.threat(self.threat_file, self.untargeted, **flags)

    @property
    def model(self) -> Path | str | None:
        return Path(self.model_file) if self.model_file and "://" not in self.model_file else self.model_file


taking_request = options.taking(
    Request,
    3,
    {"ignore_columns": "--ignore-column", "text_columns": "--text-column", "model_file": "--model"},
)


def prepare(request: Request, **further: Any) -> Setup:
    parsed = {
        "image_shape": options.image_shape(request.image_shape),
        "class_names": options.class_names(request.class_names),
        "class_weight": options.class_weight(request.class_weight),
        "preprocessing": options.preprocessing(request.preprocessing, request.mean, request.std),
        "model_file": request.model,
        "jit_compile": request.xla,
        **request.threat,
    }
    used_here = ("mean", "std", "modules", "threat_file", "untargeted", "xla")
    given = {name: value for name, value in vars(request).items() if name not in used_here}
    from swat_tf.experiments.setup import for_training

    options.import_modules(request.modules)
    with shell.progress_bar() as progress:
        job = for_training(**given | parsed | further, progress=progress)
    shell.describe_job(job.data)
    return job


def strategy() -> tf.distribute.Strategy:
    """Every visible GPU, and every worker in `TF_CONFIG`. Call it before TensorFlow does any work."""
    import tensorflow as tf

    if "TF_CONFIG" in os.environ:
        return tf.distribute.MultiWorkerMirroredStrategy()
    several = len(tf.config.list_logical_devices("GPU")) > 1
    return tf.distribute.MirroredStrategy() if several else tf.distribute.get_strategy()


def library_arguments(job: Setup, request: Request, epsilons: str | None) -> dict[str, Any]:
    return {
        "epsilon": None if request.threat["epsilon"] is None else job.preset.epsilon,
        "epsilons": None if epsilons is None else options.numbers(epsilons, "--epsilons"),
        "preset": job.preset,
        "norm": job.norm,
        "bounds": job.data.bounds,
        **job.goal,
        "class_names": job.data.class_names,
        "details": job.details,
    }


def facts(job: Setup, request: Request) -> dict[str, str]:
    """For under a report's title, with no parent folders."""
    network = Path(job.start.source).name if job.start else job.preset.network
    return {"Data": Path(request.data or job.preset.data or "").resolve().name, "Network": network}


def can_report() -> bool:
    """The work is worth doing without its report, which the same command can add later."""
    from swat_tf import report

    try:
        report.check_installed()
    except ImportError as error:
        shell.say("Warning", "yellow", f"There will be no HTML report. {error}")
        return False
    return True
