"""Index a cloud in the frame in which its three coordinates have one linear unit."""

from typing import Any

from pcclean.attributes.coordinates import AmbiguousCoordinatesError
from pcclean.attributes.frame import LocalFrame, find_local_frame, get_distance_unit
from pcclean.geometry.mesh import Mesh
from pcclean.metrics.chunked_index import ChunkedIndex, CloudLike, as_stored
from pcclean.storage.chunked import StoredCloud


class ProjectedIndex(ChunkedIndex):
    """An index whose `cloud` is `source` projected to `frame`, or `source` itself if `frame` is None."""

    def __init__(
        self, source: CloudLike, frame: LocalFrame | None, thread_count: int | None = None, **options: Any
    ) -> None:
        """`options` are the keyword arguments of `ChunkedIndex`."""
        self.source, self.frame = as_stored(source), frame
        self.unit = get_distance_unit(self.source.header, frame)
        super().__init__(project_cloud(self.source, frame), thread_count, **options)


def select_frame(cloud: CloudLike, coordinates: str) -> tuple[LocalFrame | None, list[str]]:
    """Return the frame in which to measure `cloud`, and a warning if its coordinates are ambiguous."""
    try:
        return find_local_frame(as_stored(cloud), coordinates), []
    except AmbiguousCoordinatesError as error:
        return None, [f"measured as linear coordinates: {error}"]


def project_cloud(cloud: StoredCloud, frame: LocalFrame | None) -> StoredCloud:
    return frame.project_cloud(cloud) if frame else cloud


def project_mesh(mesh: Mesh | None, frame: LocalFrame | None) -> Mesh | None:
    return Mesh(frame.project(mesh.vertices), mesh.faces) if frame and mesh is not None else mesh
