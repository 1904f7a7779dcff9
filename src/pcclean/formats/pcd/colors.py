"""PCL's packed color: four 8-bit channels in one 32-bit field, which is often declared as a float."""

from functools import partial
from operator import itemgetter

import numpy as np

from pcclean.formats.pcd.header import CHANNEL_SHIFTS
from pcclean.formats.precision import get_finite_range, is_integer_in_range
from pcclean.storage.chunked import ChunkedArray

_OPAQUE_NAN_BITS = 0xFFC00000
"""Only opaque colors print as nan, which loses their channels. This one stands for them all."""


def decode_float_colors(records: ChunkedArray) -> tuple[ChunkedArray, ChunkedArray, bool]:
    """Decode the source text `records` of a packed color of TYPE F.

    Return the colors, the records with their values rounded to float32 as the writer will compare them, and whether
    the text is the integers with the colors' bits, and not the floats.
    """
    values = records.map(itemgetter("value"))
    if all(np.strings.isdigit(chunk["text"]).all() for chunk in records) and is_integer_in_range(values, 0, 2**32 - 1):
        return values.astype(np.uint32), records, True
    return values.map(_to_float_colors), records.map(_round_records), False


def survives_float_text(colors: ChunkedArray) -> bool:
    """Return whether the float32 `colors` can be written as text, which does not keep the bits of a NaN."""
    return not any((np.isnan(chunk) & (chunk.view(np.uint32) != _OPAQUE_NAN_BITS)).any() for chunk in colors)


def unpack_colors(columns: dict[str, ChunkedArray], color_name: str) -> tuple[dict[str, ChunkedArray], int]:
    """Split `color_name` into channels, which can be interpolated. Return the fields and the padding byte."""
    channels = {
        channel: columns[color_name].map(partial(_extract_channel, shift=shift))
        for channel, shift in CHANNEL_SHIFTS.items()
    }
    min_alpha, max_alpha = get_finite_range(channels["alpha"])
    padding_byte = 0
    if color_name.lower() == "rgb" and min_alpha >= max_alpha:
        del channels["alpha"]
        padding_byte = int(max(max_alpha, 0))
    fields: dict[str, ChunkedArray] = {}
    for name, values in columns.items():
        fields |= channels if name == color_name else {name: values}
    return fields, padding_byte


def pack_colors(*channels: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Pack the red, green, blue and alpha `channels`, each (N,), into one array (N,) of `dtype`."""
    shifts = CHANNEL_SHIFTS.values()
    shifted = [values.astype(np.uint32) << shift for values, shift in zip(channels, shifts, strict=True)]
    return np.bitwise_or.reduce(shifted).view(dtype)


def _extract_channel(colors: np.ndarray, shift: int) -> np.ndarray:
    return (colors.view(np.uint32) >> shift).astype(np.uint8)


def _to_float_colors(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), np.uint32(_OPAQUE_NAN_BITS), bits).view(np.float32)


def _round_records(records: np.ndarray) -> np.ndarray:
    rounded = records.copy()
    rounded["value"] = _to_float_colors(records["value"])
    return rounded
