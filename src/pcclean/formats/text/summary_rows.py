"""Recognize the rows of totals and averages that spreadsheets add to a table."""

import re

from pcclean.formats.ascii.lines import split_lines
from pcclean.formats.binary import ByteSource

MAX_SUMMARY_LINE_COUNT = 10
_TAIL_BYTES = 1 << 14
_TOTAL = r"(?:(?:grand|sub)[ -]?)?totals?|sum|summe|gesamt(?:ergebnis)?|ergebnis|totaa?l|totale|somme|suma"
_STATISTIC = r"average|avg|mean|median|min(?:imum)?|max(?:imum)?|count|std(?:dev)?|stdev|mittelwert|moyenne"
_CELL_START, _CELL_END = r'[\s,;|"]', r':?"?(?: *[\t,;|]| +[-+.\d]| *$)'
_TOTAL_LINE = re.compile(rf"{_CELL_START}*(?:{_TOTAL}){_CELL_END}", re.IGNORECASE)
_SUMMARY_CELL = re.compile(rf"(?:^|{_CELL_START})(?:{_TOTAL}|{_STATISTIC}){_CELL_END}", re.IGNORECASE)


def is_total_line(line: str) -> bool:
    """Return whether the first non-empty cell of `line` is a label such as Total or Subtotal."""
    return bool(_TOTAL_LINE.match(line))


def find_trailing_summary_lines(source: ByteSource) -> frozenset[str]:
    """Return the last lines of `source` that have a label such as Total or Average, unless points have one too."""
    lines = [line for line in split_lines(source[-_TAIL_BYTES:])[0][1:] if line.strip(' \t,;|"\x1a')]
    summary_lines = []
    while lines and _SUMMARY_CELL.search(lines[-1]):
        summary_lines.append(lines.pop())
    if not summary_lines or not lines or len(summary_lines) > MAX_SUMMARY_LINE_COUNT:
        return frozenset()
    is_point_label = any(_SUMMARY_CELL.search(line) and not is_total_line(line) for line in lines)
    return frozenset(() if is_point_label else summary_lines)
