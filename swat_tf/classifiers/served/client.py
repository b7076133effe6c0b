"""A model behind TensorFlow Serving, as an operation that attacks can trace and differentiate."""

import concurrent.futures
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from swat_tf.classifiers import base
from swat_tf.classifiers.base import Classifier, QueryBudgetExceeded
from swat_tf.classifiers.logits import pick_name
from swat_tf.classifiers.served.connection import Address, BatchTooLarge, Connection, ServingError, Settings
from swat_tf.storage import documents, exports, fingerprint
from swat_tf.storage.exports import Metadata

# Below gRPC's usual limit of 4 MB a message.
_REQUEST_BYTES = 3_000_000


class ServedClassifier(Classifier):
    """Connects, and pins the version that the server answers with now.

    Args:
        address: `http://host:8501/v1/models/name` or `grpc://host:8500/name`; `https` and `grpcs` use TLS.
            It may end in `/versions/N` or `/labels/L`.
        headers: Sent with every request.
        query_budget: The most examples to send in all, counting retries and requests for gradients.
        request_size: The most examples in one request. By default, about 3 MB of them. A server that
            names a smaller maximum batch size gets that.
        **settings: Such as `timeout`, `parallel_requests` and the TLS files: see `Settings`.
    """

    version: int
    queries: int
    is_in_tensorflow = False

    def __init__(
        self,
        address: str,
        *,
        signature: str | None = None,
        version: int | None = None,
        output: str | int | None = None,
        probabilities: bool | None = None,
        headers: Mapping[str, str] | None = None,
        query_budget: int | None = None,
        request_size: int | None = None,
        **settings: Any,
    ) -> None:
        if any(count is not None and count < 1 for count in (query_budget, request_size)):
            raise ValueError("`query_budget` and `request_size` must be at least 1.")
        self.address = Address.parse(address, headers)
        self.queries, self.query_budget, self._request_size = 0, query_budget, request_size
        self._server_limit: int | None = None
        self._counting = threading.Lock()
        self._sender, self._open_blocks = [self], 0
        self._connection = _connect(self.address, Settings(**settings))
        wanted = self.address.version if version is None else version
        self.version, offered = self._connection.retrying(lambda: self._connection.describe(wanted))
        self._document = self._read_document() if exports.METADATA_SIGNATURE in offered else None

        self._signature = base.pick_signature(offered, signature, ours=self._document is not None)
        inputs, outputs = offered[self._signature].inputs, offered[self._signature].outputs
        metadata = Metadata.from_dict(self._document) if self._document else None
        specs = {
            key: tf.TensorSpec(tf.TensorShape(it.tensor_shape), it.dtype)
            for key, it in sorted(inputs.items())
        }
        self.inputs, self._keys, self.has_input_order = base.named_inputs(specs, metadata)
        first, self._output = next(iter(self.inputs.values())), pick_name(sorted(outputs), output)
        self._input_type, self._output_type = first.dtype, tf.as_dtype(outputs[self._output].dtype)
        self._row_shape: tuple[int, ...] | None = None
        self._fixed_size, shape = base.batch_and_example(first.shape)
        exact = self._document is not None and self._signature == exports.LOGITS_SIGNATURE
        self.has_gradients = exact and exports.GRADIENTS_SIGNATURE in offered
        if self._document:
            self.padding = self._document.get("padding")
            self.precision = self._document.get("precision", self.precision)
        super().__init__(metadata, shape if len(specs) == 1 else None, False if exact else probabilities)

    def outputs(self, x: tf.Tensor) -> tf.Tensor:
        if self._row_shape is None:  # The first probe, which is eager, shows the shape of every later reply.
            scores = self._ask_for_scores(*(each.numpy() for each in self._sent(x)))
            self._row_shape = scores.shape[1:]
            return tf.constant(scores)
        shape = [x.shape[0], *self._row_shape]

        @tf.custom_gradient
        def remote(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def backward(weights: tf.Tensor) -> tf.Tensor:
                return self._in_graph(ServedClassifier._ask_for_gradients, [weights, *self._sent(x)], x.shape)

            return self._in_graph(ServedClassifier._ask_for_scores, self._sent(x), shape), backward

        return remote(x)

    def _sent(self, x: tf.Tensor) -> list[tf.Tensor]:
        return (
            list(self.layout.unpack(x).values()) if self.layout else [base.to_input_type(x, self._input_type)]
        )

    def fingerprint(self) -> str:
        # The host is left out: the same model may come back on another port.
        contents = self._document["fingerprint"] if self._document else super().fingerprint()
        return fingerprint.of_arrays(
            [self.address.name, self.version, self._signature, self._output, contents]
        )

    def take_over(self, earlier: ServedClassifier) -> None:
        """Makes graphs traced on an earlier client of the same model send their requests through this one."""
        self._sender = earlier._sender
        self._sender[0] = self

    @contextlib.contextmanager
    def errors(self) -> Iterator[None]:
        self._open_blocks += 1
        try:
            with super().errors():
                yield
        finally:
            self._open_blocks -= 1
            if not self._open_blocks:
                self._connection.hang_up()

    def _in_graph(self, ask: Callable[..., np.ndarray], tensors: list[tf.Tensor], shape: Any) -> tf.Tensor:
        sender = self._sender

        def send(*arrays: np.ndarray) -> np.ndarray:
            return sender[0].noting_errors(ask)(sender[0], *arrays)

        if tf.executing_eagerly():
            return tf.constant(ask(self, *(tensor.numpy() for tensor in tensors)))
        # Stateful, so that batches go one at a time and in order.
        result = tf.numpy_function(send, tensors, tf.float32, stateful=True)
        return tf.ensure_shape(result, shape)

    def _ask_for_scores(self, *arrays: np.ndarray) -> np.ndarray:
        dtype, inputs = np.dtype(self._output_type.as_numpy_dtype), dict(zip(self._keys, arrays, strict=True))
        scores = self._ask(self._signature, inputs, self._output, dtype, self._row_shape)
        return scores.astype("float32", copy=False) if self._output_type.is_floating else scores

    def _ask_for_gradients(self, weights: np.ndarray, *arrays: np.ndarray) -> np.ndarray:
        inputs = dict(zip(self._keys, arrays, strict=True)) | {exports.LOGIT_WEIGHTS: weights}
        ask = functools.partial(
            self._ask, exports.GRADIENTS_SIGNATURE, inputs, exports.GRADIENTS, weights.dtype
        )
        if not self.layout:
            return ask(arrays[0].shape[1:])
        gradients = np.zeros((len(weights), *self.layout.shape), "float32")
        gradients[:, self.layout.is_real] = ask((int(self.layout.is_real.sum()),))
        return gradients

    def _ask(
        self,
        signature: str,
        inputs: dict[str, np.ndarray],
        output: str,
        dtype: np.dtype,
        row_shape: tuple[int, ...] | None,
    ) -> np.ndarray:
        """One row of `output` for each example, in as many requests as that takes."""
        examples = next(iter(inputs.values()))
        if len(examples) == 0:
            return np.zeros((0, *(row_shape or ())), dtype)
        fitting = max(1, _REQUEST_BYTES // (4 * sum(math.prod(each.shape[1:]) for each in inputs.values())))

        def size() -> int:
            return self._fixed_size or min(self._request_size or fitting, self._server_limit or len(examples))

        def split(rows: range) -> list[range]:
            step = size()
            return [rows[start : start + step] for start in range(0, len(rows), step)]

        def attempt(rows: range) -> np.ndarray:
            count = self._fixed_size or len(rows)
            padded = np.minimum(rows.start + np.arange(count), rows[-1])
            chosen = slice(rows.start, rows.stop) if count == len(rows) else padded
            self._count(count)
            part = {name: array[chosen] for name, array in inputs.items()}
            reply = self._connection.predict(self.version, signature, part, output, dtype)
            expected = (count, *(reply.shape[1:] if row_shape is None else row_shape))
            if reply.shape != expected:
                raise ValueError(f"It has shape {reply.shape}, where {expected} was due.")
            return reply[: len(rows)]

        def send(rows: range) -> np.ndarray:
            try:
                return self._connection.retrying(functools.partial(attempt, rows))
            except BatchTooLarge as refusal:
                if self._fixed_size or not 0 < refusal.limit < len(rows):
                    raise
                self._server_limit = refusal.limit
                self._count(-len(rows))  # The model never saw them.
            return np.concatenate([send(part) for part in split(rows)])

        parts = split(range(len(examples)))
        if len(parts) == 1:
            return send(parts[0])
        # Part of a batch is of no use, and which part would depend on the order of the threads.
        self._check_budget(len(parts) * size() if self._fixed_size else len(examples))
        width = self._connection.settings.parallel_requests
        with concurrent.futures.ThreadPoolExecutor(width) as pool:
            return np.concatenate(list(pool.map(send, parts, buffersize=width)))

    def _count(self, examples: int) -> None:
        with self._counting:
            self._check_budget(examples)
            self.queries += examples

    def _check_budget(self, examples: int) -> None:
        if self.query_budget is not None and self.queries + examples > self.query_budget:
            raise QueryBudgetExceeded(
                f"The budget of {self.query_budget:,} queries is spent: {self.queries:,} examples have "
                f"been sent to {self.address}. Raise `query_budget`, or attack fewer examples."
            )

    def _read_document(self) -> dict[str, Any]:
        def attempt() -> bytes:
            inputs = {exports.UNUSED: np.array([b""], object)}
            reply = self._connection.predict(
                self.version, exports.METADATA_SIGNATURE, inputs, exports.METADATA, np.dtype(object)
            )
            return reply.item()

        try:
            return exports.unstamp(documents.loads(self._connection.retrying(attempt)))
        except ServingError as error:
            if "0th dimension" in str(error):  # The server padded the batch, and the signature has one row.
                raise ServingError(f"{error} Export the model again, or allow a batch size of 1.") from None
            raise


def _connect(address: Address, settings: Settings) -> Connection:
    settings.check(address)
    if address.is_rest:
        from swat_tf.classifiers.served.rest import RestConnection

        return RestConnection(address, settings)
    from swat_tf.classifiers.served.grpc import GrpcConnection

    return GrpcConnection(address, settings)
