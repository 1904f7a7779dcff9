"""The original text of numeric columns that formatting would not reproduce, such as 1.10, 1E5 or 19 digits.

A StoredCloud holds that text in an internal field, so that it follows its rows through every operation. Each record
pairs the text with its parsed value, and a writer uses the text only where the public field still has that value.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pcclean.cloud import Header, PointCloud
from pcclean.field_names import SOURCE_TEXT_PREFIX, get_public_field_names
from pcclean.storage.chunked import ChunkedArray, StoredCloud


@dataclass(frozen=True, eq=False, kw_only=True)
class SourceTextHeader(Header):
    source_text: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """The records (N,) of an in-memory cloud by field name, which `detach_source_text` moved out of its fields."""

    def with_rows(self, indices: np.ndarray, point_count: int) -> Self:
        aligned = self.get_aligned_records(point_count)
        return replace(self, source_text={name: records[indices] for name, records in aligned.items()})

    def without_rows(self, dropped_indices: np.ndarray, point_count: int) -> Self:
        aligned = self.get_aligned_records(point_count)
        return replace(self, source_text={name: np.delete(aligned[name], dropped_indices) for name in aligned})

    def with_new_points(self, point_count: int) -> Self:
        return replace(self, source_text={})

    def get_aligned_records(self, point_count: int) -> dict[str, np.ndarray]:
        """Return `source_text`, unless the header has been given to a cloud of another `point_count`."""
        return {name: records for name, records in self.source_text.items() if len(records) == point_count}


def make_source_records(values: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Pair the parsed `values` (N,) with their `cells` (N,) of bytes."""
    width = np.strings.str_len(cells).max(initial=1)
    records = np.empty(len(cells), [("value", np.float64), ("text", f"S{width}")])
    records["value"], records["text"] = values, cells
    return records


def detach_source_text(cloud: PointCloud) -> PointCloud:
    """Move the internal fields of `cloud` to its header, so that callers see only the fields of the file."""
    if not isinstance(cloud.header, SourceTextHeader):
        return cloud
    fields = {name: cloud.fields[name] for name in get_public_field_names(cloud.fields)}
    records = {name.removeprefix(SOURCE_TEXT_PREFIX): cloud.fields[name] for name in cloud.fields.keys() - fields}
    return replace(cloud, fields=fields, header=replace(cloud.header, source_text=records))


def attach_source_text(cloud: PointCloud) -> PointCloud:
    """Reverse `detach_source_text`, so that the text follows rows that are selected or copied without the header."""
    if not isinstance(cloud.header, SourceTextHeader):
        return cloud
    aligned = cloud.header.get_aligned_records(len(cloud))
    records = {SOURCE_TEXT_PREFIX + name: values for name, values in aligned.items()}
    return replace(cloud, fields=cloud.fields | records, header=replace(cloud.header, source_text={}))


def split_source_text(cloud: StoredCloud) -> tuple[StoredCloud, dict[str, ChunkedArray]]:
    """Return `cloud` without its internal fields, and the records from those fields or its header by field name."""
    fields = {name: cloud.fields[name] for name in get_public_field_names(cloud.fields)}
    records = {name.removeprefix(SOURCE_TEXT_PREFIX): cloud.fields[name] for name in cloud.fields.keys() - fields}
    if isinstance(cloud.header, SourceTextHeader):
        for name, values in cloud.header.get_aligned_records(len(cloud)).items():
            records[name] = _align_chunks(values, cloud.positions)
    return replace(cloud, fields=fields), records


def _align_chunks(values: np.ndarray, reference: ChunkedArray) -> ChunkedArray:
    def load_chunks() -> Iterator[np.ndarray]:
        start = 0
        for chunk in reference:
            yield values[start : start + len(chunk)]
            start += len(chunk)

    return ChunkedArray(load_chunks, values[:0], len(values))
