"""The studies' own sums, against answers worked out by hand."""

import numpy as np
import pytest

from studies import alignment, pages, sat_poster
from swat_tf import distances


def test_numbers_are_matched_by_rank_and_within_classes():
    a, b, labels = np.array([3.0, 1, 2, 4]), np.array([10.0, 40, 30, 20]), np.array([0, 0, 1, 1])
    assert alignment.sorted_partners(a, b).tolist() == [2, 0, 3, 1]
    assert alignment.sorted_partners(a, b, labels).tolist() == [1, 0, 3, 2]
    # The matches are 0-2, 1-0, 2-3 and 3-1, of which the middle two join equal labels.
    assert alignment.same_label_share(a[:, None], b[:, None], labels, np.array([[1.0], [-1.0]])) == 0.5
    assert alignment.chance_of_same_label(np.array([0, 0, 0, 2])) == 9 / 16 + 1 / 16


@pytest.mark.parametrize("labels", [None, np.arange(12) % 3])
def test_the_matches_are_those_that_the_loss_pays_for(labels):
    a, b = np.random.default_rng(0).normal(size=(2, 12))
    loss = distances.squared_sliced_wasserstein(a[:, None], b[:, None], [[1.0]], labels)
    assert np.mean((a - b[alignment.sorted_partners(a, b, labels)]) ** 2) == pytest.approx(float(loss))


@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_the_relative_distance_ignores_scale_and_sees_swapped_classes_only_with_labels(scale):
    clean = scale * np.array([[1.0, -1], [-1, 1]])
    assert alignment.relative_distance(clean, clean / 2 + 5) == pytest.approx(1 / 4, rel=1e-3)
    assert alignment.relative_distance(clean, -clean) == 0
    assert alignment.relative_distance(clean, -clean, np.array([0, 1])) == pytest.approx(4)


def test_the_area_stops_at_its_limit():
    epsilons, accuracies = [0, 1, 2, 3, 4, 5], [96, 64.95, 34.52, 16.73, 7.81, 3.73]
    assert sat_poster.area_up_to(5, epsilons, accuracies) == pytest.approx(34.775)
    assert sat_poster.area_up_to(2, epsilons, accuracies) == pytest.approx((48 + 64.95 + 17.26) / 2)


def test_the_worst_case_counts_either_attack_and_never_recovers():
    theirs, ours = np.array([[1, 0, 1], [1, 1, 1]], bool), np.array([[1, 1, 1], [1, 1, 0]], bool)
    assert sat_poster.worst_of(theirs, ours) == [1.0, 0.5, 0.0]


def test_epsilons_are_written_as_in_the_papers():
    names = [pages.epsilon_name(each) for each in (0, 0.2, 0.375, 8 / 255, round(30 / 255, 12))]
    assert names == ["0", "0.2", "0.375", "8/255", "30/255"]
