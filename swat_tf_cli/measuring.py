"""What `evaluate` and `certify` share: their options, their checks and their output."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from swat_tf_cli import options, shell

if TYPE_CHECKING:
    from swat_tf.classifiers import Classifier
    from swat_tf.results import Gate, Result


def _panel(title: str) -> Callable[..., Any]:
    return functools.partial(typer.Option, rich_help_panel=title)


_reading, _served, _writing = _panel("Reading the model"), _panel("Served models"), _panel("Output")

_OTHER_FLAGS = {
    "model": "MODEL",
    "output": "--model-output",
    "version": "--model-version",
    "headers": "--header",
    "ignore_columns": "--ignore-column",
    "text_columns": "--text-column",
    "probabilities=False": "--logits",
}


@dataclasses.dataclass(kw_only=True, repr=False)
class Request:
    """The options of both commands."""

    model: Annotated[
        str,
        typer.Argument(
            help="An export's folder, a .keras, .tflite or .onnx file, a preset, or a server's address."
        ),
    ]
    data: options.Data
    bounds: options.Bounds = None
    max_examples: options.MaxExamples = None
    batch_size: options.BatchSize = None
    xla: options.Xla = None
    seed: options.Seed = 0
    label_column: options.LabelColumn = None
    ignore_columns: options.IgnoreColumns = None
    text_columns: options.TextColumns = None
    image_shape: options.ImageShape = None
    crop: options.Crop = None
    unseen: Annotated[
        bool,
        typer.Option("--unseen", help="The model was trained on none of this data, so use all of it."),
    ] = False
    directory: Annotated[
        Path | None, typer.Option(help="Keep progress in this folder, so that the same command resumes.")
    ] = None

    json: options.Json = False
    output: Annotated[Path | None, _writing(help="Save the result as JSON.")] = None
    labels: Annotated[
        bool, _writing("--labels", help="Keep each example's label and predictions in the JSON.")
    ] = False
    report: Annotated[Path | None, _writing(help="Write a self-contained HTML report.")] = None

    class_names: Annotated[
        str | None,
        _reading(help=f"{options.CLASS_NAMES_HELP} Default: as recorded."),
    ] = None
    preprocessing: options.Preprocessing = None
    mean: options.Mean = None
    std: options.Deviation = None
    modules: options.Modules = None
    signature: Annotated[str | None, _reading(help="One of a SavedModel's signatures.")] = None
    model_output: Annotated[str | None, _reading(help="One of several outputs, by name or position.")] = None
    model_version: Annotated[int | None, _reading(min=0, help="Default: the newest.")] = None
    probabilities: Annotated[
        bool | None,
        _reading("--probabilities/--logits", help="What the scores are. Default: found by trial."),
    ] = None

    header: Annotated[
        list[str] | None, _served(help="'Name: value', or @FILE with one a line, for every request.")
    ] = None
    query_budget: Annotated[int | None, _served(min=1, help="Send at most this many inputs in all.")] = None
    request_size: Annotated[int | None, _served(min=1, help="The most inputs in one request.")] = None
    timeout: Annotated[float | None, _served(help="Seconds to wait for one reply.")] = None
    retries: Annotated[int | None, _served(min=0, help="Further attempts at a failed request.")] = None
    parallel_requests: Annotated[int | None, _served(min=1, help="The most requests in flight.")] = None
    ca_file: Annotated[Path | None, _served(help="The certificate to trust, in PEM.")] = None
    cert_file: Annotated[Path | None, _served(help="The client's own certificate, in PEM.")] = None
    key_file: Annotated[Path | None, _served(help="The client certificate's private key.")] = None
    allow_unencrypted: Annotated[
        bool,
        _served("--allow-unencrypted", help="Send headers or a password to another machine without TLS."),
    ] = False


taking_request = options.taking(Request, 2, _OTHER_FLAGS)


def check_outputs(request: Request) -> None:
    """Refuses now what would otherwise fail, or destroy something, after the long work."""
    taken = {Path(request.model).expanduser().resolve(), Path(request.data).expanduser().resolve()}
    if request.directory:
        _check_writable(request.directory.resolve(), "--directory")
        taken.add(request.directory.resolve())
    for option, path in (("--output", request.output), ("--report", request.report)):
        if path is None:
            continue
        if path.exists() and not path.is_file():
            raise ValueError(f"{option} takes a file's name, and {path} is a folder or a device.")
        if path.resolve() in taken:
            raise ValueError(f"{option} would overwrite {path}, which this command also uses.")
        _check_writable(path.resolve().parent, option)
        taken.add(path.resolve())
    if request.report:
        from swat_tf import report

        report.check_installed()


def _check_writable(folder: Path, option: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise ValueError(f"{option} can't be written in {existing}: {error.strerror}.") from None


def open_model(request: Request) -> Classifier:
    from swat_tf import classifiers

    same_name = (
        "signature probabilities query_budget request_size timeout retries parallel_requests "
        "ca_file cert_file key_file"
    )
    loading: Any = {name: getattr(request, name) for name in same_name.split()}
    options.import_modules(request.modules)
    return classifiers.load(
        request.model,
        preprocessing=options.preprocessing(request.preprocessing, request.mean, request.std),
        jit_compile=request.xla,
        output=request.model_output,
        version=request.model_version,
        headers=_headers(request.header) if request.header else None,
        allow_unencrypted=request.allow_unencrypted or None,
        **loading,
    )


def _headers(given: list[str]) -> dict[str, str]:
    lines = []
    for text in given:
        lines += Path(text[1:]).read_text("utf-8-sig").splitlines() if text.startswith("@") else [text]
    pairs = [line.partition(":") for line in lines if line.strip()]
    if not all(colon for _, colon, _ in pairs):
        # The text is not repeated: it may be a secret.
        raise ValueError("--header takes 'Name: value', or @FILE with one such header a line.")
    return {name.strip(): value.strip() for name, _, value in pairs}


class Subject:
    """A model, opened once so that every measurement sees one version, and the data to try it on."""

    def __init__(self, request: Request, classifier: Classifier, bounds: Any) -> None:
        from swat_tf.experiments.setup import for_testing
        from swat_tf.storage.workspace import Workspace

        self.request, self.classifier, self._bounds = request, classifier, bounds
        self.workspace = Workspace(request.directory) if request.directory else None
        with shell.progress_bar() as progress:
            self.data, self.notes = for_testing(
                classifier,
                request.data,
                bounds=bounds,
                class_names=options.class_names(request.class_names),
                image_shape=options.image_shape(request.image_shape),
                label_column=request.label_column,
                ignore_columns=request.ignore_columns,
                text_columns=request.text_columns,
                unseen=request.unseen,
                crop=request.crop,
                progress=progress,
            )
        # Once, and only when work begins, so that bad input still gets one line.
        self._describe = functools.cache(functools.partial(shell.describe_job, self.data))

    @property
    def model_name(self) -> str:
        """With no host and no parent folders."""
        if address := getattr(self.classifier, "address", None):
            return address.name
        path = Path(self.request.model).expanduser().resolve()
        path = path.parent if path.name == "saved_model.pb" else path
        return path.parent.name if path.name.isdecimal() else path.name

    @property
    def data_name(self) -> str:
        return Path(self.request.data).name or Path(self.request.data).resolve().name

    def measure(self, function: Any, part: str, **arguments: Any) -> Any:
        """Calls `evaluate` or one of its kin, with a progress bar. It resumes in the subfolder `part`."""
        request = self.request
        # The library can't see these settings in a model that is already open.
        reading = {None: "", True: "-of-probabilities", False: "-of-logits"}[request.probabilities]
        with shell.progress_bar() as bar:

            def progress(done: float, total: float | None, label: str) -> None:
                self._describe()
                bar(done, total, f"{part} ({label})")

            return function(
                self.classifier,
                *self.data.evaluation,
                bounds=self._bounds,
                class_names=self.data.class_names,
                max_examples=request.max_examples,
                batch_size=request.batch_size,
                seed=request.seed,
                unseen=request.unseen or self.data.test is not None,
                directory=self.workspace and self.workspace.part(part + reading),
                progress=progress,
                **arguments,
            )


def finish(
    subject: Subject,
    result: Result,
    verdict: Gate | None,
    *,
    further: Mapping[str, Result] | None = None,
    gallery: bool | None = None,
) -> None:
    """Prints, then saves, then exits as the gate says. So a failed write doesn't lose the figures."""
    from swat_tf.storage import atomic, documents

    request, further = subject.request, further or {}
    result.notes += subject.notes
    document = result.to_dict(labels=request.labels) | {
        name: other.to_dict(labels=request.labels) for name, other in further.items()
    }
    if verdict is not None:
        document["gate"] = dataclasses.asdict(verdict)
    if request.json:
        shell.print_json(document)
        for warning in dict.fromkeys(w for each in (result, *further.values()) for w in each.warnings):
            shell.say("Warning", "yellow", warning)
    else:
        for each in (result, *further.values()):
            shell.results.print(each, "")
    if request.output:
        atomic.write_bytes(request.output.resolve(), documents.dumps(document))
    if request.report:
        from swat_tf import report

        report.write(
            request.report.resolve(),
            result,
            *further.values(),
            data=subject.data,
            gallery=gallery,
            facts={"Model": subject.model_name, "Data": subject.data_name},
            gate=(verdict.passed, verdict.reason) if verdict is not None else None,
        )
        shell.say("Report", "bold", request.report)
    shell.announce(verdict)
