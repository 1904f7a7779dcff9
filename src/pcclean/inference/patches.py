"""Partition a tile into overlapping patches around farthest-point seeds, and stitch their results."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pcclean.geometry.backend import Array, to_numpy
from pcclean.geometry.sampling import sample_farthest_points

_BLEND_WIDTH = 1.5
"""The distance outside its core, in spacings, at which a patch's stitching weight reaches zero."""
_MAX_SEEDS = 8
_SEED_SAMPLE_POINTS = 2048
_MAX_PATCH_RADIUS = 8000
"""In spacings. Neither float32 nor ocnn's deepest octree can represent a larger patch."""


@dataclass(frozen=True)
class Patch:
    """A core of points and its halo. Every point is in the core of exactly one patch."""

    indices: Tensor
    """Point indices (n,), ascending, which preserves Morton order."""
    core_distances: Tensor
    """The distance (n,) of each point from the core, in spacings; 0 inside it."""
    _partition: Callable[[Patch, int], list[Patch]]

    @property
    def is_core(self) -> Tensor:
        """The mask (n,) of core points."""
        return self.core_distances == 0

    def split_in_half(self) -> list[Patch]:
        """Split this patch into patches with at most half as many core points."""
        return self._partition(self, (int(self.is_core.sum()) + 1) // 2)

    def compute_local_frame(self, points: Tensor, spacing: Tensor) -> tuple[Tensor, float]:
        """Return the origin (3,) and unit of the local frame that minimizes this patch's float32 rounding error."""
        core_indices = self.indices[self.is_core]
        return points[core_indices[len(core_indices) // 2]], float(spacing[core_indices].median())

    def normalize_points(self, points: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor, float]:
        """Return this patch's subset (n, 3) of `points` as float32 in its local frame, and that origin and unit."""
        origin, unit = self.compute_local_frame(points, spacing)
        return ((points.index_select(0, self.indices) - origin) / unit).float(), origin, unit


def partition_into_patches(points: Tensor, spacing: Tensor, patch_size: int, halo_width: float) -> list[Patch]:
    """Partition `points` (N, 3) into cores of at most `patch_size` points with halos of `halo_width` spacings."""
    partition = partial(_partition_patch, points, spacing, halo_width)
    indices = torch.arange(len(points), device=points.device)
    return partition(Patch(indices, torch.zeros_like(indices, dtype=torch.float32), partition), patch_size)


def stitch_patches(point_count: int, results: Iterable[tuple[Patch, Tensor]]) -> Tensor:
    """Return the mean (point_count, D) of the patches' values (n, D), weighted by the distance from each core."""
    totals = None
    for patch, values in results:
        blended = (patch.core_distances < _BLEND_WIDTH).nonzero()[:, 0]
        weights = (1 - patch.core_distances[blended, None] / _BLEND_WIDTH).square().double()
        if totals is None:
            totals = weights.new_zeros(point_count, values.shape[1] + 1)
        totals.index_add_(0, patch.indices[blended], torch.cat([values[blended] * weights, weights], 1))
    assert totals is not None
    return totals[:, :-1] / totals[:, -1:]


def _partition_patch(points: Tensor, spacing: Tensor, halo_width: float, root: Patch, patch_size: int) -> list[Patch]:
    """Split `root` until every core is within `patch_size` and `_MAX_PATCH_RADIUS`. Return the largest first."""
    stack, patches = [root], []
    while stack:
        patch = stack.pop()
        core_indices = patch.is_core.nonzero()[:, 0]
        core_size = len(core_indices)
        local_points, local_spacing = points.index_select(0, patch.indices), spacing[patch.indices]
        local_points = local_points - local_points[core_indices[core_size // 2]]
        if core_size > patch_size:
            sample = to_numpy(local_points[core_indices[:: max(1, core_size // _SEED_SAMPLE_POINTS)]])
            # An even number of equal patches balances the load on pairs of threads.
            seeds = _compute_balanced_seeds(sample, min(_MAX_SEEDS, 2 * math.ceil(core_size / (1.8 * patch_size))))
        elif (radii := local_points.abs().amax(1) / local_spacing * patch.is_core).max() > _MAX_PATCH_RADIUS:
            seeds = np.pad(to_numpy(local_points[radii.argmax()][None]), ((1, 0), (0, 1)))
        else:
            patches.append(patch)
            continue
        seed_tensor = torch.from_numpy(seeds).to(points.device)
        stack += _split_by_seeds(patch, local_points, local_spacing, seed_tensor, halo_width)
    return sorted(patches, key=lambda patch: -len(patch.indices))


def _compute_balanced_seeds(sample: np.ndarray, seed_count: int) -> np.ndarray:
    """Return the seeds (S, 4) of a power diagram: a position, and a power weight added to each squared distance.

    Farthest points lie on the boundary, so Lloyd iterations first make the cells compact, which shrinks their halos.
    The power weights then shift the cell boundaries until the cells have about equal shares of `sample` (N, 3).
    """
    seeds = np.pad(sample[sample_farthest_points(sample, seed_count)], ((0, 0), (0, 1)))
    for _ in range(6):
        cells = _compute_power_distances(sample, seeds).argmin(0)
        seeds = np.stack([np.append(sample[cells == cell].mean(0), 0) for cell in np.unique(cells)])
    best_seeds, best_max_count = seeds, len(sample)
    for step in np.geomspace(0.5, 0.1, 12):
        distances = _compute_power_distances(sample, seeds)
        counts = np.bincount(distances.argmin(0), minlength=len(seeds))
        if counts.max() >= best_max_count:
            step /= 2
        else:
            best_seeds, best_max_count = seeds, int(counts.max())
        median_margin = np.median(np.diff(np.sort(distances, 0)[:2], axis=0))
        seeds = seeds + np.outer(step * median_margin * (counts / counts.mean() - 1).clip(max=1), (0, 0, 0, 1))
    return best_seeds


def _compute_power_distances(points: Array, seeds: Array) -> Array:
    """Return the power distances (S, N), less each point's squared norm, which is the same for all `seeds`."""
    return ((seeds[:, :3] ** 2).sum(1) + seeds[:, 3])[:, None] - 2 * seeds[:, :3] @ points.T


def _split_by_seeds(patch: Patch, points: Tensor, spacing: Tensor, seeds: Tensor, halo_width: float) -> Iterator[Patch]:
    """Yield the part of `patch` in and around the cell of each of `seeds` (S, 4), unless its core is empty."""
    excess = _compute_power_distances(points, seeds)
    minima, cells = excess.min(0)
    excess.sub_(minima).div_(2 * spacing)
    for cell, seed_distances in enumerate((seeds[:, None, :3] - seeds[:, :3]).norm(dim=2) + 1e-300):
        candidates = (excess[cell] <= halo_width * seed_distances.max()).nonzero()[:, 0]
        boundary_distances = (excess[cell, candidates] / seed_distances[cells[candidates]]).clamp(1e-6, halo_width)
        cell_distances = boundary_distances.float() * (cells[candidates] != cell)
        core_distances = torch.maximum(patch.core_distances[candidates], cell_distances)
        if not core_distances.all():
            is_member = core_distances < halo_width
            yield replace(patch, indices=patch.indices[candidates[is_member]], core_distances=core_distances[is_member])
