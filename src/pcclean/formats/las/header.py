"""The header block and variable-length records of a LAS file."""

import struct
from dataclasses import dataclass, field, replace
from typing import Self

from pcclean.cloud import Header
from pcclean.formats import WarningCallback
from pcclean.formats.crs import Crs, parse_crs_text, parse_geotiff_keys

PROJECTION_USER_ID = b"LASF_Projection"
WKT_KEY = (PROJECTION_USER_ID, 2112)
EXTRA_BYTES_KEY = (b"LASF_Spec", 4)
WAVEFORMS_KEY = (b"LASF_Spec", 65535)
LASZIP_KEY = (b"laszip encoded", 22204)
COPC_INFO_KEY, COPC_HIERARCHY_KEY = (b"copc", 1), (b"copc", 1000)
_GEOTIFF_DIRECTORY_KEY, _GEOTIFF_STRINGS_KEY = (PROJECTION_USER_ID, 34735), (PROJECTION_USER_ID, 34737)
_GEOTIFF_DOUBLES_KEY = (PROJECTION_USER_ID, 34736)
# COPC's octree and LAStools' quadtree store file offsets of points, which a rewrite invalidates.
_SPATIAL_INDEX_KEYS = {COPC_INFO_KEY, COPC_HIERARCHY_KEY, (b"entwine", 1), (b"entwine", 1000), (b"LAStools", 30)}


@dataclass(frozen=True)
class Vlr:
    """A VLR or EVLR as raw bytes. laspy's class truncates full-length names and re-encodes the records it parses."""

    user_id: bytes
    record_id: int
    description: bytes
    data: bytes
    is_extended: bool = False
    reserved: int = 0

    @staticmethod
    def get_header_struct(is_extended: bool) -> struct.Struct:
        return struct.Struct("<H16sHQ32s" if is_extended else "<H16sHH32s")

    @property
    def key(self) -> tuple[bytes, int]:
        return self.user_id.partition(b"\0")[0], self.record_id

    def encode(self) -> bytes:
        prefix = self.get_header_struct(self.is_extended).pack(
            self.reserved, self.user_id, self.record_id, len(self.data), self.description
        )
        return prefix + self.data


@dataclass(frozen=True, eq=False, kw_only=True)
class LasHeader(Header):
    minor_version: int
    point_format: int
    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    vlrs: tuple[Vlr, ...] = ()
    block: bytes = b""
    """The source's header block, whose IDs, names and dates are preserved. Empty for a new file."""
    padding: bytes = b""
    """The bytes between the last VLR and the point data."""
    extra_descriptors: dict[str, bytes] = field(default_factory=dict)
    """The descriptor of each field stored in extra bytes; empty for bytes that the file does not describe."""
    has_standard_gps_time: bool = False
    """Whether a new file has adjusted standard GPS time instead of week time. That of a source is in `block`."""

    def find_payloads(self, key: tuple[bytes, int]) -> list[bytes]:
        return [vlr.data for vlr in self.vlrs if vlr.key == key]

    def parse_crs_records(self) -> list[Crs | None]:
        """Return the CRS of each WKT record, then of each GeoTIFF record."""
        texts = [
            data.decode(errors="replace")
            for data in (*self.find_payloads(WKT_KEY), *self.find_payloads((b"liblas", 2112)))
        ]
        strings = b"".join(self.find_payloads(_GEOTIFF_STRINGS_KEY)[:1]).decode("latin-1")
        doubles = b"".join(self.find_payloads(_GEOTIFF_DOUBLES_KEY)[:1])
        directories = self.find_payloads(_GEOTIFF_DIRECTORY_KEY)
        return [*map(parse_crs_text, texts), *(parse_geotiff_keys(keys, strings, doubles) for keys in directories)]

    def drop_spatial_index(self, warn: WarningCallback, *, is_rebuilt: bool) -> Self:
        stale_keys = {vlr.key for vlr in self.vlrs} & _SPATIAL_INDEX_KEYS
        if stale_keys and not is_rebuilt:
            label = "spatial index" if stale_keys == {(b"LAStools", 30)} else "COPC index"
            warn(f"the {label} is omitted, because it would no longer match the points: the output is not indexed")
        return replace(self, vlrs=tuple(vlr for vlr in self.vlrs if vlr.key not in stale_keys))

    def list_format_specific_metadata(self) -> list[str]:
        keys = [vlr.key for vlr in self.vlrs]
        other_count = sum(
            key[0] != PROJECTION_USER_ID and key not in (EXTRA_BYTES_KEY, WAVEFORMS_KEY, *_SPATIAL_INDEX_KEYS)
            for key in keys
        )
        return ["the waveforms"] * (WAVEFORMS_KEY in keys) + [f"{other_count} variable-length records"] * bool(
            other_count
        )
