"""Random flips and shifts of images, which come before the attack."""

import dataclasses

import tensorflow as tf

from swat_tf.core import seeds
from swat_tf.core.checks import whole_number


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Changes each batch of images at random. Give it as `augment`, to `fit` or to a preset.

    Args:
        flip: Mirrors half of the images from left to right. That is wrong for digits and text.
        shift: Moves each image by up to this many pixels each way.
        fill: What a shift uncovers: `"reflect"` for the image's own edge, mirrored, or `"constant"` for zero.
    """

    flip: bool = False
    shift: int = 0
    fill: str = "reflect"

    def __post_init__(self) -> None:
        whole_number("shift", self.shift, minimum=0)
        if self.fill not in ("reflect", "constant"):
            raise ValueError(f"`fill` must be 'reflect' or 'constant'. Received: {self.fill!r}.")

    @property
    def variants(self) -> int:
        """How many forms each image can take."""
        return (1 + self.flip) * (2 * self.shift + 1) ** 2

    def describe(self) -> str:
        """What a folder must share with a run to resume it."""
        return f"flip={self.flip}, shift={self.shift}, fill={self.fill}"

    def __call__(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        if images.shape.rank not in (3, 4):
            raise ValueError(f"Flips and shifts need images. The examples have shape {images.shape[1:]}.")
        count, (height, width), shift = tf.shape(images)[0], images.shape[1:3], self.shift
        if shift >= min(height, width):
            raise ValueError(f"A shift of {shift} pixels would move images of {height}×{width} out of sight.")
        top, left = tf.unstack(tf.random.stateless_uniform([2, count, 1], seed, 0, 2 * shift + 1, tf.int32))
        mirrored = tf.random.stateless_uniform([count, 1], seeds.fold(seed, 1)) < 0.5 * self.flip
        columns = tf.where(mirrored, tf.range(width)[::-1], tf.range(width))
        margins = [[0, 0], [shift] * 2, [shift] * 2] + [[0, 0]] * (images.shape.rank - 3)
        rows = tf.gather(tf.pad(images, margins, self.fill), top + tf.range(height), axis=1, batch_dims=1)
        return tf.ensure_shape(tf.gather(rows, left + columns, axis=2, batch_dims=1), images.shape)


# As the papers do it.
crop_and_flip = Augmentation(flip=True, shift=4, fill="constant")
