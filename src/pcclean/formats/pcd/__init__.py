"""PCL's PCD format in all three encodings. pypcd4 validates the header; the shared codecs handle the rows."""

from pcclean.errors import MissingExtraError

try:
    import lzf  # noqa: F401
    import pypcd4  # noqa: F401
except ImportError as error:
    raise MissingExtraError("PCD", "pcd") from error

from pcclean.formats.pcd.reader import read
from pcclean.formats.pcd.writer import encode

__all__ = ["encode", "read"]
