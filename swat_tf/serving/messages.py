"""The status and metadata messages, which REST and gRPC share."""

from collections.abc import Iterable
from typing import Any

from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from swat_tf.serving.repository import Servable

SIGNATURES = "signature_def"


def status(versions: Iterable[int]) -> Any:
    reply = get_model_status_pb2.GetModelStatusResponse()
    for version in versions:
        reply.model_version_status.add(version=version, state="AVAILABLE").status.SetInParent()
    return reply


def metadata(name: str, servable: Servable) -> Any:
    reply = get_model_metadata_pb2.GetModelMetadataResponse()
    reply.model_spec.name = name
    reply.model_spec.version.value = servable.version
    reply.metadata[SIGNATURES].Pack(get_model_metadata_pb2.SignatureDefMap(signature_def=servable.signatures))
    return reply
