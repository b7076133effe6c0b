"""The layout of an export: numbered SavedModels, their signatures, and what they record."""

import dataclasses
import enum
import keyword
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from swat_tf.core.threat import Threat
from swat_tf.storage import documents

KIND, FORMAT_VERSION = "export", 2
# In `details`, for a model that was trained on another reading of image files than the latest.
IMAGE_READING = "image_reading"
# TensorFlow keeps `assets.extra` for files that neither it nor TensorFlow Serving needs.
METADATA_FILE = Path("assets.extra", "swat_tf.json")

DEFAULT_SIGNATURE = "serving_default"
LOGITS_SIGNATURE = "logits"
GRADIENTS_SIGNATURE = "gradients"
METADATA_SIGNATURE = "swat_tf_metadata"

INPUTS = "inputs"
OUTPUTS = "outputs"
LOGITS = "logits"
LOGIT_WEIGHTS = "logit_weights"
GRADIENTS = "gradients"
UNUSED = "unused"
METADATA = "metadata"
SHAPES = "shapes"
# Ends the names of signatures and tensors with raw float32. TensorFlow Serving gives such outputs in base64.
BYTES = "_bytes"


def signature_keys(names: Sequence[str]) -> list[str]:
    """What several inputs are called in a signature, which allows only lower-case identifiers."""
    keys = [re.sub(r"[^a-z0-9_]", "_", name.lower()) for name in names]
    is_usable = [key[:1].isalpha() and not keyword.iskeyword(key) for key in keys]
    return [
        key if usable and [*keys, LOGIT_WEIGHTS].count(key) == 1 else f"input_{place}_"
        for place, (key, usable) in enumerate(zip(keys, is_usable, strict=True))
    ]


def is_saved_model(path: Path) -> bool:
    return (path / "saved_model.pb").is_file()


def version_of(path: Path) -> int | None:
    return int(path.name) if path.name.isascii() and path.name.isdigit() else None


def versions(folder: Path) -> dict[int, Path]:
    """The SavedModels in a parent folder, by version."""
    numbered = ((version_of(path), path) for path in folder.iterdir())
    return {version: path for version, path in numbered if version is not None and is_saved_model(path)}


class Default(enum.Enum):
    """Marks an argument left to the model's record, where `None` already means something."""

    RECORDED = "recorded"


RECORDED = Default.RECORDED


@dataclasses.dataclass(frozen=True)
class Metadata:
    """The training threat, the class order and free-form details such as the method. All are optional."""

    threat: Threat | None = None
    class_names: tuple[str, ...] | None = None
    details: dict[str, Any] = dataclasses.field(default_factory=dict)

    def threat_at(
        self,
        epsilon: Any,
        norm: str | None = None,
        bounds: Any = RECORDED,
        target: Any = RECORDED,
        threshold: Any = RECORDED,
    ) -> Threat:
        """The threat to test under: what the user says, else what is recorded, else L-infinity in (0, 1).

        Budgets by name are as a rule a table's, so they are unbounded unless told.
        """
        recorded = self.threat or Threat(0.0, bounds=None if isinstance(epsilon, Mapping) else (0.0, 1.0))
        given = {"bounds": bounds, "target": target, "threshold": threshold}
        chosen = {name: getattr(recorded, name) if it is RECORDED else it for name, it in given.items()}
        return Threat(epsilon, recorded.norm if norm is None else norm, **chosen)

    def to_dict(self) -> dict[str, Any]:
        threat = self.threat and self.threat.to_dict()
        return {"threat": threat, "class_names": self.class_names, "details": self.details}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Metadata:
        threat, names = stored["threat"], stored["class_names"]
        return cls(threat and Threat(**threat), names and tuple(names), stored["details"])


def unstamp(document: Any) -> dict[str, Any]:
    """The contents of an export's record, brought up to the latest format."""
    contents = documents.unstamp(KIND, document, FORMAT_VERSION)
    if document["format_version"] == 1:
        contents["details"] |= first_reading(contents["input_shape"])
    return contents


def first_reading(example_shape: Sequence[int | None]) -> dict[str, int]:
    """What a model of format 1 left unsaid."""
    return {IMAGE_READING: 1} if len(example_shape) in (2, 3) else {}


def check_details(details: dict[str, Any] | None) -> None:
    try:
        documents.dumps(details)
    except TypeError as error:
        raise ValueError(f"`details` must be fit for JSON: {error}") from None
