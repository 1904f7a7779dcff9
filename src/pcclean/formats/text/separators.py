"""Check that the commas and other separators in a sample of rows have only one meaning."""

import re

from pcclean.errors import FormatError
from pcclean.formats.ascii.parser import WHITESPACE_DIALECT, is_missing_value, quote_excerpt

ZERO_PADDED = re.compile(r"0\d")
_GROUPED_INTEGER = {mark: re.compile(rf"0|[-+]?[1-9][0-9]{{0,2}}([{mark}][0-9]{{3}})*") for mark in ".,"}


def could_be_grouped_integers(cells: list[str], mark: str) -> bool:
    """Return whether `mark` occurs in `cells`, and could be a thousands separator wherever it does."""
    present = [cell for cell in cells if not is_missing_value(cell)]
    return any(mark in cell for cell in present) and all(map(_GROUPED_INTEGER[mark].fullmatch, present))


def is_thousands_separator(columns: list[list[str]], mark: str) -> bool:
    """Return whether `mark` must be a thousands separator in `columns`, as in 1,020 among values such as 950."""
    marked = [cells for cells in columns if any(mark in cell for cell in cells)]
    # A program that omits the decimals of 950.000 would also shorten 1.020.
    return all(could_be_grouped_integers(cells, mark) for cells in marked) and any(
        sum(cell.lstrip("-").isdecimal() and cell != "0" for cell in cells) >= max(3, len(cells) / 50)
        and any(mark in cell and cell.endswith("0") for cell in cells)
        for cells in marked
    )


def reject_ambiguous_commas(columns: list[list[str]], line_number: int) -> None:
    """Raise if integer `columns` may be numbers split at decimal commas. Voxel indices with colors are accepted."""
    if any("." in cell or "," in cell for cells in columns[:6] for cell in cells):
        return
    fractions = [cell for cells in columns[1:6:2] for cell in cells]
    if len(columns) < 4 or not all(map(str.isdecimal, fractions)):
        return
    channels = [[int(cell) if cell.isdecimal() and len(cell) < 4 else 256 for cell in cells] for cells in columns[3:6]]
    maxima = [max(values) for values in channels]
    could_be_colors = max(maxima) <= 255 and max(maxima[::2]) > 99
    if any(map(ZERO_PADDED.match, fractions)) or (len(columns) >= 6 and not could_be_colors):
        raise FormatError(
            f"line {line_number}: the commas may be both separators and decimal marks: "
            "save the file with semicolons, or add a header that names each column"
        )


def reject_mixed_separators(string_columns: list[list[str]], line_number: int) -> None:
    """Raise if one of the `string_columns` before the axes holds the real coordinates, joined by another separator."""
    for cells in string_columns:
        rows = [re.findall(r"[^\s,;|()\[\]]+", cell) for cell in cells]
        if all("." in "".join(row) and WHITESPACE_DIALECT.count_numbers(row) == len(row) for row in rows):
            raise FormatError(
                f"line {line_number}: mixed separators in {quote_excerpt(cells[0])}: save the file with one separator"
            )
