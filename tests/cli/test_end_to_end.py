"""The commands from end to end, with the bundled weights."""

import io
import json
from pathlib import Path

import laspy
import numpy as np
import pytest
import torch
from cli.harness import compute_sphere_error, make_sphere, read_all_files, write_scan
from scipy.spatial.distance import cdist, pdist

import pcclean
from pcclean.cloud import PointCloud

NOISY_SCAN = {"count": 3000, "noise": 0.02}


@pytest.mark.parametrize("options", ["", "--fast", "--model ounet"])
def test_denoise_halves_noise_and_preserves_fields(run_cli, options):
    before = pcclean.read(write_scan("a.ply", **NOISY_SCAN))
    record = json.loads(run_cli(f"denoise a.ply --json {options}").stdout)
    after = pcclean.read("a_denoised.ply")
    assert compute_sphere_error("a_denoised.ply") < 0.5 * compute_sphere_error("a.ply")
    np.testing.assert_equal(after.fields, before.fields)
    displacements = np.linalg.norm(after.positions - before.positions, axis=1)
    assert record["displacement"]["median"] == pytest.approx(np.median(displacements), rel=0.02)


def test_denoise_respects_classes_and_max_move(run_cli):
    before = pcclean.read(write_scan("a.las", **NOISY_SCAN))
    run_cli("denoise a.las --classes 6 --max-move 0.005 --displacement --jobs 1")
    after = pcclean.read("a_denoised.las")
    displacements = np.linalg.norm(after.positions - before.positions, axis=1)
    assert displacements[before.fields["classification"] == 2].max() < 1e-9
    assert displacements.max() == pytest.approx(0.005, abs=2e-4)
    assert after.fields["displacement"] == pytest.approx(displacements, abs=2e-4)


def test_denoise_counts_flags_or_removes_outliers(run_cli):
    pcclean.write(PointCloud(np.vstack([make_sphere(3000, 0.005).positions, 3 * np.eye(3)])), "a.ply")
    assert "3 outliers kept" in run_cli("denoise a.ply -o kept.ply").stderr
    assert "3 outliers flagged" in run_cli("denoise a.ply -o flagged.ply --outliers flag").stderr
    assert "3 outliers removed; 3,000 points left" in run_cli("denoise a.ply -o removed.ply --outliers remove").stderr
    assert np.flatnonzero(pcclean.read("flagged.ply").fields["outlier"]).tolist() == [3000, 3001, 3002]
    assert (len(pcclean.read("kept.ply")), len(pcclean.read("removed.ply"))) == (3003, 3000)


@pytest.mark.parametrize("count", [0, 5])
def test_denoise_passes_tiny_cloud_through_with_warning(run_cli, count):
    result = run_cli("denoise --json --report report.html", write_scan("a.ply", count=count))
    assert "a.ply: note: " in result.stderr
    np.testing.assert_equal(pcclean.read("a_denoised.ply").positions, pcclean.read("a.ply").positions)


@pytest.mark.parametrize(("options", "count"), [("", 4000), ("--ratio 2.5", 2500), ("--points 1234", 1234)])
def test_upsample_generates_exact_count_on_surface(run_cli, options, count):
    write_scan("a.xyz", count=1000)
    assert f"upsampled 1,000 points to {count:,}" in run_cli(f"upsample a.xyz {options}").stderr
    assert len(np.unique(pcclean.read("a_upsampled.xyz").positions, axis=0)) == count
    assert compute_sphere_error("a_upsampled.xyz") < 0.01


@pytest.mark.parametrize("source", ["a.xyz", "a.ply", "a.las"])
def test_upsample_to_las_flags_new_points_as_synthetic(run_cli, source):
    write_scan(source, count=1000)
    run_cli(f"upsample {source} -o b.las")
    assert np.mean(laspy.read("b.las").synthetic) > 0.99


def test_upsample_to_text_adds_no_column(run_cli):
    write_scan("a.xyz", count=1000)
    run_cli("upsample a.xyz")
    assert list(pcclean.read("a_upsampled.xyz").fields) == list(pcclean.read("a.xyz").fields)


@pytest.mark.parametrize("extension", ["laz", "ply", "pcd", "csv"])
def test_downsample_keeps_original_rows_in_files_and_pipes(run_cli, extension):
    path = write_scan(f"a.{extension}", **NOISY_SCAN)
    run_cli("downsample --spacing 0.2", path)
    before, after = pcclean.read(path), pcclean.read(f"a_downsampled.{extension}")
    assert pdist(after.positions).min() >= 0.2
    distances = cdist(before.positions, after.positions)
    assert distances.min(axis=1).max() < 0.2
    expected = before.take(distances.argmin(axis=0))
    np.testing.assert_equal((after.positions, after.fields), (expected.positions, expected.fields))
    piped = run_cli("downsample --spacing 0.2", stdin=path.read_bytes()).stdout_bytes
    np.testing.assert_equal(pcclean.read(io.BytesIO(piped)).positions, after.positions)


def test_resumed_mosaic_uses_skipped_inputs_as_neighbors(run_cli):
    sphere = make_sphere(**NOISY_SCAN)
    Path("tiles").mkdir()
    for name, mask in (("east", sphere.positions[:, 0] > 0), ("west", sphere.positions[:, 0] <= 0)):
        pcclean.write(sphere.take(mask), f"tiles/{name}.ply")
    run_cli("denoise tiles/west.ply --fast -o alone.ply")
    run_cli("denoise tiles --fast --mosaic -o clean/")
    output_path = Path("clean/west_denoised.ply")
    expected = output_path.read_bytes()
    assert compute_sphere_error(output_path) < compute_sphere_error("alone.ply")
    output_path.unlink()
    assert "1 done, 1 skipped" in run_cli("denoise tiles --fast --mosaic -o clean/ --skip-existing").stderr
    assert output_path.read_bytes() == expected


def test_columns_selects_coordinates(run_cli):
    Path("a.txt").write_text("1 0 0 0\n2 0 0 0\n3 0 5 0\n")
    output = run_cli("downsample a.txt --columns 2,3,4 --spacing 0.5 -o -").stdout
    assert [line.split()[1:] for line in output.splitlines()] == [["0", "0", "0"], ["0", "5", "0"]]


def test_input_format_identifies_piped_kitti_frame(run_cli):
    frame = np.eye(4, dtype=np.float32).tobytes()
    assert run_cli("downsample --input-format bin --spacing 0.5", stdin=frame).stdout_bytes == frame


def test_laz_pipes_through_denoise_and_upsample(run_cli):
    denoised = run_cli("denoise", stdin=write_scan("a.laz", **NOISY_SCAN).read_bytes()).stdout_bytes
    dense = pcclean.read(io.BytesIO(run_cli("upsample --ratio 2", stdin=denoised).stdout_bytes))
    assert (len(dense), dense.header.format) == (6000, "laz")
    assert set(dense.fields["classification"]) == {2, 6}


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--weights missing.safetensors", "missing.safetensors"),
        ("--weights foreign.safetensors", "foreign.safetensors"),
        pytest.param("--device cuda", "CUDA", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")),
    ],
)
def test_batch_fails_once_for_invalid_weights_or_missing_device(run_cli, option, expected_message):
    Path("foreign.safetensors").write_text("something else")
    (line,) = run_cli(f"denoise {option}", write_scan("a.ply"), write_scan("b.ply"), status=1).stderr.splitlines()
    assert expected_message in line
    assert set(read_all_files()) == {"a.ply", "b.ply", "foreign.safetensors"}
