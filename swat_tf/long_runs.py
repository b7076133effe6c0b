"""What searches and comparisons need to run unattended: a folder of their own, and lines about each run."""

import contextlib
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from swat_tf.formats import resume
from swat_tf.results import display


@contextlib.contextmanager
def claimed(
    folder: Path, kind: str, identity: dict[str, Any], writes: Sequence[str], user: str, **defaults: Any
) -> Iterator[dict[str, Any]]:
    """`resume.open_folder`, but refuses to overwrite others' files, or to let `user` in twice at once."""
    resume.refuse_other_work(folder, [name for name in writes if (folder / name).exists()])
    chosen = resume.open_folder(folder, kind, identity, defaults)
    try:
        lock = filelock.FileLock(folder / f".{user}.lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ValueError(f"Another process is running the {kind} in {folder}. Wait for it to end.") from None
    with lock:
        yield chosen


def describe_failure(error: Exception) -> str:
    """One line with no absolute paths, since it goes into results and reports."""
    message = re.sub(r"\x1b\[\d+m|(?<![\w.)<])(?:[A-Z]:)?(?:[/\\][\w.@+-]+)+[/\\]", "", str(error))
    return textwrap.shorten(f"{type(error).__name__}: {message}", 400, placeholder="...")


def announce(line: object) -> None:
    print(*display.to_text([str(line)]).splitlines(), file=sys.stderr, flush=True)
