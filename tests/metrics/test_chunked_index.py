"""A tiled index gives the results of an in-memory one without loading the whole cloud."""

import numpy as np
import pytest
from reports.helpers import build_tiled_index
from scipy.spatial.distance import cdist
from tiling.scenes import make_noisy_plane

from pcclean.errors import InputError
from pcclean.geometry.mesh import Mesh
from pcclean.metrics import chunked_index
from pcclean.metrics.chunked_index import ChunkedIndex
from pcclean.metrics.distances import compare
from pcclean.metrics.projection import ProjectedIndex
from pcclean.metrics.statistics import evaluate_index
from pcclean.storage.chunked import ChunkedArray

POINTS = make_noisy_plane(60_000)
CLOUD = np.vstack([POINTS, POINTS[:700], np.full((9, 3), np.nan), np.zeros((5000, 3))])


@pytest.fixture(autouse=True)
def _forbid_materialize(monkeypatch):
    monkeypatch.setattr(ChunkedArray, "materialize", lambda self: pytest.fail("the whole cloud was loaded"))


@pytest.fixture(params=["in_memory", "tiled"])
def build_index(request):
    return ChunkedIndex if request.param == "in_memory" else lambda points: build_tiled_index(points, 300)


def test_evaluate_index_tiled_has_exact_counts_and_close_estimates(monkeypatch):
    monkeypatch.setattr(chunked_index, "_SAMPLE_SLICE_COUNT", 4)
    expected, index = evaluate_index(ProjectedIndex(CLOUD, None)), build_tiled_index(CLOUD)
    estimates = {key: pytest.approx(expected[key], rel=0.04) for key in ("spacing", "evenness", "noise")}
    assert evaluate_index(index) == expected | estimates
    assert max(len(index.sample), *map(len, index.iter_points())) < 0.6 * len(POINTS)


def test_evaluate_index_tiled_accepts_only_non_finite_points():
    points = np.full((2000, 3), np.nan)
    assert evaluate_index(build_tiled_index(points)) == evaluate_index(ProjectedIndex(points, None))


@pytest.mark.parametrize("shift", [0.0, 0.4, 3.0], ids=["coincident", "overlapping", "disjoint"])
def test_compare_tiled_is_exact(shift):
    extent = np.ptp(POINTS[:, 0])
    reference = np.vstack([POINTS[:50_000] * (1, 1, 0), POINTS[:300]]) + np.array([shift * extent, 0.1, 0])
    corners = np.random.default_rng(0).normal(size=(40, 3, 3)) * np.geomspace(0.002, 0.5, 40)[:, None, None] * extent
    mesh = Mesh((corners + reference[:40, None]).reshape(-1, 3), np.arange(120).reshape(-1, 3))
    options = {"mesh": mesh, "normalize": "sphere", "threshold": 0.003}
    actual = compare(build_tiled_index(CLOUD), build_tiled_index(reference), **options)
    assert actual == pytest.approx(compare(CLOUD, reference, **options), rel=1e-9)


@pytest.mark.parametrize("exclude_coincident", [False, True])
def test_query_nearest_matches_brute_force(build_index, exclude_coincident):
    plane = make_noisy_plane(1500)
    points = np.vstack([np.full((9, 3), np.nan), plane, plane[:200], np.zeros((100, 3))])
    queries = np.vstack([plane[:400], plane[:50], plane[:200] * 3 - 40, np.zeros(3)])
    distance_matrix = cdist(queries, points[9:])
    expected = distance_matrix.min(axis=1, initial=np.inf, where=(distance_matrix > 0) | (not exclude_coincident))
    distances, row_indices = build_index(points).query_nearest(queries, exclude_coincident=exclude_coincident)
    np.testing.assert_allclose(distances, expected)
    np.testing.assert_allclose(np.linalg.norm(points[row_indices] - queries, axis=1), expected)


@pytest.mark.parametrize("value", [1.0, np.nan], ids=["coincident", "non_finite"])
def test_query_nearest_returns_zero_without_neighbor(build_index, value):
    distances, _ = build_index(np.full((5, 3), value)).query_nearest(np.ones((2, 3)), exclude_coincident=True)
    assert distances.tolist() == [0, 0]


def test_chunked_index_rejects_coordinates_that_overflow(build_index):
    with pytest.raises(InputError, match=r"1e\+100"):
        build_index(np.vstack([POINTS[:500], [1e200, 0, 0]]))
