"""Looks at the steps of a dataset, to tell whether and where it repeats."""

from fractions import Fraction
from typing import Any

import keras
import tensorflow as tf

from swat_tf.tf_compat.rewriting import all_nodes

# Words in the names of the dataset operations that can end although an input doesn't.
_MAY_END = ("Take", "Zip", "Directed")
_BATCHES = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")
_ONE_FOR_ONE = (
    "_MapDataset",
    "_ParallelMapDataset",
    "_PrefetchDataset",
    "_ShuffleDataset",
    "_OptionsDataset",
)


def is_endless(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` or a `PyDataset` is known never to end."""
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches is None
    size = dataset.cardinality()
    if size != tf.data.UNKNOWN_CARDINALITY or any(word in type(dataset).__name__ for word in _MAY_END):
        return bool(size == tf.data.INFINITE_CARDINALITY)
    # A `filter` or an `interleave` hides the `repeat` before it, and there is no public way to look past one.
    return any(map(is_endless, dataset._inputs()))


def one_pass(dataset: Any) -> Fraction | None:
    """How many elements an endless dataset gives before it repeats, if its steps show that."""
    if isinstance(dataset, keras.utils.PyDataset) or len(dataset._inputs()) != 1:
        return None
    (source,), name = dataset._inputs(), type(dataset).__name__
    if "Repeat" in name and not is_endless(source):
        return Fraction(int(source.cardinality())) if source.cardinality() > 0 else None
    length = one_pass(source)
    if length and name in _BATCHES:
        return length / int(dataset._batch_size)
    return length if name in _ONE_FOR_ONE else None


def is_from_generator(dataset: Any) -> bool:
    """Whether a Python generator feeds a `tf.data.Dataset`. Reading it may then use it up."""
    return "GeneratorDataset" in _operations(dataset)


def draws_at_random(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` maps its elements through anything random, as augmentation does."""
    return isinstance(dataset, tf.data.Dataset) and any("Random" in name for name in _operations(dataset))


def _operations(dataset: Any) -> set[str]:
    """The types of operation in the functions that a dataset and its inputs call."""
    graphs = [each.function.graph.as_graph_def() for each in dataset._functions()]
    return {node.op for graph in graphs for node in all_nodes(graph)}.union(
        *map(_operations, dataset._inputs())
    )
