from pathlib import Path

import numpy as np
import pytest

from pcclean.cloud import Header, PointCloud
from pcclean.errors import InputError
from pcclean.metrics.statistics import describe_cloud
from pcclean.reports.table import flatten_metrics


def test_describe_cloud_uses_unique_finite_points(denoise_run):
    positions = np.vstack([denoise_run.clean * 2, denoise_run.clean[:2500] * 2, np.full((3, 3), np.nan)])
    cloud = PointCloud(positions, {"intensity": np.zeros(len(positions))}, Header(format="las", crs="EPSG:32633"))
    assert describe_cloud(cloud) == {
        "points": 6103,
        "invalid": 3,
        "duplicates": 2500,
        "bounds": {"min": [1, 1, 0], "max": [119, 119, 0]},
        "fields": ["intensity"],
        "crs": "EPSG:32633",
        "unit": None,
        "warnings": [],
        "spacing": 2,
        "evenness": 1,
        "noise": pytest.approx(0, abs=1e-9),
    }


def test_describe_cloud_matches_poisson_process_statistics(square_mesh):
    metrics = describe_cloud(square_mesh.sample_points(14_400, np.random.default_rng(0))[0])
    assert metrics["evenness"] == pytest.approx(np.sqrt(np.log(0.75) / np.log(0.25)), abs=0.02)
    assert metrics["spacing"] == pytest.approx(0.5 * np.sqrt(np.log(2) / np.pi), rel=0.03)


def test_summarize_run_evaluates_before_and_after(denoise_run):
    metrics, displacements = denoise_run.metrics, denoise_run.outcome.moved
    assert metrics["before"]["noise"] == pytest.approx(0.3, rel=0.1)
    assert metrics["after"]["noise"] == pytest.approx(0.03, rel=0.1)
    assert metrics["after"]["p2f"] == pytest.approx(metrics["before"]["p2f"] / 10)
    assert metrics["after"]["chamfer"] < metrics["before"]["chamfer"] / 50
    assert list(metrics["displacement"].values()) == pytest.approx(np.percentile(displacements, [50, 95, 100]))
    assert [metrics[key] for key in ("outliers", "seconds", "device", "notes")] == [7, 1.5, "cpu", ["a warning"]]


def test_summarize_run_keys_are_documented(denoise_run):
    manual = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")
    keys = {key.removeprefix("before.").removeprefix("after.") for key, _ in flatten_metrics(denoise_run.metrics)}
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_describe_cloud_measures_geographic_cloud_in_meters(denoise_run):
    positions = denoise_run.clean / (111_319.5, 110_574.3, 1) + (10, 0, 0)
    metrics = describe_cloud(positions, "geographic")
    assert (metrics["spacing"], metrics["unit"]) == (pytest.approx(1, rel=1e-3), "metre")
    assert metrics["bounds"]["max"] == positions.max(axis=0).tolist()


def test_describe_cloud_warns_about_ambiguous_coordinates(denoise_run):
    cloud = PointCloud(denoise_run.before, header=Header(format="las", geographic_evidence="the CRS is geographic"))
    (warning,) = describe_cloud(cloud)["warnings"]
    assert "--coordinates" in warning


def test_describe_cloud_rejects_no_data_coordinate(denoise_run):
    with pytest.raises(InputError, match="a coordinate is too large"):
        describe_cloud(np.vstack([denoise_run.before, [1, 1, -1.797e308]]))
