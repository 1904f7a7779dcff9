"""Run the patches of a tile in parallel, with torch, OpenMP and BLAS limited to the requested threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from pcclean.config import DEFAULT_TILING, TilingConfig
from pcclean.errors import DeviceError
from pcclean.geometry.knn import KnnIndex, search_thread_context
from pcclean.inference.patches import Patch, partition_into_patches
from pcclean.outcome import ProgressCallback
from pcclean.parallel import Mapper, get_thread_count, open_thread_pool
from pcclean.tiling.halo import estimate_halo_width

_MIN_RETRY_PATCH_SIZE = 1000
"""A smaller patch is not split again when the GPU runs out of memory."""
_MAX_SINGLE_PATCH_SIZE = 6000
_GPU_PATCH_SIZE_FACTOR = 16


@dataclass(frozen=True)
class PatchExecutor:
    """The device, threads, patch sizes and progress callback with which one tile is processed."""

    device: torch.device
    progress: ProgressCallback
    mapper: Mapper
    config: TilingConfig

    def with_progress_range(self, start: float, end: float) -> PatchExecutor:
        """Return an executor that reports its progress as the fractions `start` to `end` of this one's."""
        return replace(self, progress=lambda fraction: self.progress(start + (end - start) * fraction))

    def get_patch_size(self, point_count: int, max_cpu_size: int) -> int:
        """Return the patch size for `point_count` points. Unless they are few, there are at least two patches."""
        if self.device.type != "cpu":
            # A GPU computes a large patch in about the time that Python takes to launch a small one.
            return _GPU_PATCH_SIZE_FACTOR * max_cpu_size
        return min(max_cpu_size, max(_MAX_SINGLE_PATCH_SIZE, 2 * point_count // 3))

    def make_patches(self, points: Tensor, spacing: Tensor, index: KnnIndex[Tensor]) -> list[Patch]:
        """Partition `points` (N, 3), with `spacing` (N,) and kNN `index`, into patches whose halos suit their noise."""
        patch_size = self.get_patch_size(len(points), self.config.patch_size)
        return partition_into_patches(points, spacing, patch_size, estimate_halo_width(points, index))

    def map[Result](
        self, function: Callable[[Patch], Result], patches: Sequence[Patch]
    ) -> Iterator[tuple[Patch, Result]]:
        """Yield each of `patches` with its result, in order. Smaller patches replace one that exceeds GPU memory."""
        total_count, done_count = sum(len(patch.indices) for patch in patches), 0
        for patch, pairs in zip(patches, self.mapper(partial(_run_patch, function), patches), strict=True):
            done_count += len(patch.indices)
            self.progress(done_count / total_count)
            yield from pairs


def _run_patch[Result](function: Callable[[Patch], Result], patch: Patch) -> list[tuple[Patch, Result]]:
    try:
        with torch.inference_mode():
            return [(patch, function(patch))]
    except torch.OutOfMemoryError:
        if patch.is_core.sum() < _MIN_RETRY_PATCH_SIZE:
            raise
    # The retry is outside the handler, whose traceback references the failed attempt's tensors.
    return [pair for half in patch.split_in_half() for pair in _run_patch(function, half)]


@contextmanager
def open_patch_executor(
    network: torch.nn.Module,
    jobs: int | None,
    progress: ProgressCallback | None = None,
    config: TilingConfig = DEFAULT_TILING,
) -> Iterator[PatchExecutor]:
    """Open an executor with `jobs` threads on the device of `network`, for a tile processed in the calling thread."""
    device = get_network_device(network)
    with (
        limit_threads(jobs) as thread_count,
        open_inference_pool(thread_count if device.type == "cpu" else 1) as pool,
        enter_inference_mode(),
    ):
        yield PatchExecutor(device, progress or (lambda fraction: None), pool.map, config)


def get_network_device(network: torch.nn.Module) -> torch.device:
    return next(network.parameters()).device


@contextmanager
def enter_inference_mode() -> Iterator[None]:
    """Disable autograd in this thread, and raise `DeviceError` if the GPU runs out of memory."""
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise DeviceError("the GPU has too little free memory: free some, or use device cpu") from error


def open_inference_pool(thread_count: int) -> AbstractContextManager[ThreadPoolExecutor]:
    """Open a pool of `thread_count` threads, in each of which torch and OpenMP are single-threaded."""
    return open_thread_pool(thread_count, _initialize_pool_thread)


@contextmanager
def limit_threads(jobs: int | None) -> Iterator[int]:
    """Yield the thread count for `jobs`. In the calling thread, limit kNN queries to it and torch to one thread."""
    thread_count = get_thread_count(jobs)
    limit_openmp = partial(_get_controller("openmp").limit, limits=thread_count)
    _initialize_torch_thread()
    with _process_limits.hold(), limit_openmp():
        # torch rounds differently at the end of each thread's slice, so results would depend on the thread count.
        torch.set_num_threads(1)
        # That call also limits kNN queries if they are linked to torch's OpenMP, so each one restores the limit.
        token = search_thread_context.set(limit_openmp)
        try:
            yield thread_count
        finally:
            search_thread_context.reset(token)


class _ProcessLimits:
    """Reference-counts the process-wide thread settings: the first holder sets them and the last restores them."""

    def __init__(self) -> None:
        self._lock, self._holder_count, self._restore_stack = threading.Lock(), 0, ExitStack()

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._lock:
            if not self._holder_count:
                self._restore_stack.callback(torch.set_num_threads, torch.get_num_threads())
                # Idle BLAS threads spin, and the few matrix products that use BLAS are small.
                self._restore_stack.enter_context(_get_controller("blas").limit(limits=1))
            self._holder_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if not self._holder_count:
                    self._restore_stack.close()


_process_limits = _ProcessLimits()


@cache
def _get_controller(user_api: str) -> ThreadpoolController:
    return ThreadpoolController().select(user_api=user_api)


def _initialize_torch_thread() -> None:
    """Trigger torch's lazy initialization, which resets this thread's limit to the last one that any thread set."""
    torch.get_num_threads()


def _initialize_pool_thread() -> None:
    _initialize_torch_thread()
    torch.set_num_threads(1)
    _get_controller("openmp").limit(limits=1)
