"""A local stand-in for TensorFlow Serving."""

import concurrent.futures
import contextlib
import os
import socket
import threading
from pathlib import Path
from typing import Self
from urllib.parse import quote

from swat_tf.classifiers.served import proto_tensors
from swat_tf.core import checks

with checks.needs_extra("serve"):
    import grpc
    import uvicorn

    from swat_tf.serving import grpc_api, rest_api
    from swat_tf.serving.repository import Repository

_GRPC_THREADS = 8
_GRACE_SECONDS = 2


class Server:
    """Serves one model over REST and gRPC, from threads of this process, inside a `with` block.

    Args:
        folder: A folder of versions, all of which are served, or one SavedModel.
        name: The model's name in addresses. By default, the folder's.
        host: The address to listen on. The default is reachable only from this machine.
        rest_port: 0 picks a free port.
        grpc_port: 0 picks a free port.
        max_request_bytes: Larger requests are refused.
        cert_file: A certificate in PEM, which turns TLS on.
        key_file: Its private key, if that isn't in `cert_file`.

    Attributes:
        rest_address: What to pass to `evaluate`, once the server has started.
        grpc_address: Likewise.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str | None = None,
        host: str = "127.0.0.1",
        rest_port: int = 8501,
        grpc_port: int = 8500,
        max_request_bytes: int = 64 * 2**20,
        cert_file: Path | None = None,
        key_file: Path | None = None,
    ) -> None:
        if not (0 <= rest_port <= 65535 and 0 <= grpc_port <= 65535):
            raise ValueError(f"Ports run from 0 to 65535. Received: {rest_port} and {grpc_port}.")
        if not 0 < max_request_bytes < 2**31:
            raise ValueError("The limit on a request's size must be positive, and below 2 GiB.")
        if key_file and not cert_file:
            raise ValueError("A private key needs its certificate too.")
        self.repository = Repository(Path(folder), name)
        self._host, self._rest_port, self._grpc_port = host.strip("[]"), rest_port, grpc_port
        self._max_request_bytes = max_request_bytes
        self._cert_file, self._key_file = cert_file, key_file or cert_file

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as running:
            rest_port, grpc_port = self._start_rest(running), self._start_grpc(running)
            self._running = running.pop_all()
        secure, name = "s" * bool(self._cert_file), quote(self.repository.name)
        self.rest_address = f"http{secure}://{self._with_port(rest_port)}/v1/models/{name}"
        self.grpc_address = f"grpc{secure}://{self._with_port(grpc_port)}/{name}"
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def _start_rest(self, running: contextlib.ExitStack) -> int:
        config = uvicorn.Config(
            rest_api.make_app(self.repository, self._max_request_bytes),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=self._cert_file,
            ssl_keyfile=self._key_file,
        )
        config.load()
        listener = running.enter_context(self._listen(self._rest_port))
        # Accepted connections inherit this. Without it each reply waits 40 ms for an acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        running.callback(thread.join)
        running.callback(setattr, server, "should_exit", True)
        return listener.getsockname()[1]

    def _start_grpc(self, running: contextlib.ExitStack) -> int:
        self._listen(self._grpc_port).close()  # gRPC's own error doesn't say why it can't listen.
        options = [
            ("grpc.max_receive_message_length", self._max_request_bytes),
            proto_tensors.LARGE_FRAMES,
            ("grpc.so_reuseport", 0),  # Or a second server would silently share the port's requests.
        ]
        threads = running.enter_context(concurrent.futures.ThreadPoolExecutor(_GRPC_THREADS))
        server = grpc.server(threads, options=options)
        grpc_api.Service(self.repository, self._max_request_bytes).add_to(server)
        address = self._with_port(self._grpc_port)
        if self._cert_file and self._key_file:
            pair = Path(self._key_file).read_bytes(), Path(self._cert_file).read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
        server.start()
        running.callback(lambda: server.stop(_GRACE_SECONDS).wait())
        return port

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, port), family=family)
        except OSError as error:
            raise OSError(f"Can't listen on {self._with_port(port)}: {error.strerror}.") from None

    def _with_port(self, port: int) -> str:
        return f"[{self._host}]:{port}" if ":" in self._host else f"{self._host}:{port}"
