"""Operations that accept numpy arrays and torch tensors. This module does not import torch."""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")


def get_array_namespace(values: Array) -> Any:
    """Return the module of `values`, numpy or torch, for the functions that have the same name in both."""
    return np if isinstance(values, np.ndarray) else sys.modules["torch"]


def to_numpy(values: Array) -> np.ndarray:
    """Return `values` as a numpy array, which shares the memory of a CPU tensor."""
    return values if isinstance(values, np.ndarray) else values.detach().cpu().numpy()


def is_on_gpu(values: Array) -> bool:
    return not isinstance(values, np.ndarray) and values.is_cuda


def take_rows(values: Array, indices: Array) -> Array:
    """Return `values[indices]` for `indices` (R,), with each library's fastest operation."""
    return values.take(indices, 0) if isinstance(values, np.ndarray) else values.index_select(0, indices)
