"""Write the report file of one input or a batch, as JSON, CSV or HTML."""

import csv
import io
import json
from os import PathLike
from pathlib import Path
from typing import Any

from pcclean.errors import InputError
from pcclean.metrics.statistics import Metrics
from pcclean.reports.change_views import build_change_views
from pcclean.reports.html import MAX_DETAILS, POINT_BUDGET, Detail, render_html
from pcclean.reports.overview import compute_severity, get_input_metrics
from pcclean.reports.preview import Scene, build_preview
from pcclean.reports.table import escape_formula, flatten_metrics, replace_non_finite
from pcclean.storage.atomic import open_atomic

REPORT_EXTENSIONS = (".html", ".json", ".csv")


class Report:
    """Collects the metrics of inputs as they finish, and retains only the points that the file will show."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self._extension = self.path.suffix.lower()
        if self._extension not in REPORT_EXTENSIONS:
            raise InputError(f"{path}: report extension must be one of {', '.join(REPORT_EXTENSIONS)}")
        self._records: list[Metrics] = []
        self._failures: list[tuple[str, str]] = []
        self._details: dict[int, Detail] = {}
        """Those of the worst inputs so far, keyed by their index in `_records`."""

    @property
    def is_empty(self) -> bool:
        return not self._records

    def add(self, name: str, metrics: Metrics, scene: Scene | None = None) -> None:
        """Add an input. HTML also draws its `scene`, if it is among the `MAX_DETAILS` worst."""
        record_index = len(self._records)
        self._records.append({"input": name} | replace_non_finite(metrics))
        if self._extension != ".html" or scene is None:
            return
        ranking = sorted([*self._details, record_index], key=self._get_rank)[:MAX_DETAILS]
        if record_index not in ranking:
            return
        point_budget = POINT_BUDGET // len(ranking)
        spacing = get_input_metrics(metrics).get("spacing") or 0
        detail = Detail(build_preview(scene, point_budget), build_change_views(scene, spacing))
        self._details = {
            index: detail if index == record_index else self._details[index].limit_points(point_budget)
            for index in ranking
        }

    def add_failure(self, name: str, error: str) -> None:
        """Add an input that has no metrics. Only HTML lists it."""
        self._failures.append((name, error))

    def write(self) -> None:
        """Write the file atomically, in the format of its extension."""
        if self._extension == ".html":
            ranking = sorted(range(len(self._records)), key=self._get_rank)
            entries = [(self._records[index], self._details.get(index)) for index in ranking]
            content = render_html(entries, self._failures)
        elif self._extension == ".csv":
            content = _render_csv(self._records).encode()
        else:
            content = (json.dumps(self._records, indent=2, allow_nan=False) + "\n").encode()
        with open_atomic(self.path) as stream:
            stream.write(content)

    def _get_rank(self, record_index: int) -> tuple[float, ...]:
        """Return the sort key that puts the worst input first, and equal ones in their input order."""
        return (*(-value for value in compute_severity(self._records[record_index])), record_index)


def _render_csv(records: list[Metrics]) -> str:
    rows = [_build_csv_row(record) for record in records]
    buffer = io.StringIO()
    # Quoting keeps text in one cell even in a spreadsheet that splits at semicolons.
    writer = csv.DictWriter(buffer, dict.fromkeys(key for row in rows for key in row), quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def _build_csv_row(record: Metrics) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in flatten_metrics(record):
        if key.endswith(("bounds.min", "bounds.max", "double_wall.position")):
            row |= {f"{key}.{axis}": coordinate for axis, coordinate in zip("xyz", value, strict=True)}
        elif isinstance(value, list | str):
            separator = "; " if key == "warnings" else ", "
            row[key] = escape_formula(value if isinstance(value, str) else separator.join(map(str, value)))
        elif not key.endswith(("bounds", "double_wall")):  # None leaves the columns of their keys empty.
            row[key] = value
    return row
