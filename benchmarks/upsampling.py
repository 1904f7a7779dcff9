"""Evaluate `pcclean upsample` on the PU-Net and PU-GAN test sets, against local fits and papers, and on real scans."""

from argparse import Namespace
from collections.abc import Iterator

import numpy as np
from common import Clouds, Rows, create_parser, get_data_directory, print_table, run_pcclean, run_sections
from punet import compute_p2f, load_shapes, make_noisy_clouds
from scipy.interpolate import LinearNDInterpolator

import pcclean
from pcclean.formats.mesh import read_mesh
from pcclean.geometry.knn import query_knn
from pcclean.geometry.mesh import Mesh
from pcclean.geometry.sampling import select_poisson_disk
from pcclean.geometry.spacing import compute_spacing_and_evenness

FOREST_PATHS = ("failing/geometry/forest_ground.laz", "scans/airborne_conifers.laz", "real-outliers/zurich.laz")
FIT_NEIGHBOR_COUNT = 12
GOLDEN_ANGLE = 2.39996
# Tables 1 and 2 of the OUNet paper, as CD x1e-5 / P2F x1e-3. The keys are (thousands of points, noise percent).
PUBLISHED_UPSAMPLING = "0.80 / 0.43"
PUBLISHED_DENOISING = {
    (10, 1): "7.59 / 1.52",
    (10, 2): "9.62 / 2.49",
    (10, 2.5): "10.30 / 2.95",
    (50, 1): "1.78 / 0.94",
    (50, 2): "2.61 / 1.51",
    (50, 2.5): "3.13 / 1.95",
}


def compute_quadric_basis(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return np.stack([u, v, u * u, u * v, v * v], -1)


def upsample_with_local_fits(points: np.ndarray, ratio: int) -> np.ndarray:
    """Return `ratio` points per input point, in a Vogel spiral on a least-squares quadric (the baseline)."""
    distances, neighbor_indices = query_knn(points, points, FIT_NEIGHBOR_COUNT)
    spacing = distances[:, -1:, None] * np.sqrt(np.pi / FIT_NEIGHBOR_COUNT)
    offsets = (points[neighbor_indices] - points[:, None]) / spacing
    weighted_offsets = offsets * np.exp(-np.square(offsets).sum(2, keepdims=True) / 2)
    frames = np.linalg.eigh(weighted_offsets.mT @ weighted_offsets)[1]
    height, u, v = (offsets @ frames).transpose(2, 0, 1)
    basis = compute_quadric_basis(u, v)
    weighted_basis = (basis * np.exp(-(u * u + v * v) - 4 * height * height)[..., None]).mT
    coefficients = np.linalg.solve(weighted_basis @ basis + 1e-3 * np.eye(5), weighted_basis @ height[..., None])
    spiral = 0.56 * np.sqrt((np.arange(ratio) + 0.5) / ratio) * np.exp(1j * GOLDEN_ANGLE * np.arange(ratio))
    spiral_heights = (compute_quadric_basis(spiral.real, spiral.imag) @ coefficients)[..., 0]
    local_points = np.stack(np.broadcast_arrays(spiral_heights, spiral.real, spiral.imag), 2)
    return (points[:, None] + local_points @ frames.mT * spacing).reshape(-1, 3)


def iter_method_outputs(clouds: Clouds, ratio: int) -> Iterator[tuple[str, Clouds]]:
    """Yield the label and the outputs of pcclean and of the baseline."""
    yield "`upsample`", run_pcclean(clouds, f"upsample --ratio {ratio}")
    yield "local fits", [upsample_with_local_fits(cloud, ratio) for cloud in clouds]


def benchmark_punet(_: Namespace) -> None:
    meshes, rng = [shape.mesh for shape in load_shapes()], np.random.default_rng(0)
    query_samples = [mesh.sample_points(200_000, rng)[0] for mesh in meshes]
    input_spacings = np.sqrt([mesh.area / 5000 for mesh in meshes])
    inputs = {
        "Poisson-disk input": [shape.clean_clouds[5] for shape in load_shapes()],
        "random input": [mesh.sample_points(5000, rng)[0] for mesh in meshes],
    }

    def evaluate_clouds(label: str, clouds: Clouds) -> list[str]:
        distances = np.array([query_knn(*pair, 1)[0][:, 0] for pair in zip(clouds, query_samples, strict=True)])
        hole_radii = distances.max(1) / input_spacings
        point_counts = " or ".join(f"{count:,}" for count in {len(cloud) for cloud in clouds})
        coverage = np.square(distances).mean() * 1e5
        holes = f"{np.median(hole_radii):.2f} / {hole_radii.max():.2f}"
        return [label, point_counts, f"{compute_p2f(clouds):.3f}", f"{coverage:.2f}", holes]

    def iter_rows() -> Rows:
        for label, clouds in inputs.items():
            yield evaluate_clouds(label, clouds)
            yield from (evaluate_clouds(*output) for output in iter_method_outputs(clouds, 16))

    header = ["", "points", "P2F x1e-3", "coverage x1e-5", "largest hole, median / worst shape"]
    print_table("Upsampling 5k points", header, iter_rows())
    errors = [compute_p2f(run_pcclean(make_noisy_clouds(10, 1), command)) for command in ("upsample", "denoise")]
    print("\n10k points with 1% noise, P2F x1e-3: upsampled 4x {:.2f}, denoised {:.2f}".format(*errors))


def normalize_to_unit_sphere(points: np.ndarray) -> np.ndarray:
    centered = points - points.mean(0)
    return centered / np.linalg.norm(centered, axis=1).max()


def benchmark_pugan(_: Namespace) -> None:
    directory = get_data_directory() / "pugan"
    paths = sorted(directory.glob("input_2048/*.xyz"))

    def evaluate_clouds(label: str, clouds: Clouds) -> list[str]:
        chamfers, hausdorffs, p2fs = [], [], []
        for path, cloud in zip(paths, clouds, strict=True):
            if (mesh_path := directory / f"{path.stem}.off").exists():
                p2fs.append(read_mesh(mesh_path).compute_distances(cloud).mean())
            output = normalize_to_unit_sphere(cloud)
            reference = normalize_to_unit_sphere(pcclean.read(directory / "gt_8192" / path.name).positions)
            squared_distances = np.square([query_knn(output, reference, 1)[0], query_knn(reference, output, 1)[0]])
            chamfers.append(squared_distances.mean(1).sum())
            hausdorffs.append(squared_distances.max(1).sum())
        return [label, *(f"{np.mean(values) * 1e3:.3f}" for values in (chamfers, hausdorffs, p2fs))]

    outputs = iter_method_outputs([pcclean.read(path).positions for path in paths], 4)
    rows = (evaluate_clouds(*output) for output in outputs)
    print_table("PU-GAN, 2,048 to 8,192 points, x1e-3", ["", "CD", "HD", "P2F"], rows)


def format_paper_metrics(clouds: Clouds, meshes: list[Mesh], references: Clouds) -> str:
    """Format CD and P2F as the OUNet paper's code computes them: in a unit box, counting reference-to-output twice."""
    metrics = []
    for cloud, mesh, reference in zip(clouds, meshes, references, strict=True):
        box_size = np.ptp(mesh.vertices, axis=0).max()
        distances = query_knn(cloud, reference, 1)[0] / box_size
        metrics.append([2e5 * np.square(distances).mean(), 1e3 * mesh.compute_distances(cloud).mean() / box_size])
    return "{:.2f} / {:.2f}".format(*np.mean(metrics, 0))


def iter_paper_rows() -> Rows:
    rng = np.random.default_rng(0)
    meshes = [read_mesh(path) for path in sorted(get_data_directory().glob("pugan/*.off"))]
    inputs = []
    for mesh in meshes:
        candidates = mesh.sample_points(70_000, rng)[0]
        inputs.append(candidates[select_poisson_disk(candidates, 0.795 * np.sqrt(mesh.area / 5000), 5000)])
    outputs = run_pcclean(inputs, "upsample --points 80000")
    references = [mesh.sample_points(80_000, rng)[0] for mesh in meshes]
    yield ["PU-GAN, 16x", format_paper_metrics(outputs, meshes, references), PUBLISHED_UPSAMPLING]

    meshes = [shape.mesh for shape in load_shapes()]
    for (thousands, noise_percent), published in PUBLISHED_DENOISING.items():
        outputs = run_pcclean(make_noisy_clouds(thousands, noise_percent), "denoise --model ounet")
        references = [shape.clean_clouds[thousands] for shape in load_shapes()]
        yield [f"denoising {thousands}k {noise_percent}%", format_paper_metrics(outputs, meshes, references), published]


def benchmark_paper(_: Namespace) -> None:
    print_table("CD x1e-5 / P2F x1e-3", ["", "pcclean", "*as published*"], iter_paper_rows())


def iter_terrain_rows() -> Rows:
    for name in FOREST_PATHS:
        cloud = pcclean.read(get_data_directory() / name)
        origin, ground = cloud.positions[0], cloud.positions[cloud.fields["classification"] == 2]
        terrain = LinearNDInterpolator((ground - origin)[:, :2], ground[:, 2])
        output = pcclean.upsample(cloud)
        new_ground = output.positions[output.fields["classification"] == 2]
        lifts = new_ground[:, 2] - terrain((new_ground - origin)[:, :2])
        # Without classes, the terrain is the output point nearest to each ground point.
        bare = pcclean.upsample(cloud.positions)
        bare_lifts = bare[query_knn(bare, ground, 1)[1][:, 0], 2] - ground[:, 2]
        canopy = cloud.positions[cloud.positions[:, 2] - terrain((cloud.positions - origin)[:, :2]) > 2]
        yield [
            name.split("/")[-1],
            *(f"{100 * np.nanmean(z):.1f} / {100 * np.nanquantile(np.abs(z), 0.99):.0f}" for z in (lifts, bare_lifts)),
            f"{np.mean(query_knn(bare, canopy, 1)[0] > 0.25):.1%}",
        ]


def benchmark_scans(_: Namespace) -> None:
    header = ["", "class 2 above the input's TIN", "bare XYZ: ground", "bare XYZ: canopy with no point within 25 cm"]
    print_table("Forests at 4x, mean / 99th percentile in cm", header, iter_terrain_rows())
    outline = pcclean.read(get_data_directory() / "failing/geometry/room_profile_2d.xyz").positions
    frame = pcclean.read(get_data_directory() / "scans/rotating_kitti_000001.ply").positions
    cases = ("room outline", outline, 0.05), ("KITTI beyond 14 m", frame[np.hypot(*frame[:, :2].T) > 14], 2)
    rows = (
        [label, limit, np.count_nonzero(query_knn(points, pcclean.upsample(points), 1)[0] > limit)]
        for label, points, limit in cases
    )
    print_table("Output points far from any input point", ["", "distance in m", "points"], rows)


def benchmark_spacing(_: Namespace) -> None:
    """Request half of each input's spacing with `--spacing`."""
    clouds = {
        "PU-Net shape, 5k": load_shapes()[0].clean_clouds[5],
        "the same, 10k with 1% noise": make_noisy_clouds(10, 1)[0],
    }
    for name in ("airborne_buildings.ply", "realsense_desk.ply", "with-truth/bunny_scan000.ply"):
        clouds[name] = pcclean.read(get_data_directory() / "scans" / name).positions

    def iter_rows() -> Rows:
        for name, points in clouds.items():
            requested = compute_spacing_and_evenness(points)[0] / 2
            actual, evenness = compute_spacing_and_evenness(pcclean.upsample(points, spacing=requested))
            yield [name, f"{actual / requested:.3f}", f"{evenness:.2f}"]

    print_table("`upsample --spacing`", ["", "actual / requested spacing", "evenness"], iter_rows())


if __name__ == "__main__":
    sections = benchmark_punet, benchmark_pugan, benchmark_paper, benchmark_scans, benchmark_spacing
    run_sections(create_parser(__doc__), *sections)
