"""Evaluate normals: that input normals never get worse, and `--normals estimate` against Open3D."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import trimesh
from common import DENOISE_VARIANTS, Rows, create_parser, get_data_directory, print_table, run_sections
from punet import load_shapes, make_noisy_clouds

import pcclean
from pcclean import PointCloud
from pcclean.attributes.normals import get_unit_normals
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.pca import align_normals, estimate_normals

OPEN3D_NEIGHBOR_COUNTS = (10, 20, 30, 50, 80, 120, 200)
ORIENTATION_NEIGHBOR_COUNT = 15
POISSON_DEPTH = 7
SHAPE_STRIDE = 4
"""The slow sections use every fourth shape."""


def make_box(extents: np.ndarray, center: np.ndarray) -> Mesh:
    box = trimesh.creation.box(extents)
    return Mesh(box.vertices + center, box.faces)


def attach_normals(points: np.ndarray, normals: np.ndarray) -> PointCloud:
    return PointCloud(points, dict(zip(("nx", "ny", "nz"), normals.T, strict=True)))


def compute_angles(normals: np.ndarray, other_normals: np.ndarray) -> np.ndarray:
    return np.degrees(np.arccos(np.vecdot(normals, other_normals).clip(-1, 1)))


def make_normal_function(mesh: Mesh) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from points to the outward normals of the nearest faces of `mesh`."""
    samples, normals = mesh.sample_points(400_000, np.random.default_rng(0))
    index = KnnIndex(samples)
    normals *= np.sign(np.vecdot(samples - samples.mean(0), normals).mean())
    return lambda points: normals[index.query_nearest(points)[1]]


def fit_box(cloud: PointCloud) -> Mesh:
    """Return the axis-aligned box whose faces the points of `cloud` sample, found from their exact normals."""
    normals = get_unit_normals(cloud)
    low, high = (
        np.array([np.median(cloud.positions[normals[:, axis] * sign > 0.9, axis]) for axis in range(3)])
        for sign in (-1, 1)
    )
    return make_box(high - low, (low + high) / 2)


def iter_exact_rows() -> Rows:
    for name in ("thin_plate.ply", "cube_exact_normals.xyz"):
        cloud = pcclean.read(get_data_directory() / "failing/geometry" / name)
        errors = [
            compute_angles(get_unit_normals(pcclean.denoise(cloud, **options)), get_unit_normals(cloud))
            for options in DENOISE_VARIANTS.values()
        ]
        dense = pcclean.upsample(cloud)
        errors.append(compute_angles(get_unit_normals(dense), make_normal_function(fit_box(cloud))(dense.positions)))
        yield [name, *(f"{np.mean(angles > 10):.2%}" for angles in errors)]


def iter_update_rows() -> Rows:
    shapes, clouds = load_shapes()[::SHAPE_STRIDE], make_noisy_clouds(10, 1)[::SHAPE_STRIDE]
    functions = [make_normal_function(shape.mesh) for shape in shapes]
    for k in (None, 10, 30):
        errors = []
        for shape, points, get_normals in zip(shapes, clouds, functions, strict=True):
            exact = get_normals(shape.clean_clouds[10])
            normals = align_normals(estimate_normals(points, k), exact) if k else exact
            output = get_unit_normals(pcclean.denoise(attach_normals(points, normals)))
            errors.append([compute_angles(values, exact).mean() for values in (normals, output)])
        yield [f"plane fit to {k} noisy points" if k else "exact", *(f"{error:.1f}" for error in np.mean(errors, 0))]


def benchmark_update(_: Namespace) -> None:
    print_table(
        "Exact input normals that end over 10 degrees off", ["", *DENOISE_VARIANTS, "upsample"], iter_exact_rows()
    )
    print_table(
        "PU-Net, 10k points, 1% noise: mean error in degrees", ["input normals", "before", "after"], iter_update_rows()
    )


def estimate_open3d_normals(points: np.ndarray, k: int, *, orient: bool) -> np.ndarray:
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(k))
    if orient:
        cloud.orient_normals_consistent_tangent_plane(ORIENTATION_NEIGHBOR_COUNT)
    return np.array(cloud.normals)


def compute_unoriented_error(normals: np.ndarray, exact: np.ndarray) -> float:
    return float(compute_angles(align_normals(normals, exact), exact).mean())


def iter_estimate_rows(stride: int) -> Rows:
    functions = [make_normal_function(shape.mesh) for shape in load_shapes()[::stride]]
    for noise_percent in (1, 2, 3):
        clouds = make_noisy_clouds(10, noise_percent)[::stride]
        exact_normals = [get_normals(points) for get_normals, points in zip(functions, clouds, strict=True)]
        pairs = list(zip(clouds, exact_normals, strict=True))
        open3d_error, k = min(
            (
                np.mean(
                    [
                        compute_unoriented_error(estimate_open3d_normals(points, k, orient=False), exact)
                        for points, exact in pairs
                    ]
                ),
                k,
            )
            for k in OPEN3D_NEIGHBOR_COUNTS
        )
        # Open3D's orientation has an arbitrary global sign, so it gets the better one.
        oriented_errors = [
            compute_angles(estimate_open3d_normals(points, k, orient=True), exact).mean() for points, exact in pairs
        ]
        open3d_oriented_error = np.mean([min(error, 180 - error) for error in oriented_errors])
        errors = []
        for points, get_normals in zip(clouds, functions, strict=True):
            output = pcclean.denoise(PointCloud(points), normals="estimate")
            normals, exact = get_unit_normals(output), get_normals(output.positions)
            errors.append([compute_unoriented_error(normals, exact), compute_angles(normals, exact).mean()])
        error, oriented_error = np.mean(errors, 0)
        yield [
            f"{noise_percent}%",
            str(k),
            *(f"{value:.1f}" for value in (open3d_error, error, open3d_oriented_error, oriented_error)),
        ]


def benchmark_estimate(options: Namespace) -> None:
    header = ["noise", "best k", "Open3D", "pcclean", "Open3D, oriented", "pcclean, oriented"]
    print_table("PU-Net, 10k points: mean error in degrees", header, iter_estimate_rows(options.stride))


def compute_poisson_error(mesh: Mesh, points: np.ndarray, normals: np.ndarray) -> float:
    """Return the mean of the two directed mean distances between `mesh` and Open3D's Poisson reconstruction."""
    import open3d

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    cloud.normals = open3d.utility.Vector3dVector(normals)
    result = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, POISSON_DEPTH, n_threads=1)[0]
    reconstruction, rng = Mesh(np.array(result.vertices), np.array(result.triangles)), np.random.default_rng(0)
    pairs = (mesh, reconstruction), (reconstruction, mesh)
    return float(np.mean([target.compute_distances(source.sample_points(3000, rng)[0]) for source, target in pairs]))


def iter_poisson_inputs() -> Iterator[tuple[str, list[Mesh], list[np.ndarray]]]:
    meshes = [shape.mesh for shape in load_shapes()[::SHAPE_STRIDE]]
    yield "PU-Net, 10k points, 1% noise", meshes, make_noisy_clouds(10, 1)[::SHAPE_STRIDE]
    # At 10,000 points, the spacing is 0.02.
    plate, rng = make_box(np.array([1.4, 1.4, 0.02]), np.zeros(3)), np.random.default_rng(0)
    points = plate.sample_points(10_000, rng)[0] + rng.normal(0, 0.003, (10_000, 3))
    yield "plate as thick as the spacing", [plate], [points]


def iter_poisson_rows() -> Rows:
    def compute_open3d_error(meshes: list[Mesh], clouds: list[np.ndarray], k: int) -> float:
        pairs = zip(meshes, clouds, strict=True)
        return float(
            np.mean(
                [
                    compute_poisson_error(mesh, points, estimate_open3d_normals(points, k, orient=True))
                    for mesh, points in pairs
                ]
            )
        )

    for label, meshes, clouds in iter_poisson_inputs():
        outputs = [pcclean.denoise(PointCloud(points), normals="estimate") for points in clouds]
        errors = [
            min(map(partial(compute_open3d_error, meshes, inputs), (10, 30, 80)))
            for inputs in (clouds, [output.positions for output in outputs])
        ]
        pairs = zip(meshes, outputs, strict=True)
        errors.append(
            float(
                np.mean(
                    [compute_poisson_error(mesh, output.positions, get_unit_normals(output)) for mesh, output in pairs]
                )
            )
        )
        yield [label, *(f"{1e3 * error:.2f}" for error in errors)]


def benchmark_poisson(_: Namespace) -> None:
    header = ["", "Open3D's normals", "`denoise`, then Open3D's normals", "`denoise --normals estimate`"]
    print_table("Distance between Poisson reconstruction and true surface, x1e-3", header, iter_poisson_rows())


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--stride", type=int, default=2, help="estimate: use every Nth shape")
    run_sections(parser, benchmark_update, benchmark_estimate, benchmark_poisson)
