"""A live or exported model as one graph with short cuts, for as long as its weights stay as they are."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from swat_tf import shortcuts
from swat_tf.classifiers import graphs
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.tf_compat import rewriting


def logits(classifier: LocalClassifier, example_shape: tuple[int, ...], ramps: bool) -> Any | None:
    """`classifier.logits` as a concrete function, or None if there is nothing to gain."""
    if not (classifier.has_convolutions and shortcuts.apply_here()):
        return None
    spec = tf.TensorSpec([None, *example_shape])

    def own(x: tf.Tensor) -> tf.Tensor:
        return classifier.logits(x, ramps)

    def traced(function: Callable[[tf.Tensor], tf.Tensor]) -> Any:
        def rewritten(x: tf.Tensor) -> tf.Tensor:
            with shortcuts.Region([x], freeze=True) as region:
                result = tf.ensure_shape(function(x), [None, classifier.num_classes])
            return region.rewritten(result)

        return graphs.traced(rewritten, spec)

    if not (classifier.has_calls or ramps):
        return traced(own)
    nested = graphs.traced(own, spec)
    # A custom gradient reads the graph that it came in, so it can't be inlined.
    if any(node.op == "IdentityN" for node in rewriting.all_nodes(nested.graph.as_graph_def())):
        return nested
    try:
        return traced(lambda x: rewriting.called_inline(nested, x))
    except ValueError, tf.errors.OpError:
        return nested
