"""Rebuild the packaged sample: `python swat_tf/data/sample/make.py FOLDER_OF_FASHION_MNIST_IDX_FILES`."""

import sys
from pathlib import Path

import numpy as np

from swat_tf.data.loading import SAMPLE
from swat_tf.data.readers import idx

PER_CLASS = {"train": 800, "test": 100}
CLASSES = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]

if __name__ == "__main__":
    arrays = {"class_names": np.array(CLASSES)}
    for part, (x, y) in idx.read(idx.find(Path(sys.argv[1]))).splits.items():
        first = np.sort(
            np.concatenate([np.flatnonzero(y == label)[: PER_CLASS[part]] for label in range(10)])
        )
        arrays |= {f"x_{part}": x[first], f"y_{part}": y[first]}
    np.savez_compressed(SAMPLE, allow_pickle=False, **arrays)
