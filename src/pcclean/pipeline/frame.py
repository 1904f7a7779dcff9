"""Process a cloud in its local frame, if its three coordinates are not in one linear unit."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pcclean.attributes.frame import GeographicFrame, LocalFrame, find_local_frame
from pcclean.config import CommonConfig, DownsampleConfig
from pcclean.errors import InputError
from pcclean.outcome import OutcomeCallback
from pcclean.storage.chunked import StoredCloud

_GEOGRAPHIC_WARNING = "x and y are longitude and latitude: distances are in metres"
_AXIS_ORDER_HINT = " (x is taken as longitude; if it is latitude, use --coordinates latlon)"


def process_in_local_frame[Config: CommonConfig | DownsampleConfig](
    process: Callable[[Config, LocalFrame | None, StoredCloud, OutcomeCallback], StoredCloud],
    config: Config,
    cloud: StoredCloud,
    on_done: OutcomeCallback,
) -> StoredCloud:
    """Call `process` with `cloud` and `config.viewpoint` in the local frame, and return its output in the file's."""
    frame = find_local_frame(cloud, config.coordinates)
    if frame is None:
        return process(config, None, cloud, on_done)
    if isinstance(config, CommonConfig) and config.viewpoint is not None:
        viewpoint = frame.project(np.array([config.viewpoint]))[0]
        if not np.isfinite(viewpoint).all():
            raise InputError(f"viewpoint must be in the cloud's geographic coordinates, got {config.viewpoint}")
        config = replace(config, viewpoint=tuple(viewpoint))
    warnings = []
    if isinstance(frame, GeographicFrame):
        is_declared = config.coordinates != "auto" or (cloud.header and cloud.header.geographic_evidence)
        warnings.append(_GEOGRAPHIC_WARNING + ("" if is_declared or frame.longitude_axis else _AXIS_ORDER_HINT))
    output = process(
        config, frame, frame.enter(cloud), lambda outcome: on_done(replace(outcome, notes=(*warnings, *outcome.notes)))
    )
    return frame.leave(output, cloud.header)
