"""Searches: is memory level over many trials, and what does a short search on Fashion-MNIST gain?

python benchmarks/search.py memory [--trials 20] [--replicas 2]
python benchmarks/search.py fashion-mnist DATA OUTPUT
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import commands
import numpy as np

import swat_tf

# Caches and lazy imports are still filling during the first few trials.
SETTLING_TRIALS = 5


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory(trials: int, replicas: int) -> None:
    """A tiny network, on data large enough that keeping a copy for each trial would show."""
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(replicas)]) if replicas > 1 else None
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=10_000)
    x = (rng.normal(size=(3, 256))[y] / 8 + rng.normal(size=(len(y), 256))).astype("float32")
    sizes: list[float] = []

    def record(finished: int, *_: object) -> None:
        sizes.append(resident_megabytes())
        print(f"After {finished} trials: {sizes[-1]:.0f} MB", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        swat_tf.tune(
            lambda: swat_tf.networks.mlp((256,), 3, units=(16,)),
            x,
            y,
            epsilon=0.02,
            bounds=None,
            max_trials=trials + 1,
            epochs=1,
            batch_size=512,
            max_examples=200,
            directory=folder,
            strategy=strategy,
            verbose=False,
            progress=record,
        )
    settled = sizes[SETTLING_TRIALS:]
    print(
        f"From trial {SETTLING_TRIALS} on: {np.polyfit(range(len(settled)), settled, 1)[0]:+.1f} MB a trial"
    )


def fashion_mnist(source: str, output: Path) -> None:
    """12 trials of 3 epochs on 6,000 images, scored on 500 more, and tested on the first 2,000."""
    data = swat_tf.data.load(source)
    (x, y), (x_test, y_test) = data.train, data.test
    with tempfile.TemporaryDirectory() as folder:
        file, held_out = Path(folder, "fashion-mnist.npz"), Path(folder, "held-out.npz")
        np.savez(file, x_train=x, y_train=y, x_test=x_test[:2000], y_test=y_test[:2000])
        start = time.perf_counter()
        search = commands.run(
            *("tune", "--data", file, "--preset", "fashion-mnist", "--output", output, "--max-trials", 12),
            *("--epochs", 3, "--train-examples", 6500, "--held-out", 500, "--save-held-out", held_out),
        )
        seconds, times = time.perf_counter() - start, os.times()
        print(f"It took {seconds:.0f} s, and {times.children_user + times.children_system:.0f} s of CPU")
        again = commands.run("evaluate", search["path"], "--data", held_out, "--attacks", "quick")
    print(swat_tf.results.SearchResult.load(output / "search.json"))
    print(f"The export, attacked again on the held-out images: {again['robust_accuracy']:.1%}")
    for name, result in search["test"].items():
        print(f"{name} on test: clean {result['clean_accuracy']:.2%}, robust {result['robust_accuracy']:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("memory")
    part.add_argument("--trials", type=int, default=20)
    part.add_argument("--replicas", type=int, default=1)
    part.set_defaults(run=memory)
    part = parts.add_parser("fashion-mnist")
    part.add_argument("source", help="Fashion-MNIST, as for --data")
    part.add_argument("output", type=Path, help="a new folder for the search")
    part.set_defaults(run=fashion_mnist)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
