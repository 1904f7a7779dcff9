"""Run one task per tile. Runners differ only in how they submit a task and read its result.

This module imports no torch.
"""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any

from pcclean.config import DEFAULT_TILING, DeviceName, ModelName, TilingConfig
from pcclean.outcome import ProgressCallback
from pcclean.parallel import (
    get_thread_count,
    limit_search_threads,
    map_in_parallel,
    open_thread_pool,
    submit_ahead,
    wait_with_polling,
)

type Task[Result] = Callable[..., Result]
"""A picklable callable that carries its own data. Its arguments are the network and a `PatchExecutor`, if any."""


@dataclass(frozen=True)
class ModelSpec:
    """The arguments of `load_network`."""

    model_name: ModelName
    weights: str | PathLike[str] | None
    device: DeviceName
    fast: bool = False


class TileRunner(ABC):
    def __init__(self, thread_count: int, tiling: TilingConfig) -> None:
        self._thread_count, self.tiling = thread_count, tiling

    def map_locally[Result](self, function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        """Map `function` over `items` on this machine's threads, so that a GPU or a cluster is not left waiting."""
        return map_in_parallel(function, items, self._thread_count)

    def run_tasks[Result](
        self, tasks: Iterable[Task[Result]], task_count: int, progress: ProgressCallback
    ) -> Iterator[Result]:
        """Yield the results of the `task_count` `tasks` in order. A task is read only when it can be submitted."""
        fractions = [0.0] * task_count

        def submit(indexed_task: tuple[int, Task[Result]]) -> Future[Any]:
            task_index, task = indexed_task
            return self._submit_task(task, partial(fractions.__setitem__, task_index))

        def poll() -> None:
            self._check_workers()
            progress(sum(fractions) / task_count)

        for task_index, future in enumerate(submit_ahead(submit, enumerate(tasks), self._get_max_in_flight)):
            wait_with_polling(future, poll)
            result, fractions[task_index] = self._get_result(future), 1.0
            trim_heap()
            progress(sum(fractions) / task_count)
            yield result

    @abstractmethod
    def _get_max_in_flight(self) -> int:
        """Return the maximum number of tasks in flight, at least 1."""

    @abstractmethod
    def _submit_task(self, task: Task[Any], progress: ProgressCallback) -> Future[Any]: ...

    def _check_workers(self) -> None:  # noqa: B027
        """Raise if the tasks in flight can no longer finish."""

    def _get_result(self, future: Future[Any]) -> Any:
        return future.result()


class NetworkFreeRunner(TileRunner):
    """Runs tasks that need no network in `pool`."""

    def __init__(self, pool: ThreadPoolExecutor, thread_count: int, tiling: TilingConfig) -> None:
        super().__init__(thread_count, tiling)
        self._pool = pool

    def _get_max_in_flight(self) -> int:
        return self._thread_count + 1

    def _submit_task(self, task: Task[Any], progress: ProgressCallback) -> Future[Any]:
        return self._pool.submit(task)

    def run_tasks[Result](
        self, tasks: Iterable[Task[Result]], task_count: int, progress: ProgressCallback
    ) -> Iterator[Result]:
        if task_count > 1:
            return super().run_tasks(tasks, task_count, progress)
        # A single task runs in the calling thread, where its kNN queries can use every core.
        results = [task() for task in tasks]
        progress(1.0)
        return iter(results)


@contextmanager
def open_network_free_runner(jobs: int | None, tiling: TilingConfig = DEFAULT_TILING) -> Iterator[TileRunner]:
    """Open a runner with `jobs` threads on this machine, without importing torch."""
    thread_count = get_thread_count(jobs)
    with limit_search_threads(thread_count), open_thread_pool(thread_count) as pool:
        yield NetworkFreeRunner(pool, thread_count, tiling)


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps it per thread, where small live results block its reuse."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
