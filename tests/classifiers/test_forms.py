"""A linear model has a closed-form answer, whatever form it comes in."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf

import swat_tf
from tests.classifiers import forms
from tests.support import distance_to_boundary, linear_problem


@dataclasses.dataclass
class Form:
    build: Callable[..., Any]
    on_disk: bool = False
    classes: int = 3
    grey_levels: bool = False
    # Examples whose distance is this near epsilon, as a fraction of it, are left to rounding.
    rounding: float = 0.01
    options: dict = dataclasses.field(default_factory=dict)


def pixels():
    return keras.Input((12,), dtype="uint8")


def named_scores(scores):
    return lambda x: {"probabilities": scores(x), "classes": tf.argmax(scores(x), axis=1)}


softmax = tf.nn.softmax
FORMS = {
    "logits": Form(forms.with_activation(None, 1.0)),
    "very small gradients": Form(forms.with_activation(None, 1e-25)),
    "softmax": Form(forms.with_activation("softmax")),
    "log-softmax": Form(forms.with_activation("log_softmax")),
    "one logit": Form(forms.one_unit(forms.with_activation(None, 1e-4)), classes=2),
    "one sigmoid": Form(forms.one_unit(forms.with_activation("sigmoid")), classes=2),
    "a flat sigmoid": Form(forms.one_unit(forms.ending_in(lambda z: tf.sigmoid(z[:, 0]))), classes=2),
    "one probability from tanh": Form(
        forms.one_unit(forms.ending_in(lambda z: (tf.tanh(z) + 1) / 2, 1.0)), classes=2
    ),
    "a sigmoid and its complement": Form(forms.one_unit(forms.ending_in(forms.both_sides)), classes=2),
    "one column of a softmax": Form(forms.ending_in(lambda z: softmax(z)[:, 1:]), classes=2),
    "an average of sigmoids": Form(
        forms.one_unit(forms.ending_in(lambda z: (tf.sigmoid(z) + (1 - tf.sigmoid(-2 * z))) / 2)), classes=2
    ),
    "a sigmoid per class": Form(forms.with_activation("sigmoid", 1.0)),
    "softmax by hand": Form(forms.ending_in(forms.stable_ratio)),
    "softmax twice": Form(forms.ending_in(lambda z: softmax(softmax(z)))),
    "clipped softmax": Form(forms.ending_in(lambda z: tf.clip_by_value(softmax(z), 1e-7, 1 - 1e-7))),
    "log of softmax": Form(forms.ending_in(lambda z: tf.math.log(softmax(z) + 1e-9))),
    "an ensemble in percent": Form(
        forms.ending_in(lambda z: 100 * tf.reduce_mean([softmax(z), softmax(2 * z)], axis=0)[:, None])
    ),
    "softmax in a nested function": Form(forms.ending_in(tf.function(softmax))),
    "dictionary input": Form(lambda *p: forms.functional(*p, pack=lambda x: {"image": x})),
    "several outputs": Form(
        lambda *p: forms.functional(*p, ending=lambda z: [keras.ops.negative(z), z]),
        options={"output": "scores"},
    ),
    "subclassed": Form(forms.Subclassed),
    "frozen, with rescaling and augmentation": Form(forms.preprocessing),
    "float16": Form(forms.mixed("mixed_float16", 1e-4), rounding=0.1),
    "bfloat16": Form(forms.mixed("mixed_bfloat16"), rounding=0.3),
    "fixed batch": Form(forms.fixed_batch),
    "uint8": Form(lambda *p: forms.functional(*p, inputs=pixels()), grey_levels=True),
    "Keras 2, uint8": Form(lambda *p: forms.keras2(*p, "uint8"), grey_levels=True),
    "function": Form(forms.softmax_function),
    "float64 tf.function": Form(
        lambda *p: tf.function(
            forms.softmax_function(*p), input_signature=[tf.TensorSpec([None, 12], "float64")]
        )
    ),
    ".keras file": Form(forms.keras_file, on_disk=True),
    "Keras 3 SavedModel": Form(
        forms.saved_by_keras(lambda *p: forms.functional(*p, ending=lambda z: {"p": z})), on_disk=True
    ),
    "Keras 2 SavedModel": Form(forms.saved_by_keras(forms.keras2), on_disk=True),
    "loaded SavedModel": Form(forms.loaded, on_disk=True),
    "SavedModel as a layer": Form(forms.as_layer, on_disk=True),
    "SavedModel with choices": Form(
        forms.saved_by_hand(lambda scores: {"embed": tf.square, "classify": named_scores(scores)}),
        on_disk=True,
        options={"signature": "classify", "output": "probabilities"},
    ),
    "uint8 SavedModel with a fixed batch": Form(
        forms.saved_by_hand(lambda scores: {"predict": scores}, tf.uint8, batch=8),
        on_disk=True,
        grey_levels=True,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_linear_model_gives_the_closed_form_answer_live_and_exported(name, tmp_path):
    form = FORMS[name]
    weights, biases, x, _ = linear_problem(count=90, classes=form.classes)
    epsilon, bounds = 0.025, (0, 1)
    if form.grey_levels:
        weights, x, epsilon, bounds = weights / 255, np.round(x * 255).astype("uint8"), 6, (0, 255)
    y = (x @ weights + biases).argmax(axis=1)
    distances = distance_to_boundary(weights, biases, x, y) / epsilon
    clear = (np.abs(distances - 1) > form.rounding) & (distances > form.rounding)
    x, y, expected = x[clear], y[clear], distances[clear] > 1
    assert 0.2 < expected.mean() < 0.8

    model = form.build(weights, biases, *[tmp_path / "theirs"] * form.on_disk)
    export = swat_tf.export(model, tmp_path / "ours", input_shape=(12,), **form.options)

    for subject, options in ((model, form.options), (export, {})):
        result = swat_tf.evaluate(
            subject,
            x,
            y,
            epsilon=epsilon,
            bounds=bounds,
            attacks=[swat_tf.attacks.PGD(5, targets=2)],
            **options,
        )
        assert result.clean_accuracy == 1
        np.testing.assert_array_equal(result.robust, expected)
