"""Convert the columns of a plain (N, 3 + k) matrix to a cloud."""

from collections.abc import Sequence

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.formats.binary import to_native_byte_order
from pcclean.formats.conversion import make_unique_name
from pcclean.formats.text.axis_names import Axes, apply_column_option


def name_matrix_columns(names: Sequence[str], entries: Sequence[str] | None) -> tuple[Axes, tuple[str, ...]]:
    """Return the axes, by default the first three columns, and a unique name for each of the columns `names`.

    `entries` are those of the `columns` option. An empty name becomes column_N.
    """
    axes, names = apply_column_option(entries, names) if entries else (Axes([0, 1, 2]), names)
    unique_names: list[str] = []
    for number, name in enumerate(names, 1):
        unique_names.append(make_unique_name(name or f"column_{number}", unique_names))
    return axes, tuple(unique_names)


def split_matrix(matrix: np.ndarray, names: Sequence[str], axes: Sequence[int]) -> PointCloud:
    """Return a cloud with the columns `axes` of `matrix` (N, K) as positions, and the others as fields."""
    fields = {name: to_native_byte_order(matrix[:, index]) for index, name in enumerate(names) if index not in axes}
    return PointCloud(np.stack([matrix[:, index] for index in axes], axis=1, dtype=np.float64), fields)
