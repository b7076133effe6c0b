"""Runs a page's Python blocks against the real library, with little data and few steps."""

import copy
import functools
import inspect
import re

import keras
import keras_tuner
import numpy as np
import requests
import tensorflow as tf

import swat_tf
from swat_tf.attacks import FGSM, PGD, DeepFool
from swat_tf.data import load, subsample
from swat_tf.evaluation import distortion, suites


@functools.cache
def few_images(channels=1):
    data = load("fashion-mnist-sample")
    parts = subsample(data.train, 100), subsample(data.test, 10)
    train, test = ((x.repeat(channels, axis=3), y) for x, y in parts)
    return copy.replace(data, train=train, test=test)


def load_little(source, **options):
    """The sample stands in for every data set, so that nothing is downloaded."""
    if source.endswith(".csv"):
        return load(source, **options)
    inspect.signature(load).bind(source, **options)
    return few_images(1 if "mnist" in source else 3)


def build_classifier():
    return swat_tf.networks.mlp((28, 28, 1), 10, units=())


@functools.cache
def nearest_mean_classifier():
    x, y = few_images().train
    means = np.stack([x[y == label].mean(axis=0).ravel() for label in range(10)])
    model = build_classifier()
    model.set_weights([means.T, -0.5 * np.square(means).sum(axis=1)])
    return model


def assumed_names():
    """What the pages take the reader to have."""
    (x, y), (x_test, y_test) = few_images().train, few_images().test
    return {
        **{module.__name__: module for module in (swat_tf, keras, keras_tuner, requests)},
        **{"x": x, "y": y, "x_test": x_test, "y_test": y_test, "x_val": x_test, "y_val": y_test},
        "tf": tf,
        "model": nearest_mean_classifier(),
        "build_classifier": build_classifier,
        "my_method": swat_tf.methods.Natural(),
        "token": "secret",
    }


def shrink(patch):
    """Cuts the work behind the public calls. Each call must first fit the real signature as written."""

    def override(owner, name, change=lambda **_: {}, **fixed):
        real = getattr(owner, name)

        @functools.wraps(real)
        def call(*args, **options):
            inspect.signature(real).bind(*args, **options)
            return real(*args, **options | fixed | change(**options))

        patch.setattr(owner, name, call)

    # Every method is looked up, and the first is trained.
    def first_method(methods=("swat",), **_):
        return {"methods": [swat_tf.methods.get(method) for method in methods][:1]}

    override(swat_tf.AdversarialModel, "fit", epochs=1, verbose=0)
    override(swat_tf, "compare", first_method, seeds=1)
    override(swat_tf, "tune", max_trials=1)
    override(keras_tuner, "RandomSearch", max_trials=1)
    override(swat_tf, "certify", draws=100, max_examples=4)
    override(swat_tf.evaluation, "sweep_constants", constants=[1.0], steps=2)
    for name in suites.SUITES:
        patch.setitem(suites.SUITES, name, lambda: [suites.Stage(FGSM(), "all"), suites.Stage(PGD(5), "all")])
    for name in distortion._ATTACKS:
        patch.setitem(distortion._ATTACKS, name, DeepFool)

    patch.setattr(swat_tf.data, "load", load_little)


def blocks(page, languages):
    """The number of lines before each fenced block, and its text."""
    text = page.read_text()
    for match in re.finditer(rf"^```(?:{languages})\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield text.count("\n", 0, match.start(1)), match[1]


def run(page, server):
    """Runs the blocks in order, and returns their names. Every address in them becomes `server`'s."""
    hosts = {"http": server.rest_address.split("/")[2], "grpc": server.grpc_address.split("/")[2]}
    names = {"__name__": page.stem}
    for before, code in blocks(page, "python"):
        code = re.sub(r"(http|grpc)s?://[^/\"]+", lambda url: f"{url[1]}://{hosts[url[1]]}", code)
        # A block that imports the package claims to stand alone.
        if not re.search(r"^import swat_tf", code, re.MULTILINE):
            names = assumed_names() | names
        exec(compile("\n" * before + code, page, "exec"), names)
    return names
