"""The supported formats, and their lookup by name, extension and signature. Imports no numpy, so --help is fast."""

import re
from dataclasses import dataclass
from os import PathLike
from pathlib import PurePath
from typing import TYPE_CHECKING

from pcclean.errors import FormatError

if TYPE_CHECKING:
    from pcclean.formats.binary import ByteSource


@dataclass(frozen=True)
class Format:
    """A file format and the module of this package that implements it.

    The module's `read(source, builder, format_name, warn)` appends the points of a ByteSource to a StoredCloudBuilder
    and returns the StoredCloud. Its `encode(cloud, format_name, warn)` yields the bytes of a
    StoredCloud, and raises any FormatError before the first block.
    """

    name: str
    extensions: tuple[str, ...]
    module: str


FORMATS = {
    format.name: format
    for format in (
        Format("ply", (".ply",), "ply"),
        Format("las", (".las",), "las"),
        Format("laz", (".laz",), "las"),
        Format("copc", (".copc.laz",), "las"),
        Format("xyz", (".xyz", ".xyzn", ".xyzrgb"), "text"),
        Format("txt", (".txt", ".tsv"), "text"),
        Format("csv", (".csv",), "text"),
        Format("asc", (".asc",), "text"),
        Format("pts", (".pts",), "text"),
        Format("pcd", (".pcd",), "pcd"),
        Format("bin", (".bin",), "kitti"),
        Format("npy", (".npy",), "npy"),
        Format("e57", (".e57",), "e57"),
    )
}
WRITABLE_FORMATS = tuple(FORMATS)
# PLY stores any numeric field, so it is the output format when nothing else determines one.
DEFAULT_FORMAT = FORMATS["ply"]

_FORMATS_BY_EXTENSION = {extension: format for format in FORMATS.values() for extension in format.extensions}
_SIGNATURES = {
    "ply": re.compile(rb"(?:\xef\xbb\xbf)?\s*ply\s*[\r\n]", re.IGNORECASE),
    "las": re.compile(rb"LASF"),
    "npy": re.compile(rb"\x93NUMPY"),
    "e57": re.compile(rb"ASTM-E57"),
    "pcd": re.compile(
        rb"(?:\xef\xbb\xbf)?(?:#.*\n|\s)*(?:VERSION .*\s+(?:#.*\s+)*)?(?:FIELDS|COLUMNS)\s.*\s+SIZE\s", re.IGNORECASE
    ),
}
_SIGNATURE_BYTES = 4096
_ARCHIVE_SIGNATURES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"7z\xbc\xaf": "7z", b"\xfd7zXZ": "xz"}


def get_format_by_name(name: str) -> Format:
    """Return the format whose name or extension is `name`, ignoring case."""
    format = FORMATS.get(name.lower()) or _FORMATS_BY_EXTENSION.get("." + name.lower().lstrip("."))
    if format is None:
        raise FormatError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return format


def split_extension(path: str | PathLike[str]) -> tuple[str, str]:
    """Return the stem and the extension of `path`, preserving case. .copc.laz counts as one extension."""
    name = PurePath(path).name
    lengths = [len(extension) for extension in _FORMATS_BY_EXTENSION if name.lower().endswith(extension)]
    stem_length = len(name) - max(lengths, default=len(PurePath(path).suffix))
    return name[:stem_length], name[stem_length:]


def get_format_by_extension(path: str | PathLike[str]) -> Format | None:
    """Return the format for the extension of `path`, or None if it is unknown."""
    return _FORMATS_BY_EXTENSION.get(split_extension(path)[1].lower())


def get_output_extension(path: str | PathLike[str]) -> str:
    """Return the default output extension for the input `path`: its own, if that names a format."""
    format = get_format_by_extension(path)
    return split_extension(path)[1] if format else DEFAULT_FORMAT.extensions[0]


def select_output_format(
    path: str | PathLike[str] | None, name: str | None = None, source_format: str | None = None
) -> Format:
    """Return the output format from `name`, else the extension of `path`, else (for a stream) `source_format`."""
    if name is not None:
        format = get_format_by_name(name)
    elif path is None:
        format = (
            get_format_by_name(source_format) if source_format in WRITABLE_FORMATS and source_format else DEFAULT_FORMAT
        )
    elif extension_format := get_format_by_extension(path):
        format = extension_format
    else:
        extensions = ", ".join(format.extensions[0] for format in FORMATS.values())
        raise FormatError(f"{path}: the extension names no format: use one of {extensions}")
    return format


def detect_format(data: ByteSource, expected: Format | None) -> Format | None:
    """Return the format whose signature `data` has. For text, return `expected`, which may be None."""
    prefix = data[:_SIGNATURE_BYTES]
    for name, signature in _SIGNATURES.items():
        if signature.match(prefix):
            return FORMATS[name]
    # KITTI has no signature, and its first float may begin like an archive.
    if expected and expected.module == "kitti" and len(data):
        return expected
    for magic, name in _ARCHIVE_SIGNATURES.items():
        if prefix.startswith(magic):
            raise FormatError(f"the file is a {name} archive, not a point cloud: extract it first")
    if all(block.isspace() for block in data.iter_blocks()):
        raise FormatError("the file is empty")
    if expected and expected.module != "text":
        raise FormatError(f"not a point cloud in {expected.name.upper()} format: invalid file signature")
    return expected
