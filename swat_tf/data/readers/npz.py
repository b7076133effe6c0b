"""NumPy's `.npz` archives."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from swat_tf.data.containers import Stored, check_size

_ROLES = {
    **dict.fromkeys(["x", "image", "images", "data", "features", "inputs", "arr0"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets", "arr1"], "y"),
}
_PART = re.compile("train(?:ing)?|test|val(?:id|idation)?")


def read(path: Path) -> Stored:
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
            splits = {
                part: (_array(archive, pair["x"]), _array(archive, pair["y"]))
                for part, pair in _pairs(keys, path).items()
            }
            names = _array(archive, "class_names").astype(str).tolist() if "class_names" in keys else None
    except zipfile.BadZipFile, zlib.error, EOFError:
        raise ValueError(f"{path} is cut short or is not an .npz file. Write it with numpy.savez.") from None
    return Stored(splits, names)


def _pairs(keys: list[str], path: Path) -> dict[str, dict[str, str]]:
    """The keys of the inputs and the labels of each part."""
    found: dict[str, dict[str, str]] = {}
    for key in keys:
        letters = re.sub(r"[-_ ]", "", key.lower())
        if role := _ROLES.get(_PART.sub("", letters)):
            match = _PART.search(letters)
            pair = found.setdefault(
                {"tr": "train", "te": "test", "va": "val"}[match[0][:2]] if match else "", {}
            )
            if pair.setdefault(role, key) != key:
                raise ValueError(f"{path} has both {pair[role]!r} and {key!r}. Keep the one that is meant.")
    chosen = {"train": found.get("train") or found.get(""), "test": found.get("test") or found.get("val")}
    pairs = {part: pair for part, pair in chosen.items() if pair}
    if not pairs or any(len(pair) < 2 for pair in pairs.values()) or "arr_2" in keys:
        raise ValueError(
            f"{path} has the arrays {keys}. Name them x and y, or x_train, y_train, x_test and y_test."
        )
    return pairs


def _array(archive: zipfile.ZipFile, key: str) -> np.ndarray:
    with archive.open(f"{key}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
        check_size(shape, archive.filename)
        if dtype.hasobject:
            raise ValueError(
                f"{key!r} in {archive.filename} holds pickled Python objects, which are never loaded. "
                'Save numbers with .astype("float32"), and text with .astype(str).'
            )
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
