"""Parse lines of text into typed columns: in bulk with numpy, or line by line for irregular input."""

import csv
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import DTypeLike

from pcclean.errors import FormatError
from pcclean.formats.ascii.formatter import encode_text
from pcclean.formats.precision import can_cast_exactly, is_integer_in_range

_TOKEN = re.compile(r'"((?:[^"]|"")*)"(?!\S)|(\S+)')
_MISSING_VALUE = re.compile(r"|[-+]?(nan(\(\w*\))?|1[.,]#(ind|qnan|snan)0*)|#?n/?a|null|none", re.IGNORECASE)
_INFINITY = re.compile(r"[-+]?(inf(inity)?|1[.,]#inf0*)", re.IGNORECASE)
_PLAIN_NUMBER = {
    mark: re.compile(rf"[-+]?([0-9]+([{mark}][0-9]{{{min_decimals},}})?|[{mark}][0-9]+)([eEdD][-+]?[0-9]+)?")
    for mark, min_decimals in ((".", 0), (",", 1))
}
# In a file with decimal commas, the period in 1.234 is either a thousands separator or a decimal point.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_GROUPED_NUMBER = {
    mark: re.compile(
        rf"[-+]?[1-9][0-9]{{0,2}}(([{grouping}'\u2019\s][0-9]{{3}})+[{mark}][0-9]+|(['\u2019\xa0\u202f][0-9]{{3}})+)"
    )
    for mark, grouping in (".,", ",.")
}
_GROUPED_INTEGER = {
    mark: re.compile(rf"[-+]?[1-9][0-9]{{0,2}}([{grouping}][0-9]{{3}})+") for mark, grouping in (".,", ",.")
}
_MAX_BULK_CELL_BYTES = 32
_MAX_EXACT_INTEGER = 2**53 - 1
_DECIMAL_MARK_SWAP = bytes.maketrans(b".,", b",.")

_Row = list[str | bytes | int | float]


@dataclass(frozen=True)
class ParseDialect:
    """The cell separator and decimal mark of a file. A `separator` of None matches any run of whitespace."""

    separator: str | None = None
    decimal_mark: str = "."
    groups_integers: bool = False
    """Whether the other of period and comma is a thousands separator even in a number without decimals."""

    def split_cells(self, line: str) -> list[str]:
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.separator)]
        if self.separator is None:
            return [unquoted or quoted.replace('""', '"') for quoted, unquoted in _TOKEN.findall(line)]
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=self.separator, skipinitialspace=True))]
        except csv.Error:
            return [line]

    def parse_number(self, cell: str) -> int | float | None:
        """Return the value of `cell`: NaN for a missing value, None if it is not a number."""
        cell = cell.replace("\u2212", "-")
        if self.groups_integers and _GROUPED_INTEGER[self.decimal_mark].fullmatch(cell):
            cell = re.sub("[.,]", "", cell)
        if _PLAIN_NUMBER[self.decimal_mark].fullmatch(cell):
            if len(cell) <= 20 and cell.lstrip("+-").isdigit():
                return int(cell)
            return float(cell.replace(",", ".").lower().replace("d", "e"))
        if self.decimal_mark == "," and _PLAIN_NUMBER["."].fullmatch(cell) and not _AMBIGUOUS_NUMBER.fullmatch(cell):
            return WHITESPACE_DIALECT.parse_number(cell)
        if _GROUPED_NUMBER[self.decimal_mark].fullmatch(cell):
            return self.parse_number(re.sub(rf"[^-0-9{self.decimal_mark}]", "", cell))
        if is_missing_value(cell):
            return np.nan
        if _INFINITY.fullmatch(cell):
            return -np.inf if cell.startswith("-") else np.inf
        return None

    def count_numbers(self, cells: Sequence[str]) -> int:
        """Count the non-empty `cells` that parse as numbers."""
        return sum(bool(cell) and self.parse_number(cell) is not None for cell in cells)

    def count_common_decimals(self, cells: Sequence[str]) -> int | None:
        """Return the number of decimals in each of `cells`, or None if it varies or a cell has an exponent."""
        present = [cell for cell in cells if not is_missing_value(cell)]
        counts = {len(cell.partition(self.decimal_mark)[2]) for cell in present}
        return counts.pop() if len(counts) == 1 and "e" not in "".join(present).lower() else None


WHITESPACE_DIALECT = ParseDialect()


class ColumnType(Enum):
    COORDINATE = auto()
    FLOAT = auto()
    INTEGER = auto()
    """Parsed as integers, exact above 2**53, unless a cell is fractional or missing."""
    LABEL = auto()
    """Parsed as INTEGER, or as STRING if any cell is not a number."""
    STRING = auto()
    BYTES = auto()
    """The unparsed cells of a numeric column."""


@dataclass
class Table:
    columns: list[np.ndarray]
    non_data_lines: list[tuple[int, str]]
    """Each non-data line, with the number of rows that precede it."""

    def resolve_column_types(self, expected: Sequence[ColumnType]) -> list[ColumnType]:
        """Return `expected`, with STRING for each LABEL column that was parsed as strings."""
        return [
            ColumnType.STRING if values.dtype.kind == "U" else column_type
            for column_type, values in zip(expected, self.columns, strict=True)
        ]


def parse_table(
    lines: Sequence[str],
    line_numbers: Sequence[int],
    column_types: Sequence[ColumnType],
    dialect: ParseDialect = WHITESPACE_DIALECT,
    is_non_data: Callable[[str], bool] = lambda line: False,
) -> Table:
    """Parse `lines` into one array per entry of `column_types`. `line_numbers` are used in error messages."""
    # A comment line would parse as a row whose first column is a string.
    columns = None if column_types[0] is ColumnType.STRING else _parse_in_bulk(lines, column_types, dialect)
    if columns is not None and (column_types[0] is not ColumnType.BYTES or _start_like_numbers(columns[0])):
        return Table(columns, [])
    non_data_mask = list(map(is_non_data, lines))
    rows = [line for line, excluded in zip(lines, non_data_mask, strict=True) if not excluded]
    columns = _parse_in_bulk(rows, column_types, dialect) or _parse_in_bulk(
        rows, column_types, dialect, allow_missing=True
    )
    if columns is not None:
        indices = np.flatnonzero(non_data_mask).tolist()
        return Table(columns, [(index - rank, lines[index]) for rank, index in enumerate(indices)])
    table = _parse_line_by_line(lines, line_numbers, column_types, dialect, is_non_data)
    resolved = table.resolve_column_types(column_types)
    return table if resolved == list(column_types) else parse_table(lines, line_numbers, resolved, dialect, is_non_data)


def get_column_type(dtype: np.dtype) -> ColumnType:
    return ColumnType.FLOAT if dtype.kind == "f" else ColumnType.INTEGER


def cast_integer_column(values: np.ndarray, dtype: np.dtype, name: str, line_numbers: Sequence[int]) -> np.ndarray:
    """Cast `values` to the declared integer `dtype`, or raise with the line of the first value that does not fit."""
    if not can_cast_exactly(values, dtype):
        limits = np.iinfo(dtype)
        invalid = (values != np.rint(values)) | (values < limits.min) | (values > limits.max)
        index = tuple(np.argwhere(invalid)[0]) if invalid.any() else np.unravel_index(values.argmax(), values.shape)
        raise FormatError(
            f"line {line_numbers[int(index[0])]}: {values[index]} does not fit {name}, which is declared as {dtype}"
        )
    return values.astype(dtype)


def is_missing_value(cell: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(cell))


def quote_excerpt(text: str) -> str:
    """Return `text` truncated, escaped and quoted for an error message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def _start_like_numbers(cells: np.ndarray) -> bool:
    """Return whether each of `cells` starts with a sign, a decimal mark or a digit, or is NaN, unlike a comment."""
    first_bytes = cells.view(np.uint8)[:: cells.itemsize]
    is_numeric = (first_bytes >= ord("+")) & (first_bytes <= ord("9")) & (first_bytes != ord("/"))
    return bool((np.strings.lower(cells[~is_numeric]) == b"nan").all())


def _parse_in_bulk(
    lines: Sequence[str], column_types: Sequence[ColumnType], dialect: ParseDialect, allow_missing: bool = False
) -> list[np.ndarray] | None:
    """Parse `lines` with numpy, or return None if they need the line-by-line parser. `allow_missing` is slower."""
    separator = dialect.separator
    if dialect.decimal_mark == ",":
        lines, separator = _swap_decimal_marks(lines), "." if separator == "," else separator
    dtypes: dict[ColumnType, DTypeLike] = dict.fromkeys(ColumnType, object if allow_missing else float)
    dtypes |= {ColumnType.COORDINATE: float, ColumnType.STRING: object, ColumnType.BYTES: f"S{_MAX_BULK_CELL_BYTES}"}
    columns = None
    if not allow_missing and (ColumnType.INTEGER in column_types or ColumnType.LABEL in column_types):
        # numpy parses integers several times faster than floats.
        integer_dtypes = dtypes | {ColumnType.INTEGER: np.int64, ColumnType.LABEL: np.int64}
        columns = _load_columns(lines, [integer_dtypes[column_type] for column_type in column_types], separator)
    columns = columns or _load_columns(lines, [dtypes[column_type] for column_type in column_types], separator)
    if columns is None:
        return None
    converted = (
        _convert_column(values, column_type, dialect) for values, column_type in zip(columns, column_types, strict=True)
    )
    valid = [values for values in converted if values is not None]
    return valid if len(valid) == len(column_types) else None


def _load_columns(lines: Sequence[str], dtypes: Sequence[DTypeLike], separator: str | None) -> list[np.ndarray] | None:
    row_dtype = np.dtype([(str(index), dtype) for index, dtype in enumerate(dtypes)])
    try:
        with warnings.catch_warnings(action="ignore"):  # numpy warns about empty input.
            rows = np.loadtxt(lines, row_dtype, delimiter=separator, comments=None, quotechar='"', ndmin=1)
    except ValueError:
        return None
    # An unclosed quote merges the following lines into one row.
    return [np.ascontiguousarray(rows[name]) for name in row_dtype.names or ()] if len(rows) == len(lines) else None


def _convert_column(values: np.ndarray, column_type: ColumnType, dialect: ParseDialect) -> np.ndarray | None:
    """Convert loaded `values` to the dtype of `column_type`, or return None if they must be parsed again."""
    if column_type is ColumnType.STRING:
        strings = _swap_decimal_marks(values.tolist()) if dialect.decimal_mark == "," else values
        return np.strings.strip(np.array(strings, str))
    if column_type is ColumnType.BYTES:
        return _trim_cells(values, dialect)
    if values.dtype == object:
        missing_tokens = {cell for cell in set(values) if is_missing_value(cell.strip())}
        columns = _load_columns(["nan" if cell in missing_tokens else cell for cell in values], [float], None)
        if columns is None:
            return None
        (values,) = columns
    if column_type in (ColumnType.INTEGER, ColumnType.LABEL) and values.dtype.kind == "f":
        if (np.abs(values) > _MAX_EXACT_INTEGER).any():
            return None
        return values.astype(np.int64) if is_integer_in_range(values, -np.inf, np.inf) else values
    return values


def _trim_cells(cells: np.ndarray, dialect: ParseDialect) -> np.ndarray | None:
    """Return the loaded `cells` without padding, or None if one is too long or numpy has encoded it as Latin-1."""
    words = cells.view(np.uint64).reshape(len(cells), cells.itemsize // 8)
    used_bytes = np.array([np.bitwise_or.reduce(column) for column in words.T]).view(np.uint8)
    if used_bytes[-1] or used_bytes.max() > 127:
        return None
    width = max(1, np.count_nonzero(used_bytes))
    data = cells.astype(f"S{width}").tobytes()
    cells = np.frombuffer(data.translate(_DECIMAL_MARK_SWAP) if dialect.decimal_mark == "," else data, f"S{width}")
    return np.strings.strip(cells) if b" " in data or b"\t" in data else cells


def _swap_decimal_marks(lines: Sequence[str]) -> list[str]:
    """Exchange commas and periods. numpy needs decimal points, and a second call restores string cells."""
    swapped = encode_text("\n".join(lines)).translate(_DECIMAL_MARK_SWAP)
    return swapped.decode(errors="surrogateescape").split("\n") if lines else []


def _parse_line_by_line(
    lines: Sequence[str],
    line_numbers: Sequence[int],
    column_types: Sequence[ColumnType],
    dialect: ParseDialect,
    is_non_data: Callable[[str], bool],
) -> Table:
    rows: list[_Row] = []
    non_data_lines = []
    for line, line_number in zip(lines, line_numbers, strict=True):
        if is_non_data(line):
            non_data_lines.append((len(rows), line))
            continue
        try:
            rows.append(_parse_row(line, column_types, dialect))
        except FormatError as error:
            data, marker, comment = line.partition("#")
            if not marker or len(dialect.split_cells(data)) != len(column_types) or not data[-1:].isspace():
                raise FormatError(f"line {line_number}: {error}") from None
            non_data_lines.append((len(rows), marker + comment))
            columns = parse_table([data], [line_number], column_types, dialect).columns
            rows.append([column[0].item() for column in columns])
    columns = [_build_column([row[i] for row in rows], column_type) for i, column_type in enumerate(column_types)]
    return Table(columns, non_data_lines)


def _parse_row(line: str, column_types: Sequence[ColumnType], dialect: ParseDialect) -> _Row:
    cells, column_count = dialect.split_cells(line), len(column_types)
    if line.count('"') % 2 and re.search(r'(^|[\s,;|])"[^"]*$', line):
        raise FormatError("a quoted value is not closed on its line")
    while len(cells) > column_count and not cells[-1]:
        cells.pop()
    # A description in the last column may be omitted, or consist of several tokens.
    if column_types[-1] is ColumnType.STRING and (
        len(cells) == column_count - 1 or (len(cells) > column_count and dialect.separator is None)
    ):
        cells[column_count - 1 :] = [" ".join(cells[column_count - 1 :])]
    if len(cells) != column_count:
        raise FormatError(f"expected {column_count} values but found {len(cells)} in {quote_excerpt(line.strip())}")
    typed_cells = list(zip(cells, column_types, strict=True))
    coordinates = [cell for cell, column_type in typed_cells if column_type is ColumnType.COORDINATE]
    if any(coordinates) and not all(coordinates):
        raise FormatError(f"a coordinate is missing in {quote_excerpt(line.strip())}")
    row: _Row = []
    for cell, column_type in typed_cells:
        value = cell if column_type in (ColumnType.STRING, ColumnType.BYTES) else dialect.parse_number(cell)
        if value is None and column_type is not ColumnType.LABEL:
            has_decimals = re.fullmatch(r"[-+0-9.,]*[.,][0-9]+", cell)
            hint = f" (this file's decimal mark is {dialect.decimal_mark!r})" if has_decimals else ""
            raise FormatError(f"{quote_excerpt(cell)} is not a number{hint}")
        row.append(cell if value is None else value)
    return row


def _build_column(values: _Row, column_type: ColumnType) -> np.ndarray:
    if column_type is ColumnType.BYTES:
        return np.array([value if isinstance(value, bytes) else encode_text(str(value)) for value in values], bytes)
    if column_type is ColumnType.STRING or any(isinstance(value, str) for value in values):
        return np.array(values, str)
    integers = [int(value) for value in values if isinstance(value, int | float) and value % 1 == 0]
    if column_type in (ColumnType.INTEGER, ColumnType.LABEL) and len(integers) == len(values):
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= min(integers, default=0) and max(integers, default=0) <= np.iinfo(dtype).max:
                return np.array(integers, dtype)
    return np.array(values, np.float64)
