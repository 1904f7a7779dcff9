"""NumPy `.npy` arrays: (N, 3 + k), (H, W, 3 + k) and structured. Pickled objects are never loaded."""

from pcclean.formats.npy.reader import read
from pcclean.formats.npy.writer import encode

__all__ = ["encode", "read"]
