"""Opens a model, and reads the data as that model's record says."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swat_tf_cli import options, shell

if TYPE_CHECKING:
    from swat_tf.classifiers import Classifier
    from swat_tf.data import Data
    from swat_tf_cli.measuring import Request


@dataclasses.dataclass
class Subject:
    """A model, opened once so that every measurement sees one version, and the data to try it on."""

    request: Request
    classifier: Classifier
    data: Data
    bounds: Any
    notes: list[str]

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
        with shell.progress_bar() as progress:
            return function(
                self.classifier,
                *self.data.evaluation,
                bounds=self.bounds,
                class_names=self.data.class_names,
                max_examples=request.max_examples,
                batch_size=request.batch_size,
                seed=request.seed,
                unseen=request.unseen or self.data.test is not None,
                directory=request.directory and request.directory / (part + reading),
                progress=lambda done, total, label: progress(done, total, f"{part}: {label}"),
                **arguments,
            )


def open_model(request: Request) -> Classifier:
    from swat_tf import classifiers

    same_name = "signature probabilities query_budget request_size timeout retries ca_file cert_file key_file"
    return classifiers.load(
        request.model,
        output=request.model_output,
        version=request.model_version,
        headers=_headers(request.header) if request.header else None,
        **{name: getattr(request, name) for name in same_name.split()},
    )


def read_data(request: Request, classifier: Classifier) -> Subject:
    import swat_tf

    record = classifier.metadata
    recorded_bounds = record.threat_at(0.0).bounds
    bounds = record.threat_at(0.0, bounds=options.bounds(request.bounds, recorded_bounds)).bounds
    names = options.class_names(request.class_names, record.class_names)
    if request.bounds is None:
        classifier.check_default_bounds()
    pixel_range = options.pixel_range(bounds, recorded_bounds)
    data = swat_tf.data.load(
        request.data,
        test_only=True,
        class_names=names,
        pixel_range=pixel_range,
        image_shape=options.image_shape(request.image_shape) or image_shape(classifier.input_shape),
        label_column=request.label_column or record.details.get("label_column"),
        feature_columns=record.details.get("feature_names"),
        ignore_columns=request.ignore_columns or (),
    )
    classifier.prepare(data.input_shape)
    notes = []
    if names is None and data.class_names:
        _check_class_order(data.class_names, classifier.num_classes)
        if not data.public:
            notes.append("The model records no class order, so the data's is assumed: alphabetical for text.")
    if data.test is None and not (request.unseen or record.details.get("held_out")):
        notes.append(
            "All of the data was used, as it has no test part. Training examples would flatter the model."
        )
    if data.bounds and pixel_range != bounds:
        notes.append("Any 8-bit images were scaled to [{:g}, {:g}].".format(*pixel_range))
    return Subject(request, classifier, data, bounds, notes)


def _check_class_order(found: tuple[str, ...], num_classes: int) -> None:
    """Refuses the data's own order where it can't be the model's, or where two orders are as likely."""
    if len(found) != num_classes:
        cause = f"The data has {len(found)} classes and the model has {num_classes}"
    elif all(map(str.isdecimal, found)) and list(found) != sorted(found, key=int):
        cause = "The classes' names sort differently as text and as numbers"
    else:
        return
    raise ValueError(
        f"{cause}, and the model doesn't record which output is which class. List all its classes, in the "
        "order of its outputs, with --class-names."
    )


def image_shape(declared: Any) -> tuple[int, ...] | None:
    """What image files are brought to, if the model takes images of one size."""
    if declared is None or len(declared) not in (2, 3) or None in declared:
        return None
    shape = (*declared, 1)[:3]
    return shape if shape[2] in (1, 3) else None


def _headers(given: list[str]) -> dict[str, str]:
    lines = []
    for text in given:
        lines += Path(text[1:]).read_text("utf-8-sig").splitlines() if text.startswith("@") else [text]
    pairs = [line.partition(":") for line in lines if line.strip()]
    if not all(colon for _, colon, _ in pairs):
        # The text is not repeated: it may be a secret.
        raise ValueError("--header takes 'Name: value', or @FILE with one such header a line.")
    return {name.strip(): value.strip() for name, _, value in pairs}
