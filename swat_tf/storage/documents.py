"""JSON documents that say what they are and which format version they follow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson

from swat_tf.storage import atomic
from swat_tf.storage.atomic import Location


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY) + b"\n"


def loads(text: bytes) -> Any:
    return orjson.loads(text)


def plain(value: Any) -> Any:
    """The value as it would be read back: lists, dictionaries, text and numbers."""
    return loads(dumps(value))


def stamp(kind: str, contents: dict[str, Any], version: int = 1) -> dict[str, Any]:
    return {"format": kind, "format_version": version, **contents}


def unstamp(kind: str, document: Any, latest: int = 1) -> dict[str, Any]:
    """The contents of a stamped document, if it is of this kind and of a version up to `latest`."""
    if not isinstance(document, dict) or document.get("format") != kind:
        raise ValueError(f"This is not a swat-tf {kind} document.")
    version = document.get("format_version")
    if version not in range(1, latest + 1):
        raise ValueError(
            f"This {kind} has format version {version}, and this release reads up to {latest}. "
            "Upgrade swat-tf to open it."
        )
    return {key: value for key, value in document.items() if key not in ("format", "format_version")}


def write(path: Location, kind: str, contents: dict[str, Any]) -> None:
    atomic.write_bytes(path, dumps(stamp(kind, contents)))


def read(path: Location, kind: str) -> dict[str, Any]:
    return parse(path, lambda document: unstamp(kind, document))


def parse[Parsed](path: Location, parser: Callable[[Any], Parsed]) -> Parsed:
    """Gives a file's JSON to `parser`, and names the file in any error."""
    try:
        return parser(loads(Path(path).expanduser().read_bytes()))
    except ValueError as error:
        raise ValueError(f"Can't read {path}: {error}") from None
