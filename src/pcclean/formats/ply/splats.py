"""Decode compressed Gaussian splats, as SuperSplat writes them, into the properties of a plain splat PLY.

Each run of 256 vertices has a row in the element `chunk` with the ranges of its quantized values. The optional element
`sh` has one row of quantized spherical harmonics per vertex.
"""

from collections.abc import Iterator

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.errors import FormatError
from pcclean.formats.ply.header import PACKED_POSITION, Element

_PACKED_PROPERTIES = PACKED_POSITION, "packed_scale", "packed_rotation", "packed_color"
_RANGE_NAMES = "x", "y", "z", "scale_x", "scale_y", "scale_z"
_VERTICES_PER_RANGE = 256
_BATCH_ROW_COUNT = 1 << 17
_CONSTANT_HARMONIC = 0.5 / np.sqrt(np.pi)
_MIN_OPACITY = 1e-6
"""Opacities of exactly 0 and 1 have no finite logit."""


def iter_decoded_splats(elements: list[Element]) -> Iterator[PointCloud]:
    """Yield the splats of `elements`, whose columns are in memory, in at least one batch."""
    vertices, ranges, harmonics = _find_columns(elements)
    row_count = len(vertices[PACKED_POSITION])
    for start in range(0, max(row_count, 1), _BATCH_ROW_COUNT):
        indices = np.arange(start, min(start + _BATCH_ROW_COUNT, row_count))
        batch_ranges = {name: values[indices // _VERTICES_PER_RANGE] for name, values in ranges.items()}
        position, scale, rotation, color = (vertices[name][indices] for name in _PACKED_PROPERTIES)
        fractions = [*_unpack_fractions(position, 11, 10, 11), *_unpack_fractions(scale, 11, 10, 11)]
        fractions += _unpack_fractions(color, 8, 8, 8, 8)
        alpha = fractions.pop()
        # Older files have no color ranges, and store colors from 0 to 1.
        values = [
            batch_ranges.get(f"min_{name}", 0) * (1 - fraction) + batch_ranges.get(f"max_{name}", 1) * fraction
            for name, fraction in zip((*_RANGE_NAMES, "r", "g", "b"), fractions, strict=True)
        ]
        fields = {f"f_dc_{index}": (channel - 0.5) / _CONSTANT_HARMONIC for index, channel in enumerate(values[6:])}
        fields |= {name: (codes[indices] + 0.5) / 32 - 4 for name, codes in harmonics.items()}
        fields["opacity"] = np.log(alpha.clip(_MIN_OPACITY) / (1 - alpha).clip(_MIN_OPACITY))
        fields |= {f"scale_{index}": log_scale for index, log_scale in enumerate(values[3:6])}
        fields |= {f"rot_{index}": component for index, component in enumerate(_unpack_quaternions(rotation).T)}
        positions = np.column_stack(values[:3]).astype(np.float32).astype(np.float64)
        yield PointCloud(positions, {name: column.astype(np.float32) for name, column in fields.items()})


def _find_columns(elements: list[Element]) -> list[dict[str, np.ndarray]]:
    """Return the validated columns of the elements `vertex`, `chunk` and `sh`."""
    columns = {element.name: element.columns for element in elements if not element.has_lists}
    vertices, ranges, harmonics = (columns.get(name, {}) for name in ("vertex", "chunk", "sh"))
    if any(name not in vertices or vertices[name].dtype != np.uint32 for name in _PACKED_PROPERTIES):
        raise FormatError(f"invalid compressed Gaussian splats: vertex needs uint {', '.join(_PACKED_PROPERTIES)}")
    row_count = len(vertices[PACKED_POSITION])
    range_names = [f"{bound}_{name}" for name in _RANGE_NAMES for bound in ("min", "max")]
    if any(name not in ranges or len(ranges[name]) * _VERTICES_PER_RANGE < row_count for name in range_names):
        raise FormatError("invalid compressed Gaussian splats: chunk lacks the range of a position or scale")
    if any(len(codes) != row_count or codes.dtype != np.uint8 for codes in harmonics.values()):
        raise FormatError("invalid compressed Gaussian splats: sh needs one row of uchar values per vertex")
    return [vertices, ranges, harmonics]


def _unpack_fractions(packed: np.ndarray, *bit_counts: int) -> list[np.ndarray]:
    """Return the lowest bit fields of `packed` (N,), most significant first, each scaled to the range 0 to 1."""
    shifts = sum(bit_counts) - np.cumsum(bit_counts)
    return [((packed >> shift) & (2**bits - 1)) / (2**bits - 1) for bits, shift in zip(bit_counts, shifts, strict=True)]


def _unpack_quaternions(packed: np.ndarray) -> np.ndarray:
    """Return unit quaternions (N, 4). The top 2 bits of `packed` (N,) index the largest component, which is omitted."""
    smallest = (np.column_stack(_unpack_fractions(packed, 10, 10, 10)) - 0.5) * np.sqrt(2)
    quaternions, is_largest = np.empty((len(packed), 4)), np.arange(4) == (packed >> 30)[:, None]
    quaternions[~is_largest] = smallest.ravel()
    quaternions[is_largest] = np.sqrt((1 - np.square(smallest).sum(1)).clip(0))
    return quaternions
