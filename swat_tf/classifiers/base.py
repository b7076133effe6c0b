"""The one interface through which every attack and measurement sees a model."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator

import tensorflow as tf

from swat_tf.classifiers.logits import probe_outputs, to_logits
from swat_tf.formats.metadata import Metadata


class QueryBudgetExceeded(RuntimeError):
    """The next request to a served model would go over the query budget, so it was not sent."""


class Classifier(abc.ABC):
    """A live, exported or served model as a function from float32 inputs to logits.

    Attributes:
        metadata: What the model records about its threat and classes.
        input_shape: The shape of one example as the model declares it, or None if it doesn't.
        has_gradients: False if `logits` is known not to be differentiable.
        queries: How many examples have been sent to a served model. None for a local one.
        version: The pinned version of an exported or served model, if it has one.
        num_classes: Known after `prepare`.
    """

    has_gradients = True
    queries: int | None = None
    version: int | None = None
    num_classes: int

    def __init__(
        self,
        metadata: Metadata | None = None,
        input_shape: tuple[int | None, ...] | None = None,
        probabilities: bool | None = None,
    ) -> None:
        self.metadata = metadata or Metadata()
        self.input_shape = input_shape
        self._probabilities = probabilities
        self._example_shape: tuple[int, ...] | None = None
        self._model_shape: tuple[int, ...] = ()

    @abc.abstractmethod
    def outputs(self, x: tf.Tensor) -> tf.Tensor:
        """The model's class scores for a float32 batch of any size, in inference mode. Traceable."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes when the model does."""

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Wrap all work in this: an error that the model raised inside a graph comes out as itself."""
        yield

    def prepare(self, example_shape: tuple[int, ...]) -> None:
        """Checks that the model takes such examples, and learns what it returns. Call before `logits`."""
        example_shape = tuple(example_shape)
        if example_shape == self._example_shape:
            return
        self._model_shape = fit_shape(example_shape, self.input_shape)
        self.num_classes, probabilities = probe_outputs(self.outputs, self._model_shape)
        if self._probabilities is None:
            self._probabilities = probabilities
        self._example_shape = example_shape

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """Float32 logits of shape (examples, classes). Traceable, and differentiable with a tape."""
        if self._model_shape != self._example_shape:
            x = tf.reshape(x, [-1, *self._model_shape])
        return tf.ensure_shape(
            to_logits(self.outputs(x), bool(self._probabilities)), [None, self.num_classes]
        )


def fit_shape(example_shape: tuple[int, ...], declared: tuple[int | None, ...] | None) -> tuple[int, ...]:
    """The shape in which to hand examples to a model. A last axis of length 1 may come or go."""
    if declared is None:
        return example_shape
    without_channel = example_shape[:-1] if example_shape[-1] == 1 else example_shape
    for shape in (example_shape, (*example_shape, 1), without_channel):
        if tf.TensorShape(declared).is_compatible_with(shape):
            return shape
    raise ValueError(
        f"The model takes examples of shape {declared}, but the data's have shape {example_shape}."
    )
