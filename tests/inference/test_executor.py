"""Thread limits inside and outside the inference pool."""

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

from pcclean.geometry import knn
from pcclean.inference.executor import limit_threads, open_inference_pool

POINTS = np.random.default_rng(0).random((10_000, 3))


@pytest.mark.parametrize("jobs", [1, None])
def test_limit_threads_parallelizes_only_knn_in_the_calling_thread(jobs, monkeypatch):
    openmp_limits = []

    class RecordingTree(knn.KDTree):
        def query(self, *arguments, **keywords):
            openmp_limits.append({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"})
            return super().query(*arguments, **keywords)

    monkeypatch.setattr(knn, "KDTree", RecordingTree)
    with limit_threads(jobs) as thread_count, open_inference_pool(1) as pool:
        knn.query_knn(POINTS, POINTS, 4)
        assert torch.get_num_threads() == 1
        pool.submit(knn.query_knn, POINTS, POINTS, 4).result()
    assert openmp_limits == [{thread_count}, {1}]
