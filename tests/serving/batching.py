"""Makes our server batch as TensorFlow Serving does with `--enable_batching`, and fail in its words."""

import concurrent.futures
import contextlib
import threading
import time
from unittest import mock

import numpy as np

from swat_tf.serving.repository import Refusal, Servable


@contextlib.contextmanager
def batching(allowed_sizes=(4, 16)):
    """Requests that wait together are joined, and padded to an allowed size. Yields each request's size."""
    predict, lock, queues, sizes = Servable.predict, threading.Lock(), {}, []

    def run(servable, signature, tasks):
        counts = [count for count, _, _ in tasks]
        total = min(size for size in allowed_sizes if size >= sum(counts))
        padding = {name: array[[0] * (total - sum(counts))] for name, array in tasks[-1][1].items()}
        merged = {
            name: np.concatenate([*(task[1][name] for task in tasks), it]) for name, it in padding.items()
        }
        outputs = predict(servable, signature, merged)
        if any(len(array) != total for array in outputs.values()):
            raise Refusal(
                "Batched output tensor's 0th dimension does not equal the sum of the 0th dimension sizes of "
                "the input tensors",
                "FAILED_PRECONDITION",
            )
        for (count, _, reply), end in zip(tasks, np.cumsum(counts), strict=True):
            reply.set_result({name: array[end - count : end] for name, array in outputs.items()})

    def schedule(servable, signature, inputs):
        count, most = len(next(iter(inputs.values()))), allowed_sizes[-1]
        sizes.append(count)
        if count > most:
            raise Refusal(f"Task size {count} is larger than maximum input batch size {most}")
        queue, reply = queues.setdefault((servable, signature), []), concurrent.futures.Future()
        queue.append((count, inputs, reply))
        time.sleep(0.002)
        with lock:
            while not reply.done():
                fitting = np.sum(np.cumsum([task[0] for task in list(queue)]) <= most)
                tasks = [queue.pop(0) for _ in range(fitting)]
                try:
                    run(servable, signature, tasks)
                except Exception as error:
                    for task in tasks:
                        task[2].set_exception(error)
        return reply.result()

    with mock.patch.object(Servable, "predict", schedule):
        yield sizes
