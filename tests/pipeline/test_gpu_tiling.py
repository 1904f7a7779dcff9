from types import SimpleNamespace

import pytest
import torch

from pcclean.config import DEFAULT_TILING, TilingConfig
from pcclean.pipeline.gpu_tiling import select_tiling

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("gibibytes", "single_factor", "shared_factor"), [(1, 1, 1), (7.8, 3, 1), (79, 32, 8)])
def test_default_tiles_grow_with_gpu_memory(gibibytes, single_factor, shared_factor, monkeypatch):
    properties = SimpleNamespace(total_memory=int(gibibytes * 2**30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    tiling = select_tiling(DEFAULT_TILING, GPU)
    assert tiling.single_tile_size == single_factor * DEFAULT_TILING.single_tile_size
    assert tiling.tile_size == shared_factor * DEFAULT_TILING.tile_size


def test_cpu_and_explicit_sizes_are_kept():
    assert select_tiling(DEFAULT_TILING, torch.device("cpu")) == DEFAULT_TILING
    assert select_tiling(TilingConfig(tile_size=1000), GPU) == TilingConfig(tile_size=1000)
