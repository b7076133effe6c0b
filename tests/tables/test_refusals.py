"""What a call can't honour, it refuses by name."""

import numpy as np
import pytest

import swat_tf
from swat_tf import AnyCategory, Change
from swat_tf.core.threat import Threat
from swat_tf.results import Evaluation
from swat_tf.storage import threat_files
from tests.tables import problems

X = problems.payments(20)
Y = (problems.log_odds(X) > 0).astype(int)
MODEL = problems.linear_model()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": {"amuont": 1}}, "names 'amuont'.*'amount'"),
        ({"epsilon": {}}, "names no feature"),
        ({"epsilon": {"amount": -1}}, "budget of 'amount'"),
        ({"epsilon": {"amount": {"up": 1}}}, "budget of 'amount' must be"),
        ({"epsilon": {"channel": 1}}, "'channel' holds text"),
        ({"epsilon": {"day": 1}}, "'day' holds numbers too large"),
        ({"epsilon": {"visits": Change(down=1, up=1, step=0.5)}}, "'visits' as whole numbers"),
        ({"epsilon": {"Yearly income": Change(down=1, up=1, step=1e-5)}}, "too large for float32"),
        ({"epsilon": {"age": Change(down=0, up=1)}, "norm": "l2"}, "'age' is a rule"),
        ({"epsilon": {"visits": 1}, "norm": "l2"}, "moves in steps"),
        ({"epsilon": {"c": AnyCategory(columns=["age", "amount"])}}, "not one-hot"),
        ({"epsilon": {"region": 1, "r": AnyCategory(columns=["region"])}}, "'region' two budgets"),
        ({"epsilon": {"age": 1}, "bounds": {"age": (30, 90)}}, "'age' ranges from"),
        ({"epsilon": 0.1}, r"outside the bounds \(0, 1\)"),
        ({"epsilon": [0.1] * 10, "bounds": None}, "one number or by name"),
        ({"epsilon": {"age": 1}, "target": "fraud"}, "`target` is 'fraud'"),
        ({"epsilon": {"age": 1}, "target": 2}, "`target` is 2"),
        ({"epsilon": {"age": 1}, "threshold": 20}, "between 0 and 1"),
        ({"epsilon": {"age": 1}, "x": X | {"age": np.full(20, np.nan)}}, "'age' holds NaN"),
        ({"epsilon": {"age": 1}, "x": X | {"visits": X["visits"] + 0.5}}, "'visits' as int64"),
        ({"epsilon": {"age": 1}, "x": X | {"channel": [None] * 20}}, "'channel' must hold text"),
        ({"epsilon": {"age": 1}, "x": X | {"plan": X["plan"][:5]}}, "'plan' has 5"),
        ({"epsilon": {"region": AnyCategory()}, "x": X | {"region": np.full(20, 10)}}, "Only one category"),
        ({"epsilon": {"age": 1}, "x": np.zeros((20, 10))}, "has 8 inputs"),
        ({"epsilon": {"channel": AnyCategory()}, "target": 0, "y": 0 * Y}, "none was attacked"),
    ],
)
def test_evaluate_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        swat_tf.evaluate(MODEL, **{"x": X, "y": Y} | options)


def test_measurements_without_budgets_refuse_several_inputs():
    with pytest.raises(ValueError, match=r"Several inputs.*certify"):
        swat_tf.certify(MODEL, X, Y, sigma=0.1, bounds=None)
    with pytest.raises(ValueError, match="Several inputs"):
        swat_tf.minimal_distortion(MODEL, X, Y, bounds=None)
    with pytest.raises(ValueError, match="`target` doesn't apply"):
        swat_tf.certify(MODEL, X, Y, sigma=0.1, target=0)


def test_a_threat_file_states_what_python_does(tmp_path):
    path = tmp_path / "threat.toml"
    path.write_text(
        'threshold = 0.2\n[epsilon]\namount = 50\n"my age" = {down = 0, up = 2, step = 1}\nchannel = "any"\n'
        'plan = {columns = ["a", "b"]}\n[bounds]\namount = [0, inf]\n'
    )
    budgets = {"amount": 50, "my age": Change(down=0, up=2, step=1), "channel": AnyCategory()}
    budgets["plan"] = AnyCategory(columns=["a", "b"])
    assert Threat(**threat_files.read(path)) == Threat(budgets, bounds={"amount": (0, None)}, threshold=0.2)
    path.write_text("[epsilon]\namount = 50\n[bound]\namount = [0, 1]\n")
    with pytest.raises(ValueError, match=r"threat\.toml.*'bound'"):
        threat_files.read(path)


def test_the_gate_holds_the_attacked_class_to_the_bar():
    # Robust accuracy is 95%, and 75% as a mean over the classes.
    labels, robust = np.repeat([0, 1], [90, 10]), np.arange(100) < 95
    result = Evaluation(
        threat=Threat(0.1, target="good"),
        class_names=("good", "fraud"),
        labels=labels,
        indices=np.arange(100),
        correct=np.ones(100, bool),
        robust=robust,
        suite="standard",
        accuracy_by_attack={},
    )
    assert (result.robust_recall, result.robust_score) == (0.5, 0.5)
    assert repr(result).startswith("Robust recall of fraud 50.0% on 10 examples")
    assert result.gate(0.7).reason == "Robust recall of fraud is 50.00% (5 of 10), under 70%."
    assert result.gate(0.5)
    assert result.gate({"fraud": 0.5, "good": 1.0})
    assert not result.gate({"good": 0.9, None: 0.6})
    with pytest.raises(ValueError, match="'frod'"):
        result.gate({"frod": 0.5})
