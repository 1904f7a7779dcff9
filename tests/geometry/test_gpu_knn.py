import numpy as np
import pytest
import torch
from meshes import TORUS, sample_uniform

from pcclean.geometry import gpu_knn
from pcclean.geometry.gpu_knn import GpuKdTree, query_knn_brute_force
from pcclean.geometry.knn import query_knn


def sample_normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


CLOUDS = {
    "torus": torch.from_numpy(sample_uniform(TORUS, 9000)).float() + 500,
    "mixed": torch.cat(
        [sample_normal(3000, 3, seed=0) * 0.02, sample_normal(2001, 3, seed=1) * torch.tensor([9, 9, 0.01])]
    )
    + 20,
    "outliers": torch.cat([torch.from_numpy(np.random.default_rng(0).random((2500, 3))), torch.eye(3).double() * 1e90]),
    "lattice": torch.cartesian_prod(*[torch.arange(13.0)] * 3),
}


@pytest.fixture(autouse=True)
def _force_deep_tree_and_small_tables(monkeypatch):
    monkeypatch.setattr(gpu_knn, "_MAX_BRUTE_FORCE_PAIRS", 0)
    monkeypatch.setattr(gpu_knn, "_MAX_TABLE_ENTRIES", 1 << 20)
    monkeypatch.setattr(gpu_knn, "_BRANCHING_FACTOR", 4)
    monkeypatch.setattr(gpu_knn, "_MAX_TOP_LEVEL_BOXES", 16)


@pytest.mark.parametrize("k", [1, 16, 65])
@pytest.mark.parametrize("name", CLOUDS)
def test_gpu_kd_tree_is_exact_at_any_density(name, k):
    points = CLOUDS[name]
    for queries in (points, points[::7], torch.cat([points + 0.01, points[:300] * 30]), points[:0]):
        distances, indices = GpuKdTree(points).query_knn(queries, k)
        torch.testing.assert_close(distances, (points[indices] - queries[:, None]).norm(dim=2))
        torch.testing.assert_close(distances, query_knn(points, queries, k)[0])


def test_gpu_kd_tree_shrinks_tables_when_out_of_memory(monkeypatch):
    select_smallest, rejected_sizes = gpu_knn._select_smallest, []

    def select_with_memory_limit(table, k):
        if table.numel() > 1 << 17:
            rejected_sizes.append(table.numel())
            raise torch.OutOfMemoryError
        return select_smallest(table, k)

    monkeypatch.setattr(gpu_knn, "_select_smallest", select_with_memory_limit)
    monkeypatch.setattr(gpu_knn, "_MIN_TABLE_ENTRIES", 1 << 16)
    points = CLOUDS["torus"]
    torch.testing.assert_close(GpuKdTree(points).query_knn(points, 4)[0], query_knn(points, points, 4)[0])
    assert rejected_sizes


def test_brute_force_searches_each_cloud_of_batch():
    reference, queries = sample_normal(3, 900, 3, seed=2) + 500, sample_normal(3, 700, 3, seed=3) + 500
    expected = torch.stack([query_knn(*pair, 12)[0] for pair in zip(reference, queries, strict=True)])
    torch.testing.assert_close(query_knn_brute_force(reference, queries, 12)[0].sqrt(), expected)
