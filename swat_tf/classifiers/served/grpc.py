"""A client of TensorFlow Serving's gRPC API."""

import weakref
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.classifiers.served import proto_tensors
from swat_tf.classifiers.served.connection import Address, Connection, RequestFailed, Settings
from swat_tf.core import checks
from swat_tf.storage.atomic import Location

with checks.needs_extra("serve"):
    import grpc
    from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_service_pb2_grpc

_BUSY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED)
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", 2**30),
    proto_tensors.LARGE_FRAMES,
    # By default gRPC waits longer to reconnect than the retries last.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcConnection(Connection):
    def __init__(self, address: Address, settings: Settings) -> None:
        super().__init__(address, settings)
        if address.uses_tls:
            files = settings.ca_file, settings.key_file or settings.cert_file, settings.cert_file
            credentials = grpc.ssl_channel_credentials(*map(_contents, files))
            channel = grpc.secure_channel(address.host, credentials, _CHANNEL_OPTIONS)
        else:
            # A proxy from the environment would carry a local request off this machine.
            direct = [("grpc.enable_http_proxy", 0)] if address.is_local else []
            channel = grpc.insecure_channel(address.host, _CHANNEL_OPTIONS + direct)
        self._stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        weakref.finalize(self, channel.close)

    def describe(self, version: int | None) -> tuple[int, dict[str, Any]]:
        request = get_model_metadata_pb2.GetModelMetadataRequest(metadata_field=["signature_def"])
        reply = self._call(self._stub.GetModelMetadata, request, version)
        signatures = get_model_metadata_pb2.SignatureDefMap()
        if not reply.metadata["signature_def"].Unpack(signatures):
            raise ValueError("It lists no signatures.")
        return reply.model_spec.version.value, dict(signatures.signature_def)

    def predict(
        self, version: int, signature: str, inputs: dict[str, np.ndarray], output: str, dtype: np.dtype
    ) -> np.ndarray:
        request = predict_pb2.PredictRequest(output_filter=[output])
        request.model_spec.signature_name = signature
        for name, array in inputs.items():
            proto_tensors.write_content(request.inputs[name], array)
        reply = self._call(self._stub.Predict, request, version)
        if output not in reply.outputs or not reply.outputs[output].dtype:
            raise ValueError(f"It has no output {output!r}.")
        return proto_tensors.read(reply.outputs[output]).astype(dtype, copy=False)

    def _call(self, method: Any, request: Any, version: int | None) -> Any:
        request.model_spec.name = self.address.name
        if version is not None:
            request.model_spec.version.value = version
        elif self.address.label:
            request.model_spec.version_label = self.address.label
        try:
            reply = method(
                request,
                timeout=self.settings.timeout,
                metadata=[*self.address.headers.items(), proto_tensors.READS_CONTENT],
            )
        except grpc.RpcError as error:
            cause = f"{error.code().name}: {error.details()}"
            raise RequestFailed(cause, passing=error.code() in _BUSY) from None
        answered = reply.model_spec.version.value if reply.model_spec.HasField("version") else version
        if version is not None and answered != version:
            raise ValueError(f"It came from version {answered}, not {version}.")
        return reply


def _contents(file: Location | None) -> bytes | None:
    return Path(file).read_bytes() if file else None
