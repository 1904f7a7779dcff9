"""The `columns` option, which says where x, y and z are. Imports no numpy, so the command line validates it early."""

from collections.abc import Sequence

from pcclean.errors import FormatError

ColumnOption = str | Sequence[str | int]


def parse_columns(columns: ColumnOption) -> tuple[str, ...]:
    """Return the entries of `columns`: three column numbers counted from 1, or three or more column names."""
    entries = tuple(str(entry).strip() for entry in (columns.split(",") if isinstance(columns, str) else columns))
    text = ",".join(entries)
    if len(entries) < 3 or not all(entries):
        raise FormatError(f"columns must be three numbers or at least three names, such as 3,4,5, got {text!r}")
    if are_column_numbers(entries) and (len(entries) != 3 or min(map(int, entries)) < 1):
        raise FormatError(f"columns must be the numbers of x, y and z, counted from 1, got {text!r}")
    if len(entries) == 3 and len({entry.lstrip("0") for entry in entries}) < 3:
        raise FormatError(f"columns must be three different columns, got {text!r}")
    return entries


def are_column_numbers(entries: Sequence[str]) -> bool:
    return all(entry.removeprefix("-").isdecimal() for entry in entries)
