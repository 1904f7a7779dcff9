"""Convert fields to Leica's PTS layout: x, y and z, then intensity from -2048 to 2047, then 8-bit color."""

import numpy as np

from pcclean.field_names import COLOR_FIELDS, resolve_field_names
from pcclean.formats import DataLossWarning, WarningCallback
from pcclean.formats.conversion import convert_color_depth, get_color_field_names, is_scalar
from pcclean.formats.intensity import PTS_INTENSITY_RANGE, infer_intensity_range, rescale_intensity
from pcclean.storage.chunked import ChunkedArray, StoredCloud


def convert_to_pts_fields(cloud: StoredCloud, warn: WarningCallback) -> dict[str, ChunkedArray]:
    """Return the 0, 1 or 4 fields that PTS has, and warn about the others."""
    color_names, intensity_name = get_color_field_names(cloud), resolve_field_names(cloud.fields).get("intensity")
    if intensity_name and not is_scalar(cloud.fields[intensity_name]):
        intensity_name = None
    if omitted := [name for name in cloud.fields if name not in (intensity_name, *color_names)]:
        warn(DataLossWarning(f"PTS has only intensity and color, so it omits {', '.join(omitted)}"))
    fields = {}
    if intensity_name:
        source_range = infer_intensity_range(cloud.fields[intensity_name], cloud.header)
        intensity = rescale_intensity(cloud.fields[intensity_name], source_range, PTS_INTENSITY_RANGE)
        fields["intensity"] = intensity.map(np.rint).astype(np.int16)
        if source_range != PTS_INTENSITY_RANGE:
            warn(f"intensity is rescaled from {source_range[0]:g}..{source_range[1]:g} to PTS's -2048..2047")
    elif color_names:
        fields["intensity"] = cloud.positions.map(lambda chunk: np.zeros(len(chunk), np.int16))
    colors = convert_color_depth(cloud, 8, warn).fields
    return fields | {channel: colors[name] for channel, name in zip(COLOR_FIELDS, color_names, strict=False)}
