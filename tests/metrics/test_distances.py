import subprocess
import sys

import numpy as np
import pytest
import trimesh
from scipy.spatial.distance import cdist

import pcclean
from pcclean.errors import InputError


@pytest.fixture
def cloud_pair():
    rng = np.random.default_rng(0)
    cloud, reference = rng.random((700, 3)) * [3, 2, 1], rng.random((500, 3)) * [2, 2, 1]
    return np.vstack([cloud, cloud[:90]]), np.vstack([reference, reference[:40]])


@pytest.mark.parametrize("shift", [0, [5e5, 5e6, 300]], ids=["local", "utm"])
def test_compare_matches_brute_force(cloud_pair, shift):
    cloud, reference = cloud_pair
    distance_matrix = cdist(cloud, reference)
    forward_distances, backward_distances = distance_matrix.min(axis=1), distance_matrix.min(axis=0)
    threshold = 2 * np.median(np.sort(cdist(reference[:500], reference[:500]))[:, 1])
    precision, recall = np.mean(forward_distances <= threshold), np.mean(backward_distances <= threshold)
    assert pcclean.compare(cloud + shift, reference + shift) == pytest.approx(
        {
            "chamfer": np.mean(forward_distances**2) + np.mean(backward_distances**2),
            "hausdorff": max(forward_distances.max(), backward_distances.max()),
            "f_score": 2 / (1 / precision + 1 / recall),
            "precision": precision,
            "recall": recall,
            "threshold": threshold,
        }
    )


def test_compare_uses_explicit_threshold(cloud_pair):
    assert pcclean.compare(*cloud_pair, threshold=0.1)["precision"] == np.mean(cdist(*cloud_pair).min(axis=1) <= 0.1)
    assert pcclean.compare(*cloud_pair, threshold=1e-9)["f_score"] == 0


def test_compare_mesh_matches_analytic_distances(square_mesh, tmp_path):
    # Both points lie over the first face. The second face is nearest at the diagonal, 10 / sqrt(2) from the first.
    points = [[20, 10, 1], [50, 10, -3]]
    expected = {"p2f": 2, "p2m": (1 + 9) / 2 + (1 + 51) / 2}
    trimesh.Trimesh(square_mesh.vertices, square_mesh.faces).export(tmp_path / "square_mesh.obj")
    assert pcclean.compare(points, mesh=square_mesh) == pytest.approx(expected)
    assert pcclean.compare(points, mesh=str(tmp_path / "square_mesh.obj")) == pytest.approx(expected)


@pytest.mark.parametrize(("normalize", "unit_length"), [("box", 60), ("sphere", 30 * np.sqrt(2))])
def test_compare_normalizes_by_ground_truth_extent(denoise_run, square_mesh, normalize, unit_length):
    unnormalized = pcclean.compare(denoise_run.before, square_mesh.vertices, mesh=square_mesh)
    exponents = {"chamfer": 2, "p2m": 2, "hausdorff": 1, "p2f": 1, "threshold": 1}
    expected = {key: value / unit_length ** exponents.get(key, 0) for key, value in unnormalized.items()}
    assert pcclean.compare(
        denoise_run.before, square_mesh.vertices, mesh=square_mesh, normalize=normalize
    ) == pytest.approx(expected)
    assert pcclean.compare(denoise_run.before, mesh=square_mesh, normalize=normalize)["p2m"] == pytest.approx(
        expected["p2m"]
    )


def test_compare_excludes_non_finite_points(cloud_pair):
    incomplete = [pcclean.PointCloud(np.insert(points, 3, [np.nan, 0, np.inf], axis=0)) for points in cloud_pair]
    assert pcclean.compare(*incomplete) == pcclean.compare(*cloud_pair)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "requires reference, mesh or both"),
        ({"reference": np.empty((0, 3))}, "reference has no points"),
        ({"reference": np.eye(4)}, "shape"),
        ({"reference": np.eye(3), "normalize": "cube"}, "none, sphere, box"),
        ({"reference": np.ones((2, 3)), "normalize": "box"}, "more than one unique point"),
        ({"reference": np.eye(3), "threshold": np.nan}, "threshold must be finite and > 0"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        pcclean.compare(np.eye(3), **arguments)


def test_metrics_and_reports_do_not_import_torch():
    code = "import sys, pcclean.reports.writer, pcclean.reports.picture; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_compare_bunny_scan_is_close_to_its_mesh(sample_data):
    directory = sample_data / "scans" / "with-truth"
    metrics = pcclean.compare(pcclean.read(directory / "bunny_scan000.ply"), mesh=directory / "bunny_truth_mesh.ply")
    assert 0.05e-3 < metrics["p2f"] < 0.15e-3
