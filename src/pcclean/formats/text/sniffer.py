"""Detect the layout of a text file from a sample of its lines: dialect, preamble and column types."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, product

from pcclean.errors import FormatError
from pcclean.field_names import resolve_field_names
from pcclean.formats import WarningCallback
from pcclean.formats.ascii.formatter import WriteDialect
from pcclean.formats.ascii.lines import LineReader, sample_lines
from pcclean.formats.ascii.parser import WHITESPACE_DIALECT, ColumnType, ParseDialect, is_missing_value, quote_excerpt
from pcclean.formats.binary import ByteSource
from pcclean.formats.column_option import are_column_numbers
from pcclean.formats.text.axes import is_id_column, select_axis_columns
from pcclean.formats.text.axis_names import Axes, apply_column_option, find_named_axes
from pcclean.formats.text.header import LineType, NonDataLine
from pcclean.formats.text.separators import (
    ZERO_PADDED,
    could_be_grouped_integers,
    is_thousands_separator,
    reject_ambiguous_commas,
    reject_mixed_separators,
)
from pcclean.formats.text.summary_rows import find_trailing_summary_lines, is_total_line

_SAMPLE_LINE_COUNT = 120
_MAX_TITLE_LINES = 100
# In order of preference, which breaks ties.
_DIALECTS = [ParseDialect(*options) for options in product((";", "\t", ",", "|", None), ".,", (False, True))]
# Spreadsheet errors such as #DIV/0! are invalid values, not comments.
_COMMENT = re.compile(r'\s*"?(#(?!N/A|[A-Z/0]+[!?])|//|%|!)+\s*')
_TWO_THOUSANDS_SEPARATORS = re.compile(r"(?<![\d.,])\d{1,3}([.,])\d{3}\1\d{3}")
_MESH_LINE = re.compile(r"\s*(v\s+[-+.\d]|f\s+\d+(/\S*)?\s+\d|[CN]?OFF\b|facet normal)")


@dataclass(frozen=True)
class TextLayout:
    """The layout of a text file. `names` and the lists after it have one entry per column."""

    parse_dialect: ParseDialect
    write_dialect: WriteDialect
    data_start: int
    """The index of the first data row among the non-blank lines."""
    preamble: tuple[NonDataLine, ...]
    axes: Axes
    names: list[str]
    """An empty string for each column that the file does not name."""
    column_types: list[ColumnType]
    decimals: list[int | None]
    missing_tokens: list[str]
    quoted_indices: frozenset[int] = frozenset()
    index_column: int | None = None
    """A column of row numbers whose name, such as i, would otherwise denote a measurement."""
    has_ambiguous_mark: bool = False
    """Whether the decimal comma of the coordinates could also be a thousands separator."""
    summary_lines: frozenset[str] = frozenset()
    """The lines of totals or averages at the end of the file."""

    def is_non_data(self, line: str) -> bool:
        return not _strip_separators(line, self.parse_dialect) or self.parse_non_data_line(0, line) is not None

    def parse_non_data_line(self, row_index: int, line: str) -> NonDataLine | None:
        """Parse `line` as a comment, a summary row, or a new scan's column names or point count, or return None."""
        if line in self.summary_lines or is_total_line(line):
            return NonDataLine(row_index, line, LineType.SUMMARY)
        for entry in self.preamble:
            if entry.line_type is LineType.COLUMN_NAMES and line.lstrip("\ufeff") == entry.text:
                return replace(entry, row_index=row_index)
            if entry.line_type is LineType.POINT_COUNT and parse_point_count(line, self.parse_dialect) is not None:
                return NonDataLine(row_index, line, LineType.POINT_COUNT)
        return NonDataLine(row_index, line) if _COMMENT.match(line) else None


def sniff_layout(source: ByteSource, column_entries: Sequence[str], warn: WarningCallback) -> TextLayout:
    """Detect the layout of `source` from its first lines and from lines sampled across the rest.

    `column_entries` are those of the `columns` option, or empty.
    """
    lines, line_numbers, head, is_complete = _read_first_lines(source)
    _reject_other_formats(head)
    sampled = [] if is_complete else sample_lines(source, _SAMPLE_LINE_COUNT)
    summary_lines = find_trailing_summary_lines(source)
    sample = head + [line for line in sampled if not _COMMENT.match(line) and line not in head]
    dialect, data_lines = _detect_dialect(
        [line for line in sample if not (line in summary_lines or is_total_line(line))]
    )
    if not data_lines:
        return _sniff_empty_layout(lines, line_numbers, head)
    rows = [dialect.split_cells(line) for line in data_lines]
    start = _find_data_start(lines, dialect, rows)
    title_count = sum(not _COMMENT.match(line) for line in lines[:start])
    if start == len(lines) or title_count > _MAX_TITLE_LINES or title_count > 4 + 2 * (len(lines) - start):
        raise _make_not_a_cloud_error(head[0], line_numbers[lines.index(head[0])])
    if start:
        # A title that resembles a row must not affect the column types.
        data_lines = [line for line in data_lines if line not in lines[:start]] or data_lines
        rows = [dialect.split_cells(line) for line in data_lines]
    preamble, names = _parse_preamble(lines[:start], line_numbers, dialect, rows, column_entries, warn)
    columns = [list(cells) for cells in zip(*rows, strict=True)]
    if is_thousands_separator(columns, dialect.decimal_mark):
        dialect = ParseDialect(dialect.separator, "." if dialect.decimal_mark == "," else ",", groups_integers=True)
    column_types = [_infer_column_type(cells, dialect) for cells in columns]
    if column_entries:
        axes, names = apply_column_option(column_entries, names)
    else:
        if dialect.separator == "," and not any(names):
            reject_ambiguous_commas(columns, line_numbers[start])
        axes = select_axis_columns(names, columns, column_types, dialect, warn)
        if not find_named_axes(names):
            string_columns = [columns[i] for i in range(min(axes.indices)) if column_types[i] is ColumnType.STRING]
            reject_mixed_separators(string_columns, line_numbers[start])
    index_column = _find_index_column(names, columns, axes)
    _refine_column_types(column_types, names, columns, axes, index_column, dialect, warn)
    return TextLayout(
        parse_dialect=dialect,
        write_dialect=_infer_write_dialect(data_lines[-1], dialect),
        data_start=start,
        preamble=preamble,
        axes=axes,
        names=names,
        column_types=column_types,
        decimals=[dialect.count_common_decimals(cells) for cells in columns],
        missing_tokens=[next(filter(is_missing_value, cells), "nan") for cells in columns],
        quoted_indices=_find_quoted_columns(data_lines, dialect),
        index_column=index_column,
        has_ambiguous_mark=_check_thousands_separator(columns, axes, dialect, line_numbers[start], warn),
        summary_lines=summary_lines,
    )


def _refine_column_types(
    column_types: list[ColumnType],
    names: list[str],
    columns: list[list[str]],
    axes: Axes,
    index_column: int | None,
    dialect: ParseDialect,
    warn: WarningCallback,
) -> None:
    """Mark the coordinates and the labels in `column_types`."""
    known_names = resolve_field_names(name for index, name in enumerate(names) if index != index_column).values()
    for index, (name, cells) in enumerate(zip(names, columns, strict=True)):
        may_be_label = name not in known_names and (name or index < min(axes.indices))
        if index in axes.indices:
            column_types[index] = ColumnType.COORDINATE
        elif column_types[index] is ColumnType.INTEGER and may_be_label:
            column_types[index] = ColumnType.STRING if any(map(ZERO_PADDED.match, cells)) else ColumnType.LABEL
        elif column_types[index] is ColumnType.STRING and name in known_names and any(cells):
            token = next(cell for cell in cells if dialect.parse_number(cell) is None)
            warn(f"{name} is kept as text, because {quote_excerpt(token)} is not a number")


def _check_thousands_separator(
    columns: list[list[str]], axes: Axes, dialect: ParseDialect, line_number: int, warn: WarningCallback
) -> bool:
    """Warn if the coordinates have thousands separators, or may have. Return whether that is ambiguous."""
    if dialect.groups_integers:
        warn(f"{'commas' if dialect.decimal_mark == '.' else 'periods'} in numbers are read as thousands separators")
        return False
    marked = [cells for cells in columns if any("," in cell and dialect.count_numbers([cell]) for cell in cells)]
    example = next((cell for index in axes.indices for cell in columns[index] if "," in cell), None)
    if dialect.decimal_mark != "," or not example or not all(could_be_grouped_integers(c, ",") for c in marked):
        return False
    warn(
        f"line {line_number}: {example} is ambiguous: its comma is read as a decimal mark, but may be a thousands "
        "separator, which would make every length 1000 times larger: if so, save the file without it"
    )
    return True


def open_line_reader(source: ByteSource) -> LineReader:
    # Zero bytes are not padding here: with no row count to check, they may indicate an incomplete download.
    return LineReader(source, padding="\x1a", max_line_length=1_000_000)


def parse_point_count(line: str, dialect: ParseDialect) -> int | None:
    """Return the integer that is the only content of `line`, or None."""
    digits = _strip_separators(line, dialect)
    return int(digits) if len(digits) < 20 and digits.isdecimal() else None


def _strip_separators(line: str, dialect: ParseDialect) -> str:
    """Strip whitespace, quotes and separators from `line`. Spreadsheets save empty cells and rows as separators."""
    return line.strip(f' \t"{dialect.separator or ""}')


def _read_first_lines(source: ByteSource) -> tuple[list[str], Sequence[int], list[str], bool]:
    """Return enough lines to pass any title, their line numbers, the non-comment ones, and whether the file ended."""
    head_count = line_count = _SAMPLE_LINE_COUNT + _MAX_TITLE_LINES
    with open_line_reader(source) as reader:
        while True:
            lines, line_numbers = reader.peek_lines(line_count)
            head = list(islice((line for line in lines if not _COMMENT.match(line)), head_count))
            if len(head) == head_count or len(lines) < line_count:
                return lines, line_numbers, head, len(lines) < line_count
            line_count *= 2


def _sniff_empty_layout(lines: Sequence[str], line_numbers: Sequence[int], head: list[str]) -> TextLayout:
    """Return the layout of a file without points, which may contain only comments, column names and a point count."""
    dialect, names, preamble = WHITESPACE_DIALECT, ["", "", ""], []
    axes = Axes([0, 1, 2])
    for line, line_number in zip(lines, line_numbers, strict=True):
        prefix, tokens = _split_column_names(line, WHITESPACE_DIALECT, None)
        if (named_axes := find_named_axes(tokens)) and len(named_axes.indices) == 3:
            dialect = ParseDialect(next((separator for separator in ";\t," if separator in line), None))
            names, axes = tokens, named_axes
            preamble.append(NonDataLine(0, line, LineType.COLUMN_NAMES, prefix))
        elif parse_point_count(line, WHITESPACE_DIALECT) is not None:
            preamble.append(NonDataLine(0, line, LineType.POINT_COUNT))
        elif line in head:
            raise _make_not_a_cloud_error(line, line_number)
        else:
            preamble.append(NonDataLine(0, line))
    return TextLayout(
        parse_dialect=dialect,
        write_dialect=WriteDialect(dialect.separator or " "),
        data_start=len(lines),
        preamble=tuple(preamble),
        axes=axes,
        names=names,
        column_types=[ColumnType.FLOAT] * len(names),
        decimals=[0] * len(names),
        missing_tokens=["nan"] * len(names),
    )


def _detect_dialect(lines: list[str]) -> tuple[ParseDialect, list[str]]:
    """Return the dialect that parses the most `lines` as equally long rows with at least 3 numbers, and those lines."""
    text, best_dialect, best_number_count = "".join(lines), WHITESPACE_DIALECT, 0
    best_lines: list[str] = []
    has_groups = _TWO_THOUSANDS_SEPARATORS.search(text)
    for dialect in _DIALECTS:
        if (dialect.separator or "") not in text or (dialect.groups_integers and not has_groups):
            continue
        if dialect.decimal_mark == "," and not dialect.groups_integers and 2 * text.count(",") <= text.count("."):
            continue
        rows_by_length: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for line in lines:
            cells = dialect.split_cells(line)
            if (count := dialect.count_numbers(cells)) >= 3:
                rows_by_length[len(cells)].append((line, count))
        rows = max(rows_by_length.values(), key=len, default=[])
        number_count = sum(count for _, count in rows)
        # Colors parse under either decimal mark, so only the total of numeric cells distinguishes the marks.
        has_better_mark = dialect.separator == best_dialect.separator and number_count > best_number_count
        if len(rows) > len(best_lines) or has_better_mark:
            best_dialect, best_lines, best_number_count = dialect, [line for line, _ in rows], number_count
    return best_dialect, best_lines


def _infer_write_dialect(line: str, dialect: ParseDialect) -> WriteDialect:
    separator = dialect.separator or " "
    if not separator.isspace() and line.count(separator + " ") == line.count(separator):
        separator += " "
    quote_all = dialect.separator == dialect.decimal_mark or line.count('"') >= 2 * len(dialect.split_cells(line))
    return WriteDialect(separator, dialect.decimal_mark, quote_all=quote_all)


def _find_quoted_columns(lines: list[str], dialect: ParseDialect) -> frozenset[int]:
    """Return the columns that are quoted in all `lines`, whether they need it or not."""
    if not all('"' in line for line in lines):
        return frozenset()
    rows = [re.sub(r'"(?:[^"]|"")*"', '"', line).split(dialect.separator) for line in lines]
    return frozenset(i for i, cells in enumerate(zip(*rows, strict=False)) if set(map(str.strip, cells)) == {'"'})


def _find_index_column(names: list[str], columns: list[list[str]], axes: Axes) -> int | None:
    """Return the column named i if it numbers the rows."""
    for index, (name, cells) in enumerate(zip(names, columns, strict=True)):
        if name.lower() == "i" and index not in axes.indices and all(map(str.isdecimal, cells)):
            is_increasing = all(int(a) < int(b) for a, b in pairwise(cells))
            if (is_increasing and len(cells) > 10) or (index < min(axes.indices) and is_id_column(cells)):
                return index
    return None


def _infer_column_type(cells: list[str], dialect: ParseDialect) -> ColumnType:
    non_empty = [cell for cell in cells if cell]
    string_count = len(non_empty) - dialect.count_numbers(non_empty)
    # A single string among numbers is an error, which the parser reports with its line number.
    if string_count == len(non_empty) or (string_count > 1 and string_count > len(non_empty) / 5):
        return ColumnType.STRING
    has_float = any(isinstance(dialect.parse_number(cell), float) and not is_missing_value(cell) for cell in non_empty)
    return ColumnType.FLOAT if has_float else ColumnType.INTEGER


def _find_data_start(lines: Sequence[str], dialect: ParseDialect, rows: list[list[str]]) -> int:
    """Return the index of the first data row. A line above the column names is a title, unless it is all numbers."""
    start = 0
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if _is_all_numbers(line, dialect):
            break
        if not _COMMENT.match(line) and find_named_axes(_split_column_names(line, dialect, len(rows[0]))[1]):
            start = index + 1
            break
    return next((index for index in range(start, len(lines)) if _is_data_row(lines[index], dialect, rows)), len(lines))


def _is_all_numbers(line: str, dialect: ParseDialect) -> bool:
    cells = [cell for cell in dialect.split_cells(line) if cell]
    return dialect.count_numbers(cells) == len(cells) >= 3


def _is_data_row(line: str, dialect: ParseDialect, rows: list[list[str]]) -> bool:
    """Return whether `line` is a data row, including a malformed one, which must be reported instead of skipped."""
    if _COMMENT.match(line):
        return False
    cells, mark = dialect.split_cells(line), dialect.decimal_mark
    non_empty = [cell for cell in cells if cell]
    # pandas names the columns of a plain array 0, 1, 2 and so on.
    is_range = non_empty == [str(index) for index in range(len(non_empty))] and len(non_empty) >= len(rows[-1]) - 1
    if is_range and len(rows) > 1 and dialect.separator and all(mark in "".join(row) for row in rows[1:]):
        return False
    number_count = dialect.count_numbers(cells)
    if cells in rows and number_count >= dialect.count_numbers(rows[-1]) - 1:
        return True
    if any(_is_all_numbers(line, candidate) for candidate in _DIALECTS):
        return True
    is_fractional = [mark in cell and dialect.count_numbers([cell]) == 1 for cell in non_empty]
    if is_fractional[:1] == [True] or (number_count >= 2 and len(cells) == len(rows[-1]) and any(is_fractional)):
        return True
    return number_count >= 2 and 2 * number_count > len(non_empty) and dialect.count_numbers(non_empty[:1]) == 1


def _parse_preamble(
    lines: Sequence[str],
    line_numbers: Sequence[int],
    dialect: ParseDialect,
    rows: list[list[str]],
    selected_names: Sequence[str],
    warn: WarningCallback,
) -> tuple[tuple[NonDataLine, ...], list[str]]:
    """Classify the `lines` before the first data row, and return them with the column names."""
    preamble = [
        NonDataLine(0, line, LineType.COMMENT if parse_point_count(line, dialect) is None else LineType.POINT_COUNT)
        for line in lines
    ]
    column_count, match = len(rows[0]), None
    has_selected_numbers = bool(selected_names) and are_column_numbers(selected_names)
    for index in reversed(range(len(lines))):
        prefix, names = _split_column_names(lines[index], dialect, column_count)
        axes = find_named_axes(names)
        has_selected_names = len(names) == column_count and set() < set(selected_names) <= set(names)
        if axes and len(names) != column_count:
            message = (
                f"line {line_numbers[index]}: the header names {len(names)} columns but the rows have {column_count}"
            )
            if dialect.separator == "," and len(names) < column_count and not any("." in cell for cell in rows[0]):
                raise FormatError(f"{message}: if the commas are also decimal marks, save the file with semicolons")
            if has_selected_numbers:
                continue
            if sorted(axes.indices) != [0, 1, 2] or is_id_column([row[0] for row in rows]):
                if prefix or len(axes.indices) < 3:
                    continue
                raise FormatError(message)
            if not prefix:
                warn(f"{message}, so only the names of x, y and z are used")
            match = index, prefix, names[:3] + [""] * (column_count - 3)
        elif axes or (has_selected_names and not (match or has_selected_numbers)):
            match = index, prefix, names
        elif not (match or prefix or dialect.count_numbers(names)) and len(names) == column_count and all(names[1:]):
            # With whitespace separators, a title of `column_count` words is indistinguishable from unknown names.
            match = (index, prefix, names) if dialect.separator or resolve_field_names(names) else None
        if axes:
            break
    names = [""] * column_count
    if match:
        index, prefix, names = match
        preamble[index] = NonDataLine(0, lines[index], LineType.COLUMN_NAMES, prefix)
    return tuple(line for line in preamble if _strip_separators(line.text, dialect)), names


def _split_column_names(line: str, dialect: ParseDialect, column_count: int | None) -> tuple[str, list[str]]:
    """Split `line` into its comment prefix and column names, using the separator that fits best."""
    match = re.match(r"\s*(#|//|%|!)+\s*(\w+:\s+)?", line)
    prefix = match.group() if match else ""
    text = line[len(prefix) :]
    candidates = []
    for separator in (dialect.separator, ";", "\t", ",", None):
        # A unit in brackets belongs to the preceding name.
        names = ParseDialect(separator).split_cells(text if separator else re.sub(r"\s+(?=[(\[])", "", text))
        while names and not names[-1] and len(names) != column_count:
            names.pop()
        candidates.append(names)
    return prefix, max(candidates, key=lambda names: (find_named_axes(names) is not None, len(names) == column_count))


def _make_not_a_cloud_error(line: str, line_number: int) -> FormatError:
    return FormatError(
        f"not a point cloud: expected rows of x, y and z, but line {line_number} is {quote_excerpt(line)}"
    )


def _reject_other_formats(head: list[str]) -> None:
    if [len(line.split()) for line in head[:10]] == [1, 1, 3, 3, 3, 3, 4, 4, 4, 4]:
        raise FormatError("PTX scans are not supported: export the scan as PTS or E57")
    if [line.lower().split()[0] for line in head[:2]] == ["ncols", "nrows"]:
        raise FormatError("the file is an Esri ASCII grid, not a point cloud: export its cells as XYZ")
    if any(map(_MESH_LINE.match, head[:2])) or sum(bool(_MESH_LINE.match(line)) for line in head) >= 3:
        raise FormatError("the file is a mesh (OBJ, OFF or STL), not a point cloud: export its vertices as PLY")
