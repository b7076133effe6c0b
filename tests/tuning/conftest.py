import pytest

from swat_tf.experiment import Experiment
from tests.tuning.problem import measure_exactly


@pytest.fixture
def closed_form(monkeypatch):
    monkeypatch.setattr(Experiment, "measure", measure_exactly)
