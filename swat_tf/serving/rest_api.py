"""TensorFlow Serving's REST API: status, metadata and predict."""

import re
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from google.protobuf import json_format
from starlette.requests import ClientDisconnect

from swat_tf.classifiers.served import json_tensors
from swat_tf.serving import json_requests
from swat_tf.serving.repository import Refusal, Repository, Servable, metadata_message, status_message

_PATH = re.compile(
    r"/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
    r"(?P<call>|/metadata|:predict|:classify|:regress)",
    re.IGNORECASE,
)
_HTTP_STATUS = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 413,
    "INTERNAL": 500,
    "UNIMPLEMENTED": 501,
    "UNAVAILABLE": 503,
}


def make_app(repository: Repository, max_request_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return JSONResponse({"error": str(refusal)}, _HTTP_STATUS[refusal.code])

    @app.exception_handler(Exception)
    async def fail(_: Request, error: Exception) -> Response:
        return JSONResponse({"error": f"The server failed with a {type(error).__name__}."}, 500)

    @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS"])
    async def answer(request: Request, path: str) -> Response:
        match = _PATH.fullmatch(f"/{path}")
        call = match["call"].lower() if match else ""
        if not match or request.method != ("POST" if call.startswith(":") else "GET"):
            code = "INVALID_ARGUMENT" if path.lower().startswith("v1/") else "NOT_FOUND"
            raise Refusal(f"Malformed request: {request.method} /{path}", code)
        model = match["name"], int(match["version"]) if match["version"] else None, match["label"]
        if call == "":
            return _as_json(status_message(repository.status(*model)))
        if call == "/metadata":
            return _as_json(
                metadata_message(repository.name, await run_in_threadpool(repository.get, *model))
            )
        if call != ":predict":
            raise Refusal(f"This server answers :predict, not {call}.", "UNIMPLEMENTED")
        body = await _read_body(request, max_request_bytes)
        reply = await run_in_threadpool(lambda: _predict(repository.get(*model), body))
        return Response(reply, media_type="application/json")

    return app


async def _read_body(request: Request, limit: int) -> bytearray:
    too_large = f"The request is larger than {limit:,} bytes. Send fewer examples at a time."
    if int(request.headers.get("content-length", 0)) > limit:
        raise Refusal(too_large, "RESOURCE_EXHAUSTED")
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise Refusal(too_large, "RESOURCE_EXHAUSTED")
    except ClientDisconnect:
        raise Refusal("The request was cut short.") from None
    return body


def _as_json(message: Any) -> Response:
    contents = json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    for packed in contents.get("metadata", {}).values():
        del packed["@type"]
    return JSONResponse(contents)


def _predict(servable: Servable, body: bytes | bytearray) -> bytes:
    try:
        signature, inputs, in_rows = json_requests.read(servable, body)
    except ValueError as error:
        raise Refusal(str(error)) from None
    outputs = servable.predict(signature, inputs)
    encoded = {name: json_tensors.encode(name, array) for name, array in outputs.items()}
    alone = next(iter(encoded.values())) if len(encoded) == 1 else None
    if not in_rows:
        return json_tensors.dumps({"outputs": encoded if alone is None else alone})
    if len({array.shape[:1] for array in outputs.values()}) != 1 or any(
        a.ndim == 0 for a in outputs.values()
    ):
        raise Refusal("The outputs don't share a batch size, so they have no rows. Use the 'inputs' format.")
    if alone is None:
        alone = [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]
    return json_tensors.dumps({"predictions": alone})
