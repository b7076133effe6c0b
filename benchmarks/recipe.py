"""Measures how soon `compile()` and `fit` give a robust model, and prints Markdown tables.

    python benchmarks/recipe.py [fashion] [colour] [sizes] [tables] [resnet] [endings]

Our times run from making the wrapper to the end of `fit`, so they include tracing. Every model is then
attacked with `quick` on 2,000 test examples. `--rounds` is the number of our seeds for `fashion`.
"""

import functools
import time
from typing import NamedTuple

import keras
import numpy as np
import side_by_side
import subjects
import tensorflow as tf
from peer import Peer
from side_by_side import compare, timed
from sklearn.datasets import load_digits, make_classification

import swat_tf
from swat_tf.networks import mlp, small_cnn

TEST_EXAMPLES = 2000
# The rates were chosen on held-out training images, where five epochs fell short of our robustness.
LONG_PGD = {"epochs": 10, "learning_rate": 0.006, "warmup": 0.2, "batch_size": 128}
SHORT_PGD = {"epochs": 6, "learning_rate": 0.01, "warmup": 0.2, "batch_size": 128}


class Problem(NamedTuple):
    network: object
    train: tuple
    test: tuple
    epsilon: float
    bounds: tuple | None = (0, 1)

    def untrained(self, seed):
        keras.utils.set_random_seed(seed)
        return self.network(self.train[0].shape[1:], int(self.train[1].max()) + 1)

    def trained(self, seed=0, method="swat", optimizer=None, **fitting):
        """The seconds that training takes, and the classifier."""
        classifier, start = self.untrained(seed), time.perf_counter()
        model = swat_tf.AdversarialModel(
            classifier, self.epsilon, bounds=self.bounds, method=method, seed=seed
        )
        model.compile(optimizer)
        model.fit(*self.train, verbose=0, **fitting)
        return time.perf_counter() - start, classifier

    def on_torch(self, peer, seed, **settings):
        """Channels last is PyTorch's faster format for this network, and keeps Keras's order of weights."""
        classifier, (x, y) = self.untrained(seed), self.train
        problem = {"model": classifier, "channels_last": True, "x": x, "y": y, "epsilon": self.epsilon}
        found = peer.call("training_peers.pgd_training", seed=seed, **problem, **settings)
        classifier.set_weights([found[f"weight_{place}"] for place in range(len(classifier.weights))])
        np.testing.assert_allclose(classifier(x[:16]), found["logits"], atol=1e-3)
        return found["seconds"], classifier

    def contender(self, train):
        """For `compare`: each round has the next seed, and the strength covers all rounds so far."""
        figures = []

        def run():
            seconds, classifier = train(len(figures))
            x, y = (part[:TEST_EXAMPLES] for part in self.test)
            threat = {"epsilon": self.epsilon, "bounds": self.bounds}
            result = swat_tf.evaluate(classifier, x, y, attacks="quick", keep_examples=False, **threat)
            figures.append((100 * result.clean_accuracy, 100 * result.robust_accuracy))
            clean, robust = np.transpose(figures)
            each = f" ({', '.join(f'{value:.2f}' for value in robust)})" * (len(figures) > 1)
            doubts = "".join(f"; {code}" for code in result.doubts)
            return seconds, f"clean {clean.mean():.1f}%, robust {robust.mean():.1f}%{each}{doubts}"

        return run


def fashion(options):
    data = subjects.fashion(options)
    problem = Problem(small_cnn, data.train, data.test, 0.1)
    ours = functools.partial(problem.trained, epochs=2)
    with Peer(options.peers) as peer:
        runs = {
            f"PyTorch, PGD-7, Adam, {each['epochs']} epochs": functools.partial(
                problem.on_torch, peer, **each
            )
            for each in (LONG_PGD, SHORT_PGD)
        }
        peers = list(runs)
        runs["`swat`, 2 epochs"] = ours
        runs["The guard alone, 2 epochs"] = functools.partial(
            ours, method=swat_tf.methods.Madry(attack="guarded")
        )
        runs["`pgd`, 2 epochs"] = functools.partial(ours, method="pgd")
        contenders = {name: problem.contender(run) for name, run in runs.items()}
        compare("Fashion-MNIST, small CNN, L∞ 0.1", contenders, options.rounds, once=peers)


def colour(options):
    data = subjects.colour(options)
    problem = Problem(
        functools.partial(small_cnn, filters=(32, 64), units=256), data.train, data.test, 8 / 255
    )
    ours = functools.partial(problem.trained, epochs=15)
    augmented = functools.partial(ours, augment=swat_tf.presets.Augmentation(flip=True, shift=2))
    contenders = {"`swat`": problem.contender(ours), "With flips and shifts": problem.contender(augmented)}
    compare("Colour, C32-C64-FC256, L∞ 8/255, 15 epochs", contenders, 1)


class ByTheClock(keras.callbacks.Callback):
    """Ends training after `seconds`. Given a `peak`, it lays a warmed-up cosine over the time left."""

    async_safe = True

    def __init__(self, seconds, epochs, peak):
        super().__init__()
        self.end, self.epochs, self.peak, self.start = time.perf_counter() + seconds, epochs, peak, None

    def on_train_begin(self, logs=None):
        self.model.progress.plan_run(self.model.method.warmup, self.epochs, self.params["steps"])

    def on_train_batch_end(self, batch, logs=None):
        now = time.perf_counter()
        self.start = self.start or now
        done = (now - self.start) / max(self.end - self.start, 1e-9)
        self.model.stop_training = now >= self.end
        if self.peak:
            share = done / 0.1 if done < 0.1 else (1 + np.cos(np.pi * min((done - 0.1) / 0.9, 1))) / 2
            self.model.optimizer.learning_rate = self.peak * max(share, 0.01)


def _beside_adam(job, problem, epochs, batch_size=None):
    """Adam gets the seconds that the default took, and so more steps."""
    taken = []

    def ours(seed):
        seconds, classifier = problem.trained(seed, epochs=epochs, batch_size=batch_size)
        taken.append(seconds)
        return seconds, classifier

    def adam(peak, size):
        def train(seed):
            clock = ByTheClock(taken[-1], epochs, peak)
            return problem.trained(seed, optimizer="adam", epochs=10**6, batch_size=size, callbacks=[clock])

        return train

    runs = {
        "The default": ours,
        '`"adam"`': adam(None, batch_size),
        "Adam, cosine from 0.006": adam(0.006, batch_size or 128),
    }
    compare(job, {name: problem.contender(run) for name, run in runs.items()}, 1)


def _table(x, y, test_rows):
    order = np.random.default_rng(0).permutation(len(y))
    x, y = np.float32((x - x.mean(0)) / np.maximum(x.std(0), 1e-6))[order], y[order]
    return Problem(mlp, (x[test_rows:], y[test_rows:]), (x[:test_rows], y[:test_rows]), 0.2, None)


def _with_frozen_convolutions(problem):
    """The convolutions have learnt, without an attack, from other images."""
    _, pretrained = problem.trained(method="natural", optimizer="adam", batch_size=128)

    def network(*arguments):
        classifier = small_cnn(*arguments)
        for layer, source in zip(classifier.layers, pretrained.layers, strict=True):
            if isinstance(layer, keras.layers.Conv2D):
                layer.set_weights(source.get_weights())
                layer.trainable = False
        return classifier

    return network


def _resnet(input_shape, classes):
    """Three residual blocks with stock BatchNorm: ResNet-20's design, at a third of its cost."""

    def convolved(x, width, size, stride):
        x = keras.layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return keras.layers.BatchNormalization(momentum=0.9)(x)

    inputs = keras.Input(input_shape)
    x = keras.ops.relu(convolved(inputs, 16, 3, 1))
    for width in (16, 32, 64):
        inner = convolved(keras.ops.relu(convolved(x, width, 3, 2)), width, 3, 1)
        x = keras.ops.relu(inner + convolved(x, width, 1, 2))
    return keras.Model(inputs, keras.layers.Dense(classes)(keras.layers.GlobalAveragePooling2D()(x)))


def _garments(options, rows, network=small_cnn):
    data = subjects.fashion(options)
    return Problem(network, tuple(part[rows] for part in data.train), data.test, 0.1)


def sizes(options):
    third = _garments(options, slice(20_000))
    _beside_adam("Batches of 32", third, 2, 32)
    _beside_adam("Batches of 512", third, 2, 512)
    _beside_adam("2,000 examples", _garments(options, slice(2000)), 10)
    frozen = _with_frozen_convolutions(_garments(options, slice(20_000, None)))
    _beside_adam("Frozen convolutions", third._replace(network=frozen), 2)


def tables(options):
    made = make_classification(22_000, 30, n_informative=15, n_classes=4, class_sep=2.0, random_state=0)
    _beside_adam("MLP, 1,000 rows of digits", _table(*load_digits(return_X_y=True), 797), 20)
    _beside_adam("MLP, 20,000 made-up rows", _table(*made, 2000), 5)


def resnet(options):
    data = subjects.colour(options)
    _beside_adam("BatchNorm ResNet, colour", Problem(_resnet, data.train, data.test, 8 / 255), 2)


def endings(options):
    """The same two passes over the data, in ways that hide the length of the run."""
    problem = _garments(options, slice(None))

    def fitted(*calls):
        def train(seed):
            model = swat_tf.AdversarialModel(problem.untrained(seed), problem.epsilon, seed=seed)
            model.compile()
            return sum(timed(model.fit, verbose=0, **call)[0] for call in calls), model.classifier

        return problem.contender(train)

    arrays = dict(zip("xy", problem.train, strict=True))
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, _: setattr(stop.model, "stop_training", epoch == 1)
    )
    stream = tf.data.Dataset.from_tensor_slices(problem.train).batch(128).filter(lambda *_: True)
    contenders = {
        "Two calls to `fit`": fitted(arrays, arrays),
        "Stopped after 2 epochs of 100": fitted(arrays | {"epochs": 100, "callbacks": [stop]}),
        "One epoch of a stream of unknown length": fitted({"x": stream.repeat(2)}),
    }
    compare("Fashion-MNIST, two passes", contenders, 1)


if __name__ == "__main__":
    options, jobs = side_by_side.chosen(
        side_by_side.parser(__doc__), [fashion, colour, sizes, tables, resnet, endings]
    )
    print(side_by_side.HEADER, flush=True)
    for job in jobs:
        job(options)
