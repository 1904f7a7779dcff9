"""A horizontal grid over a cloud, and the area of it that a run changed most."""

import numpy as np

from pcclean.metrics.change import PointPairs
from pcclean.metrics.chunked_index import compute_bounds

_MAX_MAP_CELLS = 10_000
_MAX_MAP_SIDE = 300
_POINTS_PER_CELL = 4


class Grid:
    """Square cells that cover `points` (N, 3) from above, except the few that are far from the rest."""

    def __init__(self, points: np.ndarray) -> None:
        lower, upper = np.quantile(points[:, :2], [0.002, 0.998], axis=0)
        margin = (upper - lower).max() / 4
        bounds = compute_bounds(points)[:, :2]
        lower, upper = lower - margin, upper + margin
        self.origin, upper = np.maximum(bounds[0], lower), np.minimum(bounds[1], upper)
        extent, cell_count = upper - self.origin, np.clip(len(points) // _POINTS_PER_CELL, 1, _MAX_MAP_CELLS)
        self.cell_size = float(max(np.sqrt(extent.prod() / cell_count), extent.max() / _MAX_MAP_SIDE) or 1)
        self.column_count, self.row_count = (extent // self.cell_size + 1).astype(int).tolist()

    def locate_points(self, points: np.ndarray) -> np.ndarray:
        """Return the positions (N, 2) of `points` (N, 3) in cells. Those outside the grid are moved to its edge."""
        limits = np.array([self.column_count, self.row_count]) - 1e-3
        return ((points[:, :2] - self.origin) / self.cell_size).clip(0, limits)

    def find_cells(self, points: np.ndarray) -> np.ndarray:
        columns, rows = self.locate_points(points).astype(int).T
        return rows * self.column_count + columns

    def compute_means(self, cells: np.ndarray, values: np.ndarray, prior_count: int = 0) -> np.ndarray:
        """Return the mean of `values` in each cell, with `prior_count` zeros added; NaN for an empty cell."""
        counts = np.bincount(cells, minlength=self.column_count * self.row_count)
        return np.bincount(cells, values, len(counts)) / np.where(counts, counts + prior_count, np.nan)


def find_most_changed_area(sample: PointPairs) -> np.ndarray:
    """Return the most displaced point (3,) of the cell whose mean displacement is largest, discounting sparse cells."""
    grid = Grid(sample.positions)
    cells, lengths = grid.find_cells(sample.positions), sample.lengths
    cell = np.nanargmax(grid.compute_means(cells, lengths, _POINTS_PER_CELL))
    return sample.positions[np.where(cells == cell, lengths, -1).argmax()]
