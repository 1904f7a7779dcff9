import numpy as np
import pytest
from meshes import SQUARE, sample_uniform

from pcclean.geometry.morton import argsort_morton
from pcclean.geometry.spacing import (
    compute_spacing_and_evenness,
    estimate_coarse_local_spacing,
    estimate_local_spacing,
    estimate_nearest_neighbor_spacing,
)

GRID = np.indices((30, 30, 1)).reshape(3, -1).T * 0.5


@pytest.mark.parametrize("estimate_spacing", [estimate_local_spacing, estimate_coarse_local_spacing])
def test_local_spacing_follows_density(estimate_spacing):
    points = np.vstack([sample_uniform(SQUARE, 10_000), sample_uniform(SQUARE, 10_000, seed=1) * 10 + (5, 0, 0)])
    points = points[argsort_morton(points)]
    spacing, is_dense = estimate_spacing(points), points[:, 0] < 2
    assert np.median(spacing[is_dense]) == pytest.approx(0.01, rel=0.1)
    assert np.median(spacing[~is_dense]) == pytest.approx(0.1, rel=0.1)


def test_coarse_local_spacing_is_infinite_below_min_points():
    assert estimate_coarse_local_spacing(GRID[:31]).tolist() == [np.inf] * 31


def test_nearest_neighbor_spacing_ignores_duplicates_and_non_finite_points():
    assert estimate_nearest_neighbor_spacing(np.vstack([GRID, GRID, [[np.nan, 0, 0]]])) == 0.5
    assert estimate_nearest_neighbor_spacing(GRID[:1]) == estimate_nearest_neighbor_spacing(GRID[:0]) == 0


def test_nearest_neighbor_spacing_corrects_for_subsampling():
    # The nearest-neighbor distance of a Poisson process has a Rayleigh distribution.
    expected = np.sqrt(np.log(2) / (np.pi * 70_000))
    assert estimate_nearest_neighbor_spacing(sample_uniform(SQUARE, 70_000)) == pytest.approx(expected, rel=0.03)


def test_spacing_and_evenness_of_grid():
    assert compute_spacing_and_evenness(GRID) == (0.5, 1)
    assert compute_spacing_and_evenness(GRID[:1]) == (None, None)
