"""Keep the grid indices and the line groups of a scan consistent with its points."""

import numpy as np

from pcclean.formats.e57.elements import Number, Structure, Table
from pcclean.formats.e57.field_types import select_field_type
from pcclean.formats.e57.header import GRID_INDICES
from pcclean.formats.precision import get_finite_range
from pcclean.storage.chunked import ChunkedArray, as_chunked_array

_MAX_GRID_CELLS = 1 << 31


def has_unique_grid_cells(columns: dict[str, ChunkedArray]) -> bool:
    """Return whether no two points of a scan have the same row, column and return index."""
    indices = [columns[name].astype(np.int64) for name in (*GRID_INDICES, "returnIndex") if name in columns]
    if not any(name in columns for name in GRID_INDICES) or not len(indices[0]):
        return True
    ranges = [tuple(map(int, get_finite_range(values))) for values in indices]
    shape = [high - low + 1 for low, high in ranges]
    if not len(indices[0]) <= np.prod(shape, dtype=np.float64) <= _MAX_GRID_CELLS:
        return False
    bits = np.zeros(np.prod(shape) // 8 + 1, np.uint8)
    for chunks in zip(*indices, strict=True):
        cells = np.ravel_multi_index([chunk - low for chunk, (low, _) in zip(chunks, ranges, strict=True)], shape)
        np.bitwise_or.at(bits, cells >> 3, (1 << (cells & 7)).astype(np.uint8))
    return int(np.bitwise_count(bits).sum()) == len(indices[0])


def compute_line_groups(
    schemes: Structure, columns: dict[str, ChunkedArray]
) -> tuple[Structure, dict[str, ChunkedArray]] | None:
    """Return the pointGroupingSchemes and their records for `columns`, or None if lines are not contiguous."""
    id_name = schemes.get("groupingByLine", {}).get("idElementName")
    if id_name not in columns or not len(columns[id_name]):
        return None
    id_chunks, start_chunks, offset, previous_id = [], [], 0, None
    max_group_count = np.ptp(get_finite_range(columns[id_name])) + 1
    for chunk in filter(len, columns[id_name]):
        starts = np.flatnonzero(np.r_[chunk[0] != previous_id, chunk[1:] != chunk[:-1]])
        id_chunks.append(chunk[starts].astype(np.int64))
        start_chunks.append(offset + starts)
        offset, previous_id = offset + len(chunk), chunk[-1]
        if sum(map(len, id_chunks)) > max_group_count:
            return None
    ids, starts = np.concatenate(id_chunks), np.concatenate(start_chunks)
    if len(np.unique(ids)) < len(ids):
        return None
    arrays = {"idElementValue": ids, "startPointIndex": starts, "pointCount": np.diff(starts, append=offset)}
    records = {name: as_chunked_array(values) for name, values in arrays.items()}
    prototype = {name: select_field_type(values, Number("integer", 0, 0, 1)) for name, values in records.items()}
    return {"groupingByLine": {"idElementName": id_name, "groups": Table(prototype)}}, records
