"""Evaluate denoising on simulated scans, shrinkage on spheres, and outlier detection against a statistical filter."""

from argparse import Namespace

import numpy as np
from common import DENOISE_VARIANTS, Rows, create_parser, print_table, run_pcclean, run_sections, tune_peer
from punet import compute_p2f, load_shapes, make_noisy_clouds

import pcclean
from pcclean.geometry.knn import query_knn
from pcclean.geometry.mesh import Mesh
from pcclean.training.data.noise import sample_sensor_noise, sample_unit_noise
from pcclean.training.data.sensors import Scanner, sample_object_camera

POINT_COUNT = 10_000
SIGMA = 0.01
SPHERE_SIGMAS = (0.005, 0.01, 0.02, 0.03)


def simulate_scan(mesh: Mesh, sensor: str, seed: int) -> np.ndarray:
    """Return about `POINT_COUNT` noisy points (N, 3) of `mesh`, as `sensor` would measure them."""
    rng = np.random.default_rng(seed)
    if sensor == "random samples, Laplace noise":
        return mesh.sample_points(POINT_COUNT, rng)[0] + sample_unit_noise("laplace", POINT_COUNT, rng) * SIGMA
    scan = Scanner(mesh).scan(sample_object_camera(rng), POINT_COUNT, rng, lines=sensor == "line scanner")
    return scan.points + sample_sensor_noise(scan, SIGMA, SIGMA, rng)


def benchmark_surfaces(_: Namespace) -> None:
    def iter_rows() -> Rows:
        for sensor in ("depth camera", "line scanner", "random samples, Laplace noise"):
            clouds = [simulate_scan(shape.mesh, sensor, seed) for seed, shape in enumerate(load_shapes())]
            error = compute_p2f(run_pcclean(clouds, "denoise"))
            apss_error, filter_scale = tune_peer("MeshLab APSS", clouds, compute_p2f)
            apss_cells = [f"{apss_error:.2f} ({filter_scale})", f"{apss_error / error:.2f}"]
            yield [sensor, f"{compute_p2f(clouds):.2f}", f"{error:.2f}", *apss_cells]

    print_table("P2F x1e-3", ["", "input", "`denoise`", "APSS (best scale)", "APSS / `denoise`"], iter_rows())


def benchmark_spheres(_: Namespace) -> None:
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(POINT_COUNT, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    clouds = [directions + rng.normal(0, sigma, directions.shape) for sigma in SPHERE_SIGMAS]

    def iter_rows() -> Rows:
        for command in DENOISE_VARIANTS:
            radii = np.array([np.linalg.norm(cloud, axis=1).mean() for cloud in run_pcclean(clouds, command)])
            yield [f"`{command}`", *(f"{bias:+.1%}" for bias in (radii - 1) / SPHERE_SIGMAS)]

    print_table("Bias of a unit sphere's radius, relative to sigma", ["sigma", *map(str, SPHERE_SIGMAS)], iter_rows())


def benchmark_outliers(_: Namespace) -> None:
    rng, clouds, far_masks, z_scores = np.random.default_rng(0), [], [], []
    for surface_points, shape in zip(make_noisy_clouds(10, 100 * SIGMA), load_shapes(), strict=True):
        outliers = rng.uniform(surface_points.min(0) - 0.1, surface_points.max(0) + 0.1, (POINT_COUNT // 20, 3))
        far_masks.append(shape.mesh.compute_distances(outliers) > 8 * SIGMA)
        points = np.vstack([surface_points, outliers])
        clouds.append(pcclean.PointCloud(points))
        knn_distances = query_knn(points, points, 9)[0][:, 1:].mean(1)
        z_scores.append((knn_distances - knn_distances.mean()) / knn_distances.std())

    def format_row(label: str, is_flagged: np.ndarray) -> list[str]:
        recall = is_flagged[:, POINT_COUNT:][np.array(far_masks)].mean()
        return [label, f"{recall:.1%}", f"{is_flagged[:, :POINT_COUNT].mean():.2%}"]

    def iter_rows() -> Rows:
        for command in ("denoise", "denoise --fast"):
            results = [pcclean.denoise(cloud, outliers="flag", **DENOISE_VARIANTS[command]) for cloud in clouds]
            yield format_row(f"`{command}`", np.array([result.fields["outlier"] > 0 for result in results]))
        # The filter's threshold is tuned on the test clouds themselves, to flag 0.2% of the surface points.
        threshold = np.quantile(np.array(z_scores)[:, :POINT_COUNT], 0.998)
        yield format_row("statistical filter, tuned", np.array(z_scores) > threshold)

    print_table("5% outliers", ["", "far outliers detected", "surface points flagged"], iter_rows())


if __name__ == "__main__":
    run_sections(create_parser(__doc__), benchmark_surfaces, benchmark_spheres, benchmark_outliers)
