"""Describe a cloud from another format as an E57 file of one scan."""

import hashlib
import uuid
from dataclasses import replace

import numpy as np

from pcclean import __version__
from pcclean.field_names import resolve_field_names
from pcclean.formats.conversion import get_color_field_names, is_scalar
from pcclean.formats.e57.elements import Number, Structure, Table, Vector
from pcclean.formats.e57.header import CARTESIAN, COLORS, E57Header, Scan
from pcclean.formats.e57.limits import LIMIT_STRUCTURES, get_conventional_limits
from pcclean.formats.precision import get_finite_range, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray, StoredCloud

_GUID_SAMPLE_ROWS = 1000


def convert_to_e57_schema(cloud: StoredCloud) -> tuple[StoredCloud, E57Header]:
    """Return `cloud` with the standard's field names, and a header for it."""
    fields, resolved_names = dict(cloud.fields), resolve_field_names(cloud.fields)
    is_las = cloud.header is not None and cloud.header.is_las
    scan: Structure = {"guid": _make_guid(cloud, "scan")}
    if color_names := get_color_field_names(cloud):
        colors = {name: fields.pop(source) for name, source in zip(COLORS, color_names, strict=True)}
        scan |= _make_limits(colors)
        fields |= colors
    if (name := resolved_names.get("intensity")) and is_scalar(fields[name]):
        fields["intensity"] = fields.pop(name)
        scan |= _make_limits({"intensity": fields["intensity"]}, 65535 if is_las else 0)
    number_name, count_name = (resolved_names.get(name, "") for name in ("return_number", "number_of_returns"))
    if all(
        name and is_scalar(fields[name]) and is_integer_in_range(fields[name], 1, 255)
        for name in (number_name, count_name)
    ):
        fields["returnIndex"] = fields.pop(number_name).astype(np.uint8).map(lambda chunk: chunk - 1)
        fields["returnCount"] = fields.pop(count_name).astype(np.uint8)
    # The writer widens the type if it cannot represent the positions.
    is_float32 = cloud.header is not None and cloud.header.is_float32
    scan["points"] = Table(dict.fromkeys(CARTESIAN, Number("single" if is_float32 else "double")))
    elements = {
        "formatName": "ASTM E57 3D Imaging Data File",
        "guid": _make_guid(cloud, "file"),
        "versionMajor": Number("integer", 1, 1, 1),
        "versionMinor": Number("integer", 0, 0, 0),
        "e57LibraryVersion": f"pcclean {__version__}",
        "coordinateMetadata": (cloud.header and cloud.header.wkt) or "",
        "images2D": Vector([]),
    }
    return replace(cloud, fields=fields), E57Header(format="e57", elements=elements, scans=(Scan(scan),))


def _make_limits(fields: dict[str, ChunkedArray], min_maximum: int = 0) -> Structure:
    """Return the limits structure of `fields`, which share one range."""
    ranges = [get_finite_range(values) for values in fields.values()]
    is_integer = all(values.dtype.kind != "f" for values in fields.values())
    # Integers have at least 8 bits, even if they are all dark.
    high = max(min_maximum, 255 * is_integer, *(high for _, high in ranges))
    limits = get_conventional_limits((min(0, *(low for low, _ in ranges)), high))
    bounds = [
        Number("integer", bound, *limits) if is_integer and high < 2**53 else Number("double", bound)
        for bound in limits
    ]
    structure = {
        name + suffix: bound for name in fields for suffix, bound in zip(("Minimum", "Maximum"), bounds, strict=True)
    }
    return {LIMIT_STRUCTURES[next(iter(fields))]: structure}


def _make_guid(cloud: StoredCloud, label: str) -> str:
    """Return a GUID derived from the positions of `cloud`, so that the output is reproducible."""
    sample = cloud.positions.take_every(1 + len(cloud) // _GUID_SAMPLE_ROWS)
    return f"{{{uuid.uuid5(uuid.NAMESPACE_OID, f'{label} {len(cloud)} {hashlib.sha256(sample).hexdigest()}')}}}"
