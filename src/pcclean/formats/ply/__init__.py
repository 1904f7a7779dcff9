"""PLY, in ASCII and both byte orders."""

from pcclean.formats.ply.reader import read
from pcclean.formats.ply.writer import encode

__all__ = ["encode", "read"]
