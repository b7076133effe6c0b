"""A live or exported model as one graph with short cuts, for as long as its weights stay as they are."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from swat_tf import shortcuts
from swat_tf.classifiers import graphs
from swat_tf.classifiers.local import LocalClassifier
from swat_tf.tf_compat import rewriting


def logits(classifier: LocalClassifier, example_shape: tuple[int, ...], ramps: bool) -> Any | None:
    """`classifier.logits` as a concrete function, or None if there is nothing to gain."""
    if not classifier.has_convolutions:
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

    if classifier.has_calls or ramps:
        nested = graphs.traced(own, spec)
        with contextlib.suppress(ValueError, tf.errors.OpError):
            flat = traced(lambda x: rewriting.called_inline(nested, x))
            if not (_has_custom_gradient(nested) or _calls_functions(flat)):
                return flat
    return traced(own)


def _has_custom_gradient(nested: Any) -> bool:
    """A custom gradient reads the graph that it came in, so it can't be inlined."""
    return any(node.op == "IdentityN" for node in rewriting.all_nodes(nested.graph.as_graph_def()))


def _calls_functions(flat: Any) -> bool:
    """Loops, branches and what XLA compiles stay calls, and a copied call may have no gradient."""
    attributes = (each for op in flat.graph.get_operations() for each in op.op_def.attr)
    return any("func" in each.type for each in attributes)
