"""The public `denoise`, `upsample` and `downsample`: validate the arguments, convert types and open a runner.

Only a run that needs a network imports torch.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.config import (
    DEFAULT_OUTLIER_THRESHOLD,
    DEFAULT_TILING,
    CoordinateMode,
    DenoiseConfig,
    DeviceName,
    DownsampleConfig,
    ModelName,
    NormalMode,
    OutlierMode,
    TilingConfig,
    UpsampleConfig,
)
from pcclean.errors import InputError
from pcclean.formats.ascii.source_text import attach_source_text, detach_source_text
from pcclean.outcome import Outcome, OutcomeCallback, ProgressCallback, concatenate_outcomes
from pcclean.parallel import get_thread_count, limit_search_threads
from pcclean.pipeline.arrays import ArrayAdapter
from pcclean.pipeline.downsample import downsample_cloud
from pcclean.pipeline.frame import process_in_local_frame
from pcclean.pipeline.runner import ModelSpec, TileRunner, open_network_free_runner
from pcclean.pipeline.tiles import RunContext
from pcclean.storage.chunked import StoredCloud
from pcclean.tiling.mosaic import Neighbors

if TYPE_CHECKING:
    from torch import Tensor


def denoise[Cloud: (PointCloud, np.ndarray, Tensor, StoredCloud)](
    cloud: Cloud,
    *,
    model: ModelName = "pd-refiner",
    fast: bool = False,
    outliers: OutlierMode = "keep",
    strength: float = 1.0,
    max_move: float | None = None,
    classes: Collection[int] | None = None,
    displacement: bool = False,
    normals: NormalMode = "update",
    viewpoint: Sequence[float] | None = None,
    outlier_threshold: float = DEFAULT_OUTLIER_THRESHOLD,
    outlier_score: bool = False,
    noise_scale: float | None = None,
    coordinates: CoordinateMode = "auto",
    neighbors: Neighbors | None = None,
    device: DeviceName = "auto",
    weights: str | PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback | None = None,
    on_done: OutcomeCallback | None = None,
    tiling: TilingConfig = DEFAULT_TILING,
) -> Cloud:
    """Return `cloud` with its points displaced onto the underlying surface.

    `cloud` may be an array or a tensor of shape (N, 3 + K) or (H, W, 3 + K), whose first three columns are x, y and z.

    Args:
        model: The network that predicts the displacements.
        fast: Run a faster, less accurate PD-Refiner.
        outliers: Whether to keep, flag or remove outliers. They are never displaced.
        strength: The fraction of each displacement to apply, from 0 to 1.
        max_move: The maximum displacement, in the cloud's units.
        classes: The LAS classes to denoise; all by default.
        displacement: Add a field of this name with the length of each displacement.
        normals: Whether to keep the normals, update those of displaced points, or estimate one for every point.
        viewpoint: The sensor position (x, y, z); that of the file by default, if it has one.
        outlier_threshold: The outlier score, from 0 to 1, above which a point is an outlier.
        outlier_score: Add a field of this name with the outlier score of each point.
        noise_scale: The width up to which bumps are noise, in the cloud's units; automatic by default.
        coordinates: Whether x and y are linear, longitude and latitude (geographic), or the reverse (latlon).
        neighbors: The adjacent files that supply the halo at the cloud's edges, from `Mosaic.get_neighbors`.
        device: Where the network runs.
        weights: The path of a weights file; the bundled weights by default.
        jobs: The number of threads; one per CPU by default.
        scheduler: The address of a Dask scheduler whose workers run the tiles.
        progress: Called with the completed fraction of the work.
        on_done: Called with the `Outcome`: once, or once per chunk of a `StoredCloud`.
        tiling: Tile and patch sizes.
    """
    config = DenoiseConfig(
        model=model,
        fast=fast,
        outliers=outliers,
        strength=strength,
        max_move=max_move,
        classes=None if classes is None else tuple(classes),
        displacement=displacement,
        normals=normals,
        viewpoint=cast("tuple[float, ...] | None", viewpoint),
        outlier_threshold=outlier_threshold,
        outlier_score=outlier_score,
        noise_scale=noise_scale,
        coordinates=coordinates,
    )
    if outliers == "flag" or displacement or outlier_score or normals == "estimate":
        _require_fields(cloud)
    # Detection alone takes less time than sending the tiles to a cluster.
    spec = None if config.is_detection_only else ModelSpec(model, weights, device, fast)

    def process(stored: StoredCloud, on_chunk_done: OutcomeCallback) -> StoredCloud:
        from pcclean.pipeline.denoise import denoise_cloud

        with _open_runner(spec, jobs, scheduler, tiling) as runner:
            return process_in_local_frame(
                partial(denoise_cloud, RunContext(runner, progress or _ignore, neighbors)),
                config,
                stored,
                on_chunk_done,
            )

    return _apply_preserving_type(cloud, process, on_done, is_row_aligned=True)


def upsample[Cloud: (PointCloud, np.ndarray, Tensor, StoredCloud)](
    cloud: Cloud,
    ratio: float | None = None,
    *,
    points: int | None = None,
    spacing: float | None = None,
    outliers: OutlierMode = "keep",
    normals: NormalMode = "update",
    viewpoint: Sequence[float] | None = None,
    outlier_threshold: float = DEFAULT_OUTLIER_THRESHOLD,
    noise_scale: float | None = None,
    coordinates: CoordinateMode = "auto",
    neighbors: Neighbors | None = None,
    device: DeviceName = "auto",
    weights: str | PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback | None = None,
    on_done: OutcomeCallback | None = None,
    tiling: TilingConfig = DEFAULT_TILING,
) -> Cloud:
    """Return an exact number of points sampled from the surface of `cloud`, which may be an array or a tensor.

    Surfaces are denoised and sampled evenly. Foliage and wires are interpolated between their own points. Outliers,
    and points classified as noise or withheld, are kept once each. Parameters not listed are those of `denoise`.

    Args:
        ratio: The number of output points per finite input point; 4 by default.
        points: The number of output points, instead of `ratio`.
        spacing: The distance between neighboring output points, in the cloud's units, instead of `ratio`.
        outliers: Whether to keep or remove outliers.
    """
    config = UpsampleConfig(
        ratio=ratio,
        points=points,
        spacing=spacing,
        outliers=outliers,
        normals=normals,
        viewpoint=cast("tuple[float, ...] | None", viewpoint),
        outlier_threshold=outlier_threshold,
        noise_scale=noise_scale,
        coordinates=coordinates,
    )
    if normals == "estimate":
        _require_fields(cloud)

    def process(stored: StoredCloud, on_chunk_done: OutcomeCallback) -> StoredCloud:
        from pcclean.pipeline.upsample import upsample_cloud

        with _open_runner(ModelSpec("ounet", weights, device), jobs, scheduler, tiling) as runner:
            return process_in_local_frame(
                partial(upsample_cloud, RunContext(runner, progress or _ignore, neighbors)),
                config,
                stored,
                on_chunk_done,
            )

    return _apply_preserving_type(cloud, process, on_done, is_row_aligned=False)


def downsample[Cloud: (PointCloud, np.ndarray, Tensor, StoredCloud)](
    cloud: Cloud,
    spacing: float | None = None,
    *,
    points: int | None = None,
    coordinates: CoordinateMode = "auto",
    jobs: int | None = None,
    progress: ProgressCallback | None = None,
    on_done: OutcomeCallback | None = None,
    tiling: TilingConfig = DEFAULT_TILING,
) -> Cloud:
    """Return a subset of the rows of `cloud`, in order and with all their fields.

    Parameters not listed are those of `denoise`.

    Args:
        spacing: No two kept points are closer than this, and every dropped point is closer than this to a kept one.
        points: The exact number of evenly spaced points to keep, instead of `spacing`.
    """
    config = DownsampleConfig(spacing=spacing, points=points, coordinates=coordinates)

    def process(
        config: DownsampleConfig, _: object, stored: StoredCloud, on_chunk_done: OutcomeCallback
    ) -> StoredCloud:
        with limit_search_threads(get_thread_count(jobs)):
            return downsample_cloud(config, jobs, tiling, progress or _ignore, stored, on_chunk_done)

    return _apply_preserving_type(
        cloud, partial(process_in_local_frame, process, config), on_done, is_row_aligned=False
    )


def _require_fields(cloud: object) -> None:
    if not isinstance(cloud, PointCloud | StoredCloud):
        raise InputError(
            "an array has no fields to store outlier flags, scores, displacements or normals: pass a PointCloud"
        )


def _open_runner(
    model: ModelSpec | None, jobs: int | None, scheduler: str | None, tiling: TilingConfig
) -> AbstractContextManager[TileRunner]:
    if model is None:
        return open_network_free_runner(jobs, tiling)
    if scheduler is None:
        from pcclean.pipeline.local_runner import open_local_runner

        return open_local_runner(model, jobs, tiling)
    from pcclean.pipeline.dask_runner import open_dask_runner

    return open_dask_runner(model, scheduler, jobs, tiling)


def _apply_preserving_type(
    cloud: Any,
    process: Callable[[StoredCloud, OutcomeCallback], StoredCloud],
    on_done: OutcomeCallback | None,
    *,
    is_row_aligned: bool,
) -> Any:
    """Run `process` on `cloud` as a `StoredCloud`. For an in-memory `cloud`, materialize the output and outcome.

    `is_row_aligned` says whether the output's rows are the input's, so that an organized array keeps its shape.
    """
    if isinstance(cloud, StoredCloud):
        return process(cloud, on_done or _ignore)
    adapter = None if isinstance(cloud, PointCloud) else ArrayAdapter(cloud)
    outcomes: list[Outcome] = []
    on_chunk_done = outcomes.append if on_done else _ignore
    with process(
        StoredCloud.from_cloud(adapter.cloud if adapter else attach_source_text(cloud)), on_chunk_done
    ) as stored:
        output = detach_source_text(stored.materialize())
    if on_done:
        on_done(concatenate_outcomes(outcomes))
    return adapter.restore(output, is_row_aligned=is_row_aligned) if adapter else output


def _ignore(_: object) -> None:
    """Stand in for a callback that the caller did not pass."""
