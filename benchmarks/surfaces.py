"""Errors on real surfaces beside the classical filters, and the relief that denoising keeps.

python benchmarks/surfaces.py [real] [relief] [frames]
"""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from common import (
    DENOISE_VARIANTS,
    Clouds,
    Rows,
    create_parser,
    get_data_directory,
    print_table,
    run_peer,
    run_sections,
    tune_peer,
)
from scipy.ndimage import binary_closing, binary_erosion
from scipy.signal import fftconvolve

import pcclean
from pcclean.formats.mesh import read_mesh
from pcclean.geometry.knn import query_nearest

TABLE_WINDOW_RADIUS = 0.025
RELIEF_SIGMA = 0.3
"""In spacings. Every feature of the relief is four times as high."""


@dataclass(frozen=True)
class Case:
    name: str
    points: np.ndarray
    compute_error: Callable[[np.ndarray], float]
    """The error of any cloud of the same surface, in millimeters."""


def compute_primitive_error(primitive: dict, points: np.ndarray) -> float:
    if "radius" in primitive:
        return np.abs(np.linalg.norm(points - primitive["centre"], axis=1) - primitive["radius"]).mean()
    return np.abs((points - primitive["origin"]) @ primitive["normal"]).mean()


def load_table_case() -> Case:
    """Return the Kinect scan. Its error is the RMS residual to the table's plane, less the mean within 25 mm."""
    directory = get_data_directory() / "scans/with-truth"
    cloud = pcclean.read(directory / "kinect_table.ply")
    plane = json.loads((directory / "kinect_table_plane.json").read_text())
    frame = np.linalg.svd([plane["normal"]])[2]
    is_table = cloud.fields["label"][cloud.valid] == 1
    scan, cell_size = cloud.positions[cloud.valid], TABLE_WINDOW_RADIUS / 10

    def get_cells(points: np.ndarray) -> tuple[np.ndarray, ...]:
        return tuple((((points - plane["point"]) @ frame[1:].T + 1) / cell_size).astype(int).clip(0, 799).T)

    def sum_windows(cells: tuple[np.ndarray, ...], values: np.ndarray | float) -> np.ndarray:
        grid = np.zeros((800, 800))
        np.add.at(grid, cells, values)
        return fftconvolve(grid, window, "same")

    window = np.hypot(*np.mgrid[-10:11, -10:11]) <= 10
    is_occupied = np.zeros((800, 800), bool)
    is_occupied[get_cells(scan[is_table])] = True
    is_interior = binary_erosion(binary_closing(is_occupied, iterations=2), window)

    def compute_roughness(points: np.ndarray) -> float:
        points = points[is_table[query_nearest(scan, points)[1]]]
        cells, heights = get_cells(points), (points - plane["point"]) @ frame[0]
        means = sum_windows(cells, heights)[cells] / sum_windows(cells, 1.0)[cells]
        return 1000 * np.sqrt(np.square(heights - means)[is_interior[cells]].mean())

    return Case("table", scan, compute_roughness)


def iter_real_cases() -> Iterator[Case]:
    directory = get_data_directory() / "real-surfaces"
    for name, primitive in json.loads((directory / "primitives.json").read_text()).items():
        points = pcclean.read(directory / f"{name}_noisy.ply").positions
        yield Case(name.removeprefix("structured_light_"), points, partial(compute_primitive_error, primitive))
    for name in ("printdata_Nut", "printdata_Snoopy"):
        mesh, points = read_mesh(directory / f"{name}_reference.ply"), pcclean.read(directory / f"{name}_noisy.ply")
        yield Case(name, points.positions, lambda cloud, mesh=mesh: mesh.compute_distances(cloud).mean())
    yield load_table_case()


def compute_relief(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """Return each pattern's heights, from 0 to 1, for coordinates in spacings."""
    return {
        "grooves": 1.0 * (x % 30 > 8),
        "studs": 1.0 * (np.hypot(x % 24 - 12, y % 24 - 12) < 5),
        "wave": 0.5 + 0.5 * np.sin(2 * np.pi * x / 14),
    }


def measure_relief(denoise: Callable[[np.ndarray], np.ndarray], side: int) -> list[float]:
    """Return the kept fraction of each pattern's height on a plate of `side` x `side` points with a band of each."""
    rng = np.random.default_rng(0)
    x, y = (np.mgrid[:side, :side].reshape(2, -1) + rng.uniform(-0.3, 0.3, (2, side**2))).astype(float)
    bands = np.minimum((y * 3 / side).astype(int), 2)
    heights = np.choose(bands, list(compute_relief(x, y).values())) * 4 * RELIEF_SIGMA
    result = denoise(np.column_stack([x, y, heights + rng.normal(0, RELIEF_SIGMA, len(x))]))
    x, y, z = result.T
    fractions = []
    for band, (name, pattern) in enumerate(compute_relief(x, y).items()):
        is_used = np.abs(y * 3 / side - band - 0.5) < 0.4
        if name != "wave":
            # The height of a step is that between its plateaus, so points within two spacings of it are left out.
            shifts = [(2, 0), (-2, 0), (0, 2), (0, -2)]
            is_used &= np.all([compute_relief(x + dx, y + dy)[name] == pattern for dx, dy in shifts], 0)
        fractions.append(np.polyfit(pattern[is_used], z[is_used], 1)[0] / (4 * RELIEF_SIGMA))
    return fractions


def iter_real_rows(cases: list[Case]) -> Rows:
    yield ["input", *(f"{case.compute_error(case.points):.3f}" for case in cases)]
    commands = {name: partial(pcclean.denoise, **options) for name, options in DENOISE_VARIANTS.items()}
    for name, function in (commands | {"upsample": pcclean.upsample}).items():
        yield [f"`{name}`", *(f"{case.compute_error(function(case.points)):.3f}" for case in cases)]
    for count in (27, 90):
        results = run_peer([case.points for case in cases], "Open3D MLS", count)
        errors = [case.compute_error(result) for case, result in zip(cases, results, strict=True)]
        yield [f"Open3D MLS, {count} neighbors", *(f"{error:.3f}" for error in errors)]
    for peer in ("Open3D MLS", "MeshLab APSS"):
        yield [f"{peer}, best setting", *(format_tuned_error(peer, case) for case in cases)]


def format_tuned_error(peer: str, case: Case) -> str:
    if case.name == "table":
        return "-"  # Its roughness falls with every larger setting, so there is no best one.

    def compute_error(clouds: Clouds) -> float:
        return case.compute_error(clouds[0])

    return "{:.3f} ({})".format(*tune_peer(peer, [case.points], compute_error))


def benchmark_real(_: Namespace) -> None:
    cases = list(iter_real_cases())
    print_table("Errors on real surfaces, mm", ["", *(case.name for case in cases)], iter_real_rows(cases))


def benchmark_relief(_: Namespace) -> None:
    rows = (
        [
            f"`{name}`",
            f"{side**2:,}",
            *(f"{kept:.2f}" for kept in measure_relief(partial(pcclean.denoise, **options), side)),
        ]
        for name, options in DENOISE_VARIANTS.items()
        for side in (180, 450)
    )
    print_table("Fraction of the relief's height that is kept", ["", "points", "grooves", "studs", "wave"], rows)


def benchmark_frames(_: Namespace) -> None:
    cloud = pcclean.read(get_data_directory() / "failing/geometry/static_60.ply")
    inputs = cloud.positions[cloud.fields["frame"] == 0], cloud.positions
    functions = {"input": np.asarray} | {
        f"`{name}`": partial(pcclean.denoise, **options) for name, options in DENOISE_VARIANTS.items()
    }
    rows = (
        [name, *(f"{1000 * np.abs(function(points)[:, 2] - 5).mean():.2f}" for points in inputs)]
        for name, function in functions.items()
    )
    print_table("Mean distance to the wall, mm", ["", "one frame", "60 frames"], rows)


if __name__ == "__main__":
    run_sections(create_parser(__doc__), benchmark_real, benchmark_relief, benchmark_frames)
