import gc
import inspect
import logging
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Test processes run side by side, and their models are tiny.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Syntax that AutoGraph can't parse is otherwise only logged.
os.environ.setdefault("AUTOGRAPH_STRICT_CONVERSION", "1")
# Tiny models take far longer to compile than to run. XLA's own passes stay, and only LLVM's go.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# For xdist's workers and other children: huge pages, and a heap that isn't given back between graphs.
os.environ.setdefault(
    "GLIBC_TUNABLES",
    "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000"
    ":glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x10000000",
)

import swat_tf  # noqa: F401, I001

import pytest
import tensorflow as tf
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.framework import ops

TESTS = Path(__file__).parent
# These start first, so that no worker is left alone with one at the end.
LONGEST = (
    "methods/test_every_method.py",
    "training/test_distribution.py",
    "classifiers/test_forms.py",
    "test_manual.py",
    "pretrained/test_pretrained.py",
    "tables/test_known_answers.py",
    "tables/test_training.py",
    "classifiers/test_deployed.py",
    "evaluation/test_masking.py",
    "evaluation/test_strength.py",
    "tuning/test_search.py",
    "test_presets.py",
    "attacks/test_attacks.py",
    "distances/test_properties.py",
    "storage/test_interruptions.py",
    "training/test_recipe.py",
)
# These are about options, inputs and folders, and Grappler would take a third of their time. Other tests run
# such graphs with it. It may change a last bit, so a child process whose numbers are compared must match.
WITHOUT_GRAPPLER = (
    "cli/test_evaluate.py",
    "cli/test_tune_and_compare.py",
    "data/test_data_forms.py",
    "evaluation/test_effort.py",
    "evaluation/test_resume.py",
    "evaluation/test_time.py",
    "report/test_report.py",
    "storage/test_interruptions.py",
    "studies/test_papers.py",
    "training/test_resume.py",
    "tuning/test_comparison.py",
    "tuning/test_search.py",
    "tuning/test_stock_tuners.py",
)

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


def short_name(path):
    return path.relative_to(TESTS, walk_up=True).as_posix()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(short_name(item.path), len(places)))


@pytest.fixture(scope="module", autouse=True)
def quick_graphs(request):
    name = short_name(request.path)
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": name in WITHOUT_GRAPPLER})
    # Each operation records Python's stack, for its errors. A server's tests check that none gets out.
    extract_traceback = name.startswith("serving/")
    inspect.unwrap(ops._create_c_op).__defaults__ = (None, extract_traceback)
    # What has lived this long, such as a library, needn't be searched for cycles again.
    gc.collect()
    gc.freeze()
