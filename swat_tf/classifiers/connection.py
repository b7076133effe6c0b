"""What the REST and gRPC clients have in common."""

import abc
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from swat_tf.classifiers.address import Address

type FilePath = str | os.PathLike[str]

_FIRST_PAUSE_SECONDS = 0.2


class ServingError(ConnectionError):
    """A served model couldn't be reached, refused a request, or gave a reply that doesn't fit it."""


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
        ca_file: The certificate to trust, in PEM, in place of the usual authorities.
        cert_file: The client's own certificate, in PEM, for a server that asks for one.
        key_file: Its private key, if that isn't in `cert_file`.
    """

    timeout: float = 30.0
    retries: int = 2
    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None

    def check(self, address: Address) -> None:
        if not self.timeout > 0 or self.retries < 0:
            raise ValueError("`timeout` must be positive, and `retries` can't be negative.")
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
                cause = " ".join(self.address.redacted(cause).split())[:500]
                raise ServingError(f"The request to {self.address} failed. {cause}")
            time.sleep(_FIRST_PAUSE_SECONDS * 2**failures)
            failures += 1
