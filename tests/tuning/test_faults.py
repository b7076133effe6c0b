"""Real signals, a real limit on writing, and real processes."""

import resource
import signal
import socket
import threading
import time
import types
from concurrent.futures import Future

import numpy as np
import pytest

from tests.tuning.problem import EpochLog, compare, exact_accuracy, measure_exactly, search, snapshot, start

CLOSED_FORM = "from swat_tf.experiments import measuring\nmeasuring.measure = measure_exactly\n"
WORK = {
    "search": lambda folder: search(folder, max_trials=3),
    "comparison": lambda folder: compare(folder, methods=["mixed"], seeds=3, curve=False),
}
KILLED = {
    "search": "search(sys.argv[1], max_trials=3)",
    "comparison": "compare(sys.argv[1], methods=['mixed'], seeds=3, curve=False)",
}


def last_weights(folder):
    import h5py

    paths = sorted(folder.rglob("*.weights.h5"))
    arrays = []
    for path in paths:
        with h5py.File(path) as file:
            file.visititems(
                lambda _, item: arrays.append(item[()]) if isinstance(item, h5py.Dataset) else None
            )
    return len(paths), np.concatenate([np.ravel(array) for array in arrays])


@pytest.mark.parametrize("kind", WORK)
def test_after_a_kill_and_ctrl_c_nothing_finished_is_lost_or_run_twice(
    kind, tmp_path, monkeypatch, closed_form
):
    folder = tmp_path / "interrupted"
    # Each of the three runs has two epochs. The kill comes in the second run's second.
    with start(f"{CLOSED_FORM}EpochLog(signal_at=4).install()\n{KILLED[kind]}", folder) as process:
        assert process.wait(300) == -signal.SIGKILL
    (record,) = [*folder.rglob("trial.json"), *folder.rglob("run.json")]
    first = snapshot(record.parent)

    log = EpochLog(signal_at=2, number=signal.SIGINT).install(monkeypatch.setattr)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            WORK[kind](folder)
    finally:
        signal.signal(signal.SIGINT, previous)
    resumed = WORK[kind](folder)
    assert log.epochs == [1, 0, 0, 1]
    assert snapshot(record.parent) == first

    whole = WORK[kind](tmp_path / "whole")
    assert [each.measurement for each in resumed.records] == [each.measurement for each in whole.records]
    (count, weights), (_, expected) = last_weights(folder), last_weights(tmp_path / "whole")
    assert count == 3
    np.testing.assert_array_equal(weights, expected)


@pytest.mark.parametrize("work", [search, compare])
def test_a_failed_write_stops_the_work_and_blames_no_trial(work, tmp_path, closed_form):
    options = (
        {"max_trials": 1, "method": "natural"} if work is search else {"methods": ["natural"], "curve": False}
    )
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_writes(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))

    try:
        with pytest.raises(OSError):
            work(tmp_path, progress=limit_writes, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert work(tmp_path, **options).records[0].measurement.clean_accuracy > 0.5


def test_two_processes_cannot_share_a_folder(tmp_path):
    with pytest.raises(ValueError, match="Another process is running the search"):
        search(tmp_path, progress=lambda *_: search(tmp_path))


def test_a_chief_and_two_workers_finish_one_search(tmp_path, monkeypatch):
    from keras_tuner.src.distribute import oracle_chief

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        oracle = {"KERASTUNER_ORACLE_IP": "127.0.0.1", "KERASTUNER_ORACLE_PORT": str(probe.getsockname()[1])}
    # Each worker waits, in its first trial, until the other has one too.
    code = f"""{CLOSED_FORM}import time
def meet(number, *_):
    Path(sys.argv[1], f"{{os.environ['KERASTUNER_TUNER_ID']}}.{{number}}").touch()
    while len(list(Path(sys.argv[1]).glob("tuner*"))) < 2:
        time.sleep(0.05)
assert search(Path(sys.argv[1], "search"), max_trials=4, progress=meet).best_path is None
"""
    workers = [start(code, tmp_path, KERASTUNER_TUNER_ID=f"tuner{n}", **oracle) for n in range(2)]
    for name, value in (oracle | {"KERASTUNER_TUNER_ID": "chief"}).items():
        monkeypatch.setenv(name, value)
    # The chief looks for the end only every 20 seconds.
    monkeypatch.setattr(oracle_chief, "time", types.SimpleNamespace(sleep=lambda _: time.sleep(0.5)))
    monkeypatch.setattr("swat_tf.experiments.measuring.measure", measure_exactly)
    chief = Future()

    def lead():
        try:
            chief.set_result(search(tmp_path / "search", max_trials=4))
        except Exception as error:
            chief.set_exception(error)

    threading.Thread(target=lead, daemon=True).start()
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    found = chief.result(300)

    taken = [path.name.split(".") for path in tmp_path.glob("tuner*")]
    assert {name for name, _ in taken} == {"tuner0", "tuner1"}
    assert sorted(int(number) for _, number in taken) == list(found.trials.index) == [0, 1, 2, 3]
    assert found.best_score == found.trials["score"].max()
    assert found.best_score == exact_accuracy(found.best_model, *found.validation_data)
    assert found.best_path == tmp_path / "search" / "best" / "1"
    # With nothing left to hand out, the chief doesn't wait for workers.
    assert search(tmp_path / "search", max_trials=4).records == found.records
