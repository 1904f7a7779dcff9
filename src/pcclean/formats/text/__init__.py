"""Delimited text (XYZ, TXT, CSV, ASC, PTS). `sniffer` detects a file's layout before `reader` parses it."""

from pcclean.formats.text.reader import read
from pcclean.formats.text.writer import encode

__all__ = ["encode", "read"]
