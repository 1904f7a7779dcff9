"""The PCD header and its parser."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Self

import numpy as np
from pydantic import ValidationError
from pypcd4 import Encoding, MetaData

from pcclean.errors import FormatError
from pcclean.formats.ascii.source_text import SourceTextHeader

AXIS_FIELDS = ("x", "y", "z")
PADDING_FIELD = "_"
PACKED_COLOR_FIELDS = ("rgb", "rgba")
CHANNEL_SHIFTS = {"red": 16, "green": 8, "blue": 0, "alpha": 24}
_MAX_VALUES_PER_POINT = 100_000


@dataclass(frozen=True, eq=False, kw_only=True)
class PcdHeader(SourceTextHeader):
    dtypes: dict[str, np.dtype] = field(default_factory=dict)
    """The declared fields in file order, with color still packed."""
    axis_names: tuple[str, ...] = AXIS_FIELDS
    encoding: Encoding = Encoding.BINARY
    height: int = 1
    viewpoint: tuple[float, ...] = (0, 0, 0, 1, 0, 0, 0)
    comments: tuple[str, ...] = ("# .PCD v0.7 - Point Cloud Data file format",)
    color_padding_byte: int = 0
    """The fourth byte of a packed color without alpha."""
    has_integer_colors: bool = False
    """Whether the text of a packed color of TYPE F is the integer with the same bits, as some versions of PCL write."""
    decimals: tuple[int | None, ...] = (None, None, None)

    def with_rows(self, indices: np.ndarray, point_count: int) -> Self:
        return super().with_rows(indices, point_count)._without_grid()

    def without_rows(self, dropped_indices: np.ndarray, point_count: int) -> Self:
        return super().without_rows(dropped_indices, point_count)._without_grid() if len(dropped_indices) else self

    def with_new_points(self, point_count: int) -> Self:
        return super().with_new_points(point_count)._without_grid()

    def _without_grid(self) -> Self:
        if self.height == 1:
            return self
        warning = "the cloud is no longer organized, because its points do not correspond to the original pixels"
        return replace(self, height=1, is_organized=False, pending_warnings=(*self.pending_warnings, warning))

    def list_format_specific_metadata(self) -> list[str]:
        is_present = {
            "the organized cloud's grid": self.height > 1,
            "the viewpoint": self.viewpoint != PcdHeader.viewpoint,
            "the comments": any(not comment.startswith("# .PCD") for comment in self.comments),
        }
        return [name for name in is_present if is_present[name]]


def find_field(names: Iterable[str], expected_names: Sequence[str]) -> str | None:
    """Return the first of `expected_names` that `names` has, in lowercase or else in any other case."""
    matches = (name for name in names if name.lower() in expected_names)
    return min(matches, key=lambda name: (not name.islower(), expected_names.index(name.lower())), default=None)


def parse_header(lines: list[str]) -> tuple[MetaData, list[str], list[np.dtype]]:
    """Return the validated metadata, field names and field dtypes, with defaults for entries that old files omit."""
    entries = {tokens[0].lower(): tokens[1:] for tokens in map(str.split, lines) if tokens and tokens[0][0] != "#"}
    names = entries.get("fields") or entries.get("columns", [])
    if "type" in entries:
        entries["type"] = [code.upper() for code in entries["type"]]
    # A field with COUNT 0, which Ouster's driver writes as padding, has no values.
    is_present = [count != "0" for count in entries.get("count", [])]
    if not all(is_present) and all(len(entries.get(key, names)) == len(names) for key in ("size", "type", "count")):
        entries |= {
            key: list(compress(entries[key], is_present)) for key in ("size", "type", "count") if key in entries
        }
        names = list(compress(names, is_present))
    values: dict[str, object] = {"fields": names, "count": [1] * len(names), "type": ["F"] * len(names)}
    values |= {key: entries[key] for key in ("size", "type", "count", "viewpoint") if key in entries}
    values |= {key: " ".join(entries[key]).lower() for key in ("width", "height", "points", "data") if key in entries}
    try:
        metadata = MetaData.model_validate({"width": values.get("points"), "points": values.get("width")} | values)
    except ValidationError as error:
        keyword = str(error.errors()[0]["loc"][0]).upper()
        raise FormatError(f"invalid header: missing or invalid {keyword} line") from error
    if not len(names) == len(metadata.size) == len(metadata.type) == len(metadata.count):
        raise FormatError("invalid header: FIELDS, SIZE, TYPE and COUNT differ in length")
    if "points" not in values:
        metadata = metadata.derive(points=metadata.width * metadata.height)
    if metadata.points != metadata.width * metadata.height:
        raise FormatError(
            f"invalid header: POINTS is {metadata.points}, but WIDTH x HEIGHT is {metadata.width} x {metadata.height}"
        )
    codes = [f"{kind.lower()}{size}" for kind, size in zip(metadata.type, metadata.size, strict=True)]
    if not all(re.fullmatch("[iu][1248]|f[48]", code) for code in codes) or sum(metadata.count) > _MAX_VALUES_PER_POINT:
        raise FormatError("invalid header: a field has an unsupported SIZE or COUNT")
    return metadata, names, [np.dtype(code) for code in codes]
