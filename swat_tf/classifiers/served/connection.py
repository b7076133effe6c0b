"""What the REST and gRPC clients have in common: the address with its secrets, the settings and retries."""

import abc
import base64
import dataclasses
import ipaddress
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import numpy as np

from swat_tf.storage.atomic import Location

_FORMS = "http://host:8501/v1/models/name or grpc://host:8500/name (https and grpcs for TLS)"
_MODEL = r"(?P<name>[^/:]+)(?:/versions/(?P<version>\d+)|/labels/(?P<label>[^/:]+))?"
_REST_PATH = re.compile(rf"(?P<prefix>.*/v1/models)/{_MODEL}(?::predict|/metadata)?/?")
_GRPC_PATH = re.compile(rf"(?P<prefix>)/{_MODEL}/?")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_HEADER_VALUE = re.compile(r"[ -~]*")


@dataclasses.dataclass(frozen=True, repr=False)
class Address:
    """Printed, it shows only the scheme, host and model: never a password, a query or a header."""

    scheme: str
    host: str
    prefix: str
    name: str
    version: int | None
    label: str | None
    query: str
    headers: dict[str, str]
    secrets: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, headers: Mapping[str, str] | None = None) -> Address:
        """A user name and password in the address become basic authentication."""
        try:
            parts = urlsplit(text.strip())
            port = f":{parts.port}" if parts.port else ""
        except ValueError:
            parts = urlsplit("")
        patterns = {"http": _REST_PATH, "https": _REST_PATH, "grpc": _GRPC_PATH, "grpcs": _GRPC_PATH}
        path = patterns[parts.scheme].fullmatch(parts.path) if parts.scheme in patterns else None
        # An "@" after the host means that a password held a "/", and part of it was read as the host.
        if not path or not parts.hostname or "@" in parts.path:
            raise ValueError(f"The model's address must look like {_FORMS}.")
        sent = {name.lower(): value.strip() for name, value in _checked(headers or {}).items()}
        password = unquote(parts.password or "")
        if parts.username or password:
            pair = f"{unquote(parts.username or '')}:{password}"
            sent.setdefault("authorization", f"Basic {base64.b64encode(pair.encode()).decode()}")
        secrets = {password or parts.username or "", parts.password or "", parts.query}
        secrets.add(path["prefix"].removesuffix("/v1/models").strip("/"))
        secrets.update(value for _, value in parse_qsl(parts.query))
        secrets.update(word for value in sent.values() for word in (value, *value.split()[1:]))
        return cls(
            scheme=parts.scheme,
            host=(f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname) + port,
            prefix=path["prefix"],
            name=unquote(path["name"]),
            version=int(path["version"]) if path["version"] else None,
            label=path["label"] and unquote(path["label"]),
            query=parts.query,
            headers=sent,
            secrets=tuple(sorted(filter(None, secrets), key=len, reverse=True)),
        )

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")

    @property
    def hostname(self) -> str:
        return urlsplit(f"//{self.host}").hostname or ""

    @property
    def is_local(self) -> bool:
        return is_loopback(self.hostname)

    @property
    def is_rest(self) -> bool:
        return self.scheme.startswith("http")

    def redacted(self, text: str) -> str:
        """A server's or a library's message, without any secret that it repeats."""
        for secret in self.secrets:
            # A short value, such as the "1" of an API version, is hidden only where it stands alone.
            pattern = re.escape(secret) if len(secret) > 4 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        return text

    def __repr__(self) -> str:
        return f"{self.scheme}://{self.host}{'/v1/models' * self.is_rest}/{quote(self.name)}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def _checked(headers: Mapping[str, str]) -> Mapping[str, str]:
    # The HTTP libraries would refuse these too, but their errors quote the value.
    if not isinstance(headers, Mapping) or not all(
        isinstance(name, str)
        and isinstance(value, str)
        and _HEADER_NAME.fullmatch(name)
        and _HEADER_VALUE.fullmatch(value.strip())
        for name, value in headers.items()
    ):
        raise ValueError("`headers` must map plain names to one line of ASCII text each.")
    return headers


_FIRST_PAUSE_SECONDS = 0.2
# The words of TensorFlow Serving's batch scheduler. Older releases leave out "input".
_BATCH_LIMIT = re.compile(r"Task size \d+ is larger than maximum (?:input )?batch size (\d+)")


class ServingError(ConnectionError):
    """A served model couldn't be reached, refused a request, or gave a reply that doesn't fit it."""


class BatchTooLarge(ServingError):
    """The server refused a request unread, and takes at most `limit` examples in one."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


class RequestFailed(Exception):
    """One attempt failed. `passing` says that another may succeed."""

    def __init__(self, cause: str, *, passing: bool = False) -> None:
        super().__init__(cause)
        self.passing = passing


@dataclasses.dataclass(frozen=True)
class Settings:
    """How to reach a served model.

    Args:
        timeout: Seconds to wait for one reply.
        retries: Further attempts after a lost connection, a timeout or a busy server.
        parallel_requests: The most requests in flight, where a batch takes several.
        ca_file: The certificate to trust, in PEM, in place of the usual authorities.
        cert_file: The client's own certificate, in PEM, for a server that asks for one.
        key_file: Its private key, if that isn't in `cert_file`.
        allow_unencrypted: Send headers, a password or a query to another machine although there is no TLS.
    """

    timeout: float = 30.0
    retries: int = 2
    parallel_requests: int = 4
    ca_file: Location | None = None
    cert_file: Location | None = None
    key_file: Location | None = None
    allow_unencrypted: bool = False

    def may_send_secrets(self, address: Address) -> bool:
        return address.uses_tls or address.is_local or self.allow_unencrypted

    def check(self, address: Address) -> None:
        if not self.timeout > 0 or self.retries < 0:
            raise ValueError("`timeout` must be positive, and `retries` can't be negative.")
        if self.parallel_requests < 1:
            raise ValueError("`parallel_requests` must be at least 1.")
        if (address.headers or address.query) and not self.may_send_secrets(address):
            raise ValueError(
                f"{address} is unencrypted, so anyone on the way could read the headers, password or query "
                "that you gave. Use https or grpcs. If you trust the network, give `allow_unencrypted`."
            )
        for file in filter(None, (self.ca_file, self.cert_file, self.key_file)):
            if not address.uses_tls:
                raise ValueError(f"TLS files were given, but {address} is unencrypted. Use https or grpcs.")
            if not Path(file).is_file():
                raise ValueError(f"There is no TLS file at {file}.")
        if self.key_file and not self.cert_file:
            raise ValueError("`key_file` needs its certificate, as `cert_file`.")


class Connection(abc.ABC):
    """One open connection to one model."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self.settings = settings

    @abc.abstractmethod
    def describe(self, version: int | None) -> tuple[int, dict[str, Any]]:
        """The version that answers, and its `SignatureDef`s by name."""

    @abc.abstractmethod
    def predict(
        self, version: int, signature: str, inputs: dict[str, np.ndarray], output: str, dtype: np.dtype
    ) -> np.ndarray:
        """One output of one signature."""

    def hang_up(self) -> None:  # noqa: B027
        """Ends a piece of work. A later request connects again."""

    def retrying[Reply](self, attempt: Callable[[], Reply]) -> Reply:
        failures = 0
        while True:
            try:
                return attempt()
            except RequestFailed as error:
                cause, passing = str(error), error.passing
            except ValueError as error:
                cause, passing = f"Its reply can't be used. {error}", False
            # Raised out here, so that the original error, which may quote a secret, isn't chained to it.
            if not passing or failures == self.settings.retries:
                told = " ".join(self.address.redacted(cause).split())[:500]
                message = f"The request to {self.address} failed. {told}"
                limit = _BATCH_LIMIT.search(cause)
                raise BatchTooLarge(message, int(limit[1])) if limit else ServingError(message)
            time.sleep(_FIRST_PAUSE_SECONDS * 2**failures)
            failures += 1
