"""Compute the output normals of one tile."""

import numpy as np

from pcclean.attributes.normals import get_unit_normals
from pcclean.geometry.morton import deduplicate_points
from pcclean.geometry.pca import align_normals, estimate_normals, normalize_rows
from pcclean.inference.normals.assessment import compute_replacement_weight
from pcclean.inference.normals.components import compute_moments, compute_outward_signs, describe_boundary
from pcclean.inference.normals.plan import NormalPlan
from pcclean.inference.normals.propagation import propagate_orientation
from pcclean.outcome import Columns
from pcclean.tiling.fields import VIEWPOINT_FIELD
from pcclean.tiling.store import Tile

COMPONENT_COLUMN = "pcclean:normal_component"
"""The argument of `ComponentMerger.get_signs`, for each row."""
_UP = np.array([0.0, 0.0, 1.0])


def compute_normal_columns(
    tile: Tile, plan: NormalPlan, positions: np.ndarray, network_normals: np.ndarray
) -> tuple[Columns, Columns | None]:
    """Return columns for all rows of `tile`, and the value of `TileResult.components`.

    `positions` (N, 3) are the denoised points. `network_normals` (N, 3) are unoriented, and zero where no network ran.
    The column `normal` holds unit vectors, or zero where a row keeps its input normal.
    """
    input_normals, network_normals = get_unit_normals(tile.cloud), normalize_rows(network_normals.astype(np.float64))
    if plan.mode == "update":
        normals = _update_normals(tile.cloud.positions, positions, input_normals, network_normals)
        return {"normal": normals.astype(np.float32)}, None
    normals = _fit_missing_normals(positions, network_normals)
    references = _find_references(tile, plan, positions, input_normals)
    signs = np.where(references.any(1), np.copysign(1, np.einsum("nd,nd->n", normals, references)), 0)
    component_ids, boundary = np.zeros(len(positions), np.uint64), None
    if not signs.all():
        propagated_signs, ids, boundary = _orient_by_propagation(tile, plan, positions, normals, signs)
        component_ids, signs = ids * (signs == 0), np.where(signs, signs, propagated_signs)
    return {"normal": (normals * signs[:, None]).astype(np.float32), COMPONENT_COLUMN: component_ids}, boundary


def _update_normals(
    original: np.ndarray, positions: np.ndarray, input_normals: np.ndarray, network_normals: np.ndarray
) -> np.ndarray:
    """Return the new normals (N, 3) of the displaced points if the input's are worse, and otherwise zeros."""
    weight = compute_replacement_weight(original, positions, input_normals, network_normals)
    if not weight:
        return np.zeros_like(positions)
    is_replaced = (positions != original).any(1) & input_normals.any(1) & network_normals.any(1)
    normals = input_normals * (1 - weight) + align_normals(network_normals, input_normals) * weight
    return normalize_rows(normals) * is_replaced[:, None]


def _fit_missing_normals(positions: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return `normals` (N, 3) with a plane fit in place of each zero vector."""
    is_missing = ~normals.any(1)
    if is_missing.any():
        queries, inverse_indices = deduplicate_points(positions[is_missing])
        normals[is_missing] = estimate_normals(deduplicate_points(positions)[0], queries=queries)[inverse_indices]
    return normals


def _find_references(tile: Tile, plan: NormalPlan, positions: np.ndarray, input_normals: np.ndarray) -> np.ndarray:
    """Return the direction (N, 3) that each normal must not oppose: its input normal, the sensor or up; else zero."""
    references = input_normals
    if VIEWPOINT_FIELD in tile.cloud.fields:
        view_directions = np.nan_to_num(tile.cloud.fields[VIEWPOINT_FIELD] - positions)
        references = np.where(references.any(1)[:, None], references, view_directions)
    return np.where(references.any(1)[:, None], references, _UP) if plan.is_airborne else references


def _orient_by_propagation(
    tile: Tile, plan: NormalPlan, positions: np.ndarray, normals: np.ndarray, reference_signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Columns | None]:
    """Return each row's sign and component ID, and the tile's boundary. A sign is final only if the ID is 0."""
    indices, inverse_indices = tile.unique.row_indices, tile.unique.inverse_indices
    points, unique_normals, is_core = positions[indices], normals[indices], indices < tile.core_count
    signs, labels, areas = propagate_orientation(points, unique_normals)
    unique_normals *= signs[:, None]
    reference_signs = reference_signs[indices] * signs
    moments = compute_moments(points - plan.center, unique_normals, areas * is_core, reference_signs, labels)
    ids, boundary = np.zeros(len(moments), np.uint64), None
    if tile.box.has_boundary:
        ids, boundary = describe_boundary(tile.unique.points, unique_normals, areas, labels, moments, is_core, tile.box)
    unique_normals *= np.where(ids, 1, compute_outward_signs(moments))[labels, None]
    row_signs = np.copysign(1, np.einsum("nd,nd->n", normals, unique_normals[inverse_indices]))
    return row_signs, ids[labels[inverse_indices]], boundary
