import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from meshes import SQUARE, sample_uniform
from scipy.spatial.distance import cdist, pdist

from pcclean.geometry.morton import argsort_morton, find_unique_indices
from pcclean.geometry.sampling import sample_farthest_points, select_poisson_disk

COORDINATES = st.sampled_from([0.0, -0.0, 1.0, 1 + 1e-15, -2.5, 5e6, 3e38])


@given(arrays(float, st.tuples(st.integers(0, 40), st.just(3)), elements=COORDINATES))
def test_find_unique_indices_returns_each_position_once(points):
    unique_indices, inverse_indices = find_unique_indices(points)
    assert len(unique_indices) == len({tuple(point) for point in points})
    np.testing.assert_array_equal(points[unique_indices][inverse_indices], points)


@pytest.mark.parametrize("outlier_coordinate", [0, 5e6, 3e38])
def test_argsort_morton_preserves_locality_despite_outlier(outlier_coordinate):
    points = np.vstack([sample_uniform(SQUARE, 10_000), [[outlier_coordinate, outlier_coordinate, 0]]])
    steps = np.linalg.norm(np.diff(points[argsort_morton(points)], axis=0), axis=1)
    assert np.median(steps) < 0.015


def test_sample_farthest_points_maximizes_distance_to_previous():
    points = sample_uniform(SQUARE, 300)
    indices = sample_farthest_points(points, 12)
    for count in range(1, 12):
        assert indices[count] == cdist(points, points[indices[:count]]).min(1).argmax()


def test_select_poisson_disk_is_separated_and_nearly_maximal():
    candidates = sample_uniform(SQUARE, 15_000)
    selected = candidates[select_poisson_disk(candidates, 0.025, 1000)]
    assert pdist(selected).min() >= 0.025
    assert np.mean(cdist(candidates, selected).min(1) < 0.025) > 0.995
