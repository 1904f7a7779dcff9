"""Interpret a coordinate reference system (CRS) with pyproj, which is imported only for a file that has one."""

import math
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from pcclean.cloud import DEGREE, Header, Unit

if TYPE_CHECKING:
    import pyproj

_MODEL_KEY, _CITATION_KEY, _GEOGRAPHIC_KEY, _ANGULAR_UNIT_KEY = 1024, 1026, 2048, 2054
_PROJECTED_KEY, _PROJECTED_CITATION_KEY, _TRANSFORM_KEY, _LINEAR_UNIT_KEY = 3072, 3073, 3075, 3076
_VERTICAL_KEY, _VERTICAL_UNIT_KEY = 4096, 4099
_GEOGRAPHIC_MODEL = 2
_DOUBLES_TAG = 34736
_USER_DEFINED = 32767


@dataclass(frozen=True)
class Crs:
    """The attributes of `Header` that a CRS determines. A unit is None if it is not declared or not recognized."""

    name: str
    wkt: str | None = None
    horizontal_unit: Unit | None = None
    vertical_unit: Unit | None = None


def apply_crs[H: Header](header: H, definitions: Iterable[Crs | None]) -> H:
    """Return `header` with the CRS in `definitions`. Of several, the first that declares an attribute determines it."""
    known = [crs for crs in definitions if crs]
    if not known:
        return header
    unit = next((crs.horizontal_unit for crs in known if crs.horizontal_unit), None)
    return replace(
        header,
        crs=known[0].name,
        wkt=next((crs.wkt for crs in known if crs.wkt), None),
        horizontal_unit=unit,
        vertical_unit=next((crs.vertical_unit for crs in known if crs.vertical_unit), None),
        geographic_evidence=f"the coordinate system is {known[0].name}" if unit and unit.is_angular else None,
    )


@lru_cache(maxsize=16)
def parse_crs_text(text: str) -> Crs | None:
    """Interpret `text`: WKT, an authority code or a PROJ string. Text that pyproj rejects gives only a name."""
    text = text.strip("\0 \t\r\n")
    if not text.strip("'\""):
        return None
    is_wkt = "[" in text and '"' in text
    # pyproj would take any other text for the approximate name of a CRS in its database.
    crs = _load_crs(text) if is_wkt or ":" in text or "+proj=" in text else None
    if crs is None:
        return Crs(text.split('"')[1] or "unnamed", text) if is_wkt else Crs(text)
    return Crs(crs.name or "unnamed", text if is_wkt else _format_wkt(crs), *_get_units(crs))


@lru_cache(maxsize=16)
def parse_geotiff_keys(directory: bytes, strings: str, doubles: bytes) -> Crs | None:
    """Interpret a GeoKeyDirectoryTag, whose keys index into `strings` and `doubles`. None if it defines no CRS."""
    codes, texts, numbers = {}, {}, {}
    for key, location, length, value in struct.iter_unpack("<4H", directory[8 : len(directory) // 8 * 8]):
        if location == _DOUBLES_TAG and 8 * value + 8 <= len(doubles):
            (numbers[key],) = struct.unpack_from("<d", doubles, 8 * value)
        elif location:
            texts[key] = strings[value : value + length].strip("|\0 ").partition("|")[0]
        elif value:
            codes[key] = value
    is_projected = _PROJECTED_KEY in codes or _TRANSFORM_KEY in codes
    model = codes.get(_MODEL_KEY, _GEOGRAPHIC_MODEL if _GEOGRAPHIC_KEY in codes else None)
    is_geographic = not is_projected and model == _GEOGRAPHIC_MODEL
    if not is_geographic and not codes.keys() & {_PROJECTED_KEY, _TRANSFORM_KEY, _GEOGRAPHIC_KEY, _LINEAR_UNIT_KEY}:
        return None
    code = codes.get(_GEOGRAPHIC_KEY if is_geographic else _PROJECTED_KEY, _USER_DEFINED)
    horizontal, vertical = _load_epsg_crs(code), _load_epsg_crs(codes.get(_VERTICAL_KEY, _USER_DEFINED))
    crs_units = _get_units(horizontal) if horizontal else (DEGREE if is_geographic else None, None)
    # Some writers put a geographic code in the projected key, so the CRS decides which unit key applies.
    unit_key = _ANGULAR_UNIT_KEY if crs_units[0] and crs_units[0].is_angular else _LINEAR_UNIT_KEY
    vertical = vertical if vertical and vertical.is_vertical else None
    horizontal_unit = _find_unit(codes.get(unit_key), unit_key == _ANGULAR_UNIT_KEY) or crs_units[0]
    vertical_unit = _find_unit(codes.get(_VERTICAL_UNIT_KEY), False) or _get_units(vertical)[1] or crs_units[1]
    citation = texts.get(_PROJECTED_CITATION_KEY) or texts.get(_CITATION_KEY)
    name = f"EPSG:{code}" if code < _USER_DEFINED else citation or "user-defined"
    if horizontal is None and horizontal_unit and not is_geographic:
        from pcclean.formats.geotiff import build_projected_crs

        horizontal = build_projected_crs(numbers | codes, name, horizontal_unit.size)
    wkt = _format_wkt(_combine_crs(horizontal, vertical, horizontal_unit, vertical_unit)) if horizontal else None
    return Crs(name, wkt, horizontal_unit, vertical_unit)


def _load_crs(definition: str) -> pyproj.CRS | None:
    import pyproj

    with suppress(pyproj.exceptions.CRSError):
        return pyproj.CRS(definition)
    return None


def _load_epsg_crs(code: int) -> pyproj.CRS | None:
    return _load_crs(f"EPSG:{code}") if code < _USER_DEFINED else None


def _format_wkt(crs: pyproj.CRS) -> str:
    """Return WKT 1, which LAS 1.4 specifies, or WKT 2 for a CRS that WKT 1 cannot express."""
    import pyproj

    with suppress(pyproj.exceptions.CRSError):
        return crs.to_wkt("WKT1_GDAL")
    return crs.to_wkt()


def _combine_crs(
    horizontal: pyproj.CRS, vertical: pyproj.CRS | None, horizontal_unit: Unit | None, vertical_unit: Unit | None
) -> pyproj.CRS:
    """Return the CRS that GeoTIFF keys describe, in which the unit keys override the units of the EPSG codes."""
    import pyproj

    horizontal = _replace_linear_unit(horizontal, horizontal_unit) if horizontal.is_projected else horizontal
    if len(horizontal.axis_info) != 2 or vertical_unit is None:
        return horizontal
    if vertical is None:
        if horizontal_unit and math.isclose(horizontal_unit.size, vertical_unit.size):
            return horizontal
        vertical = pyproj.CRS('VERT_CS["unknown",VERT_DATUM["unknown",2005],UNIT["metre",1],AXIS["Up",UP]]')
    vertical = _replace_linear_unit(vertical, vertical_unit)
    return pyproj.crs.CompoundCRS(f"{horizontal.name} + {vertical.name}", [horizontal, vertical])


def _replace_linear_unit(crs: pyproj.CRS, unit: Unit | None) -> pyproj.CRS:
    import pyproj

    definition = crs.to_json_dict()
    if unit is None or math.isclose(crs.axis_info[0].unit_conversion_factor, unit.size) or crs.is_compound:
        return crs
    definition.pop("id", None)
    for axis in definition["coordinate_system"]["axis"]:
        axis["unit"] = {"type": "LinearUnit", "name": unit.name, "conversion_factor": unit.size}
    return pyproj.CRS.from_json_dict(definition)


def _get_units(crs: pyproj.CRS | None) -> tuple[Unit | None, Unit | None]:
    """Return the units of the horizontal and vertical axes of `crs`."""
    horizontal = vertical = None
    for axis in crs.axis_info if crs else ():
        if not 0 < axis.unit_conversion_factor < math.inf:
            continue
        if axis.direction in ("up", "down"):
            vertical = Unit(axis.unit_name, axis.unit_conversion_factor)
        elif crs and horizontal is None:
            horizontal = _make_unit(axis.unit_name, axis.unit_conversion_factor, crs.is_geographic)
    return horizontal, vertical


def _find_unit(code: int | None, is_angular: bool) -> Unit | None:
    """Return the EPSG unit `code`, or None if it is not a unit of that kind."""
    if code is None:
        return None
    from pyproj.database import get_units_map

    for unit in get_units_map("EPSG", "angular" if is_angular else "linear").values():
        if unit.code == str(code) and unit.conv_factor:
            return _make_unit(unit.name, unit.conv_factor, is_angular)
    return None


def _make_unit(name: str, si_size: float, is_angular: bool) -> Unit:
    return Unit(name, round(math.degrees(si_size), 12) if is_angular else si_size, is_angular)
