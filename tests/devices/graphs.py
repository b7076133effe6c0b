"""Reads traced graphs for what a GPU, or a second replica, would make of them."""

import collections

import tensorflow as tf
from tensorflow.python.framework import kernels

from swat_tf.tf_compat import rewriting


def step_of(model, x, y, step="train_step"):
    """The graph of one step, on as many replicas as the model's strategy has."""
    model.read(x, y)
    strategy = model.distribute_strategy
    with strategy.scope():
        model.optimizer.build(model.trainable_variables)
    batches = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
    run = tf.function(lambda batch: strategy.run(getattr(model, step), (batch,)), autograph=False)
    return run.get_concrete_function(batches.element_spec)


def host_only(functions):
    """Counts the operations that TensorFlow has no GPU kernel for, by name and types."""
    found = collections.Counter()
    for function in functions:
        for node in rewriting.all_nodes(function.graph.as_graph_def()):
            known = kernels.get_registered_kernels_for_op(node.op).kernel
            if known and not any(_fits(kernel, node) for kernel in known):
                types = [tf.as_dtype(each.type).name for _, each in sorted(node.attr.items()) if each.type]
                found[f"{node.op}({', '.join(types)})"] += 1
    return found


def _fits(kernel, node):
    return kernel.device_type in ("GPU", "DEFAULT") and all(
        not node.attr[limit.name].type or node.attr[limit.name].type in limit.allowed_values.list.type
        for limit in kernel.constraint
    )
