"""Selects the kNN search for GPU tensors: the Triton kernel where it works, and otherwise the torch search."""

import logging
import os
import threading
from functools import cache, cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pcclean.geometry.gpu_knn import GpuKdTree, query_knn_brute_force

if TYPE_CHECKING:
    from pcclean.geometry.triton_knn import MortonTree

DISABLE_TRITON_VARIABLE = "PCCLEAN_DISABLE_TRITON"
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-6, 1e18
"""The range of a float64 cloud's largest coordinate in which squared distances are accurate in float32."""
_logger = logging.getLogger("pcclean")
_self_check_lock = threading.Lock()


class GpuIndex:
    """An index over one cloud (N, 3). The torch search takes the float64 coordinates that exceed float32's range."""

    def __init__(self, points: Tensor) -> None:
        self._points, self._torch_tree = points, GpuKdTree(points)

    def query_knn(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return distances and indices (Q, k), nearest first. The index must have at least `k` points."""
        is_self_query = queries is self._points
        if len(queries) and self._triton_tree and (is_self_query or _is_in_float32_range(queries, 0)):
            squared_distances, indices = self._triton_tree.query_knn(None if is_self_query else queries[None], k)
            return squared_distances[0].sqrt_().to(self._points.dtype), indices[0]
        return self._torch_tree.query_knn(queries, k)

    @cached_property
    def _triton_tree(self) -> MortonTree | None:
        is_usable = is_triton_usable(self._points.device) and _is_in_float32_range(self._points, _MIN_MAGNITUDE)
        return _build_triton_tree(self._points[None]) if is_usable else None


def query_batch_on_gpu(reference: Tensor, queries: Tensor, k: int) -> Tensor:
    """Return the indices (B, Q, k) of the neighbors of `queries` (B, Q, 3) in float32 `reference` (B, N, 3)."""
    if not is_triton_usable(reference.device):
        return query_knn_brute_force(reference, queries, k)[1]
    return _build_triton_tree(reference).query_knn(None if queries is reference else queries, k)[1]


def is_triton_usable(device: torch.device) -> bool:
    """Return whether the Triton search passes a self-check on `device`. The check runs, and warns, only once."""
    if device.type != "cuda" or os.environ.get(DISABLE_TRITON_VARIABLE):
        return False
    with _self_check_lock:
        return _run_self_check_once(device)


@cache
def _run_self_check_once(device: torch.device) -> bool:
    try:
        _verify_triton_search(device)
    except torch.OutOfMemoryError:
        raise
    # Triton reports a missing compiler, driver library or header file with many exception types.
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        _logger.warning("the Triton kNN kernel is unavailable (%s); using the slower torch search", cause)
        return False
    return True


def _verify_triton_search(device: torch.device) -> None:
    """Raise `RuntimeError` unless the Triton search on `device` agrees with brute force on the CPU."""
    cloud = torch.rand(1, 200, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")
    for points, k in ((cloud.float(), 16), (cloud + 5e6, 20)):
        indices = _build_triton_tree(points.to(device)).query_knn(None, k)[1].cpu()
        actual = (points[0, indices[0]] - points[0, :, None]).square().sum(2)
        if not torch.allclose(actual, query_knn_brute_force(points, points, k)[0][0], rtol=1e-4, atol=0):
            raise RuntimeError(f"its self-check found wrong neighbors for {points.dtype} and k={k}")


def _build_triton_tree(clouds: Tensor) -> MortonTree:
    # Triton is not installed on Windows, on macOS, or with a CPU-only torch.
    from pcclean.geometry.triton_knn import MortonTree

    return MortonTree(clouds)


def _is_in_float32_range(points: Tensor, min_magnitude: float) -> bool:
    # Only float64 needs the synchronization, which a CUDA graph of a training step could not capture.
    return points.dtype != torch.float64 or min_magnitude <= float(points.abs().amax()) <= _MAX_MAGNITUDE
