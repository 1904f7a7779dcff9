"""Normalize a tile's points for the networks, and map per-point results back to the input order."""

from copy import copy
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcclean.config import MIN_POINTS
from pcclean.geometry.backend import to_numpy
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.morton import UniquePoints
from pcclean.geometry.pca import compute_width_ratio
from pcclean.geometry.spacing import estimate_local_spacing

_LINE_SAMPLE_STRIDE, _LINE_NEIGHBOR_COUNT, _LINE_PROBE_STRIDE = 4, 16, 32
_MAX_LINE_WIDTH_RATIO = 0.07
_MIN_SAME_SPACING_FRACTION = 0.99
"""A subset with this fraction of the points keeps their spacing, which is slow to estimate."""
_MAX_JITTER = 3e-4
"""In spacings. Gridded points have equidistant neighbors, and jitter rather than rounding must break those ties."""
_JITTER = np.random.default_rng(0).uniform(-_MAX_JITTER, _MAX_JITTER, (8191, 3))


class NormalizedPoints:
    """Unique points in Morton order, centered and in units of their median spacing: float64, on `device`."""

    def __init__(self, unique: UniquePoints, device: torch.device) -> None:
        """Normalize `unique`, whose coordinates must be finite and pass `validate_coordinate_range`."""
        self.points = torch.from_numpy(unique.points).to(device, copy=True)
        self._inverse_indices = torch.from_numpy(unique.inverse_indices).to(device)
        self.has_min_points = len(self) >= MIN_POINTS
        self.center, self.unit, self.spacing = self.points.new_zeros(3), 1.0, self.points.new_ones(len(self))
        if self.has_min_points:
            self.center = self.points[len(self) // 2].clone()
            self.points -= self.center
            self.spacing = estimate_local_spacing(self.points)
            self.unit = float(self.spacing.median())
            self.spacing /= self.unit
            self.points /= self.unit
            jitter = torch.from_numpy(_JITTER).to(device).repeat(len(self) // len(_JITTER) + 1, 1)[: len(self)]
            self.points += jitter * self.spacing.clamp(max=1)[:, None]

    def __len__(self) -> int:
        return len(self.points)

    def with_points(self, points: Tensor) -> Self:
        """Return this cloud at the slightly displaced `points` (N, 3), without what was cached about the old ones."""
        displaced = copy(self)
        displaced.points = points
        for name in ("index", "line_directions"):
            vars(displaced).pop(name, None)
        return displaced

    def select(self, indices: Tensor) -> Self:
        """Return the points at the ascending `indices` (n,), in the same frame. The subset has no input rows."""
        if len(indices) == len(self):
            return self
        subset = object.__new__(type(self))
        subset.points, subset.center, subset.unit = self.points[indices], self.center, self.unit
        subset.has_min_points = len(indices) >= MIN_POINTS
        keeps_spacing = len(indices) > _MIN_SAME_SPACING_FRACTION * len(self) or not subset.has_min_points
        subset.spacing = self.spacing[indices] if keeps_spacing else estimate_local_spacing(subset.points)
        return subset

    @cached_property
    def index(self) -> KnnIndex[Tensor]:
        return KnnIndex(self.points)

    @cached_property
    def line_directions(self) -> Tensor:
        """The unit direction (N, 3) of the isolated line that each point lies on, or zero."""
        directions = torch.zeros_like(self.points, dtype=torch.float32)
        sample = self.points[::_LINE_SAMPLE_STRIDE].contiguous()
        index = KnnIndex(sample)

        def measure_lines(queries: Tensor) -> tuple[Tensor, Tensor]:
            """Return whether each of `queries` is on a line, and the offset to its farthest neighbor."""
            neighborhoods = sample[index.query_knn(queries, _LINE_NEIGHBOR_COUNT)[1]]
            return compute_width_ratio(neighborhoods) < _MAX_LINE_WIDTH_RATIO, neighborhoods[:, -1] - queries

        # A sparse set of probes finds the few parts of the cloud in which each point needs the test.
        probes = self.points[::_LINE_PROBE_STRIDE]
        is_on_line, offsets = measure_lines(probes)
        if is_on_line.any():
            distances, nearest = KnnIndex(probes[is_on_line]).query_nearest(self.points)
            candidates = (distances < 2 * offsets[is_on_line].norm(dim=1)[nearest]).nonzero()[:, 0]
            for indices in candidates.split(50_000):
                is_on_line, offsets = measure_lines(self.points[indices])
                directions[indices] = (functional.normalize(offsets) * is_on_line[:, None]).float()
        return directions

    def scatter_to_rows(self, values: Tensor) -> np.ndarray:
        """Map `values` (N, ...) of the unique points to the input points."""
        return to_numpy(values.index_select(0, self._inverse_indices))

    def gather_row_mask(self, mask: np.ndarray) -> Tensor:
        """Return the mask (N,) of unique points that represent at least one input point in `mask`."""
        result = torch.zeros_like(self.spacing, dtype=torch.bool)
        result[self._inverse_indices[torch.from_numpy(mask).to(result.device)]] = True
        return result

    def gather_rows(self, values: np.ndarray) -> Tensor:
        """Return for each unique point the `values` (rows, ...) of the first input point that it represents."""
        return torch.from_numpy(values).to(self.points.device)[self.gather_row_minima(np.arange(len(values)))]

    def gather_row_minima(self, values: np.ndarray) -> Tensor:
        """Return for each unique point the lowest of the `values` (rows,) of the input points that it represents."""
        source = torch.from_numpy(values).to(self.points.device)
        return source.new_empty(len(self)).scatter_reduce_(0, self._inverse_indices, source, "amin", include_self=False)
