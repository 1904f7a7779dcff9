"""Tile sizes for a GPU. Partitioning runs on the CPU and is slower than a GPU's inference, so tiles are few."""

from dataclasses import replace

import torch

from pcclean.config import DEFAULT_TILING, TilingConfig

MAX_GPU_TILES = 3
"""Tiles that share a GPU, which computes on one while Python prepares another."""
_BYTES_PER_DEFAULT_TILE = 2 << 30
"""The GPU memory budget per multiple of the default sizes. Patches, which are split if they do not fit, use most."""
_MAX_SINGLE_TILE_FACTOR = 32


def select_tiling(tiling: TilingConfig, device: torch.device) -> TilingConfig:
    """Return `tiling`, unless it is the default and `device` is a GPU: then return sizes for that GPU's memory."""
    if device.type != "cuda" or tiling != DEFAULT_TILING:
        return tiling
    # Free memory varies between runs, and results depend on the sizes.
    return scale_default_tiling(torch.cuda.get_device_properties(device).total_memory)


def scale_default_tiling(memory_bytes: int) -> TilingConfig:
    """Return the default tile sizes, multiplied in proportion to `memory_bytes` of GPU memory."""
    single_factor = min(max(1, memory_bytes // _BYTES_PER_DEFAULT_TILE), _MAX_SINGLE_TILE_FACTOR)
    shared_factor = max(1, single_factor // (MAX_GPU_TILES + 1))
    return replace(
        DEFAULT_TILING,
        single_tile_size=single_factor * DEFAULT_TILING.single_tile_size,
        tile_size=shared_factor * DEFAULT_TILING.tile_size,
        ounet_tile_size=shared_factor * DEFAULT_TILING.ounet_tile_size,
        single_output_tile_size=shared_factor * DEFAULT_TILING.single_output_tile_size,
        output_tile_size=shared_factor * DEFAULT_TILING.output_tile_size,
    )
