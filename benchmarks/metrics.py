"""Measure the speed of the metrics and the accuracy of the noise estimate, for docs/metrics.md."""

import time
from argparse import Namespace
from collections.abc import Callable

import numpy as np
import trimesh
from common import Rows, create_parser, measure_seconds, print_table, run_sections
from punet import load_shapes

import pcclean
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.noise import estimate_noise
from pcclean.metrics.statistics import describe_cloud

MILLION = 1_000_000
SOLID_POINT_COUNT = 20_000
NOISE_SPACINGS = (0.25, 0.5, 1, 2)


def convert_mesh(solid: trimesh.Trimesh) -> Mesh:
    return Mesh(solid.vertices, solid.faces)


def benchmark_speed(_: Namespace) -> None:
    rng, torus = np.random.default_rng(0), convert_mesh(trimesh.creation.torus(1, 0.4, 320, 160))
    reference = torus.sample_points(MILLION, rng)[0]
    cloud = torus.sample_points(MILLION, rng)[0] + rng.normal(0, np.sqrt(torus.area / MILLION), (MILLION, 3))
    actions: dict[str, Callable[[], object]] = {
        "Compare two clouds of a million points": lambda: pcclean.compare(cloud, reference),
        f"Compare a million points with {len(torus.faces):,} faces": lambda: pcclean.compare(cloud, mesh=torus),
        "Describe a million points, noise included": lambda: describe_cloud(cloud),
    }

    def iter_rows() -> Rows:
        for label, action in actions.items():
            cpu_start = time.process_time()
            yield [label, f"{measure_seconds(action):.1f}", f"{time.process_time() - cpu_start:.1f}"]

    print_table("Speed", ["task", "seconds", "CPU seconds"], iter_rows())


def print_noise_estimates(label: str, clouds: list[np.ndarray], rng: np.random.Generator) -> None:
    """Print the ratio of estimated to true noise for the noise-free `clouds`, which have a point spacing of 1."""

    def iter_rows() -> Rows:
        for sigma in NOISE_SPACINGS:
            ratios = np.array([estimate_noise(points / sigma + rng.normal(size=points.shape)) for points in clouds])
            quantiles = ", ".join(f"{ratio:.2f}" for ratio in np.quantile(ratios, [0, 0.5, 1]))
            yield [str(sigma), quantiles, f"{np.sum(np.abs(ratios - 1) <= 0.2)} of {len(ratios)}"]

    print_table(label, ["noise in spacings", "estimated / true: minimum, median, maximum", "within 20%"], iter_rows())
    estimates = np.array([estimate_noise(points) for points in clouds])
    print(f"\nWithout noise, in spacings: median {np.median(estimates):.3f}, maximum {estimates.max():.3f}")


def benchmark_noise_solids(_: Namespace) -> None:
    rng = np.random.default_rng(0)
    solids = (
        trimesh.creation.icosphere(5),
        trimesh.creation.box((1, 2, 1.5)),
        trimesh.creation.torus(1, 0.4, 160, 80),
        trimesh.creation.cylinder(0.5, 2, sections=200),
    )
    meshes = map(convert_mesh, solids)
    clouds = [mesh.sample_points(SOLID_POINT_COUNT, rng)[0] / np.sqrt(mesh.area / SOLID_POINT_COUNT) for mesh in meshes]
    print_noise_estimates("Solids", clouds, rng)


def benchmark_noise_punet(_: Namespace) -> None:
    rng = np.random.default_rng(0)
    for thousands in (50, 10):
        clouds = [shape.clean_clouds[thousands] for shape in load_shapes()]
        scaled_clouds = [points / describe_cloud(points)["spacing"] for points in clouds]
        print_noise_estimates(f"PU-Net {thousands}k", scaled_clouds, rng)


if __name__ == "__main__":
    run_sections(create_parser(__doc__), benchmark_speed, benchmark_noise_solids, benchmark_noise_punet)
