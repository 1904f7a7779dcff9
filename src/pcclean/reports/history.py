"""Carry the metrics that an output file does not determine from an earlier report into the one that replaces it."""

import csv
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pcclean.errors import InputError
from pcclean.metrics.statistics import Metrics
from pcclean.reports.table import escape_formula, flatten_metrics

_RUN_KEYS = ("outliers", "noise_scale", "seconds", "device", "notes", "settings", "version")
_IDENTITY_KEYS = ("before.points", "before.noise", "after.points", "after.noise")
"""With the input's name, these tell whether two records describe the same files."""
_HTML_HISTORY = re.compile(r'<script id="history" type="application/json">(.*?)</script>')
_SIGNATURES = {
    ".html": re.compile(r"<!doctype html>.*?<title>pcclean report", re.DOTALL),
    ".json": re.compile(r'\[\s*{\s*"input": .*?"before": {', re.DOTALL),
    ".csv": re.compile(r'"input","before\.points",'),
}


class History:
    """The records of the report at `path`, which a run of pcclean must have written."""

    def __init__(self, path: Path) -> None:
        extension, text = path.suffix.lower(), path.read_text(encoding="utf-8", errors="replace")
        # --overwrite is not suggested, because --skip-existing excludes it.
        error = InputError("already exists: choose another --report path, since it is not a report of an earlier run")
        if not _SIGNATURES[extension].match(text):
            raise error
        try:
            self._entries = {_get_identity(record): _select_run_metrics(record) for record in _parse(text, extension)}
        except (ValueError, KeyError, csv.Error) as cause:
            raise error from cause

    def get_run_metrics(self, record: Metrics) -> Metrics:
        """Return the earlier run's own metrics for the files that `record` describes, or none if they have changed."""
        return self._entries.get(_get_identity(record), {})


def extract_history(record: Metrics) -> Metrics:
    """Return the part of `record` that `History` reads."""
    values = dict(flatten_metrics(record))
    return {key: values.get(key) for key in ("input", *_IDENTITY_KEYS)} | _select_run_metrics(record)


def _parse(text: str, extension: str) -> list[Metrics]:
    if extension == ".csv":
        rows = csv.DictReader(text.splitlines(), restkey="")
        return [{key: cell if key == "input" else _parse_cell(cell) for key, cell in row.items()} for row in rows]
    if extension == ".html":
        match = _HTML_HISTORY.search(text)
        text = match[1] if match else "[]"
    records: list[Metrics] = json.loads(text)
    return records


def _parse_cell(cell: Any) -> Any:
    for number_type in (int, float):
        with suppress(ValueError, TypeError):
            return number_type(cell)
    return cell or None


def _get_identity(record: Metrics) -> tuple[Any, ...]:
    values = dict(flatten_metrics(record))
    return escape_formula(record["input"]), *(values.get(key) for key in _IDENTITY_KEYS)


def _select_run_metrics(record: Metrics) -> Metrics:
    return {key: value for key, value in record.items() if key.partition(".")[0] in _RUN_KEYS}
