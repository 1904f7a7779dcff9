"""The data for change.js: maps of a run's change from above, and vertical cross-sections through the largest."""

from typing import Any

import numpy as np

from pcclean.attributes.frame import GeographicFrame
from pcclean.metrics.change import NO_CLASS, Change, PointPairs, concatenate_pairs, get_classes, summarize_lengths
from pcclean.metrics.chunked_index import ChunkedIndex, gather_rows, select_top_k
from pcclean.metrics.labels import format_class
from pcclean.metrics.quality import find_class_shifts
from pcclean.reports.encoding import encode_array
from pcclean.reports.grid import Grid, find_most_changed_area
from pcclean.reports.preview import Scene

_MAX_MAP_CLASSES = 6
_EMPTY_CELL = -128
_MAX_SECTION_POINTS = 1200
_SECTION_LENGTH_TO_THICKNESS = 40


def build_change_views(scene: Scene, spacing: float) -> dict[str, Any] | None:
    """Return the maps and sections of `scene`, whose input has `spacing`, or None if it has no paired points."""
    change = scene.change
    if change is None or scene.after is None or not len(change.sample):
        return None
    grid, pairs = Grid(change.sample.positions), concatenate_pairs([change.sample, change.extremes])
    groups: list[dict[str, Any]] = [
        {"class": None, "label": "All points", "maps": _build_maps(grid, change.sample, pairs)}
    ]
    shifted_classes = list(find_class_shifts(change, spacing))
    for point_class in _select_map_classes(change, shifted_classes):
        class_pairs = (group[group.classes == point_class] for group in (change.sample, pairs))
        groups.append(
            {"class": point_class, "label": format_class(point_class), "maps": _build_maps(grid, *class_pairs)}
        )

    centers = {
        "Largest change of an area": find_most_changed_area(change.sample),
        "Largest single displacement": change.extremes.positions[change.extremes.lengths.argmax()],
    }
    if scene.double_wall:
        centers = {"Double wall": scene.double_wall.position} | centers
    return {
        "columnCount": grid.column_count,
        "rowCount": grid.row_count,
        "cellSize": grid.cell_size,
        "origin": None if isinstance(scene.before.frame, GeographicFrame) else grid.origin.tolist(),
        "displacement": summarize_lengths(change.sample, change.extremes),
        "groups": groups,
        "initialClass": shifted_classes[0] if shifted_classes else None,
        "outliers": encode_array(grid.locate_points(change.outlier_positions) * 100, "<i2"),
        "sections": [
            {"label": f"{label}, along {'xy'[axis]}", "center": grid.locate_points(center[None])[0].tolist()}
            | _build_section(scene, scene.after, pairs, center, axis)
            for label, center in centers.items()
            for axis in _order_axes(change.sample.positions, center)
        ],
    }


def _select_map_classes(change: Change, shifted_classes: list[int]) -> list[int]:
    """Return `shifted_classes` and then those with the largest total displacement, in ascending order."""
    totals = np.bincount(change.sample.classes - NO_CLASS, change.sample.lengths + np.finfo(float).tiny)[1:]
    classes = dict.fromkeys([*shifted_classes, *np.argsort(-totals)[: np.count_nonzero(totals)].tolist()])
    return sorted(list(classes)[:_MAX_MAP_CLASSES])


def _build_maps(grid: Grid, sample: PointPairs, pairs: PointPairs) -> dict[str, Any]:
    """Return each cell's mean dZ in `sample` and its largest displacement in `pairs`, in 127 levels to the maximum."""
    max_lengths = np.full(grid.column_count * grid.row_count, np.nan)
    np.fmax.at(max_lengths, grid.find_cells(pairs.positions), pairs.lengths)
    mean_dz = grid.compute_means(grid.find_cells(sample.positions), sample.offsets[:, 2])
    maps = {}
    for name, values in (("dz", mean_dz), ("displacement", max_lengths)):
        magnitudes = np.abs(values[~np.isnan(values)])
        max_value = float(magnitudes.max()) or 1.0
        # Levels follow the square root, so that one extreme cell leaves resolution for the rest.
        fractions = np.abs(values) / max_value
        levels = np.sign(values) * np.sqrt(fractions) * 127
        levels = np.nan_to_num(levels, nan=_EMPTY_CELL)
        # The median displacement keeps a negligible dZ, such as that of a wall, from filling the color scale.
        color_limit = float(max(np.quantile(magnitudes, 0.98), np.median(sample.lengths))) or max_value
        maps[name] = {"maxValue": max_value, "colorLimit": color_limit, "levels": encode_array(levels, "i1")}
    return maps


def _order_axes(points: np.ndarray, center: np.ndarray) -> tuple[int, int]:
    """Return the two horizontal axes, starting with the one that crosses a wall at `center` or is longer on terrain."""
    distances = np.linalg.norm(points - center, axis=1)
    x_spread, y_spread, z_spread = points[distances <= np.quantile(distances, min(1, 300 / len(points)))].std(axis=0)
    is_wall = min(x_spread, y_spread) < z_spread / 2
    return (1, 0) if (y_spread < x_spread) == is_wall else (0, 1)


def _build_section(
    scene: Scene, after: ChunkedIndex, pairs: PointPairs, center: np.ndarray, axis: int
) -> dict[str, Any]:
    """Return every point of both clouds in a vertical slab through `center` along `axis`, and their displacements."""
    weights = np.ones(3)
    weights[1 - axis] = _SECTION_LENGTH_TO_THICKNESS

    def compute_distances(points: np.ndarray, limit: float = np.inf) -> np.ndarray:
        x, y, z = np.abs((points - center) * weights).T
        distances = np.maximum(np.maximum(x, y), z)
        return np.where(distances <= limit, distances, np.inf)

    # This count keeps the slab a few spacings thick also in a small cloud.
    point_count = min(_MAX_SECTION_POINTS, int(6 * scene.before.valid_count**0.5))
    before_rows = select_top_k(scene.before.cloud, compute_distances, point_count)
    limit = float(compute_distances(gather_rows(scene.before.cloud.positions, before_rows)).max())
    pairs = pairs[np.flatnonzero(compute_distances(pairs.positions) <= limit)[-point_count:]]
    rng = np.random.default_rng(0)
    after_rows = select_top_k(
        after.cloud,
        lambda points: rng.random(len(points)) + np.where(compute_distances(points) <= limit, 0, np.inf),
        _MAX_SECTION_POINTS,
    )
    scale = (limit + pairs.lengths.max(initial=0)) / 32_000 or 1.0

    def encode_points(points: np.ndarray) -> str:
        return encode_array((points - center)[:, [axis, 2]] / scale, "<i2")

    def encode_cloud(index: ChunkedIndex, row_indices: np.ndarray) -> dict[str, str]:
        points = gather_rows(index.cloud.positions, row_indices)
        return {
            "positions": encode_points(points),
            "classes": encode_array(gather_rows(get_classes(index.cloud), row_indices).clip(0), "u1"),
            "outliers": encode_array(np.flatnonzero(scene.find_outliers(index, row_indices, points)), "<u2"),
        }

    return {
        "axis": axis,
        "halfLength": limit,
        "thickness": 2 * limit / _SECTION_LENGTH_TO_THICKNESS,
        "scale": scale,
        "centerZ": float(center[2]),
        "before": encode_cloud(scene.before, before_rows),
        "after": encode_cloud(after, after_rows),
        "lines": {
            "starts": encode_points(pairs.positions),
            "ends": encode_points(pairs.positions + pairs.offsets),
            "classes": encode_array(pairs.classes.clip(0), "u1"),
        },
    }
