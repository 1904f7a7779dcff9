"""`info` and `metrics`."""

import json
from pathlib import Path

import numpy as np
import pytest
from cli.harness import make_sphere, write_scan

import pcclean
from pcclean.metrics.chunked_index import ChunkedIndex


def test_info_describes_each_input_and_continues_after_failure(run_cli):
    Path("bad.las").write_text("no cloud")
    result = run_cli(
        "info --json bad.las", write_scan("a.laz"), "-", stdin=write_scan("b.ply", count=700).read_bytes(), status=1
    )
    bad, laz, piped = map(json.loads, result.stdout.splitlines())
    assert result.stderr == f"error: {bad['error']}\n"
    assert (laz["input"], laz["format"], laz["points"]) == ("a.laz", "laz", 500)
    assert laz["bounds"]["max"] == pytest.approx([1, 1, 1], abs=0.02)
    assert (piped["input"], piped["points"]) == ("-", 700)
    assert piped["fields"] == ["red", "green", "blue", "classification"]


def test_info_table_prints_field_names_literally(run_cli):
    pcclean.write(make_sphere(1500).with_field("[/bold]", np.zeros(1500)), "a.ply")
    table = run_cli("info a.ply").stdout
    assert all(text in table for text in ("1,500", "[/bold]", "Spacing", "noise"))


@pytest.fixture
def _write_offset_grid():
    """Write a square of side 2, a grid sampled from it, and the same grid offset by 0.01 along z."""
    grid = np.mgrid[0:2:21j, 0:2:21j, 0:1].reshape(3, -1).T
    pcclean.write(grid, "clean.xyz")
    pcclean.write(grid + np.array([0, 0, 0.01]), "offset.xyz")
    Path("square.obj").write_text("v 0 0 0\nv 2 0 0\nv 2 2 0\nv 0 2 0\nf 1 2 3\nf 1 3 4\n")


@pytest.mark.usefixtures("_write_offset_grid")
@pytest.mark.parametrize(("normalize", "distance"), [("none", 0.01), ("box", 0.01 / 2), ("sphere", 0.01 / 2**0.5)])
def test_metrics_match_known_ground_truth(run_cli, normalize, distance):
    line = f"metrics offset.xyz --reference clean.xyz --mesh square.obj --normalize {normalize} --json"
    record = json.loads(run_cli(line).stdout)
    expected = {"chamfer": 2 * distance**2, "hausdorff": distance, "p2f": distance, "p2m": 2 * distance**2}
    assert {key: record[key] for key in expected} == pytest.approx(expected)


@pytest.mark.usefixtures("_write_offset_grid")
def test_metrics_overwrites_report_only_on_request(run_cli):
    assert "Hausdorff" in run_cli("metrics offset.xyz clean.xyz --reference clean.xyz --report scores.json").stdout
    run_cli("metrics offset.xyz --report scores.json", status=1)
    assert [row["hausdorff"] for row in json.loads(Path("scores.json").read_text())] == pytest.approx([0.01, 0])
    run_cli("metrics offset.xyz --report scores.json --overwrite")
    assert len(json.loads(Path("scores.json").read_text())) == 1


def test_metrics_estimates_noise_without_reference(run_cli):
    record = json.loads(
        run_cli("metrics --json", stdin=write_scan("a.ply", count=4000, noise=0.02).read_bytes()).stdout
    )
    assert record["noise"] == pytest.approx(0.02, rel=0.25)
    assert "chamfer" not in record


def test_info_describes_or_rejects_every_sample_file(run_cli, sample_data):
    result = run_cli("info --json", sample_data / "formats", status=None)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    errors = {record["input"]: record["error"] for record in records if record["status"] == "failed"}
    assert len(errors) < len(records) / 4
    assert all(error.startswith(f"{name}: ") and "unexpected" not in error for name, error in errors.items())


@pytest.mark.usefixtures("network_calls")
@pytest.mark.parametrize(("command", "index_count", "thread_count"), [("metrics", 1, None), ("denoise --jobs 1", 2, 1)])
def test_evaluator_indexes_each_cloud_once_with_requested_thread_count(
    run_cli, monkeypatch, command, index_count, thread_count
):
    indexed, initialize_index = [], ChunkedIndex.__init__

    def record_index(self, cloud, thread_count=None):
        indexed.append((len(cloud), thread_count))
        initialize_index(self, cloud, thread_count)

    monkeypatch.setattr(ChunkedIndex, "__init__", record_index)
    run_cli(
        f"{command} --reference",
        write_scan("clean.ply", count=300),
        write_scan("a.ply", count=400),
        write_scan("b.ply", count=500),
    )
    assert indexed == [(300, thread_count), *[(400, thread_count)] * index_count, *[(500, thread_count)] * index_count]
