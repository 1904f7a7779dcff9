"""Measure how a scan that is cut into four files differs from the uncut scan, with and without a mosaic.

The figure is the mean distance between the two results near the cuts, divided by that elsewhere. The same ratio for
the displacements of the uncut scan shows how much of it is due to what the cuts happen to cross.
"""

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from common import DENOISE_VARIANTS, Rows, create_parser, get_data_directory, print_table, run_sections

import pcclean
from pcclean.geometry.morton import deduplicate_points
from pcclean.geometry.spacing import estimate_local_spacing

SCANS = ["airborne_autzen.laz", "airborne_buildings.ply", "mobile_rue_madame.ply", "with-truth/kinect_table.ply"]
EDGE_WIDTH = 2.0
"""In local spacings."""


def measure_edge_ratios(cloud: pcclean.PointCloud, options: dict[str, object]) -> list[float]:
    """Return the ratio for four separate files, for their mosaic, and for the displacements of the uncut scan."""
    offsets = cloud.positions[:, :2] - np.median(cloud.positions[:, :2], axis=0)
    unique_points, inverse_indices = deduplicate_points(cloud.positions)
    at_edge = np.abs(offsets).min(axis=1) < EDGE_WIDTH * estimate_local_spacing(unique_points)[inverse_indices]
    expected, differences = pcclean.denoise(cloud, **options).positions, np.zeros((2, len(cloud)))
    with tempfile.TemporaryDirectory() as directory:
        quadrants = (offsets > 0) @ (1, 2)
        masks = {Path(directory, f"{index}.{cloud.header.format}"): quadrants == index for index in range(4)}
        for path, mask in masks.items():
            pcclean.write(cloud.take(mask), path)
        with pcclean.Mosaic(masks) as mosaic:
            for path, mask in masks.items():
                for row, neighbors in zip(differences, (None, mosaic.get_neighbors(path)), strict=True):
                    output = pcclean.denoise(pcclean.read(path), neighbors=neighbors, **options)
                    row[mask] = np.linalg.norm(output.positions - expected[mask], axis=1)
    displacements = np.linalg.norm(expected - cloud.positions, axis=1)
    return [row[at_edge].mean() / row[~at_edge].mean() for row in (*differences, displacements)]


def benchmark_edges(options: Namespace) -> None:
    directory = get_data_directory() / "scans"

    def iter_rows() -> Rows:
        for name in SCANS:
            cloud = pcclean.read(directory / name)
            ratios = measure_edge_ratios(cloud.take(cloud.valid), DENOISE_VARIANTS[options.command])
            yield [Path(name).stem, f"{len(cloud):,}", *(f"{ratio:.2f}" for ratio in ratios)]

    title = f"`{options.command}`: difference from the uncut scan at the cuts, relative to elsewhere"
    print_table(title, ["scan", "points", "separate files", "`--mosaic`", "displacement"], iter_rows())


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--command", choices=list(DENOISE_VARIANTS), default="denoise")
    run_sections(parser, benchmark_edges)
