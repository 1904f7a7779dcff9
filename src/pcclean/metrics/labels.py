"""Names of classes and units. The CLI imports this module at startup, so it must not import numpy."""

_UNIT_SYMBOLS = {"metre": "m", "meter": "m", "foot": "ft", "US survey foot": "ftUS", "millimetre": "mm"}
_ASPRS_CLASS_NAMES = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    9: "water",
    10: "rail",
    11: "road surface",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
}


def get_unit_symbol(unit: str | None) -> str:
    """Return the symbol of the unit named `unit`, its name if it has none, or an empty string for None."""
    return _UNIT_SYMBOLS.get(unit, unit) if unit else ""


def format_length(length: float, unit: str | None) -> str:
    return f"{length:.3g} {get_unit_symbol(unit)}".rstrip()


def format_coordinate(value: float) -> str:
    """Return `value` to about a millimeter in projected coordinates, and to a decimeter if it may be in degrees."""
    if abs(value) > 360:
        return f"{value:.3f}"
    return f"{round(value, 6):.9g}" if abs(value) >= 0.01 else f"{value:.4g}"


def format_class(point_class: int) -> str:
    """Return `point_class` with its ASPRS name, if it has one."""
    name = _ASPRS_CLASS_NAMES.get(point_class)
    return f"{point_class} ({name})" if name else str(point_class)
