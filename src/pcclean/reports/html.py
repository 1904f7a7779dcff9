"""Render the HTML report: one self-contained file with the tables, the viewer and the encoded points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pcclean import __version__
from pcclean.metrics.labels import get_unit_symbol
from pcclean.metrics.statistics import Metrics
from pcclean.reports.camera import View
from pcclean.reports.encoding import encode_array
from pcclean.reports.history import extract_history
from pcclean.reports.overview import build_tile_map, get_input_metrics, summarize_warnings
from pcclean.reports.preview import PointSample, Preview, estimate_splats
from pcclean.reports.table import (
    escape_control_characters,
    tabulate_classes,
    tabulate_metrics,
    tabulate_overview,
    tabulate_settings,
)

MAX_DETAILS = 10
POINT_BUDGET = 280_000  # 5.2 MB in base64, divided among the inputs that have a `Detail`.
_MAX_PAGE_BYTES = 9_900_000
_MAX_OVERVIEW_ROWS = 20_000  # More than fit in `_MAX_PAGE_BYTES`; this only saves rendering attempts.


@dataclass(frozen=True, eq=False)
class Detail:
    """The pictures of one input."""

    preview: Preview | None
    change_views: dict[str, Any] | None

    def limit_points(self, point_budget: int) -> Detail:
        return replace(self, preview=self.preview and self.preview.limit_points(point_budget))


def render_html(entries: Sequence[tuple[Metrics, Detail | None]], failures: Sequence[tuple[str, str]]) -> bytes:
    """Return a page with a section for each entry with a detail and, for a batch, an overview of all, in order."""
    environment = Environment(
        loader=PackageLoader("pcclean.reports", "viewer"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {}  # Disables key sorting, to keep the order of the color scales.
    environment.filters["printable"] = escape_control_characters
    template = environment.get_template("report.html")
    sections = {number: _build_section(record, detail) for number, (record, detail) in enumerate(entries, 1) if detail}
    records = [record for record, _ in entries]
    row_count = min(max(len(records), len(failures)), _MAX_OVERVIEW_ROWS)
    while True:
        headings, rows = tabulate_overview(records[:row_count])
        page = template.render(
            version=__version__,
            input_count=len(records) + len(failures),
            warned_count=sum(bool(record.get("warnings")) for record in records),
            skipped_count=sum(bool(record.get("skipped")) for record in records),
            failure_count=len(failures),
            failures=failures[:row_count],
            sections={number: section for number, section in sections.items() if number <= row_count},
            headings=headings,
            rows=list(zip(rows, map(summarize_warnings, records), strict=False)),
            history=[extract_history(record) for record in records[:row_count] if "settings" in record],
            tile_map=build_tile_map(records[:row_count]),
        ).encode()
        if len(page) <= _MAX_PAGE_BYTES:
            return page
        row_count = row_count * 3 // 4


def _build_section(record: Metrics, detail: Detail) -> dict[str, Any]:
    unit = get_input_metrics(record).get("unit")
    data = {
        "unit": get_unit_symbol(unit),
        "preview": detail.preview and _encode_preview(detail.preview),
        "change": detail.change_views,
    }
    return {
        "record": record,
        "unit": unit,
        "table": tabulate_metrics({key: value for key, value in record.items() if key not in ("input", "notes")}),
        "class_table": detail.change_views and tabulate_classes(record, detail.change_views["displacement"]),
        "settings": tabulate_settings(record) if "settings" in record else None,
        "data": data,
    }


def _encode_preview(preview: Preview) -> dict[str, Any]:
    """Return the JSON data that viewer.js reads. A point takes at most 14 bytes before base64."""
    whole, close_up, section = preview.views.whole, preview.views.close_up, preview.views.section
    marker = {
        "center": ((close_up.center - whole.center) / whole.radius).tolist(),
        "radius": close_up.radius / whole.radius,
    }
    return {
        "scales": preview.color_scales,
        "vertical": preview.views.vertical.tolist(),
        "panels": [{"title": panel.title, "pointCount": panel.point_count} for panel in preview.panels],
        "whole": _encode_view(preview, whole, [panel.whole for panel in preview.panels]) | {"closeUpMarker": marker},
        "closeUp": _encode_view(preview, close_up, [panel.close_up for panel in preview.panels]),
        "section": {"axes": section.axes.tolist(), "thickness": section.thickness},
    }


def _encode_view(preview: Preview, view: View, samples: list[PointSample]) -> dict[str, Any]:
    return {
        "axes": view.axes.tolist(),
        "radius": view.radius,
        "halfWidth": view.half_width / view.radius,
        "halfHeight": view.half_height / view.radius,
        "clouds": [_encode_sample(preview, view, sample) for sample in samples],
    }


def _encode_sample(preview: Preview, view: View, sample: PointSample) -> dict[str, Any]:
    positions = (sample.points - view.center) / view.radius
    normals, radii = estimate_splats(positions)
    max_radius = float(radii.max(initial=0)) or 1.0
    return {
        "positions": encode_array(positions * 32767, "<i2"),
        "normals": encode_array(normals * 127, "i1"),
        "radii": encode_array(radii / max_radius * 255, "u1"),
        "radiusStep": max_radius / 255,
        "outliers": encode_array(sample.outliers.astype(float), "u1"),
        "scalars": {
            name: encode_array((values / preview.color_scales[name]["maxValue"]).clip(0, 1) * 255, "u1")
            for name, values in sample.scalars.items()
        },
    }
