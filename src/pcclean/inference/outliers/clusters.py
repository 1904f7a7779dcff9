"""Rate isolated points and clusters by their gap to the support, over the gap that something real could have."""

from dataclasses import dataclass

import numpy as np

from pcclean.geometry.knn import query_nearest
from pcclean.geometry.pca import compute_principal_axes
from pcclean.inference.outliers.graph import NeighborGraph, average_by_label, count_by_label
from pcclean.inference.outliers.structures import find_lattice_points, find_structures
from pcclean.inference.outliers.support import Support
from pcclean.inference.outliers.terrain import Terrain

# These are in spacings of the nearest support.
_INLIER_DISTANCE = 2.5
"""A point this close to a node of the support is not examined."""
_LINK_DISTANCE = 3.0
_MAX_GAP, _MAX_UNDERGROUND_GAP, _MAX_OBJECT_LAYER_GAP = 4.5, 1.2, 15.0

_MAX_NOISE_DEVIATIONS = 5.0
_MAX_FLOOR_DEVIATIONS, _MAX_FLOOR_DENSITY, _PIT_RADII = 1.5, 1.5, 4.0
"""The floor of a pit is as level as the ground is smooth, whereas multipath returns are spread in depth."""
_VOLUME_SPACING_FACTOR = 1.5
"""Subsampling thins a volume less than a surface, so the spacing of the nodes underestimates that of foliage."""
_PARTIAL_RETURN_FACTOR = 2.0
"""A pulse that has a later return hit something thin, such as a wire or a twig, which most pulses miss."""

# The gap that a cluster may have in addition, in its own RMS radii: occlusion detaches large objects farther.
_BLOB_RADII, _UNDERGROUND_RADII, _STANDING_RADII, _STRUCTURE_RADII = 1.5, 0.5, 7.0, 8.0
_STRUCTURE_POINT_COUNTS = (5, 25)
"""A few points are often collinear or coplanar by chance, so a structure's allowance grows over this range."""

_TANGENT_WEIGHT = 0.4
"""A surface continues along its tangent plane, past a hole or a strip without returns."""
_SHADOW_WEIGHT = 0.1
"""The weight of a gap along the line of sight, for a cluster that is seen past the edge of its support."""
_MIN_OCCLUDED_POINTS, _FAR_RANGE_FACTOR = 3, 2.0
_GROWTH_ROUNDS, _MIN_SUPPORTING_POINTS = 3, 4


def rate_clusters(
    points: np.ndarray,
    support: Support,
    terrain: Terrain | None,
    viewpoints: np.ndarray | None,
    is_partial_return: np.ndarray,
) -> np.ndarray:
    """Return the gap of each of `points` (N, 3) over its allowed gap: above 1 for an outlier, 0 on the support.

    `viewpoints` (N, 3) is NaN where the sensor's position is unknown.
    """
    ratios = np.zeros(len(points))
    indices, node_indices = _find_candidates(points, support, terrain)
    anchors = np.delete(points, indices, 0)
    for layer in support.haze_layers:
        is_haze = layer.contains_points(points[indices])
        ratios[indices[is_haze]] = layer.ratio
        indices, node_indices = indices[~is_haze], node_indices[~is_haze]
    if not len(indices) or not len(anchors):
        return ratios
    spacing = support.spacing[node_indices] * np.where(support.is_surface[node_indices], 1, _VOLUME_SPACING_FACTOR)
    gaps, nearest = query_nearest(anchors, points[indices])
    clusters = _Clusters.from_points(points[indices], spacing, gaps)
    is_outdoors = terrain is not None or support.is_vegetation()
    allowed_gaps, is_underground = _compute_allowed_gaps(
        clusters, spacing, support.roughness[node_indices], terrain, is_outdoors, is_partial_return[indices]
    )

    origins = np.full_like(clusters.points, np.nan)
    if viewpoints is not None:
        ranges = np.linalg.norm(points - viewpoints, axis=1)
        far_range = _FAR_RANGE_FACTOR * np.median(ranges[np.isfinite(ranges)])
        may_be_occluded = ~is_underground & ((clusters.sizes >= _MIN_OCCLUDED_POINTS) | (ranges[indices] > far_range))
        origins[may_be_occluded] = viewpoints[indices[may_be_occluded]]

    # A cluster within its allowed gap is real, and supports others in the next round.
    # In a survey, lone points lead on to twigs and wires. Elsewhere they would carry the support into scattered noise.
    can_support = (clusters.sizes >= _MIN_SUPPORTING_POINTS) | (terrain is not None or viewpoints is not None)
    cluster_ratios, remaining = np.full(len(indices), np.inf), np.arange(len(indices))
    limits = np.where(clusters.is_regular & ~is_underground, np.inf, allowed_gaps)
    limits /= _weigh_directions(clusters.points - anchors[nearest], support, node_indices)
    for _ in range(1 + _GROWTH_ROUNDS):
        gaps = _measure_gaps(clusters.points[remaining], anchors[nearest], origins[remaining])
        new_ratios = average_by_label(gaps / limits, clusters.labels[remaining])
        np.minimum.at(cluster_ratios, remaining, new_ratios)
        is_real = cluster_ratios[remaining] <= 1
        accepted, remaining = remaining[is_real & can_support[remaining]], remaining[~is_real]
        if not len(accepted) or not len(remaining):
            break
        anchors = clusters.points[accepted]
        nearest = query_nearest(anchors, clusters.points[remaining])[1]
        structure_gaps = _MAX_GAP * clusters.structure_spacing[accepted[nearest]] * ~is_underground[remaining]
        limits = np.maximum(allowed_gaps[remaining], structure_gaps)
    ratios[indices] = cluster_ratios
    return ratios


@dataclass(frozen=True, eq=False)
class _Clusters:
    """The connected components of the points off the support. Each array has one row per point."""

    points: np.ndarray
    labels: np.ndarray
    sizes: np.ndarray
    radii: np.ndarray
    """The RMS distance of the cluster's points from its centroid."""
    structure_weights: np.ndarray
    """From 0 for a shapeless cluster to 1 for a line or a surface."""
    structure_spacing: np.ndarray
    """The distance to the second neighbor on a line or a surface, or to the support if less; 0 in other clusters."""
    is_regular: np.ndarray
    """Whether the cluster is one of many at a regular step, such as one beam of accumulated frames."""

    @staticmethod
    def from_points(points: np.ndarray, spacing: np.ndarray, gaps: np.ndarray) -> _Clusters:
        """Link `points` (N, 3) at the support's `spacing` (N,), and at their own spacing along a line or a sheet.

        `gaps` (N,) are the distances to the support.
        """
        graph = NeighborGraph(points)
        is_thin, is_flat = find_structures(graph)
        # Points along the fringe of the support repeat its shape, however far apart they are.
        is_thin &= (gaps > graph.distances[:, 1]) | (graph.distances[:, 1] < _LINK_DISTANCE * spacing)
        is_structure_link = graph.find_mutual_links() & is_thin[:, None] & is_thin[graph.indices]
        # A point that is closer to the support than to a cluster is no part of that cluster.
        max_distances, neighbor_gaps = np.minimum(gaps, _LINK_DISTANCE * spacing), gaps[graph.indices]
        link_distances = np.minimum(max_distances[:, None], neighbor_gaps)
        labels = graph.label_components(is_structure_link | (graph.distances <= link_distances))
        sizes = count_by_label(labels)
        centroids = np.column_stack([average_by_label(axis, labels) for axis in points.T])
        squared_distances = np.square(points - centroids).sum(1)
        weights = (average_by_label(is_flat, labels) > 0.5) * np.interp(sizes, _STRUCTURE_POINT_COUNTS, (0, 1))
        radii = np.sqrt(average_by_label(squared_distances, labels))
        structure_spacing = (weights > 0) * np.minimum(graph.distances[:, 2], gaps)
        is_regular = find_lattice_points(centroids[np.unique(labels, return_index=True)[1]])[labels]
        return _Clusters(points, labels, sizes, radii, weights, structure_spacing, is_regular)


def _find_candidates(points: np.ndarray, support: Support, terrain: Terrain | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `points` (N, 3) that are off the support, and of the support node nearest to each."""
    nodes, is_support = support.graph.points, support.is_support
    if terrain:
        is_support = is_support & (nodes[:, 2] >= terrain.min_heights)
    squared_limits = np.where(is_support, np.square(_INLIER_DISTANCE * support.spacing), -1)

    def is_near(queries: np.ndarray, node_indices: np.ndarray) -> np.ndarray:
        offsets = queries - nodes.take(node_indices, 0)
        mask = np.einsum("ij,ij->i", offsets, offsets) <= squared_limits[node_indices]
        return mask & (queries[:, 2] >= terrain.min_heights[node_indices]) if terrain else mask

    # The two adjacent nodes in Morton order clear most points without a search.
    indices = np.flatnonzero(~is_near(points, np.arange(len(points)) // support.stride))
    indices = indices[~is_near(points[indices], (indices // support.stride + 1).clip(max=len(nodes) - 1))]
    nearest = np.flatnonzero(is_support)[query_nearest(nodes[is_support], points[indices])[1]]
    is_candidate = ~is_near(points[indices], nearest)
    return indices[is_candidate], nearest[is_candidate]


def _compute_allowed_gaps(
    clusters: _Clusters,
    spacing: np.ndarray,
    roughness: np.ndarray,
    terrain: Terrain | None,
    is_outdoors: bool,
    is_partial_return: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest gap (N,) that each cluster could have if it were real, and whether it is underground."""
    is_underground = is_in_object_layer = np.zeros(len(spacing), bool)
    if terrain:
        is_underground = average_by_label(terrain.find_underground_points(clusters.points), clusters.labels) > 0.5
        is_in_object_layer = average_by_label(terrain.find_object_layer_points(clusters.points), clusters.labels) > 0.5
    spacing_counts = np.where(is_in_object_layer, _MAX_OBJECT_LAYER_GAP, _MAX_GAP)
    # A solid object has about one return per spacing squared, so its point count bounds its size.
    solid_radii = np.minimum(clusters.radii, spacing * np.sqrt(clusters.sizes))
    gaps = spacing_counts * spacing + np.maximum(
        (_STANDING_RADII if is_outdoors else _BLOB_RADII) * solid_radii,
        _STRUCTURE_RADII * clusters.structure_weights * clusters.radii,
    )
    gaps *= np.where(average_by_label(is_partial_return, clusters.labels) >= 0.5, _PARTIAL_RETURN_FACTOR, 1)
    heights = clusters.points[:, 2]
    deviations = average_by_label(np.abs(heights - average_by_label(heights, clusters.labels)), clusters.labels)
    is_pit_floor = (clusters.sizes > _STRUCTURE_POINT_COUNTS[0]) & (
        deviations < _MAX_FLOOR_DEVIATIONS * average_by_label(roughness, clusters.labels)
    )
    # The beams that reach a pit are no denser than those on the ground.
    is_pit_floor &= clusters.sizes < _MAX_FLOOR_DENSITY * 2 * np.pi * (clusters.radii / spacing) ** 2
    underground_gaps = np.maximum(_MAX_UNDERGROUND_GAP * spacing, _MAX_NOISE_DEVIATIONS * roughness)
    underground_gaps += np.where(is_pit_floor, _PIT_RADII, _UNDERGROUND_RADII) * clusters.radii
    return np.where(is_underground, underground_gaps, gaps), is_underground


def _weigh_directions(offsets: np.ndarray, support: Support, node_indices: np.ndarray) -> np.ndarray:
    """Return the weight (N,) of each of `offsets` (N, 3) from the support at `node_indices` (N,); 1 from a volume."""
    unique_indices, inverse_indices = np.unique(node_indices, return_inverse=True)
    normals = compute_principal_axes(support.graph.points[support.graph.indices[unique_indices]])[1][:, :, 0]
    squared_cosines = np.einsum("ij,ij->i", offsets, normals[inverse_indices]) ** 2 / np.square(offsets).sum(1)
    weights = np.sqrt(squared_cosines + _TANGENT_WEIGHT**2 * (1 - squared_cosines))
    return np.where(support.is_surface[node_indices], weights, 1)


def _measure_gaps(points: np.ndarray, anchors: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return the distance (N,) from each of `points` (N, 3) to its entry in `anchors` (N, 3).

    Where `origins` (N, 3) is not NaN, the distance is discounted as far as the anchor's shadow explains it.
    """
    gaps = np.linalg.norm(points - anchors, axis=1)
    depths = np.linalg.norm(points - origins, axis=1) - np.linalg.norm(anchors - origins, axis=1)
    depths = np.nan_to_num(depths).clip(0, gaps)
    discounts = (1 - _SHADOW_WEIGHT**2) * depths**2
    return np.sqrt(gaps**2 - discounts)
