from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import swat_tf
from swat_tf.attacks import PGD
from swat_tf.classifiers.traces import Graphs
from tests.support import distance_to_boundary, linear_model, linear_problem

ROOT = Path(__file__).parents[2]
WEIGHTS, BIASES, X, Y = linear_problem(count=40)
MODEL = linear_model(WEIGHTS, BIASES)


def evaluate(model=MODEL, data=(X, Y), **options):
    return swat_tf.evaluate(
        model, *data, **{"epsilon": 0.02, "attacks": [PGD()], "batch_size": 10, **options}
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def attacked_batches(monkeypatch):
    batches, run = [], Graphs.run

    def counted(self, key, function, batch, *shared):
        batches.extend([len(batch[0])] if shared else [])
        return run(self, key, function, batch, *shared)

    monkeypatch.setattr(Graphs, "run", counted)
    return batches


def test_a_drawn_seed_is_kept(tmp_path):
    assert evaluate(directory=tmp_path, seed=None).seed == evaluate(directory=tmp_path, seed=None).seed


@pytest.mark.parametrize(
    "run",
    [
        lambda **options: swat_tf.accuracy_curve(
            MODEL, X, Y, epsilons=[0.01, 0.02], attacks=[PGD()], **options
        ),
        lambda **options: swat_tf.minimal_distortion(
            MODEL, X, Y, attack="deepfool", keep_examples=False, **options
        ),
        lambda **options: swat_tf.certify(MODEL, X, Y, sigma=0.1, draws=100, **options),
    ],
)
def test_finished_work_is_not_repeated(run, tmp_path, attacked_batches):
    first = run(directory=tmp_path)
    attacked_batches.clear()
    assert run(directory=tmp_path).to_dict() == first.to_dict()
    assert not attacked_batches


def test_other_work_is_refused_and_the_folder_is_left_alone(tmp_path):
    evaluate(directory=tmp_path)
    before = contents(tmp_path)
    others = {
        "model": linear_model(2 * WEIGHTS, BIASES),
        "data": (X[::-1], Y[::-1]),
        "epsilon": 0.03,
        "attacks": "quick",
    }
    for name, value in others.items():
        with pytest.raises(ValueError, match=f"differs in {name}"):
            evaluate(directory=tmp_path, **{name: value})
    assert contents(tmp_path) == before


def test_a_reordered_dataset_is_refused(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y))
    evaluate(data=[dataset], directory=tmp_path)
    with pytest.raises(ValueError, match="other data"):
        evaluate(data=[dataset.shuffle(40, seed=0)], directory=tmp_path)


def test_a_released_folder_is_attacked_again_and_loses_its_inputs(tmp_path, attacked_batches):
    folder = (ROOT / "tests" / "fixtures" / "evaluation-folder").copy(tmp_path / "folder")
    assert stored_work(folder).robust.tolist() == [True, False]
    assert attacked_batches and not (folder / "batches").exists()


def stored_work(folder):
    """The model's arithmetic is exact, so its fingerprint is the same on every machine."""
    x = np.float32([[0.75, 0.25], [0.5, 0.5625]])
    return swat_tf.evaluate(lambda x: 2 * x - 1, x, [0, 1], epsilon=0.125, attacks=[PGD()], directory=folder)


def test_a_change_that_the_weights_and_plain_settings_hide_is_refused(tmp_path):
    class Wrapped(swat_tf.attacks.Attack):
        multi_step = True

        def __init__(self, inner):
            self.inner = inner

        def perturb(self, task):
            return self.inner.perturb(task)

    scale = tf.Variable(1.0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: scale * x)])

    def run(steps):
        x = np.float32([[1 + 1e-7, 0.25]])  # Past the bounds by a rounding error only.
        return swat_tf.evaluate(model, x, [0], epsilon=0.1, attacks=[Wrapped(PGD(steps))], directory=tmp_path)

    assert run(5).robust_accuracy == 1
    with pytest.raises(ValueError, match="differs in attacks"):
        run(50)
    scale.assign(-1.0)
    with pytest.raises(ValueError, match="differs in model"):
        run(5)


def test_an_edited_attack_is_run_again(tmp_path, monkeypatch):
    class Mine(swat_tf.attacks.Attack):
        multi_step = True

        def perturb(self, task):
            return task.ball.center

    monkeypatch.setenv("HOME", str(tmp_path))
    assert evaluate(attacks=[Mine()], directory="~/work").robust_accuracy == 1
    Mine.perturb = lambda self, task: PGD(10, targets=3).perturb(task)
    result = evaluate(attacks=[Mine()], directory="~/work")
    assert list(result.robust) == list(distance_to_boundary(WEIGHTS, BIASES, X, Y) > 0.02)
    result.save("~/result.json")
    assert {path.name for path in tmp_path.iterdir()} == {"work", "result.json"}


def test_a_curve_refuses_scales_in_another_order_than_the_columns():
    table = pd.DataFrame(X)
    with pytest.raises(ValueError, match="another order"):
        swat_tf.accuracy_curve(MODEL, table, Y, epsilons=[0.1], feature_scale=table.std()[::-1])
