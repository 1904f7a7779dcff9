"""The parts of a tile from which points are generated: surfaces, and non-surface points of one class."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pcclean.config import MAX_POINTS
from pcclean.errors import InputError
from pcclean.geometry.backend import to_numpy
from pcclean.inference.executor import PatchExecutor
from pcclean.inference.preprocess import NormalizedPoints
from pcclean.inference.upsample.leaves import split_leaves_at_tile_boundary
from pcclean.inference.upsample.non_surface import NonSurfaceInterpolator
from pcclean.inference.upsample.sampling import sample_surface
from pcclean.inference.upsample.spacing import compute_point_count
from pcclean.inference.upsample.surface import Surface
from pcclean.outcome import PointClass
from pcclean.tiling.partition import Box

_MAX_CLASS_COUNT = 256
"""A field with more values than a LAS classification is not one."""


class SurfaceSource:
    """The part of `surface` inside `box`. `is_core` and `is_key` (n,) are masks of the points at `indices` (n,)."""

    def __init__(
        self, cloud: NormalizedPoints, indices: Tensor, surface: Surface, is_core: Tensor, is_key: Tensor, box: Box
    ) -> None:
        self._cloud, self._surface, self._box, self._is_anchor = cloud, surface, box, ~is_key
        is_surface = surface.point_classes == PointClass.SURFACE
        self._is_core, self._is_halo = is_surface & is_core, is_surface & ~is_core
        self.indices = to_numpy(indices[is_surface])
        """The points whose fields the new points take."""
        self.core_count = int(self._is_core.sum())

    def calibrate_count(self, spacing: float) -> int:
        """Calibrate the surface's areas, and return the point count that covers the core at `spacing` (file units)."""
        assert self._surface.leaves
        leaves = self._surface.leaves = self._surface.leaves.calibrate_areas()
        area = float(leaves.areas[self._is_core[leaves.source_indices]].double().sum())
        count = compute_point_count(area * self._cloud.unit**2, spacing)
        if count > MAX_POINTS:
            raise InputError(f"spacing {spacing:g} needs more than {MAX_POINTS:,} points")
        return max(1, round(count))

    def generate_points(self, count: int, executor: PatchExecutor, *, is_uniform: bool) -> np.ndarray:
        """Return points (count, 3) in the file's coordinates. Their density follows the input's or `is_uniform`."""
        surface, cloud, is_core = self._surface, self._cloud, None
        assert surface.leaves
        if self._box.has_boundary:
            corners = torch.from_numpy(np.stack([self._box.low, self._box.high])).to(executor.device)
            corners, is_core = (corners - cloud.center) / cloud.unit, self._is_core
            surface.leaves = split_leaves_at_tile_boundary(
                corners, surface.leaves, surface.centers, is_core, self._is_halo, count / self.core_count
            )
        points = sample_surface(surface, count, executor, is_core, is_anchor=self._is_anchor, is_uniform=is_uniform)
        return to_numpy(points.mul_(cloud.unit).add_(cloud.center))


@dataclass(frozen=True)
class NonSurfaceSource:
    indices: np.ndarray
    """(n,) the points that `interpolator` links, and whose fields the new points take."""
    is_core: np.ndarray
    interpolator: NonSurfaceInterpolator

    @property
    def is_linked_core(self) -> np.ndarray:
        return self.is_core & (self.interpolator.link_counts > 0)


def make_non_surface_sources(
    positions: np.ndarray, spacing: np.ndarray, mask: np.ndarray, is_core: np.ndarray, classes: np.ndarray | None
) -> list[NonSurfaceSource]:
    """Return a source for each of the `classes` (N,) of the `positions` (N, 3) in `mask`, so that none are linked."""
    indices = np.flatnonzero(mask)
    labels = np.unique(np.zeros(len(indices)) if classes is None else classes[indices], return_inverse=True)[1]
    if labels.max(initial=0) >= _MAX_CLASS_COUNT:
        labels[:] = 0
    return [
        NonSurfaceSource(members, is_core[members], NonSurfaceInterpolator(positions[members], spacing[members]))
        for members in (indices[labels == label] for label in range(labels.max(initial=-1) + 1))
    ]
