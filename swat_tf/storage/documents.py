"""JSON documents that say what they are and which format version they follow."""

import os
from pathlib import Path
from typing import Any

import orjson

from swat_tf.storage import atomic

FORMAT_VERSION = 1


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY) + b"\n"


def plain(value: Any) -> Any:
    """The value as it would be read back: lists, dictionaries, text and numbers."""
    return orjson.loads(dumps(value))


def stamp(kind: str, contents: dict[str, Any]) -> dict[str, Any]:
    return {"format": kind, "format_version": FORMAT_VERSION, **contents}


def unstamp(kind: str, document: Any) -> dict[str, Any]:
    """The contents of a stamped document, if it is of this kind and a version that we know."""
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f"This is not a swat-tf {kind} document.")
    version = document.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This {kind} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade swat-tf to open it."
        )
    return {key: value for key, value in document.items() if key not in ("format", "format_version")}


def loads(text: bytes, kind: str) -> dict[str, Any]:
    return unstamp(kind, orjson.loads(text))


def write(path: str | os.PathLike[str], kind: str, contents: dict[str, Any]) -> None:
    atomic.write_bytes(path, dumps(stamp(kind, contents)))


def read(path: str | os.PathLike[str], kind: str) -> dict[str, Any]:
    try:
        return loads(Path(path).expanduser().read_bytes(), kind)
    except ValueError as error:
        raise ValueError(f"Can't read {path}: {error}") from None
