"""Times ResNet-18 beside PyTorch, and prints a Markdown table.

    python benchmarks/real_networks.py [step] [attack] [switch]

The network has torchvision's layout in stock Keras layers, and random weights. The images are noise, which
takes as long as photos do. Tracing is left out of each time, and shown beside it.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import tempfile
import unittest.mock

import keras
import numpy as np
import side_by_side
import tensorflow as tf
from peer import Peer
from side_by_side import compare, timed

import swat_tf

EPSILON = 4 / 255
SWITCH = "TF_ENABLE_ONEDNN_OPTS"


def _problem(count, shape, name="resnet-18"):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=(count, *shape)).astype("float32"), rng.integers(0, 10, count)
    return swat_tf.networks.build(name, shape, 10), x, y


def step(options, batch_size=128, steps=2):
    """`swat-paper` with Adam on both sides, from the same weights, so the losses agree if the steps do."""
    untrained, x, y = _problem(steps * batch_size, (64, 64, 3))
    model = swat_tf.AdversarialModel(_problem(0, x.shape[1:])[0], EPSILON, method="swat-paper", seed=0)
    model.compile(keras.optimizers.Adam(1e-3))
    model.build(x.shape)
    model.optimizer.build(model.trainable_variables)
    variables = [*model.variables, *model.optimizer.variables]
    initial = [variable.numpy() for variable in variables]
    fit = functools.partial(model.fit, batch_size=batch_size, shuffle=False, verbose=0)
    first, _ = timed(fit, x[:batch_size], y[:batch_size])

    def ours():
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        seconds, history = timed(fit, x, y)
        tracing = first - seconds / steps
        return seconds / steps, f"loss {history.history['loss'][-1]:.2f}; tracing {tracing:.1f} s more"

    def theirs(channels_last, count=steps * batch_size):
        data = {"x": x[:count], "y": y[:count], "x_test": x[:0], "y_test": y[:0]}
        settings = {"channels_last": channels_last, "epsilon": EPSILON, "batch_size": batch_size}
        found = peer.call("training_peers.by_hand", model=untrained, **data, **settings)
        return found["seconds"] / steps, f"loss {found['loss']:.2f}"

    with Peer(options.peers) as peer:
        theirs(True, batch_size)
        layout = min((True, False), key=lambda last: theirs(last, batch_size))
        contenders = {"PyTorch by hand": functools.partial(theirs, layout), "`fit`": ours}
        compare(f"A step of `swat-paper`, {batch_size} images of 64×64", contenders, options.rounds)


def attack(options, count=16, steps=10):
    """No example leaves the attack early. PyTorch gets its best memory format and batch size."""
    model, x, y = _problem(count, (224, 224, 3))

    def strength(attacked):
        losses = keras.losses.sparse_categorical_crossentropy(y, model(attacked), from_logits=True)
        return f"loss {np.mean(losses):.3f}"

    def ours(target):
        generate = functools.partial(swat_tf.attacks.PGD(steps).generate, target, x, y, epsilon=EPSILON)
        first, _ = timed(generate)

        def run():
            seconds, attacked = timed(generate)
            return seconds, f"{strength(attacked)}; tracing {first - seconds:.1f} s more"

        return run

    def on_torch(channels_last, batch_size, steps=steps):
        settings = {"channels_last": channels_last, "batch_size": batch_size, "steps": steps}
        return peer.call("real_networks_peers.pgd", model=model, x=x, y=y, epsilon=EPSILON, **settings)

    def theirs():
        found = on_torch(*best)
        return found["seconds"], strength(found["x"])

    with Peer(options.peers) as peer, tempfile.TemporaryDirectory() as folder:
        on_torch(True, 4, steps=1)
        choices = [(True, 4), (True, count), (False, 4)]
        best = min(choices, key=lambda choice: on_torch(*choice, steps=1)["seconds"])
        model.export(folder, verbose=False)
        # Only the graphs of the latest model are kept, so the two can't take turns.
        for name, target in (("live", model), ("exported", folder)):
            contenders = {"PyTorch by hand": theirs, "`PGD.generate`": ours(swat_tf.classifiers.load(target))}
            compare(f"PGD-{steps}, {count} images of 224×224, {name}", contenders, options.rounds)


def switch(options):
    """What TensorFlow's switch for oneDNN does to stock Keras. It is read once, so each gets a process."""
    found = {}
    for name, value in (("off", "0"), ("on", "1")):
        context = multiprocessing.get_context("spawn")
        with (
            unittest.mock.patch.dict(os.environ, {SWITCH: value}),
            concurrent.futures.ProcessPoolExecutor(1, context) as pool,
        ):
            found[f"oneDNN {name}"] = pool.submit(_time_stock_keras).result()
    for job in found["oneDNN off"]:
        compare(job, {name: lambda seconds=times[job]: (seconds, "") for name, times in found.items()}, 1)


def _time_stock_keras():
    times = {}
    for label, name, shape, counts, trains in [
        ("small CNN", "small-cnn", (28, 28, 1), (1, 128), True),
        ("ResNet-18 at 64", "resnet-18", (64, 64, 3), (1, 32), True),
        # One image of this size takes 20 seconds with the switch on.
        ("ResNet-18 at 224", "resnet-18", (224, 224, 3), (4,), False),
    ]:
        model, x, y = _problem(max(counts), shape, name)
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        jobs = {f"predict {n}": functools.partial(model.predict_on_batch, x[:n]) for n in counts}
        if trains:
            jobs[f"train on {len(x)}"] = functools.partial(model.train_on_batch, x, y)
        for job, run in jobs.items():
            run()
            runs = [timed(run)[0]]
            while sum(runs) < 0.5:
                runs.append(timed(run)[0])
            times[f"Stock Keras, {label}, {job}"] = np.median(runs)
    return times


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    options, jobs = side_by_side.chosen(side_by_side.parser(__doc__), [step, attack, switch])
    print(side_by_side.HEADER)
    for job in jobs:
        job(options)
