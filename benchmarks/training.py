"""Times `fit` beside its peers, and prints a Markdown table.

    python benchmarks/training.py [small] [art] [resnet] [natural] [scale] [start]

Every round is one epoch from the same weights, with Adam and batches of 128. A short run before the rounds
takes the tracing out of them, and its time is shown apart. Accuracies are on 1,000 test images, and FGSM
has an L∞ epsilon of 0.1.
"""

import concurrent.futures
import functools
import multiprocessing
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import commands
import keras
import numpy as np
import side_by_side
import tensorflow as tf
from peer import Peer
from side_by_side import compare, timed

import swat_tf

EPSILON = 0.1
BATCH_SIZE = 128


class Problem:
    """A new network and `batches` batches of data. Its methods make contenders for `compare`."""

    def __init__(self, network, train, test, batches):
        self.x, self.y = (part[: batches * BATCH_SIZE] for part in train)
        self.x_test, self.y_test = test
        keras.utils.set_random_seed(0)
        self.network = functools.partial(network, self.x.shape[1:], 10)
        self.untrained = self.network()

    def model(self, method):
        """A compiled copy of the network, wrapped unless `method` is None."""
        model = self.network()
        model.set_weights(self.untrained.get_weights())
        if method is None:
            model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
        else:
            model = swat_tf.AdversarialModel(model, EPSILON, method=method, seed=0)
            model.compile("adam")
        model.build((None, *self.x.shape[1:]))
        model.optimizer.build(model.trainable_variables)
        return model

    def ours(self, method, shuffle=False):
        model = self.model(method)
        variables = [*model.variables, *model.optimizer.variables]
        initial = [variable.numpy() for variable in variables]
        fit = functools.partial(model.fit, batch_size=BATCH_SIZE, shuffle=shuffle, verbose=0)
        tracing, _ = timed(fit, self.x[:BATCH_SIZE], self.y[:BATCH_SIZE])

        def run():
            for variable, value in zip(variables, initial, strict=True):
                variable.assign(value)
            seconds, history = timed(fit, self.x, self.y)
            found = {"loss": history.history["loss"][-1], **(self._test(model) if len(self.y_test) else {})}
            return seconds, f"{self._describe(found)}; tracing {tracing:.1f} s more"

        return run

    def peer(self, peer, function, **settings):
        def call(count):
            arrays = {"x": self.x[:count], "y": self.y[:count], "x_test": self.x_test, "y_test": self.y_test}
            arguments = {"epsilon": EPSILON, "batch_size": BATCH_SIZE, **arrays, **settings}
            return peer.call(f"training_peers.{function}", **arguments)

        def run(count=None):
            found = call(count)
            return found["seconds"], self._describe(found)

        run(BATCH_SIZE)
        return run

    def on_torch(self, peer, function, trial_batches):
        """A PyTorch peer in whichever memory format is the faster here."""
        runs = [self.peer(peer, function, model=self.untrained, channels_last=last) for last in (True, False)]
        return min(runs, key=lambda run: run(trial_batches * BATCH_SIZE)[0])

    def _test(self, model):
        x = tf.constant(self.x_test)
        with tf.GradientTape() as tape:
            tape.watch(x)
            clean = model(x)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(self.y_test, clean)
        attacked = tf.clip_by_value(x + EPSILON * tf.sign(tape.gradient(loss, x)), 0, 1)
        return {"clean": clean, "attacked": model(attacked)}

    def _describe(self, found):
        parts = [f"loss {found['loss']:.3f}"] if "loss" in found else []
        for key, name in (("clean", "clean"), ("attacked", "FGSM")):
            if key in found:
                parts.append(f"{name} {np.mean(np.argmax(found[key], 1) == self.y_test):.1%}")
        return ", ".join(parts)


def _beside_torch(job, problem, options, trial_batches):
    with Peer(options.peers) as peer:
        contenders = {"PyTorch by hand": problem.on_torch(peer, "by_hand", trial_batches)}
        contenders["`fit`"] = problem.ours("swat-paper")
        compare(f"`swat-paper`, {job}", contenders, options.rounds)


def small(train, test, options):
    """Neither side shuffles, so the losses agree if the steps do."""
    problem = Problem(swat_tf.networks.small_cnn, train, test, batches=200)
    _beside_torch(f"small CNN, {len(problem.y):,} images", problem, options, trial_batches=40)


def art(train, test, options):
    problem = Problem(swat_tf.networks.small_cnn, train, test, batches=50)
    with Peer(options.peers) as peer, tempfile.TemporaryDirectory() as folder:
        problem.untrained.save(path := f"{folder}/untrained.keras")
        contenders = {
            "ART, `KerasClassifier`": problem.peer(peer, "art_on_keras", path=path, own_step=False),
            "ART, TensorFlow, compiled step": problem.peer(peer, "art_on_keras", path=path, own_step=True),
            "ART, PyTorch": problem.on_torch(peer, "art_on_torch", trial_batches=20),
            "`fit`, `swat-paper`": problem.ours("swat-paper", shuffle=True),
        }
        compare(f"FGSM training, small CNN, {len(problem.y):,} images", contenders, options.rounds)


def resnet(train, test, options, batches=8):
    """The images are padded and repeated to CIFAR's shape. So few steps leave no accuracy to speak of."""
    x = np.pad(train[0][: batches * BATCH_SIZE], [(0, 0), (2, 2), (2, 2), (0, 0)]).repeat(3, axis=3)
    problem = Problem(swat_tf.networks.resnet20, (x, train[1]), (x[:0], train[1][:0]), batches)
    _beside_torch(f"ResNet-20, {len(x):,} images of 32×32×3", problem, options, trial_batches=2)


def natural(train, test, options):
    problem = Problem(swat_tf.networks.small_cnn, train, test, batches=300)
    methods = {"stock Keras `fit`": None, "`fit`, `natural`": "natural"}
    contenders = {name: problem.ours(method, shuffle=True) for name, method in methods.items()}
    compare(f"No attack, small CNN, {len(problem.y):,} images", contenders, options.rounds)


def scale(train, test, options):
    """Each kind of input gets a new process, where no earlier job has raised the peak of memory."""
    train = tuple(part[: 50 * BATCH_SIZE] for part in train)
    for kind in ("arrays", "`tf.data`"):
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(_scale, kind, train, test, options.rounds).result()


def _scale(kind, train, test, rounds):
    model, peaks = Problem(swat_tf.networks.small_cnn, train, test, 1).model("swat-paper"), {}

    def run(copies):
        if kind == "arrays":
            x, y = (np.concatenate([part] * copies) for part in train)
            data, held = {"x": x, "y": y, "batch_size": BATCH_SIZE}, f", with {x.nbytes >> 20} MB of arrays"
        else:
            data, held = {"x": tf.data.Dataset.from_tensor_slices(train).repeat(copies).batch(BATCH_SIZE)}, ""
        seconds, _ = timed(model.fit, **data, shuffle=kind == "arrays", verbose=0)
        kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        return seconds, f"peak {peaks.setdefault(copies, kilobytes >> 10):,} MB{held}"

    run(1)
    peaks.clear()
    contenders = {f"{copies * len(train[1]):,} images": functools.partial(run, copies) for copies in (1, 10)}
    compare(f"`swat-paper` from {kind}", contenders, rounds)


def start(train, test, options):
    def launch(*command):
        return lambda: (timed(subprocess.run, command, check=True, capture_output=True)[0], "")

    contenders = {
        "Python alone": launch(sys.executable, "-c", "pass"),
        "`swat-tf --help`": launch(commands.PROGRAM, "--help"),
    }
    compare("Start", contenders, 2 * options.rounds - 1)


if __name__ == "__main__":
    parser = side_by_side.parser(__doc__)
    options, jobs = side_by_side.chosen(parser, [small, art, resnet, natural, scale, start])
    data = swat_tf.data.load(options.data)
    print(side_by_side.HEADER, flush=True)
    for job in jobs:
        job(data.train, tuple(part[:1000] for part in data.test), options)
