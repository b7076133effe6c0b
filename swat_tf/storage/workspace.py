"""Folders in which long work keeps its progress."""

import os
from pathlib import Path
from typing import Any

import orjson

from swat_tf.storage import documents

MANIFEST = "swat_tf_run.json"


def as_folder(directory: str | os.PathLike[str]) -> Path:
    folder = Path(directory).expanduser()
    if folder.is_file():
        raise ValueError(f"{folder} is a file. Give a folder.")
    return folder


def refuse_other_work(folder: Path, taken: list[str]) -> None:
    """`taken` names what is in the folder that the work would overwrite."""
    if taken and not (folder / MANIFEST).exists():
        raise ValueError(f"{folder} holds other work ({', '.join(taken)}). Give a new folder.")


def data_fingerprints(folder: Path) -> list[str]:
    """Those of the data that the work in a folder began with. None if it hasn't begun."""
    manifest = folder.expanduser() / MANIFEST
    found = (
        orjson.loads(manifest.read_bytes()).get("identity", {}).get("data", []) if manifest.exists() else []
    )
    return found if isinstance(found, list) else [found]


def open_folder(
    folder: str | os.PathLike[str],
    kind: str,
    identity: dict[str, Any],
    defaults: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Claims `folder` for the work that `identity` describes, or checks that it is already that work's.

    Args:
        folder: Made if missing. It is left as it was on a mismatch.
        kind: The kind of work, such as `"evaluation"`.
        identity: Fingerprints and settings, fit for JSON, that must be equal in every run.
        defaults: Choices made at random, such as a seed that the user left open. The first run's are kept.

    Returns:
        The first run's `defaults`.
    """
    manifest = Path(folder) / MANIFEST
    identity = documents.plain(identity)
    if not manifest.exists():
        documents.write(manifest, kind, {"identity": identity, "defaults": defaults or {}})
    stored = documents.read(manifest, kind)
    changed = sorted(k for k in identity | stored["identity"] if identity.get(k) != stored["identity"].get(k))
    if changed:
        raise ValueError(
            f"{folder} holds another {kind}: it differs in {', '.join(changed)}. "
            "Use the same settings to go on with it, or give a new folder."
        )
    return stored["defaults"]
