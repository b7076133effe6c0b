"""The address of a served model, and the secrets that come with it."""

import base64
import dataclasses
import re
from collections.abc import Mapping
from urllib.parse import parse_qsl, quote, unquote, urlsplit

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
