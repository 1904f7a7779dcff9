import numpy as np
import pytest
import scipy.spatial

from pcclean.geometry import knn


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("query_count", "k"), [(40, 1), (40, 7), (40, 60), (0, 3)])
def test_macos_backend_returns_the_same_neighbors(dtype, query_count, k, monkeypatch):
    rng = np.random.default_rng(0)
    reference, queries = rng.random((50, 3)).astype(dtype), rng.random((query_count, 3))
    expected_distances, expected_indices = knn.query_knn(reference, queries, k)
    monkeypatch.setattr(knn, "KDTree", scipy.spatial.KDTree)
    distances, indices = knn.query_knn(reference, queries, k)
    np.testing.assert_allclose(distances, expected_distances, rtol=1e-6, strict=True)
    np.testing.assert_array_equal(indices, expected_indices, strict=True)
