"""Image augmentation for the input pipeline.

It sits there, not in the model, so that the attack perturbs the very image that the network is trained on.
"""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf import seeds
from swat_tf.examples import as_inputs, as_labels
from swat_tf.formats import fingerprint, resume
from swat_tf.training import AdversarialModel, feeding


def crop_and_flip(images: tf.Tensor, seed: tf.Tensor, padding: int = 4) -> tf.Tensor:
    """Shift each image by up to `padding` pixels each way, filling with zeros, and mirror half of them."""
    count, (height, width) = tf.shape(images)[0], images.shape[1:3]
    top, left = tf.unstack(tf.random.stateless_uniform([2, count, 1], seed, 0, 2 * padding + 1, tf.int32))
    mirrored = tf.random.stateless_uniform([count, 1], seeds.fold(seed, 1)) < 0.5
    columns = tf.where(mirrored, tf.range(width)[::-1], tf.range(width))
    padded = tf.pad(images, [[0, 0], [padding] * 2, [padding] * 2] + [[0, 0]] * (images.shape.rank - 3))
    rows = tf.gather(padded, top + tf.range(height), axis=1, batch_dims=1)
    return tf.ensure_shape(tf.gather(rows, left + columns, axis=2, batch_dims=1), images.shape)


def fit_augmented(
    model: AdversarialModel, x: np.ndarray, y: np.ndarray, batch_size: int, **options: Any
) -> keras.callbacks.History:
    """`model.fit` on crops and flips that follow from the model's seed and step, and so resume exactly."""
    x = as_inputs(x)
    model.threat.check_inputs(x)
    model.build((None, *x.shape[1:]))
    arrays = feeding.Arrays(x, as_labels(y, len(x), model.network.num_classes, model.class_names), None)
    if options.get("directory") is not None:
        _claim(Path(options["directory"]), arrays, batch_size)
    with tf.device("CPU"):
        epoch_seed = tf.Variable([0, 0], dtype=tf.int64, trainable=False)

    def reseed(*_: Any) -> None:
        epoch_seed.assign([model.progress.seed.numpy(), model.progress.step.numpy()])

    def augment(index: tf.Tensor, batch: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        return crop_and_flip(batch[0], seeds.fold(tf.cast(epoch_seed.value(), tf.int32), index)), batch[1]

    batches = feeding.batches(arrays, batch_size, epoch_seed).enumerate().map(augment).prefetch(2)
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_begin=reseed),
        *(options.pop("callbacks", None) or []),
    ]
    return model.fit(batches, callbacks=callbacks, **{"validation_batch_size": batch_size, **options})


def _claim(directory: Path, arrays: feeding.Arrays, batch_size: int) -> None:
    """Record the examples behind the dataset, of which `fit` can check only the form."""
    record = directory / "examples"
    if (directory / resume.MANIFEST).exists() and not record.exists():
        raise ValueError(f"{directory} holds a run without augmentation. Give a new folder.")
    identity = {"data": fingerprint.of_arrays([arrays.x, arrays.y]), "batch_size": batch_size}
    resume.open_folder(record, "training run", identity)
