"""Find the support: the large structures of a cloud, from which outliers are measured. It uses only a subsample."""

import math
from dataclasses import dataclass

import numpy as np

from pcclean.geometry.knn import query_nearest
from pcclean.inference.outliers.graph import MAX_SURFACE_SCATTER, NEIGHBOR_COUNT, NeighborGraph, count_by_label
from pcclean.inference.outliers.haze import HazeLayer, find_haze_layers
from pcclean.inference.outliers.structures import has_wires

MAX_CLUSTER_POINTS = 500
"""A larger connected component is support, unless it is haze."""
_STRIDE, _MIN_NODE_COUNT = 8, 250
_MAX_CLUSTER_FRACTION = 0.1
"""In a small cloud, a component with this fraction of the points is support."""
_MAX_VOLUME_CONTRAST = 3.0
"""A volume whose node radius exceeds that of the nearest surface by this factor is scattered noise, not foliage."""
_MAX_RADIUS_GRADIENT = 0.03
"""The growth of the node radius per unit of distance, for a sensor with beams about 0.4 degrees apart."""
_MIN_BEAM_SURFACE_NODES = 30
_MAX_ROUGHNESS_RATIO = 2.0
_MIN_VEGETATION_NODES = 2500
"""With fewer, the coarser scale does not resolve an object's surfaces."""
_VARIANCE_PER_SCATTER = 0.75
"""In squared radii: a disk's variance is 1/2, and fitting a plane to nine points absorbs a third of the noise."""


@dataclass(frozen=True, eq=False)
class Support:
    """Every `stride`-th point of a cloud in Morton order, called a node, and the local structure there."""

    stride: int
    graph: NeighborGraph
    radii: np.ndarray
    """The smoothed distance (M,) to a node's farthest neighbor."""
    roughness: np.ndarray
    """The standard deviation (M,) of the distances from the local plane, up to twice that of a typical surface."""
    is_support: np.ndarray
    is_surface: np.ndarray
    """Whether a node is support and lies on a surface or a line, as opposed to in a volume."""
    haze_layers: list[HazeLayer]

    @property
    def spacing(self) -> np.ndarray:
        """The local spacing (M,) of the cloud's points at each node."""
        return self.radii * math.sqrt(math.pi / (NEIGHBOR_COUNT * self.stride))

    def is_vegetation(self) -> bool:
        """Return whether most of the support is a volume even at a coarser scale, where a noisy surface is flat."""
        if self.is_support.sum() < max(2 * self.is_surface.sum(), _MIN_VEGETATION_NODES):
            return False
        return bool(_find_flat_nodes(NeighborGraph(self.graph.points[self.is_support][::_STRIDE])).mean() < 0.5)


def find_support(points: np.ndarray) -> Support:
    """Return the support of the unique `points` (N, 3) in Morton order."""
    stride = min(max(len(points) // _MIN_NODE_COUNT, 1), _STRIDE)
    graph = NeighborGraph(np.ascontiguousarray(points[::stride]))
    log_radii = np.log(graph.radii)
    radii = np.exp(graph.smooth_values(log_radii))
    scatter, is_link = graph.smooth_values(graph.measure_shapes()[1]), graph.find_mutual_links()
    is_flat, labels = scatter < MAX_SURFACE_SCATTER, graph.label_components(is_link)
    sizes = count_by_label(labels)
    min_size = min(MAX_CLUSTER_POINTS / stride, _MAX_CLUSTER_FRACTION * len(sizes), sizes.max())
    is_support = sizes >= min_size

    roughness = radii * np.sqrt(_VARIANCE_PER_SCATTER * scatter.clip(0))
    layers = find_haze_layers(graph.points, radii, roughness, is_flat, labels, is_support)
    haze_layers = [layer for layer in layers if not has_wires(points[layer.contains_points(points)])]
    is_haze = np.zeros(len(sizes), bool)
    for layer in haze_layers:
        is_haze |= layer.contains_points(graph.points)
    is_support &= ~is_haze
    _add_beam_surfaces(graph.points, np.flatnonzero(~is_support & ~is_haze & (sizes < min_size)), is_support, radii)

    is_scattered = _find_scattered_nodes(graph, radii, is_support, is_flat)
    if is_scattered.any():
        # What was large only through the scattered nodes is part of them.
        remaining_sizes = count_by_label(
            graph.label_components(is_link & ~is_scattered[:, None] & ~is_scattered[graph.indices])
        )
        is_support &= (sizes < min_size) | (remaining_sizes >= min(min_size, remaining_sizes.max()))
    is_surface = is_support & is_flat
    if is_surface.any():
        # A node that is itself an outlier inflates the roughness of its whole neighborhood.
        ratios = roughness / radii
        max_ratio = _MAX_ROUGHNESS_RATIO * float(np.median(ratios[is_surface]))
        roughness = np.minimum(roughness, max_ratio * radii)
    return Support(stride, graph, radii, roughness, is_support, is_surface, haze_layers)


def _find_flat_nodes(graph: NeighborGraph) -> np.ndarray:
    return graph.smooth_values(graph.measure_shapes()[1]) < MAX_SURFACE_SCATTER


def _add_beam_surfaces(nodes: np.ndarray, indices: np.ndarray, is_support: np.ndarray, radii: np.ndarray) -> None:
    """Add to `is_support` the nodes at `indices` that form a surface at a coarser scale, and widen their `radii`.

    Accumulated frames of a fixed sensor have one small component per beam.
    """
    if len(indices) < _STRIDE * _MIN_BEAM_SURFACE_NODES:
        return
    graph = NeighborGraph(nodes[indices[::_STRIDE]])
    is_flat = _find_flat_nodes(graph)
    labels = graph.label_components(graph.find_mutual_links() & is_flat[:, None] & is_flat[graph.indices])
    distances, nearest = graph.index.query_nearest(nodes[indices])
    is_added = (count_by_label(labels) >= _MIN_BEAM_SURFACE_NODES)[nearest] & (distances < graph.radii[nearest])
    is_support[indices[is_added]] = True
    added_indices, coarse_radii = indices[is_added], graph.radii[nearest[is_added]] / math.sqrt(_STRIDE)
    np.maximum.at(radii, added_indices, coarse_radii)


def _find_scattered_nodes(
    graph: NeighborGraph, radii: np.ndarray, is_support: np.ndarray, is_flat: np.ndarray
) -> np.ndarray:
    """Return the mask (M,) of the volume nodes that are far sparser than the nearest surface, or the densest half."""
    # In a volume, a neighborhood is now and then flat by chance.
    is_surface = (
        is_support
        & is_flat
        & (graph.smooth_values(is_flat) > 0.75)
        & (graph.radii < 2 * graph.radii[graph.indices].min(1))
    )
    if not is_surface.any():
        is_surface = is_support & (radii <= np.median(radii[is_support]))
    is_scattered, indices = np.zeros(len(radii), bool), np.flatnonzero(is_support & ~is_surface)
    if len(indices):
        distances, nearest = query_nearest(graph.points[is_surface], graph.points[indices])
        nearest_radii, median_radius = radii[is_surface][nearest], np.median(radii[is_support])
        reference_radii = np.maximum(nearest_radii, median_radius)
        is_scattered[indices] = graph.radii[indices] > _MAX_VOLUME_CONTRAST * (
            reference_radii + _MAX_RADIUS_GRADIENT * distances
        )
    return is_scattered
