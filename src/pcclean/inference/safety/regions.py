"""Small overlapping regions that cover a cloud, on which statistics cost a fraction of a kNN query of every point."""

import torch
from torch import Tensor
from torch.nn import functional

from pcclean.geometry.knn import KnnIndex, query_knn

_STRIDE, _REGION_SIZE = 16, 24
_ADJACENT_COUNT = 6
_BLOCK_STRIDE, _BLOCK_SIZE = 8, 32
_MIN_ASPECT_RATIO = 0.3
"""Width over length. A narrower neighborhood is a single scan line, which some plane always fits."""


class Regions:
    """A region is the 24 points around every 16th point. A block is the 32 regions around every 8th region."""

    def __init__(self, points: Tensor) -> None:
        """`points` (N, 3) are in Morton order."""
        self._points, self._centers = points, points[::_STRIDE].contiguous()
        self._members = query_knn(points, self._centers, _REGION_SIZE)[1]
        index = KnnIndex(self._centers)
        self._region_indices = index.query_nearest(points)[1]
        self._adjacent = index.query_knn(self._centers, _ADJACENT_COUNT)[1]
        block_centers = self._centers[::_BLOCK_STRIDE]
        self._block_members = index.query_knn(block_centers, _BLOCK_SIZE)[1]
        self._block_indices = query_knn(block_centers, self._centers, 3)[1]

    def sample(self, values: Tensor) -> Tensor:
        """Return the `values` (N, ...) of each region's central point."""
        return values[::_STRIDE]

    def gather(self, values: Tensor) -> Tensor:
        """Return the `values` (N, ...) of each region's points, as (R, 24, ...)."""
        return _gather(values, self._members)

    def pool(self, values: Tensor) -> Tensor:
        """Return the mean (R, ...) of the points' `values` (N, ...) in each region."""
        return self.gather(values).mean(1)

    def smooth(self, values: Tensor) -> Tensor:
        """Average the regions' `values` (R, ...) over adjacent regions: about 100 points."""
        return _gather(values, self._adjacent).mean(1)

    def smooth_over_blocks(self, values: Tensor) -> Tensor:
        """Average the regions' `values` (R, ...) over the nearest blocks: about 700 points."""
        return _gather(_gather(values, self._block_members).mean(1), self._block_indices).mean(1)

    def unpool(self, values: Tensor) -> Tensor:
        """Return for each point the `values` (R, ...) of its nearest region."""
        return values.index_select(0, self._region_indices)

    def fit_planes(self) -> tuple[Tensor, Tensor]:
        """Return the thickness over width (R,) of each region, and the RMS residual (R,) of its plane."""
        return _fit_planes(self.gather(self._points))

    def measure_alignment(self, normals: Tensor) -> Tensor:
        """Return the squared cosine (R,) between each central point's normal and the chord to a close neighbor."""
        chords = functional.normalize(self._points[self._members[:, 2]] - self._centers, eps=1e-300)
        return (chords * self.sample(normals)).sum(1).square().float()

    def compute_block_thickness(self) -> Tensor:
        """Return the mean thickness over width (R,) of the blocks nearest to each region."""
        return _fit_planes(_gather(self._centers, self._block_members))[0][self._block_indices].mean(1)


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices.reshape(-1)).unflatten(0, indices.shape)


def _fit_planes(neighborhoods: Tensor) -> tuple[Tensor, Tensor]:
    """Return the thickness over width (M,) of `neighborhoods` (M, K, 3), and their RMS residuals (M,).

    The thickness is 0 on a plane, and 1 in a ball or on a line.
    """
    offsets = neighborhoods - neighborhoods[:, :1]
    offsets = offsets - offsets.mean(1, keepdim=True)
    covariances = offsets.mT @ offsets
    smallest, middle, largest = torch.linalg.eigvalsh(covariances.cpu()).clamp(min=0).to(covariances.device).t()
    thickness = (smallest / middle).sqrt().where(middle > _MIN_ASPECT_RATIO**2 * largest, 1)
    return thickness.float(), (smallest / neighborhoods.shape[1]).sqrt().float()
