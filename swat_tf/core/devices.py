"""Which device does the work, and what has to differ on a GPU."""

import contextlib
import shutil
import threading
from collections.abc import Iterator

import tensorflow as tf

_switching, _earlier = threading.Lock(), list[bool]()


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def describe() -> str:
    """One sentence for the start of a job."""
    if gpus := tf.config.get_visible_devices("GPU"):
        names = [tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name) for gpu in gpus]
        return f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}: {', '.join(dict.fromkeys(names))}."
    if shutil.which("nvidia-smi") and not tf.config.list_physical_devices("GPU"):
        return (
            'CPU. TensorFlow sees no GPU: to install CUDA, run pip install ".[cuda]" in a clone of swat-tf.'
        )
    return "CPU."


def leave_gpus_to_others() -> None:
    """TensorFlow takes nearly all of each GPU's memory as it starts. After that, it is too late."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Recent GPUs multiply float32 with only 10 bits of mantissa (TF32), which can flip a close answer."""
    settings = tf.config.experimental
    # The switch is the whole process's, so the last of several threads to leave restores it.
    with _switching:
        _earlier.append(settings.tensor_float_32_execution_enabled())
        settings.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _switching:
            settings.enable_tensor_float_32_execution(_earlier.pop())
