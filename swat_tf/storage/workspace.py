"""The one kind of folder in which training, evaluations, searches and comparisons keep their progress."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np

from swat_tf.storage import atomic, documents, fingerprint
from swat_tf.storage.atomic import Location

type Arrays = tuple[np.ndarray, ...]

MANIFEST = "swat_tf_run.json"
FORMAT_VERSION = 4
_ANSWERS, _UNFINISHED = "answers", "unfinished"
# Format 1 kept its answers here, attacked inputs and all.
_OLD_ANSWERS = "batches"
# The defaults of `compile()`, the methods and `data.load`, while manifests didn't record them.
_UNRECORDED_BEFORE_3 = {
    "optimizer": "adam",
    "image_reading": 1,
    "warmup": 0.2,
    "swat_weight": 2.0,
    "swat_clean_weight": 0.25,
    "swat_clean_share": 1.0,
}
_UNRECORDED_BEFORE_4 = {"scales_bounded_tables": False, "tries_real_examples": False}
_OURS = (MANIFEST, _ANSWERS, _UNFINISHED, _OLD_ANSWERS, ".*lock", ".partial-*")


class Workspace(os.PathLike[str]):
    """A folder that belongs to one piece of work, and to one process at a time.

    Its manifest holds the work's identity, and the defaults that it began with. Every write is atomic and
    private to the owner. Making a `Workspace` only reads: nothing is written before `claimed` or `locked`.

    Attributes:
        identity: What the work began with. Empty if it hasn't begun.
    """

    def __init__(self, directory: Location) -> None:
        self.path = Path(directory).expanduser()
        if self.path.is_file():
            raise ValueError(f"{self.path} is a file. Give a folder.")
        self._unfinished = self.path / _UNFINISHED
        self._kind: str | None = None
        self._recorded: set[str] = set()
        self.identity: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._read_manifest()

    @classmethod
    def at(cls, directory: Location) -> Self:
        return directory if isinstance(directory, cls) else cls(directory)

    def __fspath__(self) -> str:
        return str(self.path)

    def part(self, name: str) -> Workspace:
        """A workspace inside this one. What it keeps while unfinished stays until this one has finished."""
        part = Workspace(self.path / name)
        part._unfinished = self._unfinished
        return part

    def default[Value](self, name: str, value: Value) -> Value:
        """What the work began with, for a choice left to us. If none, `claimed` records `value`."""
        return self._defaults.setdefault(name, value)

    @contextlib.contextmanager
    def claimed(
        self, kind: str, identity: dict[str, Any], owns: Sequence[str] = (), role: str = "main"
    ) -> Iterator[Self]:
        """Locks the folder for this work. A folder of other work is refused, and left as it was.

        Args:
            kind: Such as `"evaluation"`.
            identity: Fingerprints and settings, fit for JSON, that must be equal in every run.
            owns, role: As for `locked`.
        """
        self.check(kind, identity, owns)
        with self.locked(owns, role):
            self.check(kind, identity, owns)  # Another process may have got here first.
            if self._kind is None or self._defaults.keys() - self._recorded:
                manifest = {"identity": self.identity or identity, "defaults": self._defaults}
                self.write_bytes(MANIFEST, documents.dumps(documents.stamp(kind, manifest, FORMAT_VERSION)))
                self._read_manifest()
            yield self

    def check(self, kind: str, identity: dict[str, Any], owns: Sequence[str] = ()) -> None:
        """Refuses a folder of other work, or one with files that this work would overwrite."""
        self._read_manifest()
        if self._kind is None and (taken := [path.name for each in owns for path in self.path.glob(each)]):
            raise ValueError(f"{self.path} holds other work ({', '.join(taken)}). Give a new folder.")
        if self._kind not in (None, kind):
            raise ValueError(f"{self.path} holds other work ({self._kind}). Give a new folder.")
        # Not the other way round: a later release may know more about the work.
        identity = documents.plain(identity)
        if changed := sorted(name for name, value in self.identity.items() if identity.get(name) != value):
            raise ValueError(
                f"{self.path} holds another {kind}: it differs in {', '.join(changed)}. "
                "Use the same settings to go on with it, or give a new folder."
            )

    @contextlib.contextmanager
    def locked(self, owns: Sequence[str] = (), role: str = "main") -> Iterator[Self]:
        """Makes the folder, and keeps other processes out.

        Args:
            owns: Patterns for the names that the work writes. A folder with no others becomes private.
            role: Processes with different roles share the folder, as a search's workers do.
        """
        for folder in (self._unfinished.parent, self.path):  # The whole, if this is a part.
            folder.mkdir(0o700, parents=True, exist_ok=True)
        # Format 1 kept its digests of the data in `data`.
        ours = (*owns, *_OURS, *["data"] * (self.path / "data" / "0").is_file())
        if all(any(map(path.match, ours)) for path in self.path.iterdir()):
            with contextlib.suppress(PermissionError):  # It is another user's.
                self.path.chmod(0o700)
        try:
            lock = filelock.FileLock(self.path / f".{role}.lock").acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"{self.path} is in use by another run. Wait for it to end.") from None
        with lock:
            yield self

    @contextlib.contextmanager
    def replacing(self, name: Location) -> Iterator[Path]:
        """`atomic.replacing`, for a file that only the owner may read."""
        path = self.path / name
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir(0o700, exist_ok=True)
        with atomic.replacing(path) as scratch:
            yield scratch
            scratch.chmod(0o600)

    def write_bytes(self, name: Location, contents: bytes) -> None:
        with self.replacing(name) as scratch:
            scratch.write_bytes(contents)

    def write(self, name: Location, kind: str, contents: dict[str, Any]) -> None:
        self.write_bytes(name, documents.dumps(documents.stamp(kind, contents)))

    def read(self, name: Location, kind: str) -> dict[str, Any] | None:
        return documents.read(self.path / name, kind) if (self.path / name).exists() else None

    def recall(
        self, question: Sequence[Any], compute: Callable[[], Arrays], holds_inputs: bool = False
    ) -> Arrays:
        """An answer, filed under a digest of its question. One that `holds_inputs` lasts until `finish`."""
        folder = self._unfinished.absolute() if holds_inputs else self.path.absolute() / _ANSWERS
        work = documents.dumps([self.identity, self._defaults]).decode()
        path = folder / f"{fingerprint.of_arrays([work, *question])}.npz"
        if path.exists():
            with np.load(path, allow_pickle=False) as stored:
                return tuple(stored.values())
        answer = compute()
        with self.replacing(path) as scratch:
            np.savez(scratch, *answer)
        return answer

    def finish(self) -> None:
        """Deletes what was kept only so that interrupted work could go on."""
        for name in (_UNFINISHED, _OLD_ANSWERS):
            for path in self.path.glob(f"{name}/{'[0-9a-f]' * 32}.npz"):
                path.unlink()
            for path in self.path.glob(f"{name}/.partial-*"):
                shutil.rmtree(path)
            with contextlib.suppress(OSError):  # It isn't there, or the user keeps files in it.
                (self.path / name).rmdir()

    def delete(self) -> None:
        """The folder is moved away first, so that a run which starts now finds none."""
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path.parent) as doomed:
            self.path.rename(Path(doomed, self.path.name))

    def _read_manifest(self) -> None:
        def parse(document: Any) -> None:
            kind = document.get("format", "workspace") if isinstance(document, dict) else "workspace"
            stored = documents.unstamp(kind, document, FORMAT_VERSION)
            if document["format_version"] == 1:
                _upgrade(kind, stored)
            if document["format_version"] <= 2:
                stored["defaults"] |= _UNRECORDED_BEFORE_3
            if document["format_version"] <= 3:
                stored["defaults"] |= _UNRECORDED_BEFORE_4
            self._kind, self.identity = kind, stored["identity"]
            self._defaults |= stored["defaults"]
            self._recorded = set(stored["defaults"])

        self._kind, self.identity = None, {}
        if (self.path / MANIFEST).exists():
            documents.parse(self.path / MANIFEST, parse)


def _upgrade(kind: str, manifest: dict[str, Any]) -> None:
    """Format 1 recorded no recipe and no digest of a dataset, and spelt out the attacks of a suite."""
    optimizer = {"type": "WarmCosineAdam", "learning_rate": 0.003, "warmup": 0.1}
    manifest["defaults"] |= {
        "recipe": {"epochs": 10, "batch_size": 128, "optimizer": optimizer},
        "datasets": {},
    }
    if kind == "comparison":
        manifest["defaults"]["seed"] = 0
    attacks = manifest["identity"].get("attacks")
    if isinstance(attacks, list):
        digest = hashlib.sha256("".join(attacks).encode()).hexdigest()[:12]
        manifest["identity"]["attacks"] = {"6f28acb816db": "standard", "fa81b566a61a": "quick"}.get(
            digest, attacks
        )
