"""The metadata needed to write a text file back in its original layout."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

import numpy as np

from pcclean.formats.ascii.formatter import WriteDialect
from pcclean.formats.ascii.source_text import SourceTextHeader


class LineType(Enum):
    COMMENT = auto()
    COLUMN_NAMES = auto()
    POINT_COUNT = auto()
    SUMMARY = auto()
    """A spreadsheet's row of totals or averages, which is not written back."""


@dataclass(frozen=True)
class NonDataLine:
    row_index: int
    """The number of points that precede the line."""
    text: str
    line_type: LineType = LineType.COMMENT
    prefix: str = ""
    """The text before the first name in a COLUMN_NAMES line, such as CloudCompare's `//`."""


@dataclass(frozen=True)
class ColumnFormat:
    """The format of a coordinate column or, if `axis` is None, of the field `name`."""

    name: str
    axis: int | None = None
    decimals: int | None = None
    missing_token: str = "nan"
    is_quoted: bool = False
    label: str | None = None
    """The column's name in the file, which may differ from the field's."""
    has_fixed_decimals: bool = False
    """Whether more decimals would change the meaning, because the decimal mark may be a thousands separator."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TextHeader(SourceTextHeader):
    dialect: WriteDialect
    column_formats: tuple[ColumnFormat, ...]
    non_data_lines: tuple[NonDataLine, ...] = ()
    has_bom: bool = False
    encoding: str = "utf-8"
    is_generated: bool = False
    """True for a default layout created by the writer, whose COLUMN_NAMES line is still empty."""

    def has_line(self, line_type: LineType) -> bool:
        return any(line.line_type is line_type for line in self.non_data_lines)

    def is_compatible_with(self, format: str) -> bool:
        """Return whether readers of `format` accept this layout."""
        if format in (self.format, "txt", "asc"):
            return True
        has_count = self.has_line(LineType.POINT_COUNT)
        if self.dialect.separator.isspace():
            return format == ("pts" if has_count else "xyz")
        return format == "csv" and not has_count

    def with_rows(self, indices: np.ndarray, point_count: int) -> Self:
        header = super().with_rows(indices, point_count)
        if (np.diff(indices) < 0).any():
            return replace(header, non_data_lines=self.with_new_points(len(indices)).non_data_lines)
        lines = (replace(line, row_index=int(np.searchsorted(indices, line.row_index))) for line in self.non_data_lines)
        return replace(header, non_data_lines=tuple(lines))

    def without_rows(self, dropped_indices: np.ndarray, point_count: int) -> Self:
        lines = (
            replace(line, row_index=line.row_index - int(np.searchsorted(dropped_indices, line.row_index)))
            for line in self.non_data_lines
        )
        return replace(super().without_rows(dropped_indices, point_count), non_data_lines=tuple(lines))

    def with_new_points(self, point_count: int) -> Self:
        # Comments between rows move to the top, and multiple scans are merged.
        comments = [line for line in self.non_data_lines if line.row_index and line.line_type is LineType.COMMENT]
        preamble = [line for line in self.non_data_lines if not line.row_index]
        lines = (*(replace(line, row_index=0) for line in comments), *preamble)
        return replace(super().with_new_points(point_count), non_data_lines=lines)

    def list_format_specific_metadata(self) -> list[str]:
        return ["the comments and title lines"] if self.has_line(LineType.COMMENT) else []
