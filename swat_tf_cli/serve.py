"""`swat-tf serve`: a local stand-in for TensorFlow Serving."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from swat_tf_cli import options, shell


def serve(
    folder: Annotated[Path, typer.Argument(help="A folder of exported versions, or one SavedModel.")],
    rest_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 8501,
    grpc_port: Annotated[int, typer.Option(help="0 picks a free port.")] = 8500,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    name: Annotated[str | None, typer.Option(help="The model's name. By default, the folder's.")] = None,
    max_request_mb: Annotated[int, typer.Option(min=1, max=2047, help="Refuse larger requests.")] = 64,
    cert_file: Annotated[Path | None, typer.Option(help="A certificate in PEM, which turns TLS on.")] = None,
    key_file: Annotated[Path | None, typer.Option(help="The certificate's private key.")] = None,
    json: options.Json = False,
) -> None:
    """Serve an export with TensorFlow Serving's REST and gRPC APIs, until interrupted."""
    from swat_tf.classifiers.served.connection import is_loopback
    from swat_tf.serving.server import Server

    server = Server(
        folder,
        name=name,
        host=host,
        rest_port=rest_port,
        grpc_port=grpc_port,
        max_request_bytes=max_request_mb * 2**20,
        cert_file=cert_file,
        key_file=key_file,
    )
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with server, contextlib.suppress(KeyboardInterrupt):
        if not is_loopback(host):
            shell.say(
                "Warning", "yellow", f"There is no login: anyone who can reach {host} can query the model."
            )
        if json:
            shell.print_json({"rest": server.rest_address, "grpc": server.grpc_address})
        else:
            print(f"REST: {server.rest_address}\ngRPC: {server.grpc_address}\nPress Ctrl-C to stop.")
        sys.stdout.flush()
        while True:
            time.sleep(1)
