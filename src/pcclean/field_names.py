"""Canonical field names, and their resolution from the aliases that files use."""

import re
from collections.abc import Iterable

COLOR_FIELDS = ("red", "green", "blue")
NORMAL_FIELDS = ("nx", "ny", "nz")
# Only fields known to be continuous are interpolated: any other may be a class, an ID or a timestamp.
INTERPOLATED_FIELDS = (*COLOR_FIELDS, "alpha", "nir", "intensity")

OUTLIER_FIELD = "outlier"
SOURCE_TEXT_PREFIX = "__source_text__"
"""Followed by a field's name, the internal field with its original text: see `formats/ascii/source_text.py`."""
# The ASPRS classes for noise.
LOW_NOISE, HIGH_NOISE = 7, 18

# Aliases are lowercase, without punctuation, and separated by spaces.
_ALIASES = {
    "red": "r diffusered colorred colourred colorr",
    "green": "g diffusegreen colorgreen colourgreen colorg",
    "blue": "b diffuseblue colorblue colourblue colorb",
    "alpha": "diffusealpha",
    "nir": "infrared nearinfrared",
    "nx": "normalx xnormal normx",
    "ny": "normaly ynormal normy",
    "nz": "normalz znormal normz",
    "intensity": "i",
    "classification": "class",
    "gps_time": "",
    "return_number": "",
    "number_of_returns": "returncount",
    "scan_direction_flag": "",
    "edge_of_flight_line": "flightlineedge",
    "scan_angle_rank": "",
    "scan_angle": "",
    "scanner_channel": "scanchannel",
    "user_data": "",
    "point_source_id": "",
    "synthetic": "syntheticflag",
    "key_point": "keypointflag",
    "withheld": "withheldflag",
    "overlap": "overlapflag",
}


def strip_unit(name: str) -> str:
    """Remove a trailing bracketed unit or range from `name`."""
    return re.sub(r"\s*[(\[].*", "", name)


def normalize_field_name(name: str) -> str:
    """Lowercase `name`, and remove punctuation and CloudCompare's "scalar_" prefix."""
    return re.sub(r"[\W_]", "", name.lower().removeprefix("scalar_"))


_CANONICAL_NAMES = {
    alias: canonical
    for canonical, aliases in _ALIASES.items()
    for alias in (normalize_field_name(canonical), *aliases.split())
}


def resolve_field_names(names: Iterable[str]) -> dict[str, str]:
    """Return {canonical name: field name} for the recognized `names`. A canonical name takes priority over aliases."""
    resolved: dict[str, str] = {}
    names = list(names)
    # Beside j, i is a grid index and not intensity.
    for name in [name for name in names if name not in ("i", "I")] if {"j", "J"} & set(names) else names:
        canonical = _CANONICAL_NAMES.get(normalize_field_name(strip_unit(name)))
        if canonical and (canonical not in resolved or name == canonical):
            resolved[canonical] = name
    # A one-letter name is ambiguous: "r" is red only if green and blue are also present.
    if not all(channel in resolved for channel in COLOR_FIELDS):
        resolved = {
            canonical: name for canonical, name in resolved.items() if canonical not in COLOR_FIELDS or len(name) > 1
        }
    return resolved


def resolve_field_group(group: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return the element of `names` for each canonical name in `group`, or [] if any is missing."""
    resolved = resolve_field_names(names)
    members = [resolved.get(canonical, "") for canonical in group]
    return members if all(members) else []


def get_computed_field_names(names: Iterable[str]) -> set[str]:
    """Return the `names` of fields that denoising or upsampling may have recomputed."""
    return {
        name
        for canonical, name in resolve_field_names(names).items()
        if canonical in (*INTERPOLATED_FIELDS, *NORMAL_FIELDS)
    }


def get_public_field_names(names: Iterable[str]) -> list[str]:
    """Return `names` without the internal fields that hold the source text of a numeric column."""
    return [name for name in names if not name.startswith(SOURCE_TEXT_PREFIX)]
