"""Writes that either finish or leave the old contents whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

type Location = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yields a scratch path of the same name, and moves what was written there to `path` on success."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        scratch = Path(folder) / path.name
        yield scratch
        flush(scratch)
        scratch.replace(path)


def write_bytes(path: Location, contents: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(contents)


def flush(path: Path) -> None:
    """Waits until a file, or every file in a folder, is on the disk."""
    for entry in (path, *path.rglob("*")):
        if entry.is_file():
            with entry.open("rb+") as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a hidden folder in `parent`, to fill and then rename. Clears those that killed writers left."""
    parent.mkdir(parents=True, exist_ok=True)
    # A writer holds its lock from before `contents` exists, and loses it only by ending.
    for contents in parent.glob(".partial-*/contents"):
        with contextlib.suppress(OSError), filelock.FileLock(contents.parent / "lock", timeout=0):
            shutil.rmtree(contents.parent)
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=parent, ignore_cleanup_errors=True) as folder,
        filelock.FileLock(Path(folder, "lock")),
    ):
        contents = Path(folder, "contents")
        contents.mkdir()
        yield contents
