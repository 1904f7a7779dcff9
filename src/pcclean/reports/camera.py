"""Select three views of a cloud from its shape: the whole cloud, a close-up and a cross-section."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from pcclean.errors import InputError
from pcclean.geometry.knn import KnnIndex
from pcclean.geometry.morton import deduplicate_points
from pcclean.geometry.pca import compute_principal_axes

CLOSE_UP_POINTS = 6000
_CANDIDATE_COUNT = 48
_NORMALS_PER_CANDIDATE = 64
_NORMAL_NEIGHBORS = 24
_ELEVATION_RADIANS = np.radians(50)


@dataclass(frozen=True, eq=False)
class View:
    """An orthographic projection of the points within `radius` of `center` and in a depth range of `thickness`."""

    center: np.ndarray
    axes: np.ndarray
    """Unit row vectors (3, 3): right, up, and towards the viewer."""
    half_width: float
    half_height: float
    radius: float
    thickness: float = np.inf

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return `points` (N, 3) in view coordinates."""
        return (points - self.center) @ self.axes.T

    def find_visible_indices(self, points: np.ndarray) -> np.ndarray:
        """Return the indices of the `points` (N, 3) that this view shows."""
        offsets = points - self.center
        indices = np.flatnonzero(np.einsum("ni,ni->n", offsets, offsets) <= self.radius**2)
        if self.thickness == np.inf:
            return indices
        return indices[np.abs(offsets[indices] @ self.axes[2]) <= self.thickness / 2]


@dataclass(frozen=True, eq=False)
class Views:
    whole: View
    close_up: View
    section: View
    vertical: np.ndarray
    """The cloud's unit up vector (3,)."""


def select_views(
    points: np.ndarray,
    *,
    towards: ArrayLike | None = None,
    up: ArrayLike | None = None,
    focus: ArrayLike | None = None,
    close_up_points: int = CLOSE_UP_POINTS,
) -> Views:
    """Return views of finite `points` (N, 3). `towards` is the direction from the cloud to the viewer.

    The close-up is centered on the point nearest to `focus`. By default it is where two smooth surfaces meet, which
    shows both noise and rounded edges.
    """
    points, _ = deduplicate_points(points)
    if not len(points):
        raise InputError("cloud has no points to draw")
    index = KnnIndex(points)

    def gather_neighbors(centers: np.ndarray, count: int) -> np.ndarray:
        """Return the nearest points (..., count, 3) to `centers` (..., 3), nearest first."""
        neighbor_indices = index.query_knn(centers.reshape(-1, 3), min(count, len(points)))[1]
        return points[neighbor_indices.reshape(*centers.shape[:-1], -1)]

    sample = points[np.random.default_rng(0).choice(len(points), min(len(points), 50_000), replace=False)]
    sample_normals = _estimate_weighted_normals(gather_neighbors(sample[:2000], _NORMAL_NEIGHBORS))
    default_towards, default_up = _estimate_view_direction(sample, sample_normals)
    vertical = default_up if up is None else np.asarray(up, np.float64) / np.linalg.norm(np.asarray(up))
    axes = _compute_view_axes(default_towards if towards is None else towards, vertical)
    whole = _fit_view(sample, axes)

    crop_size = min(close_up_points, max(len(points) // 5, 500))
    if focus is None:  # A neighborhood's centroid lies inside a corner or away from a boundary, so the crop is full.
        centers = gather_neighbors(sample[:_CANDIDATE_COUNT], crop_size // 2 + 1).mean(axis=1)
    else:
        centers = gather_neighbors(np.asarray(focus, np.float64), 1)
    crops = gather_neighbors(centers, crop_size)
    radii = np.linalg.norm(crops[:, -1] - centers, axis=1)
    queries = crops[:, np.linspace(0, crops.shape[1] // 2, _NORMALS_PER_CANDIDATE).astype(int)]
    normals = _estimate_weighted_normals(gather_neighbors(queries, _NORMAL_NEIGHBORS))
    eigenvalues, eigenvectors = np.linalg.eigh(normals.mT @ normals)
    # A crop with a large radius contains sparse outliers or several separate objects.
    best_index = np.argmax((eigenvalues[:, 1] + 0.01 * eigenvalues[:, 2]) * (radii <= 1.25 * np.median(radii)))
    radius = float(radii[best_index]) or whole.radius
    close_up = View(centers[best_index], axes, radius, 0.85 * radius, radius)
    return Views(
        whole, close_up, _fit_section(crops[best_index], close_up, eigenvectors[best_index], vertical), vertical
    )


def _estimate_weighted_normals(patches: np.ndarray) -> np.ndarray:
    """Return the normals (..., 3) of `patches` (..., K, 3), scaled down by roughness.

    Foliage has normals in every direction, and would otherwise be mistaken for an edge between surfaces.
    """
    variances, axes = compute_principal_axes(patches)
    roughness = variances[..., 0] / variances[..., 1].clip(np.finfo(float).tiny)
    return axes[..., 0] / (1 + roughness / max(np.median(roughness), 0.01))[..., None]


def _estimate_view_direction(points: np.ndarray, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the direction to the viewer (3,) and the up vector (3,), given `points` and weighted `normals`."""
    _, y_axis, z_axis = np.eye(3)
    center = np.median(points, axis=0)
    offsets = points - center
    distances = np.linalg.norm(offsets, axis=1)
    offsets = offsets[distances <= np.quantile(distances, 0.99)]
    minor_axis, _, major_axis = np.linalg.eigh(offsets.T @ offsets).eigenvectors.T
    dominant_normal = np.linalg.eigh(normals.T @ normals).eigenvectors[:, 2]
    weights = np.linalg.norm(normals, axis=1)

    def compute_aligned_fraction(direction: np.ndarray) -> float:
        return float(weights[np.abs(normals @ direction) > 0.97 * weights].sum() / weights.sum())

    if compute_aligned_fraction(z_axis) > 0.2:  # Terrain: its major axis runs across the image.
        up, side = z_axis, _orient_axis(np.cross(major_axis, z_axis), -y_axis) + 0.3 * major_axis
    elif compute_aligned_fraction(dominant_normal) > 0.3:  # A floor in sensor coordinates: the sensor is at the origin.
        up, side = _orient_axis(dominant_normal, -center), -center
    else:  # An object: view its widest side, from slightly above and to the right.
        front = _orient_axis(minor_axis, np.array([0.3, -0.2, 1]))
        up = z_axis if abs(front @ z_axis) < 0.7 else y_axis
        return front + 0.4 * up + 0.4 * np.cross(up, front), up
    return np.sin(_ELEVATION_RADIANS) * up + np.cos(_ELEVATION_RADIANS) * _compute_view_axes(up, side)[1], up


def _fit_section(crop: np.ndarray, close_up: View, normal_axes: np.ndarray, vertical: np.ndarray) -> View:
    """Return a cross-section perpendicular to the edge in `crop` (N, 3).

    The columns of `normal_axes` (3, 3) are the principal axes of the crop's normals, by ascending eigenvalue.
    """
    edge_direction, _, dominant_normal = normal_axes.T
    up = _orient_axis(dominant_normal, close_up.axes[1] + close_up.axes[2])
    if abs(vertical @ edge_direction) < 0.3:  # Keeps horizontal ground horizontal in the image.
        up, edge_direction = vertical, edge_direction - vertical * (vertical @ edge_direction)
    axes = _compute_view_axes(_orient_axis(edge_direction, close_up.axes[2]), up)
    # About three spacings thick: a disk of n points has a radius of sqrt(n / pi) spacings.
    thickness = 3 * close_up.radius * np.sqrt(np.pi / len(crop))
    depths = np.abs((crop - close_up.center) @ axes[2])
    return replace(_fit_view(crop[depths <= max(thickness / 2, depths.min())], axes), thickness=thickness)


def _orient_axis(axis: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return axis if axis @ direction >= 0 else -axis


def _compute_view_axes(towards: ArrayLike, up: ArrayLike) -> np.ndarray:
    """Return the rows right, up and towards the viewer (3, 3). QR also handles an `up` parallel to `towards`."""
    q, r = np.linalg.qr(np.column_stack([np.asarray(towards, np.float64), np.asarray(up, np.float64)]))
    towards_axis, up_axis = (q * np.where(np.diag(r) < 0, -1, 1)).T
    return np.stack([np.cross(up_axis, towards_axis), up_axis, towards_axis])


def _fit_view(points: np.ndarray, axes: np.ndarray) -> View:
    """Return a view that frames `points` (N, 3), except the extreme quantiles, so that outliers do not set the zoom."""
    origin = np.median(points, axis=0)
    projected = (points - origin) @ axes.T
    lower = np.quantile(projected, 0.004, axis=0, method="lower")
    upper = np.quantile(projected, 0.996, axis=0, method="higher")
    half_extents = 0.58 * (upper - lower)
    half_extents = np.maximum(half_extents, 0.2 * half_extents.max() or 1)
    center = origin + (lower + upper) / 2 @ axes
    return View(center, axes, half_extents[0], half_extents[1], 2 * float(np.linalg.norm(half_extents)))
