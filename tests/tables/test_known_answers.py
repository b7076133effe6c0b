"""Named budgets, targets, thresholds and several inputs, against closed forms and trying everything."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import swat_tf
from swat_tf import AnyCategory, Change
from swat_tf.attacks import PGD
from swat_tf.serving.server import Server
from tests import support
from tests.tables import problems
from tests.tables.problems import BUDGETS, CHANNELS, log_odds, survivors

X = problems.payments()
Y = (log_odds(X) > 0).astype(int)
MODEL = problems.linear_model()


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """Gives a model as it is, exported or served."""
    folder, servers = tmp_path_factory.mktemp("forms"), {}

    def form_of(model, form, examples):
        path = folder / f"{model.name}-{form == 'served without gradients'}"
        if form != "live" and not path.exists():
            swat_tf.export(model, path, gradients=form != "served without gradients", examples=examples)
        if form in ("live", "exported"):
            return model if form == "live" else path
        if path not in servers:
            servers[path] = Server(path, rest_port=0, grpc_port=0).__enter__()
        return servers[path].rest_address if form == "served by REST" else servers[path].grpc_address

    yield form_of
    for server in servers.values():
        server.__exit__(None, None, None)


@pytest.mark.parametrize("name", BUDGETS)
def test_each_kind_of_budget_gives_the_closed_form(name):
    result = swat_tf.evaluate(MODEL, X, Y, epsilon={name: BUDGETS[name]}, attacks="quick")
    assert 0.5 < result.robust_accuracy < 1
    assert result.robust.tolist() == survivors(X, Y, [name]).tolist()
    assert result.reliable
    assert result.needed_features == {name: 1.0}


@pytest.mark.parametrize("form", ["live", "exported", "served", "served by REST", "served without gradients"])
def test_all_budgets_and_a_threshold_give_the_closed_form_and_obey_the_rules(forms, form):
    y = (log_odds(X) > np.log(0.2 / 0.8)).astype(int)
    result = swat_tf.evaluate(forms(MODEL, form, X), X, y, epsilon=BUDGETS, threshold=0.2, attacks="quick")
    assert result.clean_accuracy == 1
    assert result.robust.tolist() == survivors(X, y, BUDGETS, threshold=0.2).tolist()
    assert result.reliable == (form != "served without gradients")

    found = result.adversarial_examples
    assert ((log_odds(found) > np.log(0.2 / 0.8)) == y).tolist() == result.robust.tolist()
    moves = {name: found[name].ravel().astype("float64") - X[name] for name in (*problems.SLOPES, "day")}
    income = X["Yearly income"].astype("float64")
    assert np.abs(moves["amount"]).max() <= 12.5
    assert np.all((-0.1 * income <= moves["Yearly income"]) & (moves["Yearly income"] <= 0.02 * income))
    assert (set(moves["age"]), set(moves["visits"]), set(moves["day"])) == ({0, 2}, {-1, 0, 1}, {0})
    assert set(found["channel"]) <= set(CHANNELS)
    assert set(found["region"]) == {10, 20, 30}
    assert np.unique(found["plan"], axis=0).tolist() == np.eye(3)[::-1].tolist()


def test_a_curve_scales_the_numbers_and_keeps_steps_and_categories():
    budgets = {"age": Change(down=0, up=2, step=1), "amount": 10, "channel": AnyCategory()}
    curve = swat_tf.accuracy_curve(MODEL, X, Y, epsilons=[0, 0.4, 0.5, 1.5], feature_scale=budgets, target=0)
    lead = log_odds(X) - problems.swing(X, Y, ["channel"])
    expected = [np.mean(lead[Y == 1] > 0.2 * k + 0.11 * np.floor(2 * k)) for k in (0.4, 0.5, 1.5)]
    assert curve.recalls == pytest.approx([1, *expected])
    assert curve.robust[Y == 0].all()


def test_bounds_by_name_and_a_list_of_categories_narrow_the_attack():
    budgets = {"age": Change(down=0, up=20, step=1), "channel": AnyCategory(among=["app"])}
    result = swat_tf.evaluate(MODEL, X, Y, epsilon=budgets, bounds={"age": (18, 70.5)}, target=0)
    own = np.array([problems.BY_CHANNEL[name] for name in X["channel"]])
    lead = log_odds(X) - 0.11 * np.minimum(70 - X["age"], 20) - np.maximum(own, 0)
    assert result.robust.tolist() == ((lead > 0) | (Y == 0)).tolist()
    assert result.robust_recall == np.mean(lead[Y == 1] > 0)


def test_one_epsilon_attacks_every_real_input_of_a_list_and_names_the_others():
    inputs = [X[name] for name in sorted(X)]
    result = swat_tf.evaluate(MODEL, inputs, Y, epsilon=0.5, bounds=None, attacks=[PGD(5)])
    reach = 0.5 * (0.02 + 0.11 + 0.0004 + np.abs(problems.BY_PLAN).sum())
    assert result.robust.tolist() == (np.abs(log_odds(X)) > reach).tolist()
    assert "['channel', 'day', 'region', 'visits']" in result.notes[-1]
    assert result.adversarial_examples[3].tolist() == X["channel"].tolist()


def test_a_function_of_a_frame_with_text_is_searched_exactly():
    frame = pd.DataFrame({name: values for name, values in X.items() if name != "plan"})

    def scores(table):
        return log_odds({**{name: table[name].to_numpy() for name in table}, "plan": np.zeros(3)})

    y, budgets = (scores(frame) > 0).astype(int), {name: BUDGETS[name] for name in ("channel", "age")}
    result = swat_tf.evaluate(scores, frame, y, epsilon=budgets)
    assert result.robust.tolist() == (np.abs(scores(frame)) > problems.swing(X, y, budgets)).tolist()
    assert result.reliable


def test_the_last_step_and_an_unused_one_hot_column_are_tried_and_other_cells_come_back_whole():
    frame = pd.DataFrame({"a": 100.3, "c_web": True, "c_app": False, "day": 20_240_103}, index=["p", "q"])
    model = support.linear_model(np.array([[10.0], [0], [1], [0]]), np.array([-1004.5]))
    budgets = {"a": Change(down=0, up=1, step=0.1), "c": AnyCategory()}
    result = swat_tf.evaluate(model, frame, [0, 0], epsilon=budgets, bounds={"a": (0, 100.4)})
    assert result.robust_accuracy == 0
    assert result.adversarial_examples.loc["q"].tolist() == [np.float32(100.4), 0, 1, 20_240_103]


def can_be_made(target, weights, biases, row, epsilon):
    """The largest lead of the target over all other classes at once, by a linear program."""
    others = np.delete(np.arange(len(biases)), target)
    gaps = (weights[:, others] - weights[:, [target]]).T.astype("float64")
    limits = [*zip(np.maximum(row - epsilon, 0), np.minimum(row + epsilon, 1), strict=True), (None, None)]
    constraints = np.c_[gaps, np.ones(len(others))], biases[target] - biases[others]
    return -scipy.optimize.linprog([0] * len(row) + [-1], *constraints, bounds=limits).fun >= 0


@pytest.mark.parametrize("form", ["live", "exported", "served"])
def test_a_target_gives_the_linear_programs_answer(forms, form):
    weights, biases, x, y = support.linear_problem(count=300, classes=8)
    model = support.linear_model(weights, biases, "softmax")
    names = [f"class {number}" for number in range(8)]
    options = {"target": "class 2", "class_names": names}
    result = swat_tf.evaluate(forms(model, form, x), x, y, epsilon=0.08, **options)
    expected = np.array([not can_be_made(2, weights, biases, row, 0.08) for row in x]) | (y == 2)
    assert 0.2 < expected[y != 2].mean() < 0.8
    assert result.robust.tolist() == expected.tolist()
    assert (result.adversarial_predictions[~result.robust] == 2).all()
    np.testing.assert_array_equal(result.adversarial_examples[y == 2], x[y == 2])
    assert result.robust_recall == expected[y != 2].mean()
    assert result.reliable


@pytest.mark.parametrize(
    ("form", "stepped", "target"),
    [("live", 4, None), ("live", 8, 1), ("exported", 8, None), ("served", 8, 0)],
)
def test_the_search_on_a_network_is_within_a_point_of_trying_everything(forms, form, stepped, target):
    model, frame, y, budgets = problems.tangled(stepped)
    expected = problems.survivors_of_every_choice(model, frame, y, stepped, target)
    result = swat_tf.evaluate(forms(model, form, frame), frame, y, epsilon=budgets, target=target)
    assert ("choice-search" in result.accuracy_by_attack) == (stepped == 8)
    assert 0.1 < expected.mean() < 0.9
    assert not np.any(expected & ~result.robust)
    assert result.robust_accuracy - expected.mean() <= 0.01
    assert result.reliable
