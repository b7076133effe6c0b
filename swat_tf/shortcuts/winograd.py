"""3×3 convolutions of many channels as matrix products, with a quarter of the multiplications.

This is Winograd's minimal filtering (Lavin and Gray 2016). Each tile of the map and each kernel is turned
into the values of a polynomial at a few points, where convolving is multiplying.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from swat_tf.shortcuts.constants import scope_for
from swat_tf.tf_compat import onednn

# With fewer, moving the tiles about costs what the products save.
_MANY_CHANNELS = 128
# Larger tiles need more points, and then round much worse than a plain convolution.
_TILE = 4
_POINTS = (0, 1, -1, 2, -0.5)


class _Plan(NamedTuple):
    """Three matrices, and the pixel that each place of each tile reads and writes. Outside the map is -1."""

    of_input: np.ndarray
    of_kernel: np.ndarray
    to_output: np.ndarray
    reads: np.ndarray
    writes: np.ndarray


def suits(x: tf.Tensor, kernel: tf.Tensor, margins: np.ndarray | None) -> bool:
    return (
        kernel.shape[:2] == [3, 3]
        and min(kernel.shape[2:]) >= _MANY_CHANNELS
        and x.shape[1:].is_fully_defined()
        and margins is not None
        and bool((margins[1:3] == 1).all())
    )


def convolve(
    x: tf.Tensor, kernel: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor, bool], list[tf.Tensor]]]:
    """The convolution with a stride and margins of 1, and its backward pass."""
    height, width, channels = x.shape[1:]
    plan, filters, pixels = _plan(height, width), kernel.shape[3], height * width
    firsts = tf.range(0, tf.shape(x)[0] * pixels, pixels)[:, None]

    def rows(places: np.ndarray) -> tf.Tensor:
        """Numbers the pixels of the whole batch, for (place, example, tile). Those outside stay negative."""
        return firsts + np.where(places < 0, np.iinfo("int32").min, places).astype("int32")[:, None]

    def tiles(image: tf.Tensor, numbers: tf.Tensor, places: np.ndarray, depth: int) -> tf.Tensor:
        flat = tf.reshape(image, [-1, depth])
        if (places < 0).any():
            flat, numbers = tf.concat([tf.zeros([1, depth]), flat], 0), tf.maximum(numbers + 1, 0)
        return tf.raw_ops.GatherV2(params=flat, indices=numbers, axis=0)

    reads, writes = rows(plan.reads), rows(plan.writes)
    with scope_for(kernel):
        weights = _mixed(plan.of_kernel, kernel, filters)
    values = _mixed(plan.of_input, tiles(x, reads, plan.reads, channels), channels)
    y = _mixed(plan.to_output, _products(values, weights), filters)
    place, tile = np.divmod(
        np.argsort(plan.writes, axis=None)[-pixels:].astype("int32"), plan.writes.shape[1]
    )
    count, per_example = tf.size(firsts), plan.writes.shape[1]
    sources = count * (place * per_example) + tile + tf.range(0, count * per_example, per_example)[:, None]
    y = tf.raw_ops.GatherV2(params=tf.reshape(y, [-1, filters]), indices=sources, axis=0)

    def backward(upstream: tf.Tensor, learns: bool) -> list[tf.Tensor]:
        slopes = _mixed(plan.to_output.T, tiles(upstream, writes, plan.writes, filters), filters)
        parts = _mixed(plan.of_input.T, _products(slopes, weights, adj_y=True), channels)
        summed = tf.raw_ops.UnsortedSegmentSum(
            data=tf.reshape(parts, [-1, channels]),
            segment_ids=tf.reshape(reads, [-1]),
            num_segments=count * pixels,
        )
        found = [tf.reshape(summed, [-1, height, width, channels])]
        if learns:
            of_kernel = _mixed(plan.of_kernel.T, _products(values, slopes, adj_x=True), filters)
            found.append(tf.reshape(of_kernel, kernel.shape))
        return found

    return tf.reshape(y, [-1, height, width, filters]), backward


def _products(a: tf.Tensor, b: tf.Tensor, **transposed: bool) -> tf.Tensor:
    return onednn.run("BatchMatMulV2", [a, b], **transposed)[0]


def _mixed(matrix: np.ndarray, tensor: tf.Tensor, depth: int) -> tf.Tensor:
    """`matrix` applied along the leading axes, as (its rows, the rest, `depth`)."""
    product = tf.raw_ops.MatMul(a=matrix, b=tf.reshape(tensor, [matrix.shape[1], -1]))
    return tf.reshape(product, [len(matrix), -1, depth])


@functools.cache
def _plan(height: int, width: int) -> _Plan:
    down, across = _plan_of_line(height), _plan_of_line(width)

    def pixels(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        rows, columns = rows[:, None, :, None], columns[:, None]
        numbers = np.where((rows < 0) | (columns < 0), -1, rows * width + columns)
        return numbers.reshape(len(rows) * len(columns), -1)

    matrices = [np.kron(a, b).astype("float32") for a, b in zip(down[:3], across[:3], strict=True)]
    return _Plan(*matrices, pixels(down.reads, across.reads), pixels(down.writes, across.writes))  # type: ignore[call-arg]


def _plan_of_line(size: int) -> _Plan:
    whole = np.arange(size)[:, None]
    # Most of a window on so short a line is padding, which needs no product.
    if size == 1:
        return _Plan(np.eye(1), np.array([[0, 1, 0]]), np.eye(1), whole, whole)
    if size == 2:
        sums = np.array([[1, 1], [0, 1], [1, 0]])
        differences = np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]])
        return _Plan(sums, differences, np.array([[1, 1, 0], [1, 0, 1]]), whole, whole)
    tile = min(size, _TILE)

    def evaluation(terms: int) -> np.ndarray:  # The last point is infinity.
        return np.vstack([np.vander(_POINTS[: tile + 1], terms, increasing=True), np.eye(terms)[-1]])

    reads = np.arange(-1, tile + 1)[:, None] + np.arange(0, size, tile)
    reads[reads >= size] = -1
    used = (reads >= 0).any(axis=1)
    of_input = np.linalg.inv(evaluation(tile + 2)).T[:, used]
    return _Plan(of_input, evaluation(3), evaluation(tile).T, reads[used], reads[1:-1])
