"""Both commands on small tiles, with the bundled weights."""

import io
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info
from tiling.scenes import (
    SMALL_TILES,
    assert_same_cloud,
    is_near_tile_boundary,
    make_noisy_plane,
    make_survey_cloud,
    store_in_chunks,
)
from typer.testing import CliRunner

import pcclean
from pcclean.cli.app import app
from pcclean.cloud import PointCloud
from pcclean.config import DEFAULT_TILING
from pcclean.errors import InputError
from pcclean.geometry.knn import query_knn
from pcclean.inference.upsample.tile import upsample_tile
from pcclean.outcome import TileResult
from pcclean.pipeline.local_runner import open_local_runner
from pcclean.pipeline.runner import ModelSpec

denoise_tiled = partial(pcclean.denoise, tiling=SMALL_TILES)
upsample_tiled = partial(pcclean.upsample, tiling=SMALL_TILES)
TILINGS = pytest.mark.parametrize("tiling", [DEFAULT_TILING, SMALL_TILES], ids=["single tile", "tiled"])
COMMANDS = pytest.mark.parametrize("command", ["denoise", "upsample"])


def round_trip_through_las(cloud):
    pcclean.write(cloud, stream := io.BytesIO(), format="las")
    return pcclean.read(io.BytesIO(stream.getvalue()))


def make_geographic_cloud():
    return np.random.default_rng(0).random((4000, 3)) * (0.02, 0.01, 39) + (-94.68, 31.03, 39)


@pytest.mark.parametrize("model", ["pd-refiner", "ounet"])
def test_denoise_has_no_artifact_at_tile_boundaries(model):
    """So short a boundary is too noisy a sample for a tight limit. benchmarks/scale.py measures a long one."""
    cloud = make_noisy_plane(6000)
    at_boundary, tiled = is_near_tile_boundary(cloud, cloud, 1), denoise_tiled(cloud, model=model)
    differences = np.abs(tiled - pcclean.denoise(cloud, model=model))[:, 2]
    assert np.abs(tiled[at_boundary, 2]).mean() < 0.15 * np.abs(cloud[at_boundary, 2]).mean()
    assert 0 < differences[at_boundary].mean() < 1.4 * differences[~at_boundary].mean()


@TILINGS
def test_denoise_preserves_rows_and_fields_and_reports_outcome(tiling):
    cloud, outcomes, fractions = make_survey_cloud(), [], []
    options = {"classes": [2], "outliers": "flag", "displacement": True, "max_move": 0.4, "tiling": tiling}
    result = pcclean.denoise(cloud, fast=True, on_done=outcomes.append, progress=fractions.append, **options)
    (outcome,), lengths = outcomes, np.linalg.norm(result.positions - cloud.positions, axis=1)
    selected = cloud.valid & (cloud.fields["classification"] == 2)

    assert list(result.fields) == [*cloud.fields, "displacement", "outlier"]
    np.testing.assert_array_equal(result.fields["row"], cloud.fields["row"], strict=True)
    np.testing.assert_array_equal(result.positions[~selected], cloud.positions[~selected])
    assert (result.positions[-500:] == result.positions[100]).all()
    assert np.nanmax(lengths) == pytest.approx(0.4)
    np.testing.assert_allclose([outcome.moved, result.fields["displacement"]], [lengths, lengths], atol=1e-6)
    np.testing.assert_array_equal(result.fields["outlier"], outcome.outliers)
    assert outcome.outliers[20:25][selected[20:25]].all()
    assert outcome.outliers.sum() < 15
    assert [warning.split()[0] for warning in outcome.notes] == ["20", f"{(cloud.valid & ~selected).sum():,}"]
    assert result.tolerance == pytest.approx(np.median(lengths[lengths > 0]), rel=0.3)
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1

    oriented_nz = result.fields["nz"] * np.sign(cloud.fields["nz"])
    assert np.median(oriented_nz[lengths > 0]) > 0.98
    np.testing.assert_allclose(oriented_nz[~(lengths > 0)], 0.8)


@TILINGS
def test_denoise_converts_integer_normals_to_float32(tiling):
    positions = np.vstack([make_noisy_plane(1500), np.full((2500, 3), np.nan)])
    normals = {name: np.full(len(positions), name == "nz", np.int32) for name in ("nx", "ny", "nz")}
    result = pcclean.denoise(PointCloud(positions, normals), fast=True, normals="estimate", tiling=tiling)
    assert {values.dtype.name for values in result.fields.values()} == {"float32"}


@TILINGS
@pytest.mark.parametrize("options", [{"strength": 0}, {"max_move": 0}])
def test_detection_only_searches_every_class_and_displaces_nothing(options, tiling):
    cloud = make_survey_cloud()
    result = pcclean.denoise(cloud, outliers="flag", outlier_score=True, classes=[9], tiling=tiling, **options)
    np.testing.assert_array_equal(result.positions, cloud.positions)
    np.testing.assert_equal({name: result.fields[name] for name in cloud.fields}, cloud.fields)
    assert {22, 23, 24} <= set(np.flatnonzero(result.fields["outlier"])) <= set(range(20, 25))
    np.testing.assert_array_equal(result.fields["outlier_score"] > 0.5, result.fields["outlier"])


def test_detection_only_and_downsample_do_not_import_torch():
    script = (
        "import sys, numpy, pcclean\n"
        "points = numpy.random.default_rng(0).random((500, 3))\n"
        "pcclean.downsample(pcclean.denoise(points, strength=0, outliers='remove'), 0.1)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_outcome_noise_scale_ignores_points_that_no_network_saw():
    positions, outcomes = make_noisy_plane(3000), []
    cloud = PointCloud(positions, {"classification": np.where(positions[:, 0] < 20, 2, 5).astype(np.uint8)})
    pcclean.denoise(cloud, fast=True, on_done=outcomes.append)
    pcclean.denoise(cloud, strength=0, on_done=outcomes.append)
    assert 2 < outcomes[0].noise_scale < 20
    assert outcomes[1].noise_scale is None


def test_denoise_reindexes_faces_after_removing_outliers(tmp_path):
    positions = make_noisy_plane(4000, noise=0.1)
    positions[[5, 3000], 2] = 50, -50
    header = "ply\nformat ascii 1.0\nelement vertex 4000\n" + "".join(f"property double {axis}\n" for axis in "xyz")
    header += "property int row\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
    rows = "".join(f"{x} {y} {z} {row}\n" for row, (x, y, z) in enumerate(positions))
    (tmp_path / "a.ply").write_text(f"{header}{rows}3 4 5 6\n3 0 2500 3999\n")
    pcclean.write(denoise_tiled(pcclean.read(tmp_path / "a.ply"), fast=True, outliers="remove"), tmp_path / "b.ply")
    kept_rows = pcclean.read(tmp_path / "b.ply").fields["row"]
    face = list(map(int, (tmp_path / "b.ply").read_text().splitlines()[-1].split()[1:]))
    assert (np.diff(kept_rows) > 0).all()
    assert not {5, 3000} & set(kept_rows)
    assert kept_rows[face].tolist() == [0, 2500, 3999]


@COMMANDS
def test_output_is_independent_of_source_chunks_and_thread_count(command):
    cloud, process = make_survey_cloud(3500), partial(getattr(pcclean, command), tiling=SMALL_TILES)
    assert_same_cloud(process(store_in_chunks(cloud, 900), jobs=2).materialize(), process(cloud, jobs=1))


@COMMANDS
def test_piped_output_matches_python_output(command):
    cloud = make_survey_cloud(1500)
    pcclean.write(cloud, source := io.BytesIO())
    piped = CliRunner().invoke(app, [command], input=source.getvalue(), catch_exceptions=False)
    actual, expected = pcclean.read(io.BytesIO(piped.stdout_bytes)), getattr(pcclean, command)(cloud)
    np.testing.assert_array_equal(actual.positions, expected.positions)


@TILINGS
def test_minimum_point_count_applies_to_whole_cloud(tiling):
    cloud, outcomes = np.tile(make_noisy_plane(20), (300, 1)), []
    np.testing.assert_array_equal(pcclean.denoise(cloud, on_done=outcomes.append, tiling=tiling), cloud)
    assert len(outcomes[0].notes) == 1
    assert pcclean.denoise(cloud[:0], tiling=tiling).shape == (0, 3)
    for points, unique_count in ((cloud, 20), (cloud * np.nan, 0), (cloud[:0], 0)):
        with pytest.raises(InputError, match=f"32 unique points, got {unique_count}"):
            pcclean.upsample(points, tiling=tiling)


@TILINGS
@COMMANDS
def test_overflowing_coordinates_are_rejected(command, tiling):
    with pytest.raises(InputError, match=r"too large.*got 1e\+200"):
        getattr(pcclean, command)(np.vstack([make_noisy_plane(4000), [0, -1e200, 0]]), tiling=tiling)


@TILINGS
@pytest.mark.parametrize(("command", "options"), [("denoise", {"fast": True}), ("upsample", {"ratio": 1})])
def test_geographic_coordinates_are_processed_in_meters(command, options, tiling):
    meters, outcomes, origin = make_noisy_plane(3100), [], (-94.68, 31.03, 39)
    degrees_per_meter = np.array([1 / 95_470, 1 / 110_870, 1])
    cloud = meters * degrees_per_meter + origin
    output = getattr(pcclean, command)(cloud, on_done=outcomes.append, tiling=tiling, **options)
    output = (output - origin) / degrees_per_meter
    assert np.abs(output[:, 2]).mean() < 0.3 * np.abs(meters[:, 2]).mean()
    assert query_knn(meters, output, 1)[0].max() < 4
    assert np.median(outcomes[0].moved) == pytest.approx(0.2, rel=0.25)
    assert "distances are in metres" in outcomes[0].notes[0]


def test_upsample_rejects_a_ratio_that_gives_no_points():
    with pytest.raises(InputError, match=r"ratio 1e-05 of 500 points gives no points: use at least 0\.002"):
        pcclean.upsample(make_noisy_plane(500), 0.00001)


def test_denoise_accepts_a_tile_that_resembles_geographic_coordinates():
    cloud = np.vstack([make_geographic_cloud(), make_noisy_plane(500) + 1e4])
    assert denoise_tiled(cloud, fast=True).shape == cloud.shape


def test_upsample_leaves_no_holes_at_tile_boundaries():
    cloud, queries = make_noisy_plane(2000, noise=0.1), make_noisy_plane(200_000, noise=0, seed=1) / 10
    is_interior = (np.abs(queries[:, :2] - 22) < 20).all(axis=1)
    queries = queries[is_near_tile_boundary(cloud, queries, 1, tile_size=500) & is_interior]
    statistics = []
    for output in (upsample_tiled(cloud, 16), pcclean.upsample(cloud, 16)):
        distances = query_knn(output, queries, 1)[0]
        statistics.append([distances.mean(), np.quantile(distances, 0.999)])
    # Over twelve such planes, the ratios reach 1.06 and 1.7.
    assert (np.divide(*statistics) < [1.07, 1.75]).all()


@pytest.mark.parametrize(
    ("count", "tiling"), [(7, SMALL_TILES), (3000, SMALL_TILES), (15_001, SMALL_TILES), (3000, DEFAULT_TILING)]
)
def test_upsample_returns_exact_count_and_inherits_fields(count, tiling):
    cloud = make_survey_cloud().take(np.arange(20, 5000))
    cloud.fields["classification"][200:300] = 7
    cloud, outcomes = round_trip_through_las(cloud), []
    output = pcclean.upsample(cloud, points=count, on_done=outcomes.append, tiling=tiling)
    classes, (x, _, z), class_boundary = output.fields["classification"], output.positions.T, 0.8 * 5000**0.5
    assert len(output) == count
    assert np.count_nonzero(classes == 7) == min(100, round(100 * count / len(cloud)))
    is_unambiguous = (classes != 7) & (z < 5) & (np.abs(x - class_boundary) > 3)
    np.testing.assert_array_equal(classes[is_unambiguous] == 2, x[is_unambiguous] < class_boundary)
    assert outcomes[0].outliers[:5].all()
    assert len(outcomes[0].moved) == len(cloud)


@TILINGS
def test_upsample_keeps_a_duplicated_outlier_once(tiling):
    cloud = np.vstack([np.tile([20, 20, 300], (300, 1)), make_noisy_plane(3000)])
    assert np.count_nonzero(pcclean.upsample(cloud, 1.5, tiling=tiling)[:, 2] == 300) == 1


@TILINGS
def test_upsample_reaches_a_spacing_with_oriented_normals_and_no_outliers(tiling):
    positions = make_noisy_plane(3200, noise=0.1)
    positions[:2, 2] = 300, 50
    classes = np.where(np.arange(3200) == 1, 7, 2).astype(np.uint8)
    cloud = round_trip_through_las(PointCloud(positions, {"classification": classes}))
    options = {"normals": "estimate", "viewpoint": (0, 0, -100), "outliers": "remove", "tiling": tiling}
    output = pcclean.upsample(cloud, spacing=0.6, **options)
    assert np.median(query_knn(output.positions, output.positions, 2)[0][:, 1]) == pytest.approx(0.6, rel=0.08)
    assert list(output.fields) == [*cloud.fields, "nx", "ny", "nz"]
    assert output.positions[output.positions[:, 2] > 5, 2].tolist() == pytest.approx([50])
    assert (output.fields["nz"][:-1] < -0.9).all()


@pytest.mark.parametrize(("spacing", "message"), [(1e-4, r"about \d\.\de\+10 points"), (1e-200, "about inf points")])
def test_upsample_rejects_a_spacing_that_gives_too_many_points(spacing, message):
    with pytest.raises(InputError, match=message):
        pcclean.upsample(make_noisy_plane(500, noise=0), spacing=spacing)


def test_upsample_returns_fields_under_their_own_names():
    fields = {"Intensity": np.ones(500, np.uint16), "classification": np.full(500, "roof"), "Class": np.ones(500)}
    output = pcclean.upsample(PointCloud(make_noisy_plane(500), fields), 1, viewpoint=(0, 0, 50))
    np.testing.assert_equal(output.fields, fields)


@pytest.mark.parametrize(("command", "options"), [("downsample", {"points": 50}), ("upsample", {"ratio": 2})])
def test_resampling_keeps_the_spelling_of_text_columns(command, options, tmp_path):
    rows = "".join(f"{x},{y},{z},1.10\n" for x, y, z in make_noisy_plane(200))
    (tmp_path / "a.csv").write_text(f"x,y,z,price\n{rows}")
    output = getattr(pcclean, command)(pcclean.read(tmp_path / "a.csv"), **options)
    pcclean.write(output, tmp_path / "b.csv")
    assert list(output.fields) == ["price"]
    assert {line.split(",")[3] for line in (tmp_path / "b.csv").read_text().splitlines()} == {"price", "1.10"}


def test_upsample_tiles_and_limits_a_large_ratio(monkeypatch):
    counts = []

    def record_count(tile, count, *model, **options):
        counts.append(count)
        return upsample_tile(tile, count, *model, **options)

    monkeypatch.setattr("pcclean.pipeline.upsample.upsample_tile", record_count)
    output = upsample_tiled(make_noisy_plane(100, noise=0), 300)
    assert len(np.unique(output, axis=0)) == sum(counts) == 30_000
    assert max(counts) <= 8000
    with pytest.raises(InputError, match="10,000 for each of 100"):
        upsample_tiled(make_noisy_plane(100), points=1_000_001)


@pytest.mark.parametrize("empty_tiles", [{0}, {1, 2}, {3}])
@pytest.mark.parametrize("kept_count", [0, 1500])
def test_upsample_compensates_for_tiles_without_surface(empty_tiles, kept_count, monkeypatch):
    tile_indices, counts = {}, {}

    def fake_upsample_tile(tile, count, *model, **options):
        index = tile_indices.setdefault(tuple(tile.box.low), len(tile_indices))
        counts[index] = kept_count if index in empty_tiles else count
        columns = {
            "displacement": np.zeros(tile.core_count),
            "is_outlier": np.full(tile.core_count, index in empty_tiles),
        }
        return PointCloud(np.full((counts[index], 3), index)), TileResult(columns, 0.0, "cpu")

    monkeypatch.setattr("pcclean.pipeline.upsample.upsample_tile", fake_upsample_tile)
    result = upsample_tiled(make_noisy_plane(8000), jobs=1)
    assert len(result) == 32_000
    np.testing.assert_array_equal(result[:, 0], np.repeat(list(counts), list(counts.values())))
    empty_tiles = set(counts)
    with pytest.raises(InputError, match="every point is an outlier"):
        upsample_tiled(make_noisy_plane(8000), jobs=1)


def test_local_runner_bounds_tasks_in_flight():
    submitted = []
    tasks = (submitted.append(index) or (lambda network, executor, index=index: index) for index in range(50))
    with open_local_runner(ModelSpec("pd-refiner", None, "cpu"), 2) as runner:
        assert max(len(submitted) - index for index in runner.run_tasks(tasks, 50, lambda fraction: None)) <= 3


def test_local_runner_runs_a_single_task_in_the_calling_thread():
    with open_local_runner(ModelSpec("pd-refiner", None, "cpu"), 2) as runner:
        results = runner.run_tasks([lambda network, executor: threading.get_ident()], 1, lambda fraction: None)
        assert list(results) == [threading.get_ident()]


@TILINGS
def test_failed_tile_restores_threads_and_limits(tiling, monkeypatch):
    def get_thread_state():
        return threading.active_count(), torch.get_num_threads(), [pool["num_threads"] for pool in threadpool_info()]

    def fail_in_patch(cloud, network, executor, *_):
        return list(executor.map(lambda patch: 1 / 0, executor.make_patches(cloud.points, cloud.spacing, cloud.index)))

    expected = get_thread_state()
    monkeypatch.setattr("pcclean.inference.prediction.estimate_surface", fail_in_patch)
    with pytest.raises(ZeroDivisionError):
        pcclean.denoise(make_noisy_plane(12_000), tiling=tiling)
    assert get_thread_state() == expected
