"""Convert arrays and torch tensors to clouds, and results back to their shape, dtype and device."""

import sys
from typing import Any

import numpy as np

from pcclean.cloud import Header, PointCloud
from pcclean.config import MIN_POINTS
from pcclean.errors import InputError

_COLUMN_FIELD = "columns"
"""The field (N, K) with the columns after x, y and z."""


class ArrayAdapter:
    """An array or a tensor (N, 3 + K) or (H, W, 3 + K) as a `cloud`, with x, y and z in its first three columns."""

    def __init__(self, array: Any) -> None:
        # A tensor cannot exist unless its caller has imported torch.
        self._torch: Any = sys.modules.get("torch")
        self._tensor = array if self._torch and isinstance(array, self._torch.Tensor) else None
        try:
            # numpy has no bfloat16.
            values = np.asanyarray(array if self._tensor is None else array.detach().cpu().double().numpy())
            rows = np.ma.filled(values.astype(np.float64, copy=False), np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"positions must be an (N, 3) array of numbers: {error}") from error
        self._shape, self._dtype = rows.shape, values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
        _validate_shape(self._shape)
        rows = np.asarray(rows).reshape(-1, self._shape[-1])
        fields = {_COLUMN_FIELD: rows[:, 3:]} if rows.shape[1] > 3 else {}
        header = Header(format="npy", is_organized=True) if len(self._shape) == 3 else None
        self.cloud = PointCloud(np.ascontiguousarray(rows[:, :3]), fields, header)

    def restore(self, output: PointCloud, *, is_row_aligned: bool) -> Any:
        """Return `output` in the input's type: in its shape if it has the input's rows, otherwise as (M, 3 + K)."""
        values = output.positions
        if _COLUMN_FIELD in output.fields:
            values = np.hstack([values, output.fields[_COLUMN_FIELD]])
        if is_row_aligned and len(output) == len(self.cloud):
            values = values.reshape(self._shape)
        if self._tensor is None:
            return values.astype(
                self._dtype, copy=not values.flags.writeable or np.may_share_memory(values, self.cloud.positions)
            )
        dtype = self._tensor.dtype if self._tensor.is_floating_point() else self._torch.float64
        return self._torch.tensor(values, dtype=dtype, device=self._tensor.device)


def _validate_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3) or shape[-1] < 3:
        raise InputError(f"positions must have shape (N, 3), (N, 3 + K) or (H, W, 3), got {shape}")
    if shape[-1] >= MIN_POINTS and min(shape[:-1]) in range(3, MIN_POINTS):
        raise InputError(f"x, y and z must be on the last axis, got shape {shape}: transpose the array")
