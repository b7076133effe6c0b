"""TensorFlow Serving's gRPC API: Predict, GetModelMetadata and GetModelStatus."""

import functools
from collections.abc import Callable
from typing import Any

import grpc
import numpy as np
from tensorflow_serving.apis import model_service_pb2_grpc, predict_pb2, prediction_service_pb2_grpc

from swat_tf.classifiers.served import proto_tensors
from swat_tf.serving.repository import (
    SIGNATURES,
    Refusal,
    Repository,
    Servable,
    metadata_message,
    status_message,
)
from swat_tf.storage import exports


def _answering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: Any, request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return method(self, request, context)
        except Refusal as refusal:
            return context.abort(grpc.StatusCode[refusal.code], str(refusal))

    return call


class Service(
    prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer
):
    def __init__(self, repository: Repository, max_request_bytes: int) -> None:
        self._repository = repository
        self._max_request_bytes = max_request_bytes

    def add_to(self, server: grpc.Server) -> None:
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(self, server)
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(self, server)

    @_answering
    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        return status_message(self._repository.status(*_model_of(request)))

    @_answering
    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        if set(request.metadata_field) != {SIGNATURES}:
            raise Refusal(f"`metadata_field` must be [{SIGNATURES!r}].")
        return metadata_message(self._repository.name, self._repository.get(*_model_of(request)))

    @_answering
    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        servable = self._repository.get(*_model_of(request))
        signature = request.model_spec.signature_name or exports.DEFAULT_SIGNATURE
        if not servable.has_signature(signature):
            raise Refusal(f'Serving signature key "{signature}" not found.', "FAILED_PRECONDITION")
        offered = sorted(servable.signatures[signature].outputs)
        wanted = list(request.output_filter) or offered
        if len(set(wanted) & set(offered)) != len(wanted):
            raise Refusal(f"`output_filter` must name different outputs among {offered}, not {wanted}.")
        outputs = servable.predict(signature, self._read_inputs(servable, signature, request.inputs))

        reply = predict_pb2.PredictResponse()
        reply.model_spec.name = self._repository.name
        reply.model_spec.signature_name = signature
        reply.model_spec.version.value = servable.version
        compact = proto_tensors.READS_CONTENT in context.invocation_metadata()
        write = proto_tensors.write_content if compact else proto_tensors.write_values
        for name in wanted:
            write(reply.outputs[name], outputs[name])
        return reply

    def _read_inputs(self, servable: Servable, signature: str, protos: Any) -> dict[str, np.ndarray]:
        inputs = {}
        for name, dtype in servable.input_types(signature, list(protos)).items():
            proto = protos[name]
            if proto.dtype != dtype.as_datatype_enum:
                raise Refusal(f"The input {name!r} must be {dtype.name}.")
            # A short list of strings would be repeated in full, whatever their length.
            fill_up_to = self._max_request_bytes if dtype.is_numeric else 0
            try:
                inputs[name] = proto_tensors.read(proto, fill_up_to=fill_up_to)
            except ValueError as error:
                raise Refusal(f"The input {name!r} can't be read. {error}") from None
        return inputs


def _model_of(request: Any) -> tuple[str, int | None, str]:
    spec = request.model_spec
    if not spec.name:
        raise Refusal("Missing ModelSpec")
    return spec.name, spec.version.value if spec.HasField("version") else None, spec.version_label
