"""The layout of an export: numbered SavedModels, their signatures, and the metadata beside them."""

from pathlib import Path

KIND = "export"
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


def is_saved_model(path: Path) -> bool:
    return (path / "saved_model.pb").is_file()


def version_of(path: Path) -> int | None:
    return int(path.name) if path.name.isascii() and path.name.isdigit() else None


def versions(folder: Path) -> dict[int, Path]:
    """The SavedModels in a parent folder, by version."""
    numbered = ((version_of(path), path) for path in folder.iterdir())
    return {version: path for version, path in numbered if version is not None and is_saved_model(path)}
