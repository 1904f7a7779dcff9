"""Give the tiles of a cloud their halos, from each other and from the cloud's neighbors in a mosaic."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pcclean.attributes.frame import LocalFrame
from pcclean.config import CommonConfig
from pcclean.errors import InputError
from pcclean.outcome import ProgressCallback
from pcclean.pipeline.runner import TileRunner
from pcclean.storage.chunked import StoredCloud
from pcclean.tiling.halo import MinHaloWidth
from pcclean.tiling.mosaic import Neighbors
from pcclean.tiling.store import Strip, TileStore

_MIN_HALO_SPACINGS, _MIN_HALO_NOISE_SCALES = 16, 3
"""The cascade's coarse levels and the outlier clusters need a wider halo than a patch does."""


@dataclass(frozen=True)
class RunContext:
    """Where a cloud's tiles run, where its progress goes, and which files surround it."""

    runner: TileRunner
    progress: ProgressCallback
    neighbors: Neighbors | None = None


def add_halos(
    tiles: TileStore,
    context: RunContext,
    config: CommonConfig,
    frame: LocalFrame | None,
    make_source: Callable[[StoredCloud], StoredCloud],
) -> tuple[np.ndarray, list[str]]:
    """Add the halos of `tiles`. Return the number of unique core points of each, and warnings about neighbors.

    `make_source` is the function that made the tiles' source from the cloud in `frame`.
    """
    min_width = MinHaloWidth(_MIN_HALO_SPACINGS, _MIN_HALO_NOISE_SCALES * (config.noise_scale or 0))
    if context.neighbors is None:
        unique_counts = tiles.add_halos(min_width)
        tiles.total_point_count = int(unique_counts.sum())
        return unique_counts, []

    def convert_strip(strip: Strip) -> Strip:
        cloud = StoredCloud.from_cloud(strip.cloud)
        try:
            return replace(strip, cloud=make_source(frame.enter(cloud) if frame else cloud).materialize())
        except InputError as error:
            raise InputError(f"in an adjacent file of the mosaic: {error}") from error

    surroundings = context.neighbors.load_strips(config.coordinates, min_width, context.runner.map_locally)
    unique_counts = tiles.add_halos(min_width, map(convert_strip, surroundings.strips))
    tiles.total_point_count = int(unique_counts.sum()) + surroundings.point_count
    return unique_counts, surroundings.warnings
