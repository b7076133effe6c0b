"""Data sets by their name in tensorflow-datasets."""

import contextlib
import difflib
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from swat_tf.data.containers import Split, Stored, check_size
from swat_tf.data.on_disk import ImagesOnDisk
from swat_tf.data.readers import pixels

PROBE_SECONDS = 6.0
_NAME = re.compile(r"[A-Za-z]\w*(/[\w.+-]+)?(:[\d.*]+)?")


def read(
    name: str, data_dir: str | os.PathLike[str] | None, reading: pixels.Reading, test_only: bool
) -> Stored:
    builder = _builder(name, data_dir)
    keys = builder.info.supervised_keys or ("image", "label")
    if not _is_classification(builder.info.features, keys):
        raise ValueError(
            f"{name} does not pair one array of numbers with one class. Save what you need as .npz."
        )
    shape = _example_shape(builder.info.features[keys[0]], reading.shape, name)
    if not builder.is_prepared():
        _prepare(builder)
    splits: dict[str, Split] = {}
    for split in ("test", "validation", "train"):
        part = "train" if split == "train" else "test"
        if split in builder.info.splits and part not in splits and not (test_only and splits):
            x, y = _read_split(builder, split, keys, shape, reading)
            if y.max() >= 0:  # A test set whose labels are secret has −1 for each.
                splits[part] = x, y
    if not splits:
        raise ValueError(
            f"{name} has no labelled train, test or validation split: {list(builder.info.splits)}."
        )
    return Stored(splits, getattr(builder.info.features[keys[1]], "names", None) or None)


def _builder(name: str, data_dir: str | os.PathLike[str] | None) -> Any:
    missing = f"There is no file, folder or data set named {name!r}."
    if not _NAME.fullmatch(name):
        raise ValueError(missing)
    import tensorflow_datasets as tfds

    try:
        return tfds.builder(name, data_dir=data_dir)
    except tfds.core.registered.DatasetNotFoundError:
        close = difflib.get_close_matches(name, tfds.list_builders(with_community_datasets=False), 1, 0.8)
        raise ValueError(missing + (f" Did you mean {close[0]!r}?" if close else "")) from None


def _is_classification(features: Any, keys: Sequence[Any]) -> bool:
    import tensorflow_datasets as tfds

    if len(keys) != 2 or not all(isinstance(key, str) and key in features for key in keys):
        return False
    x, y = (features[key].get_tensor_info() for key in keys)
    if not all(isinstance(info, tfds.features.TensorInfo) for info in (x, y)):
        return False
    return np.dtype(x.np_dtype).kind in "uif" and np.dtype(y.np_dtype).kind in "bui" and not y.shape


def _example_shape(feature: Any, image_shape: Sequence[int] | None, name: str) -> tuple[int, ...]:
    shape = tuple(feature.shape)
    if image_shape is not None and _holds_images(feature):
        return (*image_shape, 1 if shape[2] == 1 else 3)[:3]
    if None in shape:
        raise ValueError(f"The examples of {name} differ in size. If they are images, give `image_shape`.")
    return shape


def _prepare(builder: Any) -> None:
    import requests
    import tensorflow_datasets as tfds

    manual = builder.data_dir_root / "downloads" / "manual"
    urls = [
        url
        for url, info in (builder.url_infos or {}).items()
        if url.startswith("http") and not (info.filename and (manual / info.filename).exists())
    ]
    advice = (
        f"Connect and try again, or copy a prepared {builder.name} folder into {builder.data_dir_root}. "
        'Without a network you can use "fashion-mnist-sample", or your own IDX, .npz, CSV or image files.'
    )
    if urls and not _answers(urls[0]):
        raise ValueError(f"{builder.name} is not on this machine, and {urls[0]} does not answer. {advice}")
    try:
        # Its notices would land in the middle of a command's JSON.
        with contextlib.redirect_stdout(sys.stderr):
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except (requests.RequestException, tfds.download.DownloadError) as error:
        raise ValueError(f"{builder.name} could not be downloaded ({error}). {advice}") from error


def _answers(url: str) -> bool:
    """Whether a download can start. Left to itself, tensorflow-datasets retries for minutes."""
    import requests

    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(requests.RequestException):
            with requests.get(url, stream=True, timeout=PROBE_SECONDS) as response:
                status = response.status_code
            if status < 500:
                answered.set()

    # The timeout above doesn't cover looking up the host's name.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PROBE_SECONDS)
    return answered.is_set()


def _read_split(
    builder: Any, split: str, keys: Sequence[str], shape: tuple[int, ...], reading: pixels.Reading
) -> Split:
    feature = builder.info.features[keys[0]]
    pairs = builder.as_dataset(split=split).map(lambda example: (example[keys[0]], example[keys[1]]))
    if tuple(feature.shape) == shape and not (reading.crop and _holds_images(feature)):
        check_size((builder.info.splits[split].num_examples, *shape), builder.name)
        batches = list(pairs.batch(1024).as_numpy_iterator())
        return np.concatenate([x for x, _ in batches]), np.concatenate([y for _, y in batches])
    labels = []

    def conformed() -> Iterator[np.ndarray]:
        for x, y in pairs.as_numpy_iterator():
            labels.append(y)
            yield pixels.conform(Image.fromarray(x[..., 0] if x.shape[2] == 1 else x), shape, reading)

    return ImagesOnDisk.of(conformed()), np.array(labels)


def _holds_images(feature: Any) -> bool:
    return len(feature.shape) == 3 and feature.np_dtype == np.uint8
