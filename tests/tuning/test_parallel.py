"""A search by a chief and two workers, in real processes."""

import socket
import threading
import time
import types
from concurrent.futures import Future

from tests.tuning.problem import exact_accuracy, measure_exactly, search, start

CLOSED_FORM = "from swat_tf.experiments import measuring\nmeasuring.measure = measure_exactly\n"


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
