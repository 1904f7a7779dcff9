"""A real scheduler and worker processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import dask
import pytest
from cli.harness import write_scan
from distributed import Client
from tiling.scenes import SMALL_TILES, assert_same_cloud, make_noisy_plane, make_survey_cloud
from typer.testing import CliRunner

import pcclean
from pcclean.cli.app import app
from pcclean.errors import DeviceError, MissingExtraError, SchedulerError, WeightsError
from pcclean.networks.weights import get_bundled_weights_path, read_weights, write_weights
from pcclean.pipeline import dask_runner
from pcclean.pipeline.runner import ModelSpec

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def run_dask_process(program, *arguments, directory):
    command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments, *LOOPBACK]
    environment = os.environ | {"TMPDIR": str(directory)}
    with subprocess.Popen(command, cwd=directory, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_cluster(directory, workers):
    """Yield the address, the scheduler process, and the worker processes by name."""
    with ExitStack() as stack:
        scheduler_file_option = ["--scheduler-file", str(directory / "scheduler.json")]
        scheduler = stack.enter_context(
            run_dask_process("scheduler", "--port", "0", *scheduler_file_option, directory=directory)
        )
        arguments = [*scheduler_file_option, "--no-nanny", "--nthreads", "1", "--memory-limit", "0", "--name"]
        processes = {
            name: stack.enter_context(run_dask_process("worker", *arguments, name, directory=directory))
            for name in workers
        }
        with Client(scheduler_file=scheduler_file_option[1], set_as_default=False, timeout=60) as client:
            client.wait_for_workers(len(workers), timeout=60)
            address = client.scheduler.address
        yield address, scheduler, processes


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The address of a shared cluster with two workers. A test that kills a process starts its own."""
    with run_cluster(tmp_path_factory.mktemp("cluster"), ["first", "second"]) as (address, _, _):
        yield address


@pytest.fixture
def disposable_cluster(tmp_path):
    with run_cluster(tmp_path, ["first", "second"]) as cluster:
        yield cluster


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("process", "options"), [(pcclean.denoise, {"fast": True, "outliers": "remove"}), (pcclean.upsample, {"ratio": 2})]
)
def test_dask_output_matches_local_output(address, process, options):
    cloud, options = make_survey_cloud(3500), options | {"tiling": SMALL_TILES}
    assert_same_cloud(process(cloud, scheduler=address, **options), process(cloud, **options))


def test_dask_mosaic_matches_local_mosaic(address, tmp_path):
    points, paths = make_noisy_plane(2000), [tmp_path / "left.ply", tmp_path / "right.ply"]
    for path, mask in zip(paths, (points[:, 0] < 22, points[:, 0] >= 22), strict=True):
        pcclean.write(points[mask], path)
    with pcclean.Mosaic(paths) as mosaic:
        cloud, options = pcclean.read(paths[0]), {"fast": True, "neighbors": mosaic.get_neighbors(paths[0])}
        assert_same_cloud(pcclean.denoise(cloud, scheduler=address, **options), pcclean.denoise(cloud, **options))


def test_dask_batch_matches_local_batch_and_reports_in_order(address, tmp_path):
    inputs = [write_scan(tmp_path / name, noise=0.02) for name in ("a.laz", "b.ply", "c.csv", "d.pcd")]
    inputs.insert(2, tmp_path / "truncated.ply")
    inputs[2].write_bytes(inputs[1].read_bytes()[:-100])
    run_cli("denoise", *inputs, "-o", f"{tmp_path}/local/")
    result = run_cli("denoise", *inputs, "-o", f"{tmp_path}/remote/", "--json", "--scheduler", address)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [record["status"] for record in records] == ["done", "done", "failed", "done", "done"]
    local, remote = (
        {path.name: path.read_bytes() for path in tmp_path.glob(f"{name}/*")} for name in ("local", "remote")
    )
    assert len(local) == 4
    assert remote == local


def test_dask_runner_sends_custom_weights(address, tmp_path, monkeypatch):
    # The name is relative, and the workers run in another directory.
    monkeypatch.chdir(tmp_path)
    bundled = read_weights(get_bundled_weights_path("pd-refiner"), "pd-refiner")
    write_weights(
        replace(bundled, tensors={name: 0.99 * tensor for name, tensor in bundled.tensors.items()}), Path("custom")
    )
    actual = pcclean.denoise(make_noisy_plane(500), weights="custom", scheduler=address)
    assert (actual == pcclean.denoise(make_noisy_plane(500), weights="custom")).all()
    assert (actual != pcclean.denoise(make_noisy_plane(500))).any()


def test_dask_runner_reraises_worker_exceptions(address):
    with (
        dask_runner.open_dask_runner(ModelSpec("pd-refiner", None, "cpu"), address, None) as runner,
        pytest.raises(TypeError, match="divmod"),
    ):
        list(runner.run_tasks([divmod], 1, lambda fraction: None))


def test_dask_runner_rejects_mismatched_version_or_bundled_weights(address, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(dask_runner, "__version__", "99")
        with pytest.raises(DeviceError, match=f"has pcclean {pcclean.__version__}: install pcclean 99"):
            pcclean.denoise(make_noisy_plane(500), scheduler=address)
    monkeypatch.setattr(dask_runner, "_hash_bundled_weights", lambda: "other digest")
    with pytest.raises(WeightsError, match=r"on the worker tcp://127\.0\.0\.1.*bundled weights"):
        pcclean.denoise(make_noisy_plane(500), scheduler=address)


def test_dask_runner_bounds_tasks_in_flight(address):
    submitted = []
    with dask_runner.open_dask_runner(ModelSpec("pd-refiner", None, "cpu"), address, None) as runner:
        results = runner.run_tasks(
            (submitted.append(0) or dask_runner._do_nothing for _ in range(12)), 12, lambda fraction: None
        )
        assert max(len(submitted) - index for index, _ in enumerate(results)) == 4


def test_dask_runner_tolerates_one_lost_worker_and_fails_without_any(disposable_cluster, monkeypatch):
    address, _, workers = disposable_cluster
    cloud = make_noisy_plane(10_000)

    def make_kill_callback(process):
        return lambda fraction: 0 < fraction < 1 and process.kill()

    actual = pcclean.denoise(
        cloud, fast=True, tiling=SMALL_TILES, scheduler=address, progress=make_kill_callback(workers["first"])
    )
    assert workers["first"].poll() is not None
    assert (actual == pcclean.denoise(cloud, fast=True, tiling=SMALL_TILES)).all()

    monkeypatch.setattr(dask_runner, "_NO_WORKERS_TIMEOUT_SECONDS", 0)
    with pytest.raises(DeviceError, match="lost all its workers"):
        pcclean.denoise(
            cloud, fast=True, tiling=SMALL_TILES, scheduler=address, progress=make_kill_callback(workers["second"])
        )
    with pytest.raises(DeviceError, match="has no workers"):
        pcclean.denoise(cloud, scheduler=address)


def test_dask_runner_reports_lost_scheduler(tmp_path, monkeypatch):
    with run_cluster(tmp_path, ["only"]) as (address, scheduler, _):
        monkeypatch.setattr(dask_runner, "_CONNECT_TIMEOUT_SECONDS", 1)
        with pytest.raises(SchedulerError, match="was lost"):
            pcclean.denoise(make_noisy_plane(500), scheduler=address, progress=lambda fraction: scheduler.kill())


def test_unreachable_scheduler_fails_batch_once(tmp_path, monkeypatch):
    monkeypatch.setattr(dask_runner, "_CONNECT_TIMEOUT_SECONDS", 0.3)
    inputs = write_scan(tmp_path / "a.ply"), write_scan(tmp_path / "b.ply")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        result = run_cli("denoise", *inputs, "--scheduler", address)
    assert (result.exit_code, result.stderr) == (1, f"error: no Dask scheduler responds at {address}\n")


@pytest.mark.parametrize("address", ["", "tcp://127.0.0.1:port", "nonsense://127.0.0.1:1"])
def test_dask_runner_rejects_malformed_address(address):
    with pytest.raises(DeviceError, match="scheduler must be an address"):
        pcclean.denoise(make_noisy_plane(500), scheduler=address)


@pytest.mark.parametrize("process", ["scheduler", "worker"])
def test_dask_runner_rejects_another_python_version(address, process, monkeypatch):
    get_versions = Client.get_versions

    def get_mismatched_versions(client):
        versions = get_versions(client)
        mismatched = versions["scheduler"] if process == "scheduler" else next(iter(versions["workers"].values()))
        mismatched["host"]["python"] = "3.11.2.final.0"
        return versions

    monkeypatch.setattr(Client, "get_versions", get_mismatched_versions)
    with pytest.raises(SchedulerError, match=rf"the {process} .*runs Python 3\.11: restart it"):
        pcclean.denoise(make_noisy_plane(500), scheduler=address)


@pytest.mark.parametrize(
    ("ca_file", "message"), [(None, "needs a TLS configuration"), ("missing.pem", "TLS configuration .* is invalid")]
)
def test_dask_runner_reports_missing_tls_configuration(address, ca_file, message):
    tls = {"ca-file": ca_file, "client": {"cert": ca_file}}
    with (
        dask.config.set(dask.config.merge(dask.config.config, {"distributed": {"comm": {"tls": tls}}})),
        pytest.raises(SchedulerError, match=message),
    ):
        pcclean.denoise(make_noisy_plane(500), scheduler=address.replace("tcp", "tls"))


def test_dask_runner_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "pcclean.pipeline.dask_runner")
    with pytest.raises(MissingExtraError, match=r"\[cluster\]"):
        pcclean.denoise(make_noisy_plane(500), scheduler="nowhere")
