"""What every command shares: quiet start-up, one-line errors, progress bars and output."""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import orjson
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

ERROR_STATUS = 1
FAILED_STATUS = 3
INTERRUPTED_STATUS = 130

# Results go to standard output and all else to standard error, so that `--json` can be piped.
results = Console(markup=False, emoji=False, highlight=False)
messages = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def silence_tensorflow() -> None:
    """Hides TensorFlow's logs, unless the user has asked for them with `TF_CPP_MIN_LOG_LEVEL`."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: False)
    # Its native code writes to descriptor 2 whatever the level, so Python gets a descriptor of its own.
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def say(label: str, style: str, message: object) -> None:
    line = "".join(c if c.isprintable() else " " for c in " ".join(str(message).split()))
    messages.print(Text.assemble((f"{label}: ", style), line))


def describe_job(data: object) -> None:
    from swat_tf.core import devices

    for line in str(data).splitlines():
        say("Data", "bold", line)
    say("Device", "bold", devices.describe())


def reporting_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Turns bad input, a failed write or a lost server into one line and a non-zero exit."""

    @functools.wraps(command)
    def run(*args: Any, **options: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: say("Warning", "yellow", message)
                command(*args, **options)
        except typer.Exit, typer.Abort:
            raise
        except (ValueError, OSError, ImportError, FloatingPointError, RuntimeError) as error:
            say("Error", "bold red", error)
            raise typer.Exit(ERROR_STATUS) from None
        except KeyboardInterrupt:
            messages.print("Interrupted.")
            raise typer.Exit(INTERRUPTED_STATUS) from None

    return run


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[float, float | None, str], None]]:
    """Yields a `progress` callback for the library: a bar in a terminal, and now and then a line in a log."""
    from swat_tf.core.progress import Estimate, Lines

    if not messages.is_terminal:
        yield Lines(functools.partial(say, "Progress", "bold"))
        return
    texts = [TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[left]}")]
    columns, estimate = (texts[0], BarColumn(), TaskProgressColumn(), texts[1]), Estimate()
    with Progress(*columns, console=messages, transient=True) as bar:
        task = bar.add_task("Starting", total=None, left="")
        yield lambda done, total, label: bar.update(
            task, completed=done, total=total, description=label, left=estimate.time_left(done, total)
        )


def announce(gate: Any) -> None:
    """Says how a gate went, if there was one, and exits if it failed."""
    if gate is not None and not gate.passed:
        say("Failed", "bold red", gate.reason)
        raise typer.Exit(FAILED_STATUS)
    if gate is not None:
        say("Passed", "bold green", gate.reason)


def print_json(value: Any) -> None:
    print(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY).decode())
