import sys
from types import SimpleNamespace

import pytest
import torch

from pcclean.geometry import gpu_search
from pcclean.geometry.gpu_knn import query_knn_brute_force
from pcclean.geometry.knn import query_knn

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _reset_self_check():
    yield
    gpu_search._run_self_check_once.cache_clear()


def make_tree_builder(index_offset):
    """Return a substitute for the Triton tree, whose indices are wrong by `index_offset`."""

    def build_tree(clouds):
        def query(queries, k):
            distances, indices = query_knn_brute_force(clouds, clouds, k)
            return distances, indices - index_offset

        return SimpleNamespace(query_knn=query)

    return build_tree


def test_missing_triton_warns_once(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pcclean.geometry.triton_knn", None)
    assert [gpu_search._run_self_check_once(CPU) for _ in range(2)] == [False, False]
    (message,) = caplog.messages
    assert "ModuleNotFoundError" in message
    assert "torch search" in message


@pytest.mark.parametrize("index_offset", [0, 1])
def test_self_check_accepts_only_correct_neighbors(index_offset, monkeypatch, caplog):
    monkeypatch.setattr(gpu_search, "_build_triton_tree", make_tree_builder(index_offset))
    assert gpu_search._run_self_check_once(CPU) == (index_offset == 0)
    assert caplog.text.count("wrong neighbors") == index_offset


@pytest.mark.parametrize(("point_scale", "query_scale"), [(1e90, 1), (1e-30, 1e-30), (1, 1e30)])
def test_coordinates_outside_float32_range_use_torch_search(point_scale, query_scale, monkeypatch):
    monkeypatch.setattr(gpu_search, "is_triton_usable", lambda device: True)
    monkeypatch.setattr(gpu_search, "_build_triton_tree", make_tree_builder(1))
    cloud = torch.rand(50, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    points, queries = cloud * point_scale, cloud[:9] * query_scale
    actual = gpu_search.GpuIndex(points).query_knn(queries, 4)[0]
    torch.testing.assert_close(actual, query_knn(points, queries, 4)[0], rtol=1e-12, atol=0)
