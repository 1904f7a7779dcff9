"""Maximal Poisson disk subsets: separation, coverage, evenness and bias."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

from pcclean.geometry.knn import query_knn
from pcclean.geometry.poisson_disk import select_maximal_poisson_disk

NO_POINTS = np.empty((0, 3))


def assert_maximal_poisson_disk(points, selected_points, radius):
    assert pdist(selected_points).min(initial=np.inf) >= radius
    assert cdist(points, selected_points).min(axis=1).max() < radius


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    point_count=st.integers(1, 400),
    extents=st.tuples(*[st.sampled_from([0, 1, 10])] * 3),
    radius=st.sampled_from([1e-30, 0.1, 0.3, 1, 3, 1e300]),
    decimals=st.sampled_from([0, 1, 9]),
    origin=st.sampled_from([0, -5e6]),
    outlier=st.sampled_from([0, 1e9, -1e99]),
)
def test_subset_is_separated_and_maximal(seed, point_count, extents, radius, decimals, origin, outlier):
    points = (np.random.default_rng(seed).random((point_count, 3)) * extents).round(decimals) + origin
    points[0] += outlier
    assert_maximal_poisson_disk(points, points[select_maximal_poisson_disk(points, radius, NO_POINTS)], radius)


def test_subset_extends_fixed_points():
    points, others = np.random.default_rng(0).random((2, 2000, 3))
    fixed = others[select_maximal_poisson_disk(others, 0.2, NO_POINTS)]
    selected = points[select_maximal_poisson_disk(points, 0.1, fixed)]
    assert_maximal_poisson_disk(points, np.vstack([fixed, selected]), 0.1)


def test_subset_is_packed_tighter_than_in_random_order():
    """Random sequential selection covers at most 55% of a plane with disks, with distances that vary by 8%."""
    points = np.random.default_rng(0).random((100_000, 3)) * [40, 40, 0]
    selected = points[select_maximal_poisson_disk(points, 1, NO_POINTS)]
    distances = query_knn(selected, selected, 2)[0][:, 1]
    assert len(selected) * np.pi / 4 / 41**2 > 0.56
    assert distances.std() / distances.mean() < 0.03


@pytest.mark.parametrize("noise", [0.05, 0.12, 0.25])
def test_subset_does_not_shift_noisy_surface(noise):
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.random((60_000, 2)) * 60, rng.normal(0, noise, 60_000)])
    assert abs(points[select_maximal_poisson_disk(points, 1, NO_POINTS), 2].mean()) < 0.1 * noise
