"""Limit OUNet's surface to where the input shows one: not around a line, and not between separate objects."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from pcclean.config import MIN_POINTS
from pcclean.geometry.backend import to_numpy
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.pca import compute_thickness_ratio
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.upsample.leaves import Leaves

_NEIGHBOR_COUNT = 8
_MAX_LINK_STEPS, _MAX_FREE_STEPS, _MAX_GAP_STEPS = 4.5, 2.0, 20.0
"""In steps: between points of one object, from a point to a leaf that needs no support, and across a filled gap."""
_MAX_STEP_RATIO = 2.0
"""Between points of one object. Scattered points beside a dense object are not part of it."""
_MIN_EXTENT_PER_GAP = 3.0
"""Scan lines are much longer than the gap between them. Shorter objects, such as two posts, are separate."""
_MIN_SUPPORT_COSINE = 0.35
"""The cosine of the largest angle from the outward direction at which a point supports a leaf."""
_SAMPLE_STRIDE, _SAMPLE_NEIGHBORS = 4, 16
_MIN_CURVE_GROWTH = 3.0
"""Four times the neighbors take 4 times the radius on a curve, even at a corner, and twice the radius on a surface."""
_MIN_CURVE_STEPS = 12.0
"""The wider radius is 32 steps on a curve and 6 on a surface. A slender bar, which has a surface, is below this."""
_MAX_OUTLINE_THICKNESS, _MIN_OUTLINE_FRACTION = 0.01, 1 / 3
_ISOLATED_DISTANCE = 6.0
"""In spacings. A point farther than this from its nearest neighbor lies on no surface."""
_CHUNK_LEAVES = 100_000


class SurfaceSupport:
    """The connected objects of `cloud`, measured in steps: the local distance to the second neighbor.

    Unlike the spacing, which derives from 32 neighbors, the step is not inflated by the gaps around a small object.
    """

    def __init__(self, cloud: NormalizedPoints) -> None:
        self._cloud, self._sample_index = cloud, KnnIndex(cloud.points[::_SAMPLE_STRIDE])
        distances, neighbor_indices = cloud.index.query_knn(cloud.points, _NEIGHBOR_COUNT + 1)
        self._steps = distances[:, 2][neighbor_indices].median(1).values
        steps, neighbor_steps = self._steps[:, None], self._steps[neighbor_indices]
        min_steps = steps.minimum(neighbor_steps)
        is_linked = distances < _MAX_LINK_STEPS * min_steps
        is_linked &= steps.maximum(neighbor_steps) < _MAX_STEP_RATIO * min_steps
        # Each point is its own substitute for a neighbor that is not adjacent.
        self._adjacent_indices = neighbor_indices.where(
            distances < _MAX_LINK_STEPS * neighbor_steps, neighbor_indices[:, :1]
        )
        edges = to_numpy(is_linked.nonzero()[:, 0]), to_numpy(neighbor_indices[is_linked])
        self._graph = csr_array((np.ones(len(edges[0]), bool), edges), (len(cloud),) * 2)
        self._labels = labels = connected_components(self._graph, directed=False)[1]
        points = to_numpy(cloud.points)
        sizes = np.bincount(labels)
        centroids = np.column_stack([np.bincount(labels, column) for column in points.T]) / sizes[:, None]
        squared_distances = np.square(points - centroids[labels]).sum(1)
        variances = np.bincount(labels, squared_distances) / sizes
        # The length of a line segment with that variance.
        extents = torch.from_numpy(np.sqrt(12 * variances)[labels]).to(cloud.points.device)
        self._extents = extents[self._adjacent_indices].amax(1)

        self.is_non_surface = ~self.drop_islands(torch.ones_like(extents, dtype=torch.bool)) | self._find_curves()
        """The mask (N,) of points that are isolated, on a curve, or on an object too small to define a surface."""
        # In a planar outline, such as a floor plan, junctions and nearby walls are curves too.
        is_planar = compute_thickness_ratio(points[None])[0] < _MAX_OUTLINE_THICKNESS
        if is_planar and self.is_non_surface.float().mean() > _MIN_OUTLINE_FRACTION:
            self.is_non_surface.fill_(True)
        self.is_non_surface |= (distances[:, 1] > _ISOLATED_DISTANCE * cloud.spacing) | cloud.line_directions.any(1)

    def drop_islands(self, mask: Tensor) -> Tensor:
        """Return `mask` (N,) without its connected parts that have too few points to define a surface."""
        result = to_numpy(mask).copy()
        labels = self._labels if result.all() else connected_components(self._graph[result][:, result], False)[1]
        result[result.nonzero()] = np.bincount(labels)[labels] >= MIN_POINTS
        # In a random sample, a clump or a lone point may be unlinked although it lies within a surface.
        return mask & torch.from_numpy(result).to(mask.device)[self._adjacent_indices].any(1)

    def drop_unsupported(self, leaves: Leaves, centers: Tensor) -> Leaves:
        """Drop the `leaves` that are far from their sources' `centers` (N, 3), unless they lie between scan lines."""
        distances = (leaves.points - centers[leaves.source_indices]).norm(dim=1)
        is_supported = distances <= _MAX_FREE_STEPS * self._steps[leaves.source_indices]
        if is_supported.all():
            return leaves
        for indices in (~is_supported).nonzero()[:, 0].split(_CHUNK_LEAVES):
            points, sources = leaves.points[indices], leaves.source_indices[indices]
            outward = functional.normalize(points - centers[sources], eps=1e-300)
            queries = points + outward * self._cloud.spacing[sources, None]
            candidates = self._sample_index.query_knn(queries, _SAMPLE_NEIGHBORS)[1] * _SAMPLE_STRIDE
            offsets = centers[candidates] - points[:, None]
            lengths, advances = offsets.norm(dim=2), (offsets * outward[:, None]).sum(2)
            extents = torch.minimum(self._extents[sources, None], self._extents[candidates])
            max_gaps = torch.minimum(_MAX_GAP_STEPS * self._steps[sources, None], extents / _MIN_EXTENT_PER_GAP)
            is_beyond = (advances > _MIN_SUPPORT_COSINE * lengths) & (distances[indices, None] + lengths < max_gaps)
            is_supported[indices] = is_beyond.any(1)
        return leaves.apply_mask(is_supported)

    def _find_curves(self) -> Tensor:
        """Return the mask (N,) of points whose neighborhood is one-dimensional."""
        sample = self._cloud.points[::_SAMPLE_STRIDE]
        distances, neighbor_indices = self._sample_index.query_knn(sample, _SAMPLE_NEIGHBORS + 1)
        near_radii, far_radii = (
            distances[:, rank][neighbor_indices[:, :5]].mean(1) for rank in (_SAMPLE_NEIGHBORS // 4, _SAMPLE_NEIGHBORS)
        )
        is_curve = far_radii > _MIN_CURVE_GROWTH * near_radii
        is_curve &= far_radii > _MIN_CURVE_STEPS * self._steps[::_SAMPLE_STRIDE][neighbor_indices].mean(1)
        return is_curve[self._sample_index.query_nearest(self._cloud.points)[1]]
