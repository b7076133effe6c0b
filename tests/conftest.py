import logging
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Test processes run side by side, and their models are tiny.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Syntax that AutoGraph can't parse is otherwise only logged.
os.environ.setdefault("AUTOGRAPH_STRICT_CONVERSION", "1")

import swat_tf  # noqa: F401, I001

import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops

# Two logical devices, for the tests of MirroredStrategy. This also fails if the import started the runtime.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def without_tuning(*arguments, make=multi_device_iterator_ops._create_device_dataset):
    """Under a strategy each replica's iterator has a tuning thread, which idles for seconds as `fit` ends."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return make(*arguments).with_options(options)


multi_device_iterator_ops._create_device_dataset = without_tuning


def refuse_deprecated_calls(record):
    """TensorFlow logs its deprecations, where pytest's filters don't see them."""
    message = record.getMessage()
    assert not ("deprecated" in message and f"{os.sep}swat_tf" in message), message
    return True


logging.getLogger("tensorflow").addFilter(refuse_deprecated_calls)
