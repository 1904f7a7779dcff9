"""Resolve the sensor position of each point, from the `viewpoint` option or from the file's header."""

import numpy as np

from pcclean.storage.chunked import ChunkedArray, StoredCloud


def get_viewpoints(cloud: StoredCloud, viewpoint: tuple[float, ...] | None) -> ChunkedArray | None:
    """Return the sensor position (N, 3) of each point, NaN where it is unknown, or None if it is known for no point.

    `viewpoint` applies to every point, and takes precedence over the header.
    """
    if viewpoint is not None:
        return _repeat_viewpoint(cloud, np.array(viewpoint))
    header = cloud.header
    if header is None or header.viewpoints is None or np.isnan(header.viewpoints).all():
        return None
    if header.scan_field is None:
        return _repeat_viewpoint(cloud, header.viewpoints[0])
    scans, scan_count = cloud.fields.get(header.scan_field), len(header.viewpoints)
    # A caller may have dropped or replaced the field since the file was read.
    if scans is None or scans.ndim != 1 or scans.dtype.kind not in "iu":
        return None
    table = np.vstack([header.viewpoints, np.full(3, np.nan)])
    return scans.map(lambda indices: table[np.where(indices >= 0, indices.astype(np.int64).clip(max=scan_count), -1)])


def _repeat_viewpoint(cloud: StoredCloud, viewpoint: np.ndarray) -> ChunkedArray:
    return cloud.positions.map(lambda positions: np.broadcast_to(viewpoint, positions.shape))
