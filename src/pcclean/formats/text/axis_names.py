"""Find the coordinate columns by their names, or by the `columns` option."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from pcclean.cloud import METER, Unit
from pcclean.errors import FormatError
from pcclean.field_names import normalize_field_name, resolve_field_names, strip_unit
from pcclean.formats.column_option import are_column_numbers

_CARTESIAN_NAMES = (
    ("x", "y"),
    ("easting east eastings ost rechtswert", "northing north northings nord hochwert"),
    ("e", "n"),
    ("points0 pointsmxyz0", "points1 pointsmxyz1"),
)
_GEOGRAPHIC_NAMES = (
    "longitude lon long lng longitud lngengrad laengengrad längengrad",
    "latitude lat latitud breitengrad",
)
# "hhe" is the normalized form of "höhe" from a file in a Windows code page.
_HEIGHT_NAMES = "z points2 pointsmxyz2 elevation elev el height h altitude alt level rl depth hoehe höhe hhe"
_AXIS_AFFIX = re.compile(
    r"^(position|pos|point|pt|coordinate|coord|cartesian|field|utm|gps|gnss|wgs84|decimal)"
    r"|(coordinate|coord|pos|utm|local|world|wgs84|dd|degrees|deg)$"
)
_AXIS_LETTER = re.compile(r"(?<![a-zA-Z])[xyzXYZ](?![a-z])|(?<=[a-z]{2})[XYZ](?![a-z])")
# Vectors other than the position whose components are also named after x, y and z.
_OTHER_VECTOR = re.compile(r"norm|vel|acc|gyr|mag|rot|quat|dir|sigma|std|err|scale|delta|offset|origin|^[dnsv]_")
_NON_COORDINATE_NAME = re.compile(
    r"(point|laser|channel|frame|scan|measurement)?(id|index|no|nr|number)|point|name|label|frame|ring|channel"
    r"|\w*time\w*|t|row|col|column|azimuth|\w*angle|range|distance|reflectivity|reflectance|signal|ambient"
)
_UNIT_SUFFIX = re.compile(r"[(\[_ ]\s*([a-z]+)\s*[)\]]?$", re.IGNORECASE)
_UNITS = {
    alias: unit
    for aliases, unit in (
        ("m meter meters metre metres", METER),
        ("cm", Unit("centimetre", 0.01)),
        ("mm", Unit("millimetre", 0.001)),
        ("ft feet foot", Unit("foot", 0.3048)),
        ("usft ftus", Unit("US survey foot", 1200 / 3937)),
    )
    for alias in aliases.split()
}


@dataclass(frozen=True)
class Axes:
    indices: list[int]
    """The columns of x, y and z. `find_named_axes` omits z if no column is named for it."""
    geographic_evidence: str | None = None


def find_named_axes(names: Sequence[str]) -> Axes | None:
    """Return the columns whose `names` denote x, y and (if named) z, with longitude as x and latitude as y."""
    keys = [_normalize_axis_name(name) for name in names]
    for pair in (*_CARTESIAN_NAMES, _GEOGRAPHIC_NAMES):
        axes = [next((keys.index(key) for key in aliases.split() if key in keys), -1) for aliases in pair]
        if -1 not in axes:
            heights = [keys.index(key) for key in _HEIGHT_NAMES.split() if key in keys]
            return _describe_axes(axes + heights[:1], names, is_geographic=pair is _GEOGRAPHIC_NAMES)
    triples = list_axis_triples(names)
    return _describe_axes(triples[0], names) if triples else None


def list_axis_triples(names: Sequence[str]) -> list[list[int]]:
    """Return each triple of columns whose `names` differ only in the letters x, y and z, such as X1, Y1 and Z1."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for index, name in enumerate(map(strip_unit, names)):
        if (letter := _AXIS_LETTER.search(name)) and not _OTHER_VECTOR.search(name.lower()):
            groups[f"{name[: letter.start()]}*{name[letter.end() :]}"].setdefault(letter.group().lower(), index)
    return [[group[axis] for axis in "xyz"] for group in groups.values() if len(group) == 3]


def parse_units(axes: Axes, names: Sequence[str]) -> tuple[Unit | None, Unit | None]:
    """Return the linear units in the `names` of x and of z, as in "Z (ft)", or None for a name without one."""
    matches = (_UNIT_SUFFIX.search(names[axes.indices[axis]]) for axis in (0, 2))
    horizontal, vertical = (_UNITS.get(match.group(1).lower()) if match else None for match in matches)
    return horizontal, vertical


def exclude_non_coordinates(indices: Sequence[int], names: Sequence[str]) -> list[int]:
    """Return the `indices` whose `names` do not denote a known field, an index, a time or a polar measurement."""
    known_names = resolve_field_names(names).values()
    keys = {index: _normalize_axis_name(names[index]) or names[index].lower() for index in indices}
    return [
        index for index in indices if not (names[index] in known_names or _NON_COORDINATE_NAME.fullmatch(keys[index]))
    ]


def apply_column_option(entries: Sequence[str], names: Sequence[str]) -> tuple[Axes, list[str]]:
    """Return the axes that the `columns` option's `entries` select, and `names` with any that they supply.

    `names` has an empty string for each column that the file does not name.
    """
    text, indices = ",".join(entries), [_find_column(entry, names) for entry in entries]
    if are_column_numbers(entries):
        indices = [int(entry) - 1 for entry in entries]
        if max(indices) >= len(names):
            raise FormatError(f"columns is {text}, but the file has only {len(names)} columns")
    if len(set(indices)) == len(indices) == 3 and -1 not in indices:
        named = find_named_axes([names[index] for index in indices])
        if named and named.geographic_evidence and sorted(named.indices[:2]) == [0, 1]:
            horizontal = [indices[index] for index in named.indices[:2]]
            return Axes([*horizontal, indices[2]], named.geographic_evidence), list(names)
        return Axes(indices), list(names)
    named = find_named_axes(entries)
    is_valid_length = len(entries) == len(names) if any(names) else len(entries) <= len(names)
    if named and len(named.indices) == 3 and is_valid_length:
        return named, [name or (entries[index] if index < len(entries) else "") for index, name in enumerate(names)]
    found = f"the columns {', '.join(names)}" if any(names) else f"{len(names)} unnamed columns"
    raise FormatError(
        f"columns is {text}, but the file has {found}: give the three that hold x, y and z, "
        "or a name for every column that includes x, y and z"
    )


def _find_column(name: str, names: Sequence[str]) -> int:
    """Return the index of `name` in `names`, else of its match without case, unit and punctuation, else -1."""
    if name in names:
        return names.index(name)
    key, *keys = (normalize_field_name(strip_unit(text)) for text in (name, *names))
    return keys.index(key) if key and key in keys else -1


def _describe_axes(indices: list[int], names: Sequence[str], is_geographic: bool = False) -> Axes:
    x_name, y_name = names[indices[0]], names[indices[1]]
    if is_geographic or re.search(r"[\W_]deg|°", x_name, re.IGNORECASE):
        return Axes(indices, f"the columns are named {x_name} and {y_name}")
    return Axes(indices)


def _normalize_axis_name(name: str) -> str:
    key = normalize_field_name(re.sub(r"[_ ](m|mm|cm|ft|usft|deg)$", "", strip_unit(name), flags=re.IGNORECASE))
    return key if key.startswith("points") else _AXIS_AFFIX.sub("", key)
