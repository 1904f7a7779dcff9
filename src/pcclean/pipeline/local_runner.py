"""Run a network's tasks on this machine's threads."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from pcclean.config import DEFAULT_TILING, TilingConfig
from pcclean.inference.executor import (
    PatchExecutor,
    enter_inference_mode,
    get_network_device,
    limit_threads,
    open_inference_pool,
    open_patch_executor,
)
from pcclean.networks.presets import Network
from pcclean.networks.weights import load_network
from pcclean.outcome import ProgressCallback
from pcclean.parallel import map_nested
from pcclean.pipeline.gpu_tiling import MAX_GPU_TILES, select_tiling
from pcclean.pipeline.runner import ModelSpec, Task, TileRunner


class LocalRunner(TileRunner):
    """Runs tiles in one pool. A thread without a tile takes over patches, so the last tile gets every thread."""

    def __init__(self, network: Network, pool: ThreadPoolExecutor, thread_count: int, tiling: TilingConfig) -> None:
        super().__init__(thread_count, tiling)
        self._network, self._pool = network, pool

    def run_tasks[Result](
        self, tasks: Iterable[Task[Result]], task_count: int, progress: ProgressCallback
    ) -> Iterator[Result]:
        if task_count > 1:
            return super().run_tasks(tasks, task_count, progress)
        # A single task runs in the calling thread, where its kNN queries can use every core too.
        with open_patch_executor(self._network, self._thread_count, progress, self.tiling) as executor:
            return iter([task(self._network, executor) for task in tasks])

    def _get_max_in_flight(self) -> int:
        return _get_pool_size(self._network, self._thread_count) + 1

    def _submit_task(self, task: Task[Any], progress: ProgressCallback) -> Future[Any]:
        device = get_network_device(self._network)
        executor = PatchExecutor(device, progress, partial(map_nested, self._pool), self.tiling)
        return self._pool.submit(enter_inference_mode()(task), self._network, executor)


@contextmanager
def open_local_runner(
    model: ModelSpec, jobs: int | None, tiling: TilingConfig = DEFAULT_TILING
) -> Iterator[TileRunner]:
    """Load `model` and open a runner with `jobs` threads on this machine."""
    network = load_network(model.model_name, model.weights, model.device, model.fast)
    with limit_threads(jobs) as thread_count, open_inference_pool(_get_pool_size(network, thread_count)) as pool:
        yield LocalRunner(network, pool, thread_count, select_tiling(tiling, get_network_device(network)))


def _get_pool_size(network: Network, thread_count: int) -> int:
    return thread_count if get_network_device(network).type == "cpu" else min(thread_count, MAX_GPU_TILES)
