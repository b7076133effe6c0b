"""Checks that calling a Keras model gives what its users get from `predict`."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import scipy.special

from swat_tf.classifiers.logits import single_output

_HOOKS = ("predict", "predict_step", "make_predict_function")
_EXAMPLES = 8


def check(
    model: Any,
    forward: Callable[..., Any],
    x: Any,
    given: Callable[[np.ndarray], Any],
    output: str | int | None = None,
) -> None:
    """Refuses a model whose `predict` does more than `forward`, other than a last activation or an argmax.

    `given` makes the model's inputs of some rows of `x`.
    """
    if not isinstance(model, keras.Model):
        return
    # Keras's own methods only call the model.
    own = [h for h in _HOOKS if getattr(getattr(model, h), "__func__", None) is not getattr(keras.Model, h)]
    if not own:
        return
    few = np.asarray(x[:: max(len(x) // _EXAMPLES, 1)][:_EXAMPLES])
    inputs = given(few)

    def rows(answer: Any) -> np.ndarray:
        choice = output if len(keras.tree.flatten(answer)) > 1 else None
        scores = single_output(answer, choice, getattr(model, "output_names", None) or ())
        return np.asarray(scores, "float64").reshape(len(few), -1)

    ours, again = (rows(forward(inputs, training=False)) for _ in range(2))
    if not np.allclose(ours, again, atol=1e-6):  # A random model can't be compared.
        return
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # A progress bar would land in a command's JSON.
            theirs = rows(model.predict(keras.tree.map_structure(np.asarray, inputs)))
    except (TypeError, ValueError) as error:
        cause = f"gives no scores to compare ({error})"
    else:
        if any(_are_close(form, theirs) for form in _forms_of(ours)):
            return
        cause = "gives other answers"
    raise ValueError(
        f"{type(model).__name__} has its own `{own[0]}`, which {cause}, so attacks on `model(x)` would "
        "measure another model than the one in use. Move what it does into `call` or a layer. Or pass a "
        "function that does the same in TensorFlow operations."
    )


def _forms_of(scores: np.ndarray) -> list[np.ndarray]:
    classes = [scores.argmax(axis=1, keepdims=True)] if scores.shape[1] > 1 else [scores > 0, scores > 0.5]
    return [scores, scipy.special.softmax(scores, axis=1), scipy.special.expit(scores), *classes]


def _are_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=1e-2 * np.abs(theirs).max())
