"""Convert a column of cells, as bytes, to numbers."""

from contextlib import suppress

import numpy as np
import orjson

from pcclean.formats.ascii.formatter import encode_text
from pcclean.formats.precision import FLOAT64_DIGITS

_INT64_DIGITS = 18


def parse_canonical_cells(cells: np.ndarray, decimals: int, decimal_mark: str, missing_token: str) -> np.ndarray | None:
    """Return the values of `cells` (N,), or None unless formatting them with `decimals` reproduces every cell.

    The values are int64 if `decimals` is 0 and none is missing, and float64 otherwise.
    """
    if (values := _parse_fixed_point(cells, decimals, decimal_mark)) is not None:
        return values
    is_present = cells != encode_text(missing_token)
    present = None if is_present.all() else _parse_fixed_point(cells[is_present], decimals, decimal_mark)
    if present is None or np.abs(present).max(initial=0) >= 10**FLOAT64_DIGITS:
        return None
    values = np.full(len(cells), np.nan)
    values[is_present] = present
    return values


def parse_cells(cells: np.ndarray, dtype: type, decimal_mark: str, missing_token: str) -> np.ndarray | None:
    """Return `cells` (N,) as `dtype`, or None if one needs the line-by-line parser."""
    # numpy would accept 1_000, and the other decimal mark.
    content = cells.tobytes()
    if b"_" in content or (decimal_mark != "." and b"." in content):
        return None
    if decimal_mark != ".":
        cells = np.frombuffer(content.replace(decimal_mark.encode(), b"."), cells.dtype)
    if dtype is np.float64 and (values := _parse_as_json(cells)) is not None:
        return values
    if (is_missing := cells == encode_text(missing_token)).any():
        cells = np.where(is_missing, b"nan", cells)
    try:
        return cells.astype(dtype)
    except ValueError, OverflowError:
        return None


def _parse_as_json(cells: np.ndarray) -> np.ndarray | None:
    """Parse `cells` as float64 several times faster than numpy does, or return None unless all are JSON numbers."""
    if not len(cells) or cells.tobytes().translate(None, b"\0+-.0123456789Ee"):
        return None
    array_text = np.strings.add(cells, b",").tobytes().translate(None, b"\0")[:-1]
    with suppress(orjson.JSONDecodeError):
        if array_text:
            return np.fromiter(orjson.loads(b"[" + array_text + b"]"), np.float64, len(cells))
    return None


def _parse_fixed_point(cells: np.ndarray, decimals: int, decimal_mark: str) -> np.ndarray | None:
    """Parse `cells` that all match -?(0|[1-9][0-9]*), followed by `decimals` decimals, or return None."""
    row_count = len(cells)
    if not row_count:
        return np.empty(0, np.float64 if decimals else np.int64)
    rows = np.ascontiguousarray(cells).view(np.uint8).reshape(row_count, -1)
    # Row j holds character j of every cell, so each operation below runs over contiguous memory.
    characters = rows.T.copy()
    digits = characters - np.uint8(ord("0"))
    is_digit, is_negative = digits < 10, characters[0] == ord("-")
    if len(characters) > _INT64_DIGITS + 2:
        return None
    digit_counts, lengths = is_digit.sum(0, np.int8), (characters != 0).sum(0, np.int8)
    if digit_counts.min() <= decimals or digit_counts.max() > (FLOAT64_DIGITS if decimals else _INT64_DIGITS):
        return None
    if (lengths - digit_counts - is_negative != bool(decimals)).any():
        return None
    if decimals and (rows[np.arange(row_count), lengths - (decimals + 1)] != ord(decimal_mark)).any():
        return None
    starts_with_zero = (digits[0] == 0) | (is_negative & (digits[min(1, len(digits) - 1)] == 0))
    if (starts_with_zero & ((digit_counts > decimals + 1) | (is_negative & (not decimals)))).any():
        return None
    magnitudes: np.ndarray = np.zeros(row_count, np.int32 if digit_counts.max() < 10 else np.int64)
    for factors, addends in zip(is_digit * np.uint8(9) + np.uint8(1), digits * is_digit, strict=True):
        magnitudes *= factors
        magnitudes += addends
    # Both operands are exact in float64, so the quotient is correctly rounded.
    values = magnitudes / 10.0**decimals if decimals else magnitudes.astype(np.int64)
    return values * (1 - 2 * is_negative.view(np.int8)) if is_negative.any() else values
