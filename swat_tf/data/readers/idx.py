"""Folders of IDX files, the format of MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from swat_tf.data.containers import Stored, check_size

_NAME = re.compile(r"(.*?)(images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}

type Files = dict[str, dict[str, Path]]


def find(folder: Path) -> Files:
    """The "images" and "labels" files under each prefix, such as "train-" or "t10k-"."""
    files: Files = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.fullmatch(path.name)) and path.is_file() and not path.name.startswith("."):
            files.setdefault(match[1].lower(), {}).setdefault(match[2].lower(), path)
    return files


def read(files: Files) -> Stored:
    splits = {}
    for prefix, pair in files.items():
        part = "test" if re.search("t10k|test", prefix) else "train"
        if part in splits:
            raise ValueError(f"The folder has IDX files of several sets: {list(files)}. Keep one set in it.")
        if len(pair) < 2:
            ((kind, path),) = pair.items()
            raise ValueError(f"{path} has no matching {'labels' if kind == 'images' else 'images'} file.")
        splits[part] = _array(pair["images"]), _array(pair["labels"])
    return Stored(splits)


def _array(path: Path) -> np.ndarray:
    damaged = f"{path} is cut short or is not an IDX file. Copy or download it again."
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
                raise ValueError(damaged)
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            check_size(shape, path)
            dtype = np.dtype(_TYPES[magic[2]])
            size = math.prod(shape) * dtype.itemsize
            content = file.read(size + 1)
    except EOFError, gzip.BadGzipFile, zlib.error:
        raise ValueError(damaged) from None
    if len(content) != size:
        raise ValueError(damaged)
    return np.frombuffer(content, dtype).reshape(shape)
