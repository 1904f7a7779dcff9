"""Thread pools and ordered maps over them. This module imports no torch."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

from pcclean.errors import InputError

_MAX_MAP_THREADS = 8
"""More threads contend for the GIL, and each holds an item in memory."""
_POLL_INTERVAL_SECONDS = 0.25

Mapper = Callable[..., Iterator[Any]]
"""The built-in `map`, or a parallel equivalent that keeps the order."""


def get_thread_count(jobs: int | None) -> int:
    """Return `jobs` clamped to the number of CPUs available to this process, or that number if `jobs` is None."""
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1, got {jobs}")
    cpu_count = int(min(os.process_cpu_count() or 1, read_cpu_quota()))
    return min(jobs or cpu_count, cpu_count)


@cache
def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the tightest CPU quota of this process's cgroups and their ancestors, in whole CPUs, or infinity.

    A container with a quota sees all of the host's CPUs. `root` is the directory that contains `proc` and `sys`.
    """
    quotas, mount = [math.inf], root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(encoding="utf-8").splitlines():
            _, controllers, group = line.split(":", 2)
            # Version 2 has one hierarchy, which lists no controllers.
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group_path = Path(group.lstrip("/"))
            for directory in (group_path, *group_path.parents):
                # A container mounts only its own subtree, and an unlimited quota is "max" or -1.
                with suppress(OSError, ValueError):
                    text = " ".join((mount / controllers / directory / name).read_text("ascii") for name in names)
                    quota, period = map(int, text.split())
                    quotas.append(math.ceil(quota / period) if quota > 0 else math.inf)
    return min(quotas)


def limit_search_threads(thread_count: int) -> AbstractContextManager[object]:
    """Limit the calling thread's kNN queries, which use OpenMP, to `thread_count` threads."""
    return ThreadpoolController().select(user_api="openmp").limit(limits=thread_count)


@contextmanager
def open_thread_pool(
    thread_count: int, initializer: Callable[[], object] | None = None
) -> Iterator[ThreadPoolExecutor]:
    """Open a pool that cancels its queued tasks on exit and waits for the running ones.

    The default `initializer` limits each thread to one OpenMP thread, so that its kNN queries use one core.
    """
    initializer = initializer or partial(ThreadpoolController().select(user_api="openmp").limit, limits=1)
    pool = ThreadPoolExecutor(thread_count, initializer=initializer)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def submit_ahead[Item, Result](
    submit: Callable[[Item], Future[Result]], items: Iterable[Item], get_max_in_flight: Callable[[], int]
) -> Iterator[Future[Result]]:
    """Yield `submit(item)` for each of `items` in order, with bounded read-ahead.

    At most `get_max_in_flight()` futures, the yielded one included, are submitted and not yet consumed. The bound is
    read again for every item and must be at least 1.
    """
    futures, in_flight = map(submit, items), deque[Future[Result]]()
    while True:
        in_flight.extend(islice(futures, max(0, get_max_in_flight() - len(in_flight))))
        if not in_flight:
            return
        yield in_flight.popleft()


def wait_with_polling(future: Future[Any], on_poll: Callable[[], object]) -> None:
    """Block until `future` is done, calling `on_poll` a few times per second meanwhile."""
    while not wait([future], _POLL_INTERVAL_SECONDS).done:
        on_poll()


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], jobs: int | None
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, on up to `jobs` threads, reading few items ahead."""
    thread_count = min(get_thread_count(jobs), _MAX_MAP_THREADS)
    with open_thread_pool(thread_count) as pool:
        for future in submit_ahead(lambda item: pool.submit(function, item), items, lambda: thread_count + 1):
            yield future.result()


def map_nested[Item, Result](
    pool: ThreadPoolExecutor, function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, from a task that itself runs in `pool`.

    The calling thread runs every item that no idle thread of `pool` claims first, so a full pool cannot deadlock.
    Raises `CancelledError` once `pool` has been shut down.
    """
    futures = deque(Future[Result]() for _ in items)
    unclaimed = deque((future, partial(function, item)) for future, item in zip(futures, items, strict=True))
    # These may stay queued behind other tasks, so they reference only `unclaimed`, which is empty by then.
    claims = [pool.submit(_run_next, unclaimed) for _ in items]
    try:
        while futures:
            while not futures[0].done() and _run_next(unclaimed):
                if claims[-1].cancelled():
                    raise CancelledError
            yield futures.popleft().result()
    finally:
        unclaimed.clear()


def _run_next[Result](unclaimed: deque[tuple[Future[Result], Any]]) -> bool:
    """Run the first call in `unclaimed` and resolve its future. Return False if there is none."""
    try:
        future, call = unclaimed.popleft()
    except IndexError:
        return False
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
    return True
