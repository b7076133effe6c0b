"""Runs the classifier as a pure function, so that a step changes nothing until it is known to be good."""

import contextlib
import copy
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from swat_tf import shortcuts
from swat_tf.classifiers import graphs, predicting, straight_through
from swat_tf.classifiers.base import fit_shape
from swat_tf.classifiers.live import all_layers, as_given, declared_input_shape, input_structure, on_floats
from swat_tf.classifiers.logits import is_lone_logit, made_up, probe_outputs, single_output, to_logits
from swat_tf.core.ball import Ball
from swat_tf.core.reach import ball_around
from swat_tf.core.threat import Threat
from swat_tf.data.packing import Packing
from swat_tf.methods import Method
from swat_tf.tf_compat.keras_hooks import is_random_state, logits_for_losses, rows_with_logits, with_logits
from swat_tf.training import batch_norm

# Some augmentation layers pick another operation on each draw.
_AUGMENTATION_DRAWS = 16

# Values for some of the classifier's variables, by `id`.
type State = dict[int, tuple[keras.Variable, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Forward:
    """One replica's forward pass. `changes` is what it would assign, such as BatchNorm's statistics."""

    output: tf.Tensor
    logits: tf.Tensor
    features: list[tf.Tensor]
    penalty: tf.Tensor
    changes: State

    def rows(self, part: slice) -> Forward:
        output = rows_with_logits(self.output, part)
        features = [feature[part] for feature in self.features]
        return Forward(output, self.logits[part], features, self.penalty, self.changes)


class _RecordingScope(keras.StatelessScope):
    def __init__(self, state: State) -> None:
        super().__init__(list(state.values()), collect_losses=True)
        self.changes: State = {}

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        variable, value = update
        self.changes[id(variable)] = update
        if variable.trainable:
            # A layer that rewrites its own kernel, as spectral normalisation does, must still get a gradient.
            value = tf.stop_gradient(value - variable.value) + variable.value
        super().add_update((variable, value))


class Network:
    """A built classifier, with what training has to know about it.

    Attributes:
        uses_xla: Whether to compile each pass by itself.
    """

    uses_xla = False

    def __init__(
        self, classifier: keras.Model, method: Method, example_shape: tuple[int, ...], packing: Packing
    ) -> None:
        self.classifier, self._layout = classifier, packing.split
        self._declared_shape = declared_input_shape(classifier)
        self.model_shape = fit_shape(example_shape, self._declared_shape)
        self._samples = (
            made_up(self.model_shape) if packing.samples is None else self._fitted(packing.samples)
        )
        if not classifier.built:
            classifier(self._inputs(tf.constant(self._samples)))
        self._model = on_floats(classifier)
        hidden = method.hidden_features(classifier)
        self.feature_sizes = [math.prod(feature.shape[1:]) for feature in hidden]
        self._with_features = hidden and on_floats(
            keras.Model(input_structure(classifier), [classifier.outputs[0], *hidden])
        )
        self._batch_norms = batch_norm.fusable(all_layers(classifier))
        self._random_states = [v for v in classifier.variables if is_random_state(v)]
        # Synchronized BatchNorm joins the replicas, which it can't do from inside an attack's loop.
        synchronizes = any(getattr(layer, "synchronized", False) for layer in all_layers(classifier))
        self.attacks_in_training_mode = method.attacks_in_training_mode and not synchronizes
        self.padding: float | None = None
        self._has_steps = self._is_lone_logit = False
        if packing.samples is not None:
            self._probe()
            self._read_graph()
        elif units := self._read_graph():  # A model that is only being loaded need not run.
            self.num_classes, self._probabilities = max(units, 2), False
        else:
            self._probe()

    def _read_graph(self) -> int | None:
        """Learns what marks padding and whether the gradient needs ramps. Returns the outputs' width."""
        try:
            traced = graphs.traced(self._scores, tf.TensorSpec([None, *self.model_shape]))
        except TypeError, NotImplementedError, AttributeError:  # It works only with `run_eagerly`.
            return None
        x, output = traced.inputs[0], traced.outputs[0]
        with traced.graph.as_default(), contextlib.suppress(LookupError):  # An operation has no gradient.
            ramped = straight_through.with_ramps(x, output)
            # The classifier may bring its own way through a step that no ramp passes.
            self._has_steps = ramped is not output and tf.gradients(ramped, x)[0] is not None
        self.padding, self._is_lone_logit = graphs.padding_value(traced), is_lone_logit(output)
        return output.shape[1:].num_elements() if output.shape.rank and output.shape[0] is None else None

    def inspect(self, packing: Packing) -> None:
        """Checks that the classifier takes these examples, and learns what its present weights return."""
        self._layout = packing.split
        if packing.samples is not None:
            self._samples = self._fitted(packing.samples)
        self._probe()

    def _probe(self) -> None:
        try:
            self.num_classes, in_unit_range = probe_outputs(self._scores, self._samples)
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(
                f"To be trained, the classifier must take float32 examples of shape {self.model_shape} in "
                f"batches of any size. It failed on them: {error.message}"
            ) from error
        # An untrained logit can lie in [0, 1] for every input, and will not stay there.
        last = all_layers(self.classifier)[-1]
        linear = isinstance(last, keras.layers.Dense) and last.activation is keras.activations.linear
        is_logit = self._is_lone_logit or (linear and getattr(self.classifier, "inputs", None))
        self._probabilities = in_unit_range and not is_logit

    def _fitted(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(-1, *fit_shape(x.shape[1:], self._declared_shape))

    def _inputs(self, x: tf.Tensor) -> Any:
        return as_given(self._layout.unpack(x), self._layout) if self._layout else x

    def _scores(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return single_output(self._model(self._inputs(x), training=training))

    def check_predictions(self, x: Any) -> None:
        predicting.check(
            self.classifier, self._model, x, lambda rows: self._inputs(tf.constant(self._fitted(rows)))
        )

    def prepare_to_train(self, needs_gradient: bool) -> None:
        """Makes sure that a training attack will have a gradient: without one it silently does nothing."""
        if not self.classifier.trainable_weights:
            raise ValueError("The classifier has no trainable weights.")
        if not needs_gradient:
            return
        slope = self._slope(training=False)
        if slope is None:
            raise ValueError(
                "The classifier has no gradient with respect to its input, so the training attack would do "
                "nothing. Look for a lookup by whole numbers such as tokens, or code outside TensorFlow."
            )
        augments = any(".preprocessing." in type(layer).__module__ for layer in all_layers(self.classifier))
        if not (self.attacks_in_training_mode and self._random_states):
            return
        slopes = (self._slope(True, seed) for seed in range(_AUGMENTATION_DRAWS if augments else 1))
        if any(each is None or (slope and not each) for each in slopes):
            self.attacks_in_training_mode = False
            warnings.warn(
                "A random layer in the classifier blocks gradients while training, as colour augmentation "
                "does, so the attack runs in inference mode. For a stronger attack, take augmentation out of "
                "the model and pass it to `fit` as `augment`.",
                stacklevel=3,
            )

    def _slope(self, training: bool, seed: int = 0) -> float | None:
        x = tf.constant(self._samples[:4])
        state = self.random_state(tf.constant([seed, 0]))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            score = self.under_attack(state, training)(x)[0, -1]
        gradient = tape.gradient(score, x)
        return None if gradient is None else float(tf.reduce_sum(tf.abs(gradient)))

    @functools.cached_property
    def suits_xla(self) -> bool:
        """Whether XLA has all the operations of the passes and of their gradients."""

        def gradients(x: tf.Tensor) -> list[tf.Tensor]:
            state = self.read_weights() | self.random_state(tf.constant([0, 0]))
            sources = [x, *(value for variable, value in state.values() if variable.trainable)]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                passes = [self(x, state, True).logits, self.under_attack(state, False)(x)]
            return [tf.convert_to_tensor(each) for each in tape.gradient(passes, sources) if each is not None]

        compiled = tf.function(gradients, jit_compile=True, autograph=False)
        try:
            return bool(compiled.experimental_get_compiler_ir(tf.constant(self._samples))(stage="hlo"))
        except ValueError, TypeError, tf.errors.OpError:
            return False

    def ball(self, x: tf.Tensor, threat: Threat) -> Ball:
        return ball_around(x, copy.replace(threat, padding=self.padding))

    def read_weights(self) -> State:
        """The trainable weights. Reading each once lets a graph share passes between attack and loss."""
        return {id(w): (w, tf.identity(w.value.value())) for w in self.classifier.trainable_weights}

    def random_state(self, seed: tf.Tensor) -> State:
        """Seeds dropout and augmentation. Keras neither saves their state nor varies it between replicas."""
        return {
            id(variable): (variable, tf.cast(seed + tf.constant([place, 0]), variable.dtype))
            for place, variable in enumerate(self._random_states)
        }

    def under_attack(self, state: State, training: bool) -> Callable[[tf.Tensor], tf.Tensor]:
        """The logits, with a gradient that passes straight through rounding and the like.

        The weights' gradients are not taken from this, so a `stop_gradient` still freezes layers.
        """

        def own(x: tf.Tensor) -> tf.Tensor:
            return self(x, state, training).logits

        def ramped(x: tf.Tensor) -> tf.Tensor:
            with shortcuts.Region([x]) as region:
                logits = self._logits(straight_through.with_ramps(x, self._plain(x, state, training).output))
            return region.rewritten(logits)

        return (lambda x: graphs.traced(ramped, tf.TensorSpec(x.shape))(x)) if self._has_steps else own

    def _logits(self, output: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(to_logits(output, bool(self._probabilities)), [None, self.num_classes])

    def __call__(self, x: tf.Tensor, state: State, training: bool) -> Forward:
        if self.uses_xla:
            return self._compiled(x, state, training)
        with shortcuts.Region([x, *(value for _, value in state.values())]) as region:
            plain = self._plain(x, state, training)
        results = [plain.output, plain.logits, plain.features, plain.penalty]
        output, logits, features, penalty, _ = region.rewritten([*results, logits_for_losses(plain.output)])
        return Forward(output, logits, features, penalty, plain.changes)

    def _compiled(self, x: tf.Tensor, state: State, training: bool) -> Forward:
        changed: dict[int, keras.Variable] = {}

        def run(x: tf.Tensor) -> tuple[Any, ...]:
            plain = self._plain(x, state, training)
            changed.update({key: variable for key, (variable, _) in plain.changes.items()})
            values = {key: value for key, (_, value) in plain.changes.items()}
            return (
                plain.output,
                logits_for_losses(plain.output),
                plain.logits,
                plain.features,
                plain.penalty,
                values,
            )

        output, attached, logits, features, penalty, values = tf.function(
            run, jit_compile=True, autograph=False
        )(x)
        changes = {key: (variable, values[key]) for key, variable in changed.items()}
        return Forward(with_logits(output, *attached), logits, features, penalty, changes)

    def _plain(self, x: tf.Tensor, state: State, training: bool) -> Forward:
        if x.shape.rank - 1 != len(self.model_shape):
            x = x[..., None] if x.shape.rank - 1 < len(self.model_shape) else x[..., 0]
        with _RecordingScope(state) as scope, batch_norm.fused(self._batch_norms):
            if self._with_features:
                output, *hidden = self._with_features(self._inputs(x), training=training)
            else:
                output, hidden = self._scores(x, training), []
            penalties = [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in self.classifier.losses]
        features = [
            tf.reshape(tf.cast(h, tf.float32), [-1, n])
            for h, n in zip(hidden, self.feature_sizes, strict=True)
        ]
        changes = {key: change for key, change in scope.changes.items() if not is_random_state(change[0])}
        return Forward(output, self._logits(output), features, tf.add_n([tf.zeros(()), *penalties]), changes)
