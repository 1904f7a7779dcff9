"""E57, through libE57Format. The scans are merged into one cloud in the file's frame, and split again when written."""

from pcclean.errors import MissingExtraError

try:
    import pye57  # noqa: F401
except ImportError as error:
    raise MissingExtraError("E57", "e57") from error

from pcclean.formats.e57.reader import read
from pcclean.formats.e57.writer import encode

__all__ = ["encode", "read"]
