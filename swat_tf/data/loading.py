"""Finds the reader for a source, and brings what it read into one form."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.core.progress import Lines, Progress
from swat_tf.data.containers import Data, Stored, check_size, fitting_in_memory
from swat_tf.data.examples import as_inputs, as_labels
from swat_tf.data.on_disk import ImagesOnDisk
from swat_tf.data.readers import catalog, class_lists, idx, images, npz, pixels, sheets

SAMPLE = Path(__file__).parent / "sample" / "fashion-mnist.npz"
_SAMPLE_NAMES = ("fashionmnistsample", "fmnistsample")
# Spellings without case or punctuation, and their names in tensorflow-datasets.
_WELL_KNOWN = {
    "fashionmnist": "fashion_mnist",
    "fmnist": "fashion_mnist",
    "mnist": "mnist",
    "svhn": "svhn_cropped",
    "svhncropped": "svhn_cropped",
    "cifar10": "cifar10",
    "cifar100": "cifar100",
}


def load(
    source: str | os.PathLike[str],
    *,
    class_names: Sequence[str] | os.PathLike[str] | None = None,
    test_only: bool = False,
    pixel_range: tuple[float, float] = (0.0, 1.0),
    image_shape: Sequence[int] | None = None,
    crop: float | None = None,
    interpolation: str = "bilinear",
    image_reading: int = pixels.LATEST_READING,
    on_disk: bool = False,
    label_column: str | None = None,
    feature_columns: Sequence[str] | None = None,
    ignore_columns: Sequence[str] = (),
    text_columns: Sequence[str] = (),
    data_dir: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Data:
    """Read a labelled data set. Nothing is unpickled.

    Args:
        source: An `.npz` file; a table (`.csv`, `.tsv`, `.txt`, `.xlsx` or `.parquet`); a folder of IDX
            files, of images by class, or with tables named `train` and `test`; "fashion-mnist-sample", which
            ships in the package; or a tensorflow-datasets name such as "fashion-mnist", "mnist", "svhn",
            "cifar10" or "cifar100". A path that exists wins over a name.
        class_names: The classes in the order of a model's outputs, or the `Path` of a file that lists them.
            The source may lack some of them.
        test_only: Leave out the training part if there is a test part.
        pixel_range: What 0 and 255 become in 8-bit images. Other values are never rescaled.
        image_shape: `(height, width)` or `(height, width, channels)`, to which image files and images from
            tensorflow-datasets are brought.
        crop: Keep the centre of each image, instead of stretching it to that shape. 1 keeps as much as fits,
            and 0.875 is usual for ImageNet.
        interpolation: How to resize, by its name in Keras.
        image_reading: 2 shows images as a viewer does, and resizes them as Keras does. Give 1 for a model
            that was trained on what swat-tf 0.1.0 read.
        on_disk: Leave decoded images in a temporary file, as `ImagesOnDisk`, so that memory stays level.
        label_column: A table's column of labels. By default, the one named label, class, target or y.
        feature_columns: A table's input columns, in the model's order. By default, all the others but
            those that only identify a row.
        ignore_columns: Columns to leave out of that default.
        text_columns: Columns to read as text, spelled as in the file, whatever they look like. If any feature
            is text, the inputs are a DataFrame.
        data_dir: Where tensorflow-datasets keeps its data.
        progress: Called with (image files read, files in all, label).

    Raises:
        ValueError: The source is missing, unreadable, ambiguous or too large. The message gives the fix.
    """
    if not pixel_range[0] < pixel_range[1]:
        raise ValueError(f"`pixel_range` must be (lowest, highest). Received: {pixel_range}.")
    reading = pixels.Reading(image_shape, image_reading, crop, interpolation)
    path = Path(source).expanduser()
    spelling = "" if path.exists() else re.sub(r"[-_ ]", "", str(source).lower())
    if isinstance(class_names, os.PathLike):
        folders = {name for _, inner, _ in os.walk(path) for name in inner}
        class_names = class_lists.read(Path(class_names).expanduser(), folders)
    with fitting_in_memory(source):
        if spelling in _SAMPLE_NAMES:
            stored = npz.read(SAMPLE)
        elif not path.exists():
            stored = catalog.read(_WELL_KNOWN.get(spelling, str(source)), data_dir, reading, test_only)
        elif path.suffix.lower() == ".npz":
            stored = npz.read(path)
        elif table_files := sheets.find(path):
            from swat_tf.data.readers import tables  # It imports pandas and Arrow.

            stored = tables.read(
                table_files, label_column, feature_columns, ignore_columns, text_columns, class_names
            )
        elif path.is_file():
            raise ValueError(
                f"{path} is not an .npz, .csv, .tsv, .txt, .xlsx or .parquet file. For images or IDX files, "
                "give their folder."
            )
        elif idx_files := idx.find(path):
            stored = idx.read(idx_files)
        else:
            stored = images.read(path, reading, test_only, class_names, progress or Lines())

    raw = {"test": stored.splits["test"]} if test_only and "test" in stored.splits else stored.splits
    _check_parts(stored, source)
    # Text labels are numbered over every part, so that `test_only` can't change the order.
    is_table = stored.feature_names is not None
    labels, names = number_classes(
        [y for _, y in stored.splits.values()], stored.class_names, class_names, is_table
    )
    numbers = dict(zip(stored.splits, labels, strict=True))
    with fitting_in_memory(source):
        splits = {
            part: (x if is_table else _inputs(x, pixel_range, on_disk, source), numbers[part])
            for part, (x, _) in raw.items()
        }
    is_image = all(_is_image(x) for x, _ in raw.values())
    return Data(
        train=splits.get("train"),
        test=splits.get("test"),
        class_names=names,
        bounds=(float(pixel_range[0]), float(pixel_range[1])) if is_image else None,
        feature_names=stored.feature_names,
        public=spelling in _WELL_KNOWN or spelling in _SAMPLE_NAMES,
    )


def _check_parts(stored: Stored, source: object) -> None:
    for part, (x, y) in stored.splits.items():
        if x.ndim < 2 or x.size == 0:
            raise ValueError(f"The {part} part of {source} has no examples: its inputs have shape {x.shape}.")
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"The {part} part of {source} has {len(x)} examples but labels of shape {y.shape}."
            )
    inputs = [x for x, _ in stored.splits.values()]
    if len({(x.shape[1:], _is_8_bit_image(x)) for x in inputs}) > 1:
        found = " and ".join(f"{x.dtype} {x.shape[1:]}" for x in inputs)
        raise ValueError(f"The parts of {source} must hold the same kind of example, not {found}.")


def _is_8_bit_image(x: np.ndarray) -> bool:
    return x.ndim >= 3 and x.dtype == np.uint8


def _is_image(x: np.ndarray) -> bool:
    """Errs toward yes: 0-255 floats then fail the check of their bounds, rather than look robust."""
    if x.ndim != 3 or _is_8_bit_image(x):
        return x.ndim >= 3
    return bool(x.min() >= 0 and (x.max() <= 1 or (x.max() <= 255 and np.array_equal(x, np.round(x)))))


def _inputs(x: Any, pixel_range: tuple[float, float], on_disk: bool, source: object) -> Any:
    levels = np.linspace(*pixel_range, 256).astype("float32")
    if isinstance(x, ImagesOnDisk):
        if on_disk:
            return x.scaled(levels)
        check_size(x.shape, source)
        return np.asarray(x.scaled(levels))
    if _is_8_bit_image(x):
        return levels[x[..., None] if x.ndim == 3 else x]
    x = as_inputs(x)
    if not np.isfinite([x.min(), x.max()]).all():
        raise ValueError(f"{source} holds NaN or infinite inputs. Fill them in, or drop those examples.")
    return x


MAX_CLASSES = 100_000


def number_classes(
    labels: list[np.ndarray],
    stored_names: Sequence[str] | None,
    wanted_names: Sequence[str] | None,
    is_table: bool = False,
) -> tuple[list[np.ndarray], tuple[str, ...] | None]:
    """Class numbers for each array of labels, and the classes' names if they have any.

    Whole numbers that could be positions among a model's outputs are kept, even with gaps: closing a gap
    would shift the classes of a test file that lacks one. Other numbers are codes, and become names.
    """
    labels = [_flatten(y) for y in labels]
    names = stored_names if wanted_names is None else wanted_names
    names = None if names is None else tuple(map(str, names))
    if names is not None and len(set(names)) < len(names) and wanted_names is not None:
        if tuple(stored_names or ()) != names:
            raise ValueError(f"`class_names` must not repeat a name. Received: {list(names)}.")
        wanted_names = None
    if labels[0].dtype.kind in "US":
        names = names or tuple(np.unique(np.concatenate(labels).astype(str)).tolist())
    elif stored_names is not None:
        if wanted_names is not None:
            labels = [np.array(stored_names)[as_labels(y, len(y), len(stored_names))] for y in labels]
    elif names is None:
        values = np.unique(np.concatenate(labels))
        if _are_codes(values, is_table):
            return number_classes(labels, None, [_spell(value) for value in values])
    elif all(name.lstrip("-").isdecimal() for name in names):
        labels = [np.array([_spell(value) for value in y]) for y in labels]
    return [as_labels(y, len(y), len(names) if names else MAX_CLASSES, names) for y in labels], names


def _are_codes(values: np.ndarray, is_table: bool) -> bool:
    """Such as −1 and 1, years, or a table's 200 and 404. `values` are distinct and rising."""
    if is_table and values[-1] >= 100 and len(values) < values[-1] / 2:
        return True
    return bool(not 0 <= values[0] <= 1000 or values[-1] >= MAX_CLASSES)


def _flatten(y: np.ndarray) -> np.ndarray:
    return y.reshape(-1) if y.size == len(y) else as_labels(y, len(y), y.shape[-1])


def _spell(value: float) -> str:
    if not float(value).is_integer():
        raise ValueError(f"Labels must be whole class numbers or names. Found {value:g}.")
    return str(int(value))
