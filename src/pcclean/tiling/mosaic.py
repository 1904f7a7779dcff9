"""Treat adjacent files as one cloud: cut from each the strips that lie in the halos of its neighbors."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np

from pcclean.attributes.frame import LocalFrame, find_local_frame
from pcclean.attributes.selection import select_points
from pcclean.cloud import PointCloud, select_rows
from pcclean.config import DEFAULT_TILING, CoordinateMode, validate_coordinate_range
from pcclean.errors import InputError, PccleanError
from pcclean.formats import read_stored
from pcclean.parallel import Mapper
from pcclean.storage.chunked import StoredCloud
from pcclean.storage.temporary import DiskList, TemporaryStore
from pcclean.tiling.fields import to_base_header
from pcclean.tiling.halo import HaloEstimator, MinHaloWidth
from pcclean.tiling.partition import Box
from pcclean.tiling.store import CloudSample, Strip, TileStore

_MAX_GAP_FRACTION = 0.25
"""Two files are neighbors if the gap between their bounds is at most this fraction of the larger one's extent."""

type Reader = Callable[[Path], StoredCloud]


class Mosaic:
    """The files `paths`, which are adjacent parts of one cloud. Use it as a context manager.

    Nothing is read until a neighbor is needed. Then every file is read once for its bounds, and each neighbor once
    more for its strips, which are kept in a temporary file. `read` replaces `read_stored`.
    """

    def __init__(self, paths: Iterable[str | PathLike[str]], read: Reader = read_stored) -> None:
        self._paths, self._read = {Path(path).resolve(): Path(path) for path in paths}, read
        self._store, self._lock = TemporaryStore(), threading.Lock()
        self._cutters: dict[tuple[CoordinateMode, MinHaloWidth], _StripCutter] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._store.close()

    def get_neighbors(self, path: str | PathLike[str]) -> Neighbors:
        """Return the `neighbors` argument of `denoise` and `upsample` for the cloud in `path`."""
        if (member := self._paths.get(Path(path).resolve())) is None:
            raise InputError(f"{path} is not one of the mosaic's {len(self._paths)} files")
        return Neighbors(partial(self._load_strips, member))

    def _load_strips(
        self, path: Path, coordinates: CoordinateMode, min_width: MinHaloWidth, mapper: Mapper
    ) -> Surroundings:
        with self._lock:
            if (key := (coordinates, min_width)) not in self._cutters:
                self._cutters[key] = _StripCutter(self._paths.values(), self._read, self._store, coordinates, min_width)
            return self._cutters[key].load_strips(path, mapper)


@dataclass(frozen=True)
class Neighbors:
    """The other files of a `Mosaic`, from the point of view of one."""

    load_strips: Callable[[CoordinateMode, MinHaloWidth, Mapper], Surroundings]


@dataclass(frozen=True)
class Surroundings:
    strips: Iterator[Strip]
    """The neighbors' rows near one file, as they were read."""
    point_count: int
    """The number of finite points in all the other files."""
    warnings: list[str]


class _StripCutter:
    """Finds the bounds of every file, and cuts the strips of a file when they are first needed."""

    def __init__(
        self,
        paths: Iterable[Path],
        read: Reader,
        store: TemporaryStore,
        coordinates: CoordinateMode,
        min_width: MinHaloWidth,
    ) -> None:
        self._read, self._store, self._min_width = read, store, min_width
        self._frame: LocalFrame | None = None
        """That of the first file with points, in which all bounds and distances are measured."""
        self._boxes: dict[Path, Box] = {}
        self._point_counts: dict[Path, int] = {}
        self._unreadable_paths: list[Path] = []
        self._strips: dict[Path, dict[Path, DiskList[Strip]]] = {}
        """Keyed by the source file, then by the neighbor that needs them."""
        for path in paths:
            try:
                with read(path) as cloud:
                    if not self._boxes:
                        self._frame = find_local_frame(cloud, coordinates)
                    if box := _compute_bounds(self._project(cloud)):
                        self._boxes[path], self._point_counts[path] = box, len(cloud.drop_non_finite())
            except PccleanError, OSError:
                self._unreadable_paths.append(path)
        self._corners = np.array([(box.low, box.high) for box in self._boxes.values()]).reshape(-1, 2, 3)

    def load_strips(self, path: Path, mapper: Mapper) -> Surroundings:
        sources = self._find_neighbors(path)
        for source in sources:
            if source not in self._strips:
                self._strips[source] = self._cut_strips(source, mapper)
        strip_lists = [self._strips[source][path] for source in sources]
        warnings = []
        if paths := self._unreadable_paths:
            warnings.append(f"{len(paths):,} of the mosaic's files, such as {paths[0]}, could not be used as neighbors")
        point_count = sum(self._point_counts.values()) - self._point_counts.get(path, 0)
        return Surroundings((strip for strips in strip_lists for strip in strips), point_count, warnings)

    def _project(self, cloud: StoredCloud) -> StoredCloud:
        return self._frame.project_cloud(cloud) if self._frame else cloud

    def _find_neighbors(self, path: Path) -> list[Path]:
        """Return the files near `path`, sorted, so that the order of the inputs does not affect a result."""
        if (box := self._boxes.get(path)) is None:
            return []
        lows, highs = self._corners[:, 0], self._corners[:, 1]
        gaps = np.maximum(lows - box.high, box.low - highs).max(axis=1)
        is_near = gaps <= _MAX_GAP_FRACTION * np.maximum((highs - lows).max(axis=1), (box.high - box.low).max())
        return sorted(other for other, near in zip(self._boxes, is_near, strict=True) if near and other != path)

    def _cut_strips(self, source: Path, mapper: Mapper) -> dict[Path, DiskList[Strip]]:
        """Return the rows of `source` that are in the halo of each of its neighbors."""
        boxes = {path: self._boxes[path] for path in self._find_neighbors(source)}
        strips = {path: DiskList[Strip](self._store) for path in boxes}

        def compute_radii(tile_index: int) -> np.ndarray:
            points = tiles.load_tile(tile_index).cloud.positions
            distances = np.full(len(points), math.inf)
            for box in boxes.values():
                distances = np.minimum(distances, box.compute_distances(points))
            return HaloEstimator(points, self._min_width).compute_radii(distances)

        with self._read(source) as cloud, TemporaryStore() as temporary_store:
            sample = CloudSample(self._project(cloud), select_points)
            tiles = TileStore(sample, temporary_store, DEFAULT_TILING.tile_size, mapper=mapper)
            for tile_index, radii in enumerate(mapper(compute_radii, range(len(tiles)))):
                tiles.store_results(tile_index, {"radius": radii})
            chunks = sample.split_into_chunks(replace(cloud, header=to_base_header(cloud.header)))
            for chunk, (projected, selected, columns) in zip(chunks, tiles.iter_results(), strict=True):
                is_in_halo = columns["radius"] > 0
                indices, radii = np.flatnonzero(selected)[is_in_halo], columns["radius"][is_in_halo]
                for path, box in boxes.items():
                    if (is_near := box.compute_distances(projected.positions[indices]) < radii).any():
                        strips[path].append(Strip(select_rows(chunk, indices[is_near]), radii[is_near]))
        return strips


def _compute_bounds(cloud: StoredCloud) -> Box | None:
    """Return the bounding box of the finite points of `cloud`, or None if it has none."""
    low, high = np.full(3, math.inf), np.full(3, -math.inf)
    for positions in cloud.positions:
        points = positions.compress(PointCloud(positions).valid, axis=0)
        validate_coordinate_range(points)
        low = np.minimum(low, [values.min(initial=math.inf) for values in points.T])
        high = np.maximum(high, [values.max(initial=-math.inf) for values in points.T])
    return Box(low, high) if np.isfinite(low).all() else None
