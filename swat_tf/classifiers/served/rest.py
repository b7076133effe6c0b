"""A client of TensorFlow Serving's REST API."""

import os
import weakref
from typing import Any
from urllib.parse import quote

import numpy as np
import requests
from google.protobuf import json_format
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from swat_tf.classifiers.served import json_tensors
from swat_tf.classifiers.served.connection import Address, Connection, RequestFailed, Settings

_BUSY = (408, 429, 502, 503, 504)


class RestConnection(Connection):
    def __init__(self, address: Address, settings: Settings) -> None:
        super().__init__(address, settings)
        self._session = requests.Session()
        self._session.headers.update({"content-type": "application/json", **address.headers})
        if "authorization" in address.headers or not settings.may_send_secrets(address):
            self._session.auth = lambda request: request  # Or a .netrc file's password would be sent.
        if settings.cert_file:
            files = (settings.cert_file, settings.key_file or settings.cert_file)
            self._session.cert = os.fspath(files[0]), os.fspath(files[1])
        weakref.finalize(self, self._session.close)

    def describe(self, version: int | None) -> tuple[int, dict[str, Any]]:
        reply = self._request(version, "/metadata")
        try:
            found = reply["metadata"]["signature_def"]["signature_def"]
            return int(reply["model_spec"]["version"]), {
                name: json_format.ParseDict(signature, SignatureDef(), ignore_unknown_fields=True)
                for name, signature in found.items()
            }
        except KeyError, TypeError, AttributeError, json_format.ParseError:
            raise ValueError("It isn't TensorFlow Serving's model metadata.") from None

    @json_tensors.without_garbage_collection()
    def predict(
        self, version: int, signature: str, inputs: dict[str, np.ndarray], output: str, dtype: np.dtype
    ) -> np.ndarray:
        columns = {name: json_tensors.encode(name, array) for name, array in inputs.items()}
        reply = self._request(version, ":predict", {"signature_name": signature, "inputs": columns})
        values = reply.get("outputs") if isinstance(reply, dict) else None
        if isinstance(values, dict):
            values = values.get(output)
        if values is None:
            raise ValueError(f"It has no output {output!r}.")
        return json_tensors.decode(output, values, dtype)

    def hang_up(self) -> None:
        self._session.close()

    def _request(self, version: int | None, ending: str, body: Any = None) -> Any:
        address, settings = self.address, self.settings
        url = f"{address.scheme}://{address.host}{address.prefix}/{quote(address.name, safe='')}"
        if version is not None:
            url += f"/versions/{version}"
        elif address.label:
            url += f"/labels/{quote(address.label, safe='')}"
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                url + ending,
                params=address.query,
                data=body and json_tensors.dumps(body),
                timeout=settings.timeout,
                verify=os.fspath(settings.ca_file) if settings.ca_file else True,
                # A proxy from the environment would carry a local request off this machine.
                proxies={"no_proxy": address.hostname} if address.is_local else None,
                allow_redirects=False,  # A redirect would take the headers and the data elsewhere.
            )
        except requests.Timeout:
            raise RequestFailed(f"No reply came in {settings.timeout:g} s.", passing=True) from None
        except requests.RequestException as error:
            passing = not isinstance(error, requests.exceptions.SSLError)
            raise RequestFailed(f"The connection failed: {_root_cause(error)}", passing=passing) from None
        if response.status_code != 200:
            text = response.content[:10_000].decode(errors="replace")
            raise RequestFailed(f"HTTP {response.status_code}: {text}", passing=response.status_code in _BUSY)
        return json_tensors.loads(response.content)


def _root_cause(error: BaseException) -> BaseException:
    """The outer errors quote the whole URL."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
