"""The `swat-tf` command: options in, library calls, progress out.

Commands import `swat_tf` inside their bodies, so that `--help` doesn't wait for TensorFlow.
"""

import atexit
import gc
import os

import typer

from swat_tf_cli import shell
from swat_tf_cli.certify import certify
from swat_tf_cli.compare import compare
from swat_tf_cli.evaluate import evaluate
from swat_tf_cli.serve import serve
from swat_tf_cli.train import train
from swat_tf_cli.tune import tune

app = typer.Typer(
    help="Make a Keras classifier robust to adversarial examples, and measure how robust it is.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, evaluate, certify, tune, compare, serve):
    app.command()(shell.reporting_errors(command))


def main() -> None:
    # Looking for cycles among TensorFlow's many objects costs over a second, at import and at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # The back end that the user's own programs have chosen is no concern of this process.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    shell.silence_tensorflow()
    app()
