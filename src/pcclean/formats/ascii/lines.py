"""Read the lines of a text file in blocks."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, Self

from pcclean.errors import FormatError
from pcclean.formats.ascii.parser import WHITESPACE_DIALECT, ParseDialect, quote_excerpt
from pcclean.formats.binary import ByteSource, make_count_error

# An irregular line sends only its own block to the line-by-line parser.
BLOCK_CHARACTERS = 1 << 20
_TAIL_LINE_COUNT = 200
_PROBE_BYTES = 1 << 16
_MAX_HEADER_BYTES = 1 << 24
_COMPLETE_LINE = re.compile(rb"[\r\n]([^\r\n]+)[\r\n]")
# Trailing bytes left by DOS, and by some file systems and transfers.
_PADDING = "\0\x1a"

LineBlock = tuple[list[str], Sequence[int]]
"""Non-blank lines and their line numbers."""


class LineReader:
    """Reader of the non-blank lines of `source` from `offset`. It needs exclusive use of `source` while it is open.

    `padding` characters may follow the last line. `max_line_length` rejects a file without line breaks before it
    exhausts memory.
    """

    def __init__(
        self, source: ByteSource, offset: int = 0, line_number: int = 1, *, padding: str, max_line_length: int = -1
    ) -> None:
        self._stream = _open_text(source.get_stream_at(offset))
        self._next_line_number = line_number
        self._padding = padding
        self._max_line_length = max_line_length
        self._lines: list[str] = []
        self._line_numbers: Sequence[int] = ()
        self._tail: list[str] = []
        self._unterminated_line_number: int | None = None
        self.consumed_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # An attached wrapper would close the source when it is collected.
        self._stream.detach()

    @property
    def newline(self) -> str:
        return _get_newline(self._stream)

    def peek_lines(self, line_count: int) -> LineBlock:
        """Return the next `line_count` lines, or fewer at the end of the file, without consuming them."""
        while len(self._lines) < line_count and self._fill_buffer():
            pass
        return self._lines[:line_count], self._line_numbers[:line_count]

    def read_lines(self, line_count: int) -> LineBlock:
        lines: list[str] = []
        line_numbers: list[int] = []
        for block in self.iter_blocks(line_count):
            lines += block[0]
            line_numbers += block[1]
        return lines, line_numbers

    def iter_blocks(self, line_count: int = 2**63) -> Iterator[LineBlock]:
        """Consume `line_count` lines, or all remaining lines, and yield them in at least one block."""
        stop = self.consumed_count + line_count
        self.peek_lines(1)
        while True:
            lines, line_numbers = self.peek_lines(min(len(self._lines), stop - self.consumed_count))
            self._lines, self._line_numbers = self._lines[len(lines) :], self._line_numbers[len(lines) :]
            self._tail = (self._tail + lines[-_TAIL_LINE_COUNT:])[-_TAIL_LINE_COUNT:]
            self.consumed_count += len(lines)
            yield lines, line_numbers
            if self.consumed_count == stop or not self.peek_lines(1)[0]:
                return

    def require_line_count(self, declared_count: int, label: str) -> None:
        """Consume the remaining lines, and raise unless the total is `declared_count`."""
        for _ in self.iter_blocks():
            pass
        if self.consumed_count != declared_count:
            raise make_count_error(declared_count, self.consumed_count, label)

    def require_complete_last_row(self, row_count: int, dialect: ParseDialect = WHITESPACE_DIALECT) -> None:
        """Raise if the last of `row_count` rows has no line break and ends with fewer decimals than the others."""
        if not row_count or self._unterminated_line_number is None or self._lines:
            return
        *previous, last = ("".join(dialect.split_cells(line)[-1:]) for line in self._tail[-row_count:])
        expected = dialect.count_common_decimals(previous) if len(previous) >= _TAIL_LINE_COUNT // 4 else None
        actual = dialect.count_common_decimals([last])
        if expected and actual is not None and actual < expected:
            raise FormatError(
                f"line {self._unterminated_line_number}: truncated file: "
                f"expected {expected} decimals in the last value, got {quote_excerpt(last)}"
            )

    def _fill_buffer(self) -> bool:
        """Buffer one more block of lines, and return False at the end of the file."""
        text, line_end = self._stream.read(BLOCK_CHARACTERS), self._stream.readline(self._max_line_length)
        if len(line_end) == self._max_line_length:
            line_number = self._next_line_number + text.count("\n")
            raise FormatError(f"line {line_number} exceeds the maximum length of {self._max_line_length:,} characters")
        text = (text + line_end).rstrip(self._padding)
        if not text:
            return False
        lines = text.split("\n")
        if lines[-1].strip():
            self._unterminated_line_number = self._next_line_number + len(lines) - 1
        else:
            lines.pop()
        line_numbers: Sequence[int] = range(self._next_line_number, self._next_line_number + len(lines))
        self._next_line_number += len(lines)
        if not all(lines) or any(map(str.isspace, lines)):
            line_numbers = [number for number, line in zip(line_numbers, lines, strict=True) if line.strip()]
            lines = [line for line in lines if line.strip()]
        self._line_numbers = [*self._line_numbers, *line_numbers] if self._lines else line_numbers
        self._lines += lines
        return True


@contextmanager
def open_declared_rows(source: ByteSource, offset: int, row_counts: Sequence[int], label: str) -> Iterator[LineReader]:
    """Open the rows at `offset`, and validate them on exit against the header's `row_counts`, one per table."""
    with LineReader(source, offset, len(split_lines(source[:offset])[0]), padding=_PADDING) as reader:

        def validate_rows() -> None:
            reader.require_line_count(sum(row_counts), label)
            reader.require_complete_last_row(row_counts[-1])

        try:
            yield reader
        except FormatError:
            # A wrong count or truncation causes parse errors, so it is reported in preference to them.
            validate_rows()
            raise
        validate_rows()


def read_header_bytes(source: ByteSource, terminator: re.Pattern[bytes], keyword: str) -> bytes:
    """Return the bytes up to the end of the first match of `terminator`, the header's `keyword` line."""
    for size in (_PROBE_BYTES, _MAX_HEADER_BYTES):
        head = source[:size]
        if (match := terminator.search(head)) and (match.end() < size):
            return head[: match.end()]
    raise FormatError(f"truncated or corrupt file: the header has no {keyword} line")


def sample_lines(source: ByteSource, sample_count: int) -> list[str]:
    """Return the complete line after each of `sample_count` evenly spaced offsets, each line at most once."""
    lines_by_offset: dict[int, bytes] = {}
    for offset in range(0, len(source), max(1, len(source) // sample_count)):
        if match := _COMPLETE_LINE.search(source[offset : offset + _PROBE_BYTES]):
            lines_by_offset[offset + match.start(1)] = match.group(1)
    return [line for line in split_lines(b"\n".join(lines_by_offset.values()))[0] if line.strip()]


def split_lines(data: bytes) -> tuple[list[str], str]:
    """Return the lines of `data` and its newline sequence. The last line is empty if `data` ends with a newline."""
    stream = _open_text(io.BytesIO(data))
    return stream.read().split("\n"), _get_newline(stream)


def _open_text(stream: BinaryIO) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _get_newline(stream: io.TextIOWrapper) -> str:
    """Return the newline sequence of the lines read so far, or LF if they are mixed."""
    return stream.newlines if isinstance(stream.newlines, str) else "\n"
