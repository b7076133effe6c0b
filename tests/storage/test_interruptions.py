"""A real `kill -9`, a real Ctrl-C and a real limit on writing, in every kind of workspace."""

import contextlib
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import swat_tf
from swat_tf.storage import atomic
from tests.storage.kinds import KINDS, MODEL, watching


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    root = tmp_path_factory.mktemp("killed")
    code = f"""from tests.storage.kinds import *
import sys
tf.config.optimizer.set_experimental_options({tf.config.optimizer.get_experimental_options()})
kill_all_halfway(*sys.argv[1:])"""
    run = subprocess.run([sys.executable, "-c", code, root, *KINDS], cwd=Path(__file__).parents[2])
    assert run.returncode == -signal.SIGKILL
    return root


@contextlib.contextmanager
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield lambda: signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError):
            yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("kind", KINDS)
def test_after_each_fault_the_work_ends_where_a_whole_run_does(kind, killed, tmp_path):
    work, folder = KINDS[kind], killed / kind

    def run_twice_then(strike):
        with watching(), pytest.raises(ValueError, match="is in use by another run"):
            work(folder)
        strike()

    with ctrl_c() as strike, watching(2, lambda: run_twice_then(strike)) as second:
        work(folder)
    with full_disk() as strike, watching(2, strike) as third:
        work(folder)
    with watching() as last:
        resumed = work(folder)
    with watching() as whole:
        assert resumed == work(tmp_path / kind)
    # Three writes came before the kill. Each fault may repeat the files that come before an epoch's weights.
    repeated = 3 + len(second) + len(third) + len(last) - len(whole)
    assert repeated <= (6 if kind in ("search", "comparison") else 1)


@pytest.mark.parametrize("fault", [ctrl_c, full_disk])
def test_an_export_leaves_the_last_version_whole(fault, tmp_path, monkeypatch):
    def strike_before_the_metadata(*arguments):
        strike()
        write_bytes(*arguments)

    write_bytes = atomic.write_bytes
    swat_tf.export(MODEL, tmp_path)
    with monkeypatch.context() as patch, fault() as strike:
        patch.setattr(atomic, "write_bytes", strike_before_the_metadata)
        swat_tf.export(MODEL, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / "1"]
    assert swat_tf.classifiers.load(tmp_path).version == 1
    assert swat_tf.export(MODEL, tmp_path).name == "2"
