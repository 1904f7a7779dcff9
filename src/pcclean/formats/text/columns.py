"""Name the unnamed fields of a file by their values."""

from collections.abc import Sequence

import numpy as np

from pcclean.field_names import COLOR_FIELDS, NORMAL_FIELDS
from pcclean.formats.conversion import is_scalar
from pcclean.formats.precision import is_integer_in_range
from pcclean.storage.chunked import ArrayOrChunked, as_chunked_array

_SAMPLE_ROW_COUNT = 10_000
# Labels have few distinct values, and measurements have many.
_MAX_LABEL_COUNT = 32


def infer_column_names(columns: Sequence[ArrayOrChunked], axes: Sequence[int], is_pts: bool) -> list[str]:
    """Name `columns` from their values. An unidentified one becomes column_N, which upsampling never interpolates."""
    names = {index: "xyz"[axis] for axis, index in enumerate(axes)}
    samples = [as_chunked_array(values).take_every(max(1, len(values) // _SAMPLE_ROW_COUNT)) for values in columns]
    first_field = max(axes) + 1
    candidates = [i for i in range(first_field, len(columns)) if is_scalar(samples[i]) and len(samples[i])]

    def list_unnamed_triples() -> list[range]:
        triples = [range(start, start + 3) for start in candidates]
        return [triple for triple in triples if all(index in candidates and index not in names for index in triple)]

    for triple in list_unnamed_triples():
        if are_normals([samples[index] for index in triple]):
            names.update(zip(triple, NORMAL_FIELDS, strict=True))
            break
    colors = [triple for triple in list_unnamed_triples() if are_colors([samples[index] for index in triple])]
    if colors:
        # Four color-like columns are either intensity and color, as in PTS, or color and a label or alpha.
        first_count, last_count = (len(np.unique(samples[index])) for index in (colors[0][0], colors[-1][-1]))
        ends_with_label = last_count <= _MAX_LABEL_COUNT and 2 * last_count <= first_count and not is_pts
        names.update(zip(colors[0] if ends_with_label else colors[:2][-1], COLOR_FIELDS, strict=True))
    if first_field in candidates and first_field not in names:
        values = samples[first_field]
        precedes_color = names.get(first_field + 1) == "red"
        is_fraction = not is_integer_in_range(values, -np.inf, np.inf) and is_integer_in_range(np.ceil(values), 0, 1)
        if is_pts or is_fraction or (precedes_color and len(np.unique(values)) > _MAX_LABEL_COUNT):
            names[first_field] = "intensity"
    return [names.get(index, f"column_{index + 1}") for index in range(len(columns))]


def are_normals(columns: list[np.ndarray]) -> bool:
    lengths = np.linalg.norm(np.clip(np.column_stack(columns).astype(np.float64), -2, 2), axis=1)
    nonzero_lengths = lengths[lengths > 0]
    return len(nonzero_lengths) > 0 and float(np.mean(np.abs(nonzero_lengths - 1) < 0.02)) > 0.95


def are_colors(columns: list[np.ndarray]) -> bool:
    values = np.column_stack(columns)
    if is_integer_in_range(values, 0, 255):
        # Return numbers and classes are small integers too.
        return all(column.max() > _MAX_LABEL_COUNT or not column.any() for column in columns) and bool(values.any())
    if is_integer_in_range(values, 0, 65535):
        return all(column.max() > 4096 for column in columns)
    has_binary_column = any(is_integer_in_range(column, 0, 1) for column in columns)
    return is_integer_in_range(np.ceil(values), 0, 1) and not has_binary_column
