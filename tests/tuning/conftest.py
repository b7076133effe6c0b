import pytest

from tests.tuning.problem import measure_exactly


@pytest.fixture
def closed_form(monkeypatch):
    monkeypatch.setattr("swat_tf.experiments.measuring.measure", measure_exactly)
