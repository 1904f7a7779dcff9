"""The layout of the array in an `.npy` file."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pcclean.cloud import Header


@dataclass(frozen=True, eq=False, kw_only=True)
class NpyHeader(Header):
    dtype: np.dtype
    column_names: tuple[str, ...]
    """The name of each column of a plain array, or of each field of a structured one."""
    axes: tuple[int, ...]
    """The columns of x, y and z, or the single field of a structured array that holds all three."""
    grid_shape: tuple[int, ...] = ()
    """(H, W) if the points form a grid."""
    is_fortran_order: bool = False
    is_transposed: bool = False
    """Whether the shape is (3 + k, N)."""

    @property
    def is_column_major(self) -> bool:
        """Whether all values of one column precede those of the next."""
        return not self.dtype.names and self.is_fortran_order != self.is_transposed

    def with_rows(self, indices: np.ndarray, point_count: int) -> Self:
        return self.with_new_points(len(indices))

    def without_rows(self, dropped_indices: np.ndarray, point_count: int) -> Self:
        return self.with_new_points(point_count - len(dropped_indices)) if len(dropped_indices) else self

    def with_new_points(self, point_count: int) -> Self:
        if not self.grid_shape:
            return self
        warning = "the array is no longer a grid, because its points do not correspond to the original pixels"
        return replace(self, grid_shape=(), is_organized=False, pending_warnings=(*self.pending_warnings, warning))

    def list_format_specific_metadata(self) -> list[str]:
        return ["the array's grid"] if self.grid_shape else []
