import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swat_tf.core.threat import Threat


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["linf", "l2"]), st.sampled_from([1.0, 255.0]), st.floats(1e-6, 0.9), st.integers(0, 99)
)
def test_confine_is_exact_in_spite_of_float32(norm, width, fraction, seed):
    rng = np.random.default_rng(seed)
    x, candidates = (
        rng.uniform(*ends, (8, 3, 2)).astype("float32") for ends in ((0, width), (-width, 2 * width))
    )
    confined = Threat(fraction * width, norm, (0, width)).confine(x, candidates)
    moves = (confined.astype("float64") - x).reshape(8, -1)
    assert confined.dtype == "float32"
    assert 0 <= confined.min() <= confined.max() <= width
    assert np.linalg.norm(moves, {"linf": np.inf, "l2": 2}[norm], axis=1).max() <= fraction * width * (
        1 + 1e-12
    )


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_confine_leaves_allowed_inputs_alone(norm):
    x, candidates = np.float32([[0.5, 0.25]]), np.float32([[0.55, 0.25]])
    assert np.array_equal(Threat([0.1, 0.0], norm).confine(x, candidates), candidates)


def test_a_table_of_pixels_is_refused_a_budget_in_other_units():
    x = np.random.default_rng(0).integers(256, size=(50, 784)).astype("float32")
    with pytest.raises(ValueError, match=r"mean 8 levels.*mean 0\.03137 of a level"):
        Threat(8 / 255, bounds=None).check_inputs(x)


def test_other_data_of_the_same_size_passes_with_its_own_bounds():
    heart_rates = np.linspace(50, 180, 40).round().reshape(4, 10, 1)
    Threat(0.5, bounds=(30, 220)).check_inputs(heart_rates)
    with pytest.raises(ValueError, match="true range as `bounds`"):
        Threat(0.5, bounds=None).check_inputs(heart_rates)
