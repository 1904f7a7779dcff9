"""Check that `denoise` with default settings damages no real scan. docs/safety.md explains the figures."""

from argparse import Namespace
from functools import cache
from itertools import product

import numpy as np
from common import DENOISE_VARIANTS, Rows, create_parser, get_data_directory, print_table, run_sections
from scipy.interpolate import LinearNDInterpolator

import pcclean
from pcclean import PointCloud
from pcclean.geometry.knn import query_knn
from pcclean.geometry.pca import compute_principal_axes

_GROUND, _BUILDING = 2, 6
_VEGETATION = 3, 4, 5
_METERS_PER_FOOT = 0.3048
_TERRAIN_SCANS = {
    "failing/geometry/forest_ground.laz": 1.0,
    "scans/airborne_conifers.laz": 1.0,
    "scans/airborne_autzen.laz": _METERS_PER_FOOT,
    "scans/airborne_farmland_700k.laz": 1.0,
    "real-outliers/zurich.laz": 1.0,
}
"""Every scan with classified ground, and its unit in meters."""
_PLANE_NEIGHBOR_COUNT, _PLANE_SAMPLE_COUNT = 24, 4000
_MAX_FLAT_RESIDUAL = 0.06
"""In meters. A road or a roof is where the input's planes fit at least this well."""


@cache
def load_geometry_case(name: str) -> PointCloud:
    return pcclean.read(get_data_directory() / "failing/geometry" / name)


def find_tall_vegetation(positions: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the mask of points over 2 m above the ground: of vegetation classes if there are any, else all."""
    plan, is_ground = positions[:, :2] - positions[0, :2], classes == _GROUND
    heights = positions[:, 2] - LinearNDInterpolator(plan[is_ground], positions[is_ground, 2])(plan)
    is_vegetation = np.isin(classes, _VEGETATION)
    return (heights > 2) & (is_vegetation if is_vegetation.any() else ~is_ground)


def format_flatness(before: np.ndarray, after: np.ndarray) -> str:
    """Return the median RMS residual of local planes, in mm, before and after, where the input is nearly flat."""
    if len(before) < _PLANE_NEIGHBOR_COUNT:
        return ""
    indices = query_knn(before, before[:: len(before) // _PLANE_SAMPLE_COUNT + 1], _PLANE_NEIGHBOR_COUNT)[1]
    residuals = np.sqrt([compute_principal_axes(points[indices])[0][:, 0] for points in (before, after)])
    residuals = residuals[:, residuals[0] < _MAX_FLAT_RESIDUAL]
    return "{:.1f} to {:.1f}".format(*np.median(1000 * residuals, axis=1)) if residuals.shape[1] > 20 else ""


def iter_terrain_rows(options: Namespace) -> Rows:
    for path, unit in _TERRAIN_SCANS.items():
        cloud = pcclean.read(get_data_directory() / path)
        before, classes = cloud.positions * unit, cloud.fields["classification"]
        is_tall = find_tall_vegetation(before, classes)
        for command, has_fields in product(options.commands or DENOISE_VARIANTS, (True, False)):
            source = cloud if has_fields else PointCloud(cloud.positions)
            after = pcclean.denoise(source, **DENOISE_VARIANTS[command]).positions * unit
            shifts = 100 * (after - before)[classes == _GROUND, 2]
            yield [
                path.split("/")[-1],
                f"`{command}`",
                "all" if has_fields else "none",
                f"{shifts.mean():+.2f}",
                f"{np.abs(shifts).mean():.2f}",
                f"{np.quantile(np.abs(shifts), 0.99):.1f}",
                f"{(np.linalg.norm(after - before, axis=1)[is_tall] > 0.25).mean():.2%}",
                *(format_flatness(before[classes == label], after[classes == label]) for label in (_GROUND, _BUILDING)),
            ]


def benchmark_terrain(options: Namespace) -> None:
    """Measure how far ground and canopy move, and whether roads and roofs get flatter."""
    shift_columns = ["mean rise, cm", "mean shift, cm", "99th percentile, cm"]
    header = ["scan", "command", "fields", *shift_columns, "canopy moved over 25 cm", "flat ground, mm", "roofs, mm"]
    print_table("Scans with classified ground", header, iter_terrain_rows(options))


def measure_cases(variant: dict[str, object]) -> dict[str, str]:
    """Return a figure for each special case, for the keyword arguments `variant` of `pcclean.denoise`."""
    names = "farm_noise.laz", "thin_sheets.ply", "static_60.ply", "cube_exact_normals.xyz"
    farm, sheets, _, cube = clouds = list(map(load_geometry_case, names))
    farm_output, sheet_output, frame_output, cube_output = (pcclean.denoise(c, **variant).positions for c in clouds)
    is_added = farm.fields["user_data"] > 0
    figures = {
        "`farm_noise.laz`: added birds, haze and low points moved over 25 cm": (
            f"{(np.linalg.norm(farm_output - farm.positions, axis=1)[is_added] > 0.25).sum()} of {is_added.sum():,}"
        ),
        "`static_60.ply`: mean distance to the wall, mm": f"{1000 * np.abs(frame_output[:, 2] - 5).mean():.2f}",
        "`cube_exact_normals.xyz`: points moved": str((cube_output != cube.positions).any(1).sum()),
    }
    for thickness in np.unique(sheets.fields["thickness"]):
        is_sheet, is_top = sheets.fields["thickness"] == thickness, sheets.fields["nz"] > 0
        gap = np.median(sheet_output[is_sheet & is_top, 2]) - np.median(sheet_output[is_sheet & ~is_top, 2])
        figures[f"`thin_sheets.ply`: gap of the {thickness:.2g} mm sheet, mm"] = f"{gap:.3f}"
    tiny = pcclean.denoise(load_geometry_case("tiny_040.xyz"), outliers="remove", **variant)
    return figures | {"`tiny_040.xyz`: points kept by `--outliers remove`": str(len(tiny))}


def benchmark_cases(options: Namespace) -> None:
    """Measure haze, accumulated frames, thin parts, and noise-free and tiny clouds."""
    commands = options.commands or list(DENOISE_VARIANTS)
    columns = [measure_cases(DENOISE_VARIANTS[command]) for command in commands]
    rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    print_table("Special cases", ["case", *(f"`{command}`" for command in commands)], rows)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("--command", dest="commands", action="append", choices=DENOISE_VARIANTS, help="default: all")
    run_sections(parser, benchmark_terrain, benchmark_cases)
