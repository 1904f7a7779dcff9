"""Format columns as lines of text, many times faster than formatting each value separately.

Each column of a chunk becomes a zero-padded byte matrix (max cell width, N). The matrices are stacked and transposed,
and the zero bytes are removed.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import orjson

from pcclean.storage.chunked import ArrayOrChunked, iter_row_chunks


@dataclass(frozen=True)
class Column:
    values: ArrayOrChunked
    """Numbers, strings, or arrays of numbers, which are formatted as PLY lists: the length, then the items."""
    decimals: int | None = None
    """None selects the shortest representation that round-trips."""
    missing_token: str = "nan"
    source_text: ArrayOrChunked | None = None
    """Records from `make_source_records`, whose text is written wherever the value is unchanged."""
    is_quoted: bool = False


@dataclass(frozen=True)
class WriteDialect:
    separator: str = " "
    decimal_mark: str = "."
    newline: str = "\n"
    quote_all: bool = False

    def format_cell(self, text: str) -> str:
        """Return `text` as a single cell, without line breaks and quoted if necessary."""
        text = re.sub(r"[\r\n\0]", " ", text)
        has_separator = re.search(r"\s|^$", text) if self.separator == " " else self.separator[0] in text
        return '"' + text.replace('"', '""') + '"' if self.quote_all or has_separator or '"' in text else text


def encode_text(text: str) -> bytes:
    """Encode `text` as UTF-8, restoring any input bytes that were not valid UTF-8."""
    return text.encode("utf-8", "surrogateescape")


def format_rows(
    columns: Sequence[Column], dialect: WriteDialect, non_data_lines: Iterable[tuple[int, bytes]] = ()
) -> Iterator[bytes]:
    """Yield the rows of `columns` in blocks, inserting each (row index, line) of `non_data_lines` before that row."""
    pending, offset = deque(non_data_lines), 0
    sources = [column.source_text for column in columns if column.source_text is not None]
    for chunk in iter_row_chunks([*(column.values for column in columns), *sources]):
        start, row_count = 0, len(chunk[0])
        while start < row_count:
            while pending and pending[0][0] <= offset + start:
                yield pending.popleft()[1]
            stop = min(row_count, pending[0][0] - offset) if pending else row_count
            yield _format_chunk(columns, [values[start:stop] for values in chunk], dialect)
            start = stop
        offset += row_count
    yield from (line for _, line in pending)


def _format_chunk(columns: Sequence[Column], chunk: list[np.ndarray], dialect: WriteDialect) -> bytes:
    """Format `chunk`: the values of each of `columns`, then the source text of those that have it."""
    matrices, sources = [], iter(chunk[len(columns) :])
    for column, values in zip(columns, chunk, strict=False):
        column_dialect = replace(dialect, quote_all=True) if column.is_quoted else dialect
        if column.source_text is None:
            matrices += _format_column(column, values, column_dialect)
        else:
            matrices += _format_from_source(column, values, next(sources), column_dialect)
        matrices.append(_repeat_text(dialect.separator, len(values)))
    matrices[-1] = _repeat_text(dialect.newline, len(chunk[0]))
    return np.concatenate(matrices).T.tobytes().translate(None, b"\0")


def _format_from_source(
    column: Column, values: np.ndarray, records: np.ndarray, dialect: WriteDialect
) -> list[np.ndarray]:
    """Return the text of `records` for the `values` that are unchanged, and format the others."""
    if values.dtype.kind not in "iuf":
        return _format_column(column, values, dialect)
    is_unchanged = (values == records["value"]) | (np.isnan(values) & np.isnan(records["value"]))
    if not is_unchanged.any():
        return _format_column(column, values, dialect)
    matrix = _to_byte_matrix(records["text"])
    needs_quotes = dialect.quote_all | (matrix == ord(dialect.separator[0])).any(axis=0)
    if dialect.separator == " ":
        needs_quotes |= matrix[0] == 0
    quotes = (needs_quotes * np.uint8(ord('"')))[None]
    if is_unchanged.all():
        return [quotes, matrix, quotes]
    formatted = [part * ~is_unchanged for part in _format_column(column, values, dialect)]
    return [*(part * is_unchanged for part in (quotes, matrix, quotes)), *formatted]


def _format_column(column: Column, values: np.ndarray, dialect: WriteDialect) -> list[np.ndarray]:
    if values.dtype.kind == "U":
        strings = values.tolist()
        encoded = {text: encode_text(dialect.format_cell(text)) for text in set(strings)}
        return [_to_byte_matrix([encoded[text] for text in strings])]
    if values.dtype.kind == "O":
        return [_to_byte_matrix([" ".join(map(str, (len(items), *items))).encode() for items in values])]
    if values.dtype.kind != "f":
        is_negative = values < 0
        unsigned = values.astype(np.uint64)
        matrix = _format_fixed_point(np.where(is_negative, -unsigned, unsigned), is_negative, 0)
    else:
        matrix = _format_floats(values, column)
        if dialect.decimal_mark != ".":
            matrix[matrix == ord(".")] = ord(dialect.decimal_mark)
    quotes = _repeat_text('"', len(values))
    return [quotes, matrix, quotes] if dialect.quote_all else [matrix]


def _format_floats(values: np.ndarray, column: Column) -> np.ndarray:
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, 0)
    if column.decimals is None:
        finite = finite.astype(np.float32 if values.itemsize <= 4 else np.float64)
        matrix = _to_byte_matrix(orjson.dumps(finite, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b","))
    else:
        magnitudes = np.rint(np.abs(finite, dtype=np.float64) * 10.0**column.decimals)
        matrix = _format_fixed_point(magnitudes.astype(np.uint64), np.signbit(finite), column.decimals)
    if is_finite.all():
        return matrix
    nan_token = encode_text(column.missing_token)
    tokens = np.select([is_finite, np.isnan(values), values > 0], [b"", nan_token, b"inf"], b"-inf")
    return np.concatenate([matrix * is_finite, _to_byte_matrix(tokens)])


def _format_fixed_point(magnitudes: np.ndarray, is_negative: np.ndarray, decimals: int) -> np.ndarray:
    """Format integer `magnitudes` (N,) in units of 10**-decimals, starting from the least significant digit."""
    characters = []
    for position in range(max(len(str(magnitudes.max())), decimals + 1)):
        if position == decimals and decimals:
            characters.append(np.full(len(magnitudes), ord("."), np.uint8))
        quotients = magnitudes // 10
        digits = (magnitudes - quotients * 10).astype(np.uint8) + ord("0")
        characters.append(digits * (magnitudes > 0) if position > decimals else digits)
        magnitudes = quotients
    characters.append(is_negative * np.uint8(ord("-")))
    return np.stack(characters[::-1])


def _to_byte_matrix(cells: list[bytes] | np.ndarray) -> np.ndarray:
    padded = np.ascontiguousarray(cells, bytes)
    return padded.view(np.uint8).reshape(len(padded), padded.itemsize).T


def _repeat_text(text: str, row_count: int) -> np.ndarray:
    return np.broadcast_to(np.frombuffer(text.encode(), np.uint8)[:, None], (len(text), row_count))
