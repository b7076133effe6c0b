import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import swat_tf
from swat_tf.attacks import FAB, FGSM, PGD, Attack, Square
from swat_tf.classifiers import QueryBudgetExceeded
from swat_tf.classifiers.live import LiveClassifier
from tests.support import distance_to_boundary, linear_model, linear_problem

WEIGHTS, BIASES, X, Y = linear_problem()
MODEL = linear_model(WEIGHTS, BIASES)


@pytest.mark.parametrize(
    ("attacks", "norm", "epsilon", "classes"),
    [
        ("standard", "linf", 0.02, 3),
        ("standard", "l2", 0.05, 2),
        ("quick", "linf", 0.01, 10),
        ("quick", "l2", 0.03, 10),
    ],
)
def test_suites_give_the_closed_form(attacks, norm, epsilon, classes):
    weights, biases, x, y = linear_problem(classes=classes)
    y[:10] = (y[:10] + 1) % classes
    model = linear_model(weights, biases, "softmax")
    result = swat_tf.evaluate(model, x, y, epsilon=epsilon, norm=norm, attacks=attacks)
    assert np.array_equal(result.robust, distance_to_boundary(weights, biases, x, y, norm) > epsilon)
    assert 0.1 < result.robust_accuracy < result.clean_accuracy == 0.95
    assert (result.warnings, result.complete) == ([], True)
    assert len(result.notes) == (2 if attacks == "standard" else 0)
    left = list(result.accuracy_by_attack.values())
    assert next(iter(result.accuracy_by_attack)) == "fgsm"
    assert left == sorted(left, reverse=True)
    assert left[-1] == result.robust_accuracy

    found, broken = result.adversarial_examples, result.correct & ~result.robust
    assert np.array_equal(np.argmax(model(found), axis=1) == y, result.robust)
    assert np.array_equal(found[~broken], x[~broken])
    assert (
        np.linalg.norm(found.astype("float64") - x, {"linf": np.inf, "l2": 2}[norm], axis=1).max() <= epsilon
    )
    assert np.array_equal(result.gallery.clean, x[result.gallery.rows])
    assert np.array_equal(result.gallery.adversarial, found[np.flatnonzero(broken)[:12]])


@pytest.mark.parametrize(
    ("attack", "norm", "epsilon", "slack"),
    [
        (PGD(targets=3), "linf", 0.02, 0),
        (FAB(), "linf", 0.02, 1),
        (FAB(), "l2", 0.05, 1),
        (Square(), "linf", 0.02, 5),
        (Square(), "l2", 0.05, 12),
    ],
)
def test_each_attack_alone_nears_the_closed_form(attack, norm, epsilon, slack):
    result = swat_tf.evaluate(MODEL, X, Y, epsilon=epsilon, norm=norm, attacks=[attack])
    truth = distance_to_boundary(WEIGHTS, BIASES, X, Y, norm) > epsilon
    assert result.robust[truth].all()
    assert result.robust[~truth].sum() <= slack


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_budget_per_feature_gives_the_closed_form(norm):
    epsilon = np.tile([0.0, 0.02, 0.06], 4)
    result = swat_tf.evaluate(
        MODEL, X, Y, epsilon=epsilon, norm=norm, bounds=(np.zeros(12), np.inf), attacks="quick"
    )
    logits = X @ WEIGHTS + BIASES
    distances = distance_to_boundary(WEIGHTS * epsilon[:, None], logits, np.zeros_like(X), Y, norm)
    assert np.array_equal(result.robust, distances > 1)
    assert np.array_equal(result.adversarial_examples[:, ::3], X[:, ::3])


def test_saturated_scores_are_not_taken_for_hopeless():
    def percentages(x):
        return 100 * tf.nn.softmax(20 * (x @ WEIGHTS + BIASES)) - 1

    result = swat_tf.evaluate(percentages, X, Y, epsilon=0.02, attacks="quick")
    assert np.array_equal(result.robust, distance_to_boundary(WEIGHTS, BIASES, X, Y) > 0.02)


def test_results_do_not_depend_on_batching():
    def run(*data, **options):
        return swat_tf.evaluate(
            MODEL, *data, epsilon=0.02, attacks=[PGD(8), Square(100)], max_examples=40, **options
        )

    expected = run(X, Y)

    @settings(max_examples=5, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 50), st.integers(1, 300))
    def check(batch_size, dataset_batch):
        result = run(tf.data.Dataset.from_tensor_slices((X, Y)).batch(dataset_batch), batch_size=batch_size)
        assert result.to_dict() == expected.to_dict()
        np.testing.assert_allclose(result.adversarial_examples, expected.adversarial_examples, atol=1e-6)

    check()


def test_a_dataset_is_read_once_and_progress_is_reported(capsys):
    _, _, x, y = linear_problem(count=2500)
    reads, calls = [], []

    def batches():
        reads.append(1)
        yield from zip(np.split(x, 25), np.split(y, 25), strict=True)

    signature = (tf.TensorSpec([None, 12]), tf.TensorSpec([None], tf.int64))
    dataset = tf.data.Dataset.from_generator(batches, output_signature=signature)
    result = swat_tf.evaluate(
        MODEL,
        dataset,
        epsilon=0.02,
        attacks="quick",
        keep_examples=False,
        progress=lambda *call: calls.append(call),
    )
    assert np.array_equal(result.robust, distance_to_boundary(WEIGHTS, BIASES, x, y) > 0.02)
    assert (len(reads), result.adversarial_examples, result.gallery) == (1, None, None)
    done = [call[0] for call in calls]
    assert done == sorted(done)
    assert calls[-1][:2] == (2500, None)
    assert capsys.readouterr().out == ""


def test_one_step_alone_is_never_called_robust():
    result = swat_tf.evaluate(MODEL, X, Y, epsilon=0.02, attacks=[FGSM(), FGSM(step_size=0.1)])
    accuracies = result.accuracy_by_attack
    assert np.array_equal(result.robust, distance_to_boundary(WEIGHTS, BIASES, X, Y) > 0.02)
    assert result.robust_accuracy < accuracies["fgsm"] < accuracies["fgsm-2"]
    assert "multi-step" in result.notes[0]


def test_a_users_attack_is_held_to_the_budget():
    class Cheat(Attack):
        multi_step = True

        def perturb(self, task):
            x = task.ball.center
            for _ in tf.range(2):
                x += 50 * task.ball.steepest_step(x, task.gradient(task.ball.center)[1])
            return x

    result = swat_tf.evaluate(MODEL, X, Y, epsilon=0.02, attacks=[Cheat(), FGSM()])
    assert result.accuracy_by_attack["cheat"] == result.accuracy_by_attack["fgsm"]


def test_a_new_epsilon_traces_no_attack_but_a_changed_model_does(monkeypatch):
    traces, weights, perturb = [], WEIGHTS.copy(), PGD.perturb
    monkeypatch.setattr(PGD, "perturb", lambda self, task: traces.append(1) or perturb(self, task))

    def model(x):
        return x @ weights + BIASES

    for epsilon in (0.01, 0.02, 0.03):
        swat_tf.evaluate(model, X, Y, epsilon=epsilon, attacks=[PGD()])
    assert len(traces) == 1
    weights = np.zeros_like(weights)
    assert swat_tf.evaluate(model, X, Y, epsilon=0.01, attacks=[PGD()]).clean_accuracy < 0.5


def test_a_tie_is_not_a_correct_answer():
    assert swat_tf.evaluate(lambda x: 0 * x[:, :4], X, Y, epsilon=0.1).clean_accuracy == 0


def test_nan_within_reach_is_an_error():
    def model(x):
        return tf.concat([1 + tf.sqrt(x[:, :1] - 0.29), tf.zeros_like(x[:, :1])], axis=1)

    with pytest.raises(ValueError, match="NaN"):
        swat_tf.evaluate(model, X, 0 * Y, epsilon=0.1, attacks=[PGD()])


def test_examples_cut_off_by_the_query_budget_are_not_robust():
    def run_out(done, total, label):
        if label == "apgd-t":
            raise_next.append(1)

    class Metered(LiveClassifier):
        def errors(self):
            if raise_next:
                raise QueryBudgetExceeded
            return super().errors()

    raise_next = []
    result = swat_tf.evaluate(Metered(MODEL), X, Y, epsilon=0.02, attacks="quick", progress=run_out)
    assert (result.robust_accuracy, result.complete) == (0, False)
    assert [warning.code for warning in result.warnings] == ["query-budget"]
    assert result.accuracy_by_attack["apgd-ce"] > 0


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ((X * 255, Y), {}, r"range from 76\.\d+ to 178\.\d+"),
        ((X, Y), {"epsilon": 8}, "8/255"),
        ((X, Y), {"epsilon": [0.1, 0.2]}, "one per feature"),
        ((np.where(X > 0.69, np.nan, X), Y), {}, "NaN"),
        ((X, Y + 1), {}, "from 1 to 4"),
        ((X, Y[1:]), {}, "200 examples but 199 labels"),
        ((X,), {}, "labels `y` are missing"),
        ((X[:0], Y[:0]), {}, "no examples"),
        ((tf.data.Dataset.from_tensor_slices((X, Y)).take(0),), {}, "no examples"),
        ((tf.data.Dataset.from_tensor_slices((X, Y)).repeat(),), {}, "endless"),
        ((tf.data.Dataset.from_tensor_slices(X),), {}, "pairs"),
        ((X, Y), {"attacks": "strong"}, "'standard', 'quick'"),
        ((X, Y), {"attacks": []}, "must list attacks"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"class_names": ["a", "b"]}, "2 class names"),
        ((X, Y), {"transfer_from": lambda x: x[:, :3]}, "same classes"),
    ],
)
def test_bad_input_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        swat_tf.evaluate(MODEL, *data, **{"epsilon": 0.1, **options})


def test_an_endless_sorted_dataset_is_sampled_as_its_arrays_are():
    x, y = X[np.argsort(Y)], np.sort(Y)
    endless = tf.data.Dataset.from_tensor_slices((x, y)).repeat().batch(32)
    result = swat_tf.evaluate(MODEL, endless, epsilon=0, max_examples=50)
    assert np.array_equal(result.indices, swat_tf.evaluate(MODEL, x, y, epsilon=0, max_examples=50).indices)
    assert np.bincount(result.labels) == pytest.approx(np.bincount(Y) / 4, abs=1)
    assert result.robust.all()
