"""Build the projected CRS that GeoTIFF keys define by its parameters instead of an EPSG code. Imports pyproj."""

from collections.abc import Mapping

import pyproj
from pyproj.crs import CoordinateOperation, Datum, Ellipsoid, GeographicCRS, ProjectedCRS
from pyproj.crs.datum import CustomDatum, CustomEllipsoid

_GEOGRAPHIC_KEY, _DATUM_KEY, _PRIME_MERIDIAN_KEY, _ANGULAR_UNIT_KEY, _ELLIPSOID_KEY = 2048, 2050, 2051, 2054, 2056
_SEMI_MAJOR_KEY, _SEMI_MINOR_KEY, _INVERSE_FLATTENING_KEY = 2057, 2058, 2059
_DATUM_SHIFT_KEY, _PROJECTION_KEY, _TRANSFORM_KEY = 2062, 3074, 3075
_GREENWICH, _DEGREE_CODES, _USER_DEFINED = 8901, (9102, 9122), 32767
_LAMBERT_2SP, _LAMBERT_1SP = 8, 9
_PROJ_NAMES = {1: "tmerc", _LAMBERT_2SP: "lcc", _LAMBERT_1SP: "lcc", 10: "laea", 11: "aea", 16: "sterea", 18: "cass"}
# Writers differ in which of the keys for the natural origin, the false origin and the center they use.
_PARAMETER_KEYS = {
    "lat_1": (3078,),
    "lat_2": (3079,),
    "lon_0": (3084, 3080, 3088),
    "lat_0": (3085, 3081, 3089),
    "x_0": (3086, 3082, 3090),
    "y_0": (3087, 3083, 3091),
    "k_0": (3092, 3093),
}


def build_projected_crs(keys: Mapping[int, float], name: str, meters_per_unit: float) -> pyproj.CRS | None:
    """Return the CRS that the numeric `keys` define, with axes in meters. None if it is incomplete or unsupported."""
    if keys.get(_ANGULAR_UNIT_KEY, _DEGREE_CODES[0]) not in _DEGREE_CODES:
        return None
    try:
        conversion, geographic_crs = _build_conversion(keys, meters_per_unit), _build_geographic_crs(keys)
        return ProjectedCRS(conversion, name, geodetic_crs=geographic_crs) if conversion and geographic_crs else None
    except pyproj.exceptions.CRSError:
        return None


def _get_code(keys: Mapping[int, float], key: int) -> int | None:
    return int(keys[key]) if 0 < keys.get(key, 0) < _USER_DEFINED else None


def _build_conversion(keys: Mapping[int, float], meters_per_unit: float) -> CoordinateOperation | None:
    if code := _get_code(keys, _PROJECTION_KEY):
        return CoordinateOperation.from_epsg(code)
    transform = _get_code(keys, _TRANSFORM_KEY)
    parameters = {
        name: next((keys[key] for key in aliases if keys.get(key)), 0.0)
        for name, aliases in _PARAMETER_KEYS.items()
        if any(key in keys for key in aliases)
    }
    if transform not in _PROJ_NAMES or "lon_0" not in parameters:
        return None
    parameters |= {name: parameters.get(name, 0.0) * meters_per_unit for name in ("x_0", "y_0")}
    if transform == _LAMBERT_1SP:
        parameters |= dict.fromkeys(("lat_1", "lat_2"), parameters.get("lat_0", 0.0))
    elif transform == _LAMBERT_2SP:
        parameters.pop("k_0", None)
    return pyproj.CRS({"proj": _PROJ_NAMES[transform], **parameters}).coordinate_operation


def _build_geographic_crs(keys: Mapping[int, float]) -> pyproj.CRS | None:
    if code := _get_code(keys, _GEOGRAPHIC_KEY):
        return pyproj.CRS.from_epsg(code)
    if keys.get(_PRIME_MERIDIAN_KEY, _GREENWICH) != _GREENWICH or keys.get(_DATUM_SHIFT_KEY):
        return None
    if code := _get_code(keys, _DATUM_KEY):
        return GeographicCRS("unknown", Datum.from_epsg(code))
    if code := _get_code(keys, _ELLIPSOID_KEY):
        ellipsoid = Ellipsoid.from_epsg(code)
    elif _SEMI_MAJOR_KEY in keys and _INVERSE_FLATTENING_KEY in keys:
        ellipsoid = CustomEllipsoid("unknown", keys[_SEMI_MAJOR_KEY], keys[_INVERSE_FLATTENING_KEY])
    elif _SEMI_MAJOR_KEY in keys and _SEMI_MINOR_KEY in keys:
        ellipsoid = CustomEllipsoid("unknown", keys[_SEMI_MAJOR_KEY], semi_minor_axis=keys[_SEMI_MINOR_KEY])
    else:
        return None
    return GeographicCRS("unknown", CustomDatum("unknown", ellipsoid))
