"""Prefetching of small files, with threads in the role of cluster workers."""

import threading
from concurrent.futures import CancelledError
from pathlib import Path

import pytest
from cli.harness import fake_denoise, write_scan

from pcclean.cli.batch.errors import JobError
from pcclean.cli.batch.inputs import Input
from pcclean.cli.batch.outputs import Job
from pcclean.cli.batch.stages import prefetch_jobs

TIMEOUT_SECONDS = 30


def make_jobs(*point_counts):
    return [Job(Input(write_scan(f"{count}.ply", count=count)), Path(f"{count}.xyz"), None) for count in point_counts]


def fetch_point_count(fetch_output, job):
    pending = fetch_output(job, lambda fraction: None)
    with pending.resources:
        return len(pending.output_cloud)


def test_prefetch_jobs_cleans_small_files_concurrently_and_returns_them_in_order():
    jobs, barrier = make_jobs(10, 20, 30, 40, 50, 60), threading.Barrier(3, timeout=TIMEOUT_SECONDS)
    skipped = Job(Input(Path("skipped.ply")), Path("skipped.xyz"), None, is_skipped=True)

    def clean(source, cloud, format_name, **kwargs):
        if len(cloud) <= 30:
            barrier.wait()
        return fake_denoise(cloud, **kwargs)

    with prefetch_jobs([skipped, *jobs], clean, worker_count=2) as fetch_output:
        assert [fetch_point_count(fetch_output, job) for job in jobs] == [10, 20, 30, 40, 50, 60]


def test_prefetch_jobs_isolates_failure_to_one_job():
    invalid, valid = make_jobs(10, 20)
    invalid.input.path.write_text("no cloud")
    with prefetch_jobs(
        [invalid, valid], lambda _, cloud, format_name, **kwargs: fake_denoise(cloud, **kwargs), worker_count=2
    ) as fetch_output:
        with pytest.raises(JobError, match=r"^10\.ply: "):
            fetch_point_count(fetch_output, invalid)
        assert fetch_point_count(fetch_output, valid) == 20


@pytest.mark.parametrize(("worker_count", "expected"), [(1, {10, 2000}), (2, {2000})])
def test_prefetch_jobs_uses_calling_thread_for_large_file_or_single_worker(monkeypatch, worker_count, expected):
    monkeypatch.setattr("pcclean.cli.batch.stages._MAX_PREFETCH_FILE_BYTES", 10_000)
    jobs, threads = make_jobs(2000, 10), {}

    def clean(source, cloud, format_name, **kwargs):
        threads[len(cloud)] = threading.current_thread()
        return fake_denoise(cloud, **kwargs)

    with prefetch_jobs(jobs, clean, worker_count) as fetch_output:
        assert [fetch_point_count(fetch_output, job) for job in jobs] == [2000, 10]
    assert {count for count, thread in threads.items() if thread is threading.current_thread()} == expected


def test_prefetch_jobs_cancels_running_job_on_exit():
    jobs, started, cancelled = make_jobs(10, 20), threading.Event(), threading.Event()

    def clean(source, cloud, format_name, *, progress, on_done):
        if len(cloud) == 20:
            started.set()
            try:
                for _ in range(100 * TIMEOUT_SECONDS):
                    progress(0.5)
                    cancelled.wait(0.01)
            except CancelledError:
                cancelled.set()
                raise
        return fake_denoise(cloud, progress=progress, on_done=on_done)

    with prefetch_jobs(jobs, clean, worker_count=2) as fetch_output:
        fetch_point_count(fetch_output, jobs[0])
        assert started.wait(TIMEOUT_SECONDS)
    assert cancelled.is_set()
