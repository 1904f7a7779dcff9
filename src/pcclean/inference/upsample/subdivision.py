"""Midpoint subdivision: three more points per point of an even sample, on the edges of its Delaunay triangles.

The midpoints are as even as the sample. Vectors are (3, M), and `neighbor_indices` is (K, M).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pcclean.geometry.vectors import compute_lengths, compute_tangents, dot, gather_vectors, normalize_vectors
from pcclean.networks.layers import make_chunk_slices

EDGES_PER_POINT = 3
_EDGE_DIRECTION = (0.5477, 0.6782, 0.49)
"""Each edge is directed to have a positive dot product with this, so all patches and tiles agree on its start."""
_MAX_EDGE_LENGTH = 3.0
"""In spacings. A longer edge spans a hole."""
_FALLBACK_EDGE_LENGTH, _FALLBACK_EDGE_FRACTION = 1.6, 0.3
"""Where Delaunay edges are too few, as at a boundary, pairs about this long get a point away from any midpoint."""
_MAX_NEGATIVE_COTANGENT = 5.0
"""The negated cotangent of the largest angle that a triangle may have."""
_MAX_NORMAL_ANGLE = 0.25
"""In radians: the largest change of the normal along an edge for which an arc approximates the surface."""
_CHUNK_POINTS = 1024
"""A chunk of this size fits in the cache."""

ProjectFunction = Callable[[Tensor, Tensor | slice], tuple[Tensor, Tensor]]
"""Maps positions, and the index of a point near each, to their projections on the surface and its normals there."""


@dataclass(frozen=True)
class Edges:
    """The point indices (E,) of both ends, and whether each is a Delaunay edge rather than a fallback pair."""

    starts: Tensor
    ends: Tensor
    is_delaunay: Tensor

    def compute_midpoints(self, points: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Return points (3, E) on the arcs that fit the end normals, and the mask (E,) of those on the surface."""
        vertices = torch.cat([points, normals])
        start, start_normal = vertices.index_select(1, self.starts).split(3)
        end, end_normal = vertices.index_select(1, self.ends).split(3)
        chord, cosine = end - start, dot(start_normal, end_normal)
        end_normal = end_normal * cosine.sign()
        normal = normalize_vectors(start_normal + end_normal)
        is_smooth = cosine.abs() > 1 - _MAX_NORMAL_ANGLE**2 / 2
        # An edge through a thin plate has parallel end normals, but is not tangential.
        is_tangential = dot(chord, normal).abs() < _MAX_NORMAL_ANGLE / 2 * compute_lengths(chord)
        offset = chord * torch.where(self.is_delaunay, 0.5, _FALLBACK_EDGE_FRACTION)
        midpoints = start + offset + normal * (dot(chord, end_normal - start_normal) / 8)
        return midpoints, is_smooth & is_tangential & self.is_delaunay


def subdivide_points(
    points: Tensor, spacing: Tensor, neighbor_indices: Tensor, core_indices: Tensor, project_points: ProjectFunction
) -> Tensor:
    """Return surface points (3, C, 4): each point at `core_indices` (C,), and three nearby midpoints."""
    points, normals = project_points(points, slice(None))
    edges = select_edges(points, normals, spacing, neighbor_indices, core_indices)
    midpoints, is_on_surface = edges.compute_midpoints(points, normals)
    indices = (~is_on_surface).nonzero()[:, 0]
    midpoints[:, indices] = project_points(midpoints[:, indices], edges.starts[indices])[0]
    return torch.cat([points[:, core_indices, None], midpoints.view(3, len(core_indices), EDGES_PER_POINT)], 2)


def select_edges(
    points: Tensor, normals: Tensor, spacing: Tensor, neighbor_indices: Tensor, core_indices: Tensor
) -> Edges:
    """Return the `EDGES_PER_POINT * C` best edges that start at `core_indices` (C,), in the order of their starts."""
    neighbor_indices, score_chunks = neighbor_indices.index_select(1, core_indices), []
    for chunk in make_chunk_slices(len(core_indices), core_indices.device, _CHUNK_POINTS):
        indices = core_indices[chunk]
        offsets = gather_vectors(points, neighbor_indices[:, chunk]) - points.index_select(1, indices)[:, None]
        score_chunks.append(_score_edges(offsets / spacing[indices], normals.index_select(1, indices)).t())
    scores = torch.cat(score_chunks).flatten()
    best_indices = scores.topk(EDGES_PER_POINT * len(core_indices), sorted=False).indices
    selected = torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, best_indices, True).nonzero()[:, 0]
    starts, ends = core_indices[selected // len(neighbor_indices)], neighbor_indices.t().flatten()[selected]
    return Edges(starts, ends, scores[selected] > 0)


def _score_edges(offsets: Tensor, normals: Tensor) -> Tensor:
    """Return scores (K, M) of neighbor `offsets` (3, K, M): the length of an outgoing Delaunay edge, otherwise <= 0."""
    lengths = compute_lengths(offsets)
    is_outgoing = dot(offsets, offsets.new_tensor(_EDGE_DIRECTION)[:, None, None]) > 0
    is_edge = is_outgoing & (lengths < _MAX_EDGE_LENGTH) & _is_delaunay(offsets, normals)
    return torch.where(is_edge, lengths, is_outgoing.float() - 1 - (lengths - _FALLBACK_EDGE_LENGTH).abs())


def _is_delaunay(offsets: Tensor, normals: Tensor) -> Tensor:
    """Return whether the largest angles opposite each edge, on its left and on its right, sum to less than pi."""
    u, v = (dot(offsets, axis[:, None]) for axis in compute_tangents(normals))
    # The angles' sines and cosines (edge, opposite vertex, M), both scaled by the same lengths.
    sines = (u[:, None] * v).addcmul_(v[:, None], u, value=-1)
    cosines = (dot(offsets, offsets) + 1e-4).repeat(len(u), 1, 1)
    for axis in offsets:
        cosines.addcmul_(axis[:, None], axis, value=-1)
    # Shifted to be positive, a cotangent is very large for a vertex on the other side, whose sine is clamped.
    cosines.add_(sines.abs(), alpha=_MAX_NEGATIVE_COTANGENT)
    left = (cosines / sines.clamp(min=1e-6)).amin(1)
    right = cosines.div_(sines.neg_().clamp_(min=1e-6)).amin(1)
    return left + right > 2 * _MAX_NEGATIVE_COTANGENT
