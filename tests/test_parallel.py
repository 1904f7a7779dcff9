import math
import threading
import time
from concurrent.futures import CancelledError
from itertools import count

import pytest
from threadpoolctl import threadpool_info

import pcclean.geometry.knn  # noqa: F401 (loads OpenMP)
from pcclean.parallel import get_thread_count, map_in_parallel, map_nested, open_thread_pool, read_cpu_quota

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "800000 100000"}, 3),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/docker/id",
            {"cpu,cpuacct/cpu.cfs_quota_us": "20000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        (None, {}, math.inf),
    ],
)
def test_read_cpu_quota(tmp_path, cgroups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | ({"proc/self/cgroup": cgroups} if cgroups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quota(tmp_path) == expected


def test_thread_count_honors_cpu_quota(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 64)
    monkeypatch.setattr("pcclean.parallel.read_cpu_quota", lambda: 3)
    assert [get_thread_count(jobs) for jobs in (None, 2, 10)] == [3, 2, 3]


def test_map_in_parallel_preserves_order():
    def negate_with_slow_first_item(number):
        time.sleep(0.05 * (number == 0))
        return -number

    assert list(map_in_parallel(negate_with_slow_first_item, range(20), None)) == [-number for number in range(20)]


def test_map_in_parallel_uses_one_thread_for_one_job():
    def get_thread_and_openmp_limit(_):
        limits = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"}
        return threading.get_ident(), max(limits)

    ((_, openmp_limit),) = set(map_in_parallel(get_thread_and_openmp_limit, range(4), 1))
    assert openmp_limit == 1


def test_map_in_parallel_stops_reading_after_an_error():
    items = count()
    with pytest.raises(ZeroDivisionError):
        list(map_in_parallel(lambda number: 1 / number, items, 2))
    assert next(items) <= 3


def test_map_nested_completes_in_a_full_pool():
    with open_thread_pool(1) as pool:
        assert pool.submit(list, map_nested(pool, abs, range(0, -5, -1))).result(TIMEOUT_SECONDS) == [0, 1, 2, 3, 4]


def test_map_nested_shares_items_with_idle_threads():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    with open_thread_pool(2) as pool:
        assert sorted(pool.submit(list, map_nested(pool, lambda _: barrier.wait(), range(2))).result()) == [0, 1]


def test_map_nested_stops_after_pool_shutdown():
    started = []

    def shut_down_pool(item):
        started.append(item)
        pool.shutdown(wait=False, cancel_futures=True)

    with open_thread_pool(1) as pool:
        error = pool.submit(list, map_nested(pool, shut_down_pool, range(5))).exception(TIMEOUT_SECONDS)
    assert isinstance(error, CancelledError)
    assert started == [0]
