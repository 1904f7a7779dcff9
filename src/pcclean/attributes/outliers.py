"""Write outlier flags, scores and displacements to a cloud as its format expects, without losing any input value."""

from dataclasses import replace

import numpy as np

from pcclean.cloud import PointCloud
from pcclean.config import OutlierMode
from pcclean.field_names import HIGH_NOISE, LOW_NOISE, OUTLIER_FIELD
from pcclean.formats.conversion import make_unique_name
from pcclean.storage.chunked import StoredCloud

_SCORE_FIELD, _DISPLACEMENT_FIELD, _ORIGINAL_CLASS_FIELD = "outlier_score", "displacement", "original_classification"
_UNASSIGNED_CLASSES = (0, 1, LOW_NOISE, HIGH_NOISE)
"""Never classified, unclassified, and noise, which is not searched and so keeps its class."""
_MIN_HIGH_NOISE_POINT_FORMAT = 6


def flag_outliers(
    cloud: PointCloud, mask: np.ndarray, noise_classes: np.ndarray | int = LOW_NOISE, name: str = OUTLIER_FIELD
) -> PointCloud:
    """Return `cloud` with `mask` (N,) as the field `name`. In a LAS cloud, outliers also get `noise_classes` (N,)."""
    flagged = cloud.with_field(name, np.asarray(mask, bool).astype(np.uint8))
    if not _has_las_classes(cloud):
        return flagged
    classes = cloud.fields["classification"]
    return flagged.with_field("classification", np.where(mask, noise_classes, classes).astype(classes.dtype))


class ResultWriter:
    """Applies the outlier `mode` to each chunk of `cloud`, and adds the requested fields under unused names."""

    def __init__(
        self, cloud: StoredCloud, mode: OutlierMode, *, with_score: bool = False, with_displacement: bool = False
    ) -> None:
        header = cloud.header
        self._mode = mode
        self.drops_rows = mode == "remove" and not (header and header.is_organized)
        """Whether outliers lose their rows. In an organized cloud they become NaN instead, which preserves the grid."""
        self._has_high_noise = getattr(header, "point_format", 0) >= _MIN_HIGH_NOISE_POINT_FORMAT
        is_requested = {
            _SCORE_FIELD: with_score,
            _DISPLACEMENT_FIELD: with_displacement,
            OUTLIER_FIELD: mode == "flag",
            _ORIGINAL_CLASS_FIELD: mode == "flag" and _has_assigned_classes(cloud),
        }
        self._names = {name: make_unique_name(name, cloud.fields) for name in is_requested if is_requested[name]}
        self.warnings = [
            f"the input already has a field {name}, which is unchanged; the new values are in {unique_name}"
            for name, unique_name in self._names.items()
            if unique_name != name
        ]

    def write_chunk(
        self,
        chunk: PointCloud,
        *,
        is_outlier: np.ndarray,
        is_low: np.ndarray,
        scores: np.ndarray,
        displacements: np.ndarray,
    ) -> PointCloud:
        """Return `chunk` with its results (N,). `is_low` marks the outliers that lie below their surroundings."""
        for name, values in ((_SCORE_FIELD, scores), (_DISPLACEMENT_FIELD, displacements)):
            if name in self._names:
                chunk = chunk.with_field(self._names[name], values.astype(np.float32))
        if _ORIGINAL_CLASS_FIELD in self._names:
            chunk = chunk.with_field(self._names[_ORIGINAL_CLASS_FIELD], chunk.fields["classification"])
        if self._mode == "flag":
            noise_classes = np.where(is_low, LOW_NOISE, HIGH_NOISE) if self._has_high_noise else LOW_NOISE
            return flag_outliers(chunk, is_outlier, noise_classes, self._names[OUTLIER_FIELD])
        if self.drops_rows:
            return chunk.take(~is_outlier)
        if self._mode == "remove":
            return replace(chunk, positions=np.where(is_outlier[:, None], np.nan, chunk.positions))
        return chunk


def _has_las_classes(cloud: PointCloud | StoredCloud) -> bool:
    return cloud.header is not None and cloud.header.is_las and "classification" in cloud.fields


def _has_assigned_classes(cloud: StoredCloud) -> bool:
    return _has_las_classes(cloud) and any(
        not np.isin(classes, _UNASSIGNED_CLASSES).all() for classes in cloud.fields["classification"]
    )
