"""The one interface through which every attack and measurement sees a model."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers.logits import ROUNDING, made_up, probe_outputs, to_logits
from swat_tf.core.layout import Layout
from swat_tf.core.threat import Threat
from swat_tf.data.packing import INPUTS, Packing
from swat_tf.pretrained.preprocessing import Preprocessing, as_function
from swat_tf.storage import exports, fingerprint
from swat_tf.storage.exports import RECORDED, Metadata

_NOT_PROBABILITIES = (
    "The scores were taken for probabilities, but some lie outside [0, 1]. "
    "If they are logits, pass `probabilities=False`."
)


class QueryBudgetExceeded(RuntimeError):
    """The next request to a served model would go over the query budget, so it was not sent."""


class Classifier(abc.ABC):
    """A live, exported or served model as a function from float32 inputs to logits.

    Attributes:
        model: The Keras model or callable of a live classifier, else None.
        metadata: What the model records about its threat and classes.
        input_shape: The shape of one example as the model declares it, or None if it doesn't.
        inputs: What the model declares, by name, or None if it doesn't.
        has_input_order: Whether `inputs` has the order in which a list gives them.
        layout: For several inputs, how they lie in the rows that `logits` takes. Known after `prepare`.
        samples: The examples that the model was tried on. Known after `prepare`.
        batch_size: The only batch size that the model takes, or None if it takes any.
        has_gradients: False if `logits` is known not to be differentiable. Final after `prepare`.
        has_ramps: Whether gradients pass straight through a step of the model's, such as rounding.
        has_own_gradients: With ramps, whether any gradient reaches the input without them.
        has_blind_route: Whether the graph shows a way from input to scores that no gradient follows.
        padding: The value that marks the steps of a sequence which the model leaves out, or None.
        precision: The relative error that the model's arithmetic may leave in its logits.
        queries: How many examples have been sent to a served model. None for a local one.
        version: The pinned version of an exported or served model, if it has one.
        is_in_tensorflow: False if the model runs in another library or process. Final after `prepare`.
        preprocessing: What is done to pixels from 0 to 1 before the model sees them, or None.
        jit_compile: As in `LoadOptions`.
        num_classes: Known after `prepare`.
    """

    model: Any = None
    inputs: dict[str, tf.TensorSpec] | None = None
    has_input_order = True
    layout: Layout | None = None
    samples: np.ndarray
    batch_size: int | None = None
    has_gradients = True
    has_ramps = False
    has_own_gradients = False
    has_blind_route = False
    padding: float | None = None
    precision = 1e-5
    queries: int | None = None
    version: int | None = None
    is_in_tensorflow = True
    jit_compile: bool | None = None
    num_classes: int

    def __init__(
        self,
        metadata: Metadata | None = None,
        input_shape: tuple[int | None, ...] | None = None,
        probabilities: bool | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.metadata = metadata or Metadata()
        if preprocessing is not None and self.metadata.threat is not None:
            raise ValueError("This model records the inputs that it takes, so it needs no `preprocessing`.")
        self.use_preprocessing(preprocessing)
        self._error: Exception | None = None
        self.input_shape = input_shape
        self._probabilities = self._stated_probabilities = probabilities
        self._example_shape: tuple[int, ...] | None = None
        self._model_shape: tuple[int, ...] = ()
        self._probe_answers: list[np.ndarray] = []
        self._has_exact_logits = False

    @abc.abstractmethod
    def outputs(self, x: tf.Tensor) -> tf.Tensor:
        """The model's class scores for a float32 batch that it takes, in inference mode. Traceable."""

    def fingerprint(self) -> str:
        """A digest that changes when the model does. Call `prepare` first."""
        return fingerprint.of_arrays(self._probe_answers)

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        """Wrap all work in this: an error that the model raised inside a graph comes out as itself."""
        try:
            yield
        except tf.errors.OpError as error:
            noted, self._error = self._error, None
            if noted is not None:
                raise noted from None
            if _NOT_PROBABILITIES in error.message:
                raise ValueError(_NOT_PROBABILITIES) from None
            raise

    def noting_errors(self, function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        """For Python that a graph calls, where TensorFlow would turn an error into text."""

        def noting(*arrays: Any) -> np.ndarray:
            try:
                return function(*arrays)
            except Exception as error:
                self._error = error
                raise

        return noting

    def check_predictions(self, x: Any) -> None:  # noqa: B027
        """Refuses a Keras model whose `predict` gives other answers for these examples. Prepare it first."""

    def take_record_of(self, twin: Classifier) -> None:  # noqa: B027
        """A file that has no place for a threat and classes goes by those of the model it was made from."""

    def use_preprocessing(self, preprocessing: Preprocessing | None) -> None:
        """Call it before `prepare`."""
        self.preprocessing = preprocessing
        self.preprocess = (lambda x: x) if preprocessing is None else as_function(preprocessing)

    def threat_at(self, epsilon: Any, norm: str | None = None, bounds: Any = RECORDED, **goal: Any) -> Threat:
        """What the user says, completed by the record. Refuses bounds that the model shows to be wrong."""
        if bounds is RECORDED and not isinstance(epsilon, Mapping):
            self.check_default_bounds()
        threat = self.metadata.threat_at(epsilon, norm, bounds, **goal)
        if self.preprocessing is None:
            return threat
        if threat.is_named:
            raise ValueError("A preset, or a model with `preprocessing`, takes one image, and no names.")
        _, lower, upper = threat.arrays()
        if np.any(lower < 0) or np.any(upper > 1):
            raise ValueError(
                "A preset, or a model with `preprocessing`, takes pixels from 0 to 1. Leave out `bounds`, "
                "and give epsilon in those units (8/255, not 8)."
            )
        return threat

    def check_default_bounds(self) -> None:  # noqa: B027
        """Refuses to assume inputs in [0, 1] for a model that shows that it takes others."""

    @property
    def clear_lead(self) -> float:
        """The lead of a mistake that the model will repeat. A server may multiply in TF32."""
        return 1e-5 if self.queries is None else 2e-3

    @property
    def takes_float64(self) -> bool:
        """Whether the model declares finer inputs than the attacks give it."""
        return any(spec.dtype == tf.float64 for spec in (self.inputs or {}).values())

    @property
    def packing(self) -> Packing:
        return Packing.of(self.inputs, self.metadata.details, is_ordered=self.has_input_order)

    def prepare(self, example_shape: tuple[int, ...], packing: Packing | None = None) -> None:
        """Checks that the model takes such examples, and learns what it returns. Call before `logits`.

        The model is tried on the samples in `packing`. Without any, they have to be made up.
        """
        example_shape, packing = tuple(example_shape), packing or self.packing
        if (example_shape, packing.split) == (self._example_shape, self.layout):
            return
        if packing.split and example_shape != packing.split.shape:
            raise ValueError(f"The model has {len(packing.split.fields)} inputs, so it can't take one array.")
        if packing.split and self.preprocessing is not None:
            raise ValueError("`preprocessing` is for a model with one input.")
        self._example_shape, self.layout = None, packing.split
        self._model_shape = fit_shape(example_shape, self.input_shape)
        self.samples = made_up(example_shape) if packing.samples is None else packing.samples
        with self.errors():
            self._inspect()
        self._example_shape = example_shape

    @property
    def _model_samples(self) -> np.ndarray:
        return self.samples.reshape(-1, *self._model_shape)

    def check_threshold(self) -> None:
        """Refuses two scores of which neither the first nor a softmax is the probability of class 1."""
        answers = self._probe_answers[0].reshape(len(self.samples), -1)
        is_apart = answers.shape[1] == 2 and answers.min() >= 0 and answers.max() <= 1
        if is_apart and self._stated_probabilities is None and not self._probabilities:
            raise ValueError(
                "`threshold` needs one probability or two that sum to 1, and this model's two scores don't. "
                "If they are logits, pass `probabilities=False`."
            )

    def scores(self, x: tf.Tensor) -> tf.Tensor:
        """The model's own outputs for a batch of any size, in the shape that the model declares."""
        return in_batches(self.outputs, x, self.batch_size)

    @tf.autograph.experimental.do_not_convert
    def logits(self, x: tf.Tensor, ramps: bool = True) -> tf.Tensor:
        """Float32 logits of shape (examples, classes). Traceable, and differentiable with a tape.

        With `ramps`, the gradient passes straight through rounding and the like. The scores are the same.
        """
        x = tf.convert_to_tensor(x, tf.float32)
        if self._model_shape != self._example_shape:
            x = tf.reshape(x, [-1, *self._model_shape])
        logits = self._logits(x, ramps)
        logits = logits if self.has_gradients else tf.stop_gradient(logits)
        return tf.ensure_shape(logits, [x.shape[0], self.num_classes])

    def _inspect(self) -> None:
        def recorded(x: tf.Tensor) -> tf.Tensor:
            output = self.scores(x)
            self._probe_answers.append(np.asarray(output))
            return output

        self._probe_answers = []
        self.num_classes, probabilities = probe_outputs(recorded, self._model_samples)
        if self._stated_probabilities is None:
            self._probabilities = probabilities

    def _logits(self, x: tf.Tensor, ramps: bool = False) -> tf.Tensor:
        return in_batches(lambda batch: self._to_logits(self.outputs(batch)), x, self.batch_size)

    def _to_logits(self, output: tf.Tensor) -> tf.Tensor:
        output = tf.ensure_shape(output, [None, *self._probe_answers[0].shape[1:]])
        logits = to_logits(output, bool(self._probabilities))
        if not self._probabilities or self._has_exact_logits:
            return logits
        outside = tf.reduce_any((output < -ROUNDING) | (output > 1 + ROUNDING))
        with tf.control_dependencies([tf.raw_ops.Assert(condition=~outside, data=[_NOT_PROBABILITIES])]):
            return tf.identity(logits)


def in_batches(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, size: int | None) -> tf.Tensor:
    """Applies a function that takes exactly `size` examples to any number of them."""
    if size is None:
        return function(x)
    count = tf.shape(x)[0]
    with tf.name_scope("in_batches"):
        padded = tf.concat([x, tf.repeat(tf.stop_gradient(x[-1:]), -count % size, axis=0)], axis=0)
    batches = tf.reshape(padded, tf.concat([[-1, size], tf.shape(x)[1:]], axis=0))
    batches = tf.ensure_shape(batches, [None, size, *x.shape[1:]])
    if tf.executing_eagerly():
        return tf.concat([function(batch) for batch in batches], axis=0)[:count]
    results = tf.map_fn(lambda batch: tf.cast(function(batch), tf.float32), batches)
    return tf.reshape(results, [-1, *results.shape[2:]])[:count]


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


TOKENS = (
    "The model takes tokens or text, and a small change to a token's number means nothing. "
    "Use the part of the model after the embedding or decoding, whose inputs are real numbers."
)


def pick_signature(names: Collection[str], choice: str | None, *, ours: bool) -> str:
    """The user's choice, else the exact logits of one of our exports, else the default or only signature."""
    names = sorted(name for name in names if not name.startswith("__"))
    if choice is not None:
        if choice not in names:
            raise ValueError(f"The model has no signature {choice!r}. Its signatures are {names}.")
        return choice
    if ours:
        return exports.LOGITS_SIGNATURE
    if exports.DEFAULT_SIGNATURE in names:
        return exports.DEFAULT_SIGNATURE
    if not names:
        raise ValueError("The SavedModel has no signatures. Save it again with `signatures=`.")
    if len(names) > 1:
        raise ValueError(f"The model has several signatures: {names}. Pick one with `signature=`.")
    return names[0]


def check_input(names: Sequence[str], dtypes: Sequence[tf.DType | str]) -> None:
    """Refuses a model whose only input can't be perturbed. Several are judged with the threat."""
    if not names:
        raise ValueError("The model takes no input.")
    dtype = tf.as_dtype(dtypes[0])
    if len(names) == 1 and not (dtype.is_floating or dtype == tf.uint8):
        raise ValueError(f"Its input is {dtype.name}. {TOKENS}")


def named_inputs(
    specs: Mapping[str, tf.TensorSpec], metadata: Metadata | None
) -> tuple[dict[str, tf.TensorSpec], list[str], bool]:
    """A signature's inputs by the model's own names, their keys, and whether their order is known."""
    check_input(list(specs), [spec.dtype for spec in specs.values()])
    names = metadata.details.get(INPUTS) if metadata else None
    if not names or set(keys := exports.signature_keys(names)) != set(specs):
        return dict(specs), list(specs), False
    return {name: specs[key] for name, key in zip(names, keys, strict=True)}, keys, True


def batch_and_example(shape: tf.TensorShape) -> tuple[int | None, tuple[int | None, ...] | None]:
    """The fixed batch size and the shape of one example. Either is None if it isn't declared."""
    return (shape[0], tuple(shape[1:])) if shape.rank else (None, None)


def to_input_type(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.saturate_cast(tf.round(x), dtype) if dtype.is_integer else tf.cast(x, dtype)
