"""A client of TensorFlow Serving's REST API."""

import os
import weakref
from typing import Any
from urllib.parse import quote

import numpy as np
import requests
from google.protobuf import json_format
from requests.adapters import HTTPAdapter
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from swat_tf.classifiers.served import json_tensors
from swat_tf.classifiers.served.connection import Address, Connection, RequestFailed, Settings
from swat_tf.storage import exports

_BUSY = (408, 429, 502, 503, 504)


class RestConnection(Connection):
    def __init__(self, address: Address, settings: Settings) -> None:
        super().__init__(address, settings)
        self._session = requests.Session()
        self._session.mount(f"{address.scheme}://", HTTPAdapter(pool_maxsize=settings.parallel_requests))
        self._session.headers.update({"content-type": "application/json", **address.headers})
        # The environment is read once: for each request, that would take as long as a small network does.
        origin = f"{address.scheme}://{address.host}"
        if "authorization" not in address.headers and settings.may_send_secrets(address):
            self._session.auth = requests.utils.get_netrc_auth(origin)
        # A proxy from the environment would carry a local request off this machine.
        direct = {"no_proxy": address.hostname} if address.is_local else {}
        trusted = os.fspath(settings.ca_file) if settings.ca_file else True
        found = self._session.merge_environment_settings(origin, direct, None, trusted, None)
        self._session.proxies, self._session.verify = dict(found["proxies"]), found["verify"]
        self._session.trust_env = False
        if settings.cert_file:
            files = (settings.cert_file, settings.key_file or settings.cert_file)
            self._session.cert = os.fspath(files[0]), os.fspath(files[1])
        self._takes_bytes: set[str] = set()
        weakref.finalize(self, self._session.close)

    def describe(self, version: int | None) -> tuple[int, dict[str, Any]]:
        reply = self._request(version, "/metadata")
        try:
            found = reply["metadata"]["signature_def"]["signature_def"]
            if exports.METADATA_SIGNATURE in found:  # Another model's names may mean anything.
                self._takes_bytes = {name for name in found if name + exports.BYTES in found}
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
        if signature not in self._takes_bytes:
            return self._predict(version, signature, inputs, output, dtype)
        # Writing and reading numbers as text takes far longer than a small network does.
        x, others = inputs[exports.INPUTS], {key: it for key, it in inputs.items() if key != exports.INPUTS}
        packed = others | {
            exports.INPUTS + exports.BYTES: np.array(
                [row.tobytes() for row in x.astype("<f4", copy=False)], object
            ),
            exports.SHAPES: np.tile(x.shape[1:], (len(x), 1)),
        }
        if output != exports.GRADIENTS:
            return self._predict(version, signature + exports.BYTES, packed, output, dtype)
        rows = self._predict(
            version, signature + exports.BYTES, packed, output + exports.BYTES, np.dtype(object)
        )
        if rows.ndim != 1 or any(len(row) != 4 * x[0].size for row in rows):
            raise ValueError(f"Its gradients aren't of shape {x.shape[1:]}.")
        return np.frombuffer(b"".join(rows), "<f4").reshape(-1, *x.shape[1:])

    def _predict(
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
                stream=True,
                allow_redirects=False,  # A redirect would take the headers and the data elsewhere.
            )
            content = b"".join(response.iter_content(2**20))  # `content` reads 10 kB at a time.
        except requests.Timeout:
            raise RequestFailed(f"No reply came in {settings.timeout:g} s.", passing=True) from None
        except requests.RequestException as error:
            passing = not isinstance(error, requests.exceptions.SSLError)
            raise RequestFailed(f"The connection failed: {_root_cause(error)}", passing=passing) from None
        if response.status_code != 200:
            text = content[:10_000].decode(errors="replace")
            raise RequestFailed(f"HTTP {response.status_code}: {text}", passing=response.status_code in _BUSY)
        return json_tensors.loads(content)


def _root_cause(error: BaseException) -> BaseException:
    """The outer errors quote the whole URL."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error
