"""Evaluate the default settings on real scans: the error where ground truth exists, and the displacements."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import DENOISE_VARIANTS, Rows, create_parser, get_data_directory, print_table, run_sections

import pcclean
from pcclean import PointCloud
from pcclean.formats.mesh import read_mesh
from pcclean.geometry.knn import KnnIndex, query_nearest
from pcclean.geometry.morton import deduplicate_points
from pcclean.reports.picture import draw_clouds


def iter_error_rows() -> Rows:
    directory = get_data_directory() / "scans" / "with-truth"
    plane = json.loads((directory / "kinect_table_plane.json").read_text())
    bunny = read_mesh(directory / "bunny_truth_mesh.ply")
    distance_functions = {
        "kinect_table.ply": lambda cloud: (
            (cloud.positions[cloud.fields["label"] == 1] - plane["point"]) @ plane["normal"]
        ),
        "bunny_scan000.ply": lambda cloud: bunny.compute_distances(cloud.positions),
    }
    for name, compute_distances in distance_functions.items():
        cloud = pcclean.read(directory / name)
        results = [cloud, *(pcclean.denoise(cloud, **keywords) for keywords in DENOISE_VARIANTS.values())]
        yield [name, *(f"{np.abs(compute_distances(result)).mean() * 1e3:.3f}" for result in results)]


def iter_scans() -> Iterator[tuple[str, PointCloud, np.ndarray]]:
    """Yield the name of each whole real scan, its cloud, and each finite point's distance to its 64th neighbor."""
    for pattern in ("scans/*.[lp]??", "real-outliers/*.[lp]??"):
        for path in sorted(get_data_directory().glob(pattern)):
            cloud = pcclean.read(path)
            points = cloud.positions[cloud.valid]
            index = KnnIndex(deduplicate_points(points)[0])
            radii = [index.query_knn(chunk, 65)[0][:, -1] for chunk in np.array_split(points, 8)]
            yield path.name, cloud, np.concatenate(radii)


def draw_result(name: str, cloud: PointCloud, command: str, result: PointCloud, directory: Path | None) -> None:
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / f"{name}.{command}.png"
        draw_clouds({name: cloud, command: result}, path, rows=("whole", "close_up", "section"), width=620)


def iter_displacement_rows(image_directory: Path | None) -> Rows:
    for name, cloud, radii in iter_scans():
        outcomes: list[pcclean.Outcome] = []
        draw_result(name, cloud, "denoise", pcclean.denoise(cloud, on_done=outcomes.append), image_directory)
        displacements = outcomes[0].moved[cloud.valid]
        fractions = [f"{np.mean(mask):.1%}" for mask in (displacements == 0, outcomes[0].outliers)]
        yield [name, f"{len(cloud):,}", f"{np.max(displacements / radii):.2f}", *fractions]


def iter_upsampling_rows(image_directory: Path | None) -> Rows:
    for name, cloud, radii in iter_scans():
        result = pcclean.upsample(cloud)
        draw_result(name, cloud, "upsample", result, image_directory)
        points, output = cloud.positions[cloud.valid], result.positions[result.valid]
        distances, nearest = query_nearest(points, output)
        ratios = distances / radii[nearest], query_nearest(output, points)[0] / radii
        yield [name, f"{len(output):,}", *("{:.2f} / {:.2f}".format(*np.quantile(r, [0.999, 1])) for r in ratios)]


def benchmark_errors(_: Namespace) -> None:
    header = ["scan", "input", "PD-Refiner", "`--fast`", "OUNet"]
    print_table("Mean distance to the ground truth, mm", header, iter_error_rows())


def benchmark_displacements(options: Namespace) -> None:
    header = ["scan", "points", "maximum displacement / 64-NN radius", "unchanged", "outliers"]
    print_table("Displacements", header, iter_displacement_rows(options.pictures))


def benchmark_upsampling(options: Namespace) -> None:
    """Measure invented geometry, as output far from the input, and lost geometry, as input far from the output."""
    header = ["scan", "output points", "output to input", "input to output"]
    title = "Upsampling 4x: distances over the 64-NN radius, 99.9th percentile / maximum"
    print_table(title, header, iter_upsampling_rows(options.pictures))


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--pictures", type=Path, metavar="DIRECTORY", help="render each scan, denoised and upsampled")
    run_sections(parser, benchmark_errors, benchmark_displacements, benchmark_upsampling)
