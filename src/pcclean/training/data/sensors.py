"""Depth cameras and line scanners, simulated by casting rays at a mesh."""

from dataclasses import dataclass

import numpy as np
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore_scene import EmbreeScene
from numpy.random import Generator
from scipy.ndimage import gaussian_filter

from pcclean.geometry.mesh import Mesh
from pcclean.outcome import PointClass
from pcclean.training.data.sampling import Samples, compute_norms, sample_log_uniform

_MIN_INCIDENCE_COSINE = 0.12
"""A ray that grazes the surface more than this has no return."""


@dataclass(frozen=True)
class Camera:
    origin: np.ndarray
    axes: np.ndarray
    """Rows: right, up and forward. The first two are scaled to the edge of the field of view."""

    @property
    def half_width(self) -> float:
        """The tangent of half the field of view."""
        return float(np.linalg.norm(self.axes[0]))

    @staticmethod
    def look_at_center(origin: np.ndarray, half_width: float, up: np.ndarray) -> Camera:
        forward = -origin / np.linalg.norm(origin)
        right = np.cross(forward, up)
        right *= half_width / np.linalg.norm(right)
        return Camera(origin, np.stack([right, np.cross(right, forward), forward]))

    def zoom(self, factor: float) -> Camera:
        return Camera(self.origin, self.axes / np.array([[factor], [factor], [1]]))


class Scanner:
    """Scans one mesh."""

    def __init__(self, mesh: Mesh) -> None:
        self._scene = EmbreeScene()
        TriangleMesh(self._scene, mesh.vertices.astype(np.float32), mesh.faces.astype(np.int32))

    def scan(
        self, camera: Camera, point_count: int, rng: Generator, lines: bool, flying_pixels: bool = False
    ) -> Samples:
        """Return about `point_count` returns on a grid of pixels, or with `lines` on widely spaced rows."""
        aspect = np.sqrt(sample_log_uniform(rng, 1.5, 25)) if lines else 1.0
        side = np.sqrt(point_count / self._estimate_coverage(camera, rng))
        column_count, row_count = int(side * aspect) + 2, int(side / aspect) + 2
        u, v = np.meshgrid(np.linspace(-1, 1, column_count), np.linspace(-1, 1, row_count))
        if lines:
            u = u + rng.uniform(-1, 1, (row_count, 1)) / column_count
            v = v + rng.uniform(-1, 1, (row_count, 1)) * rng.uniform(0, 0.7) / row_count
        noise = gaussian_filter(rng.normal(size=u.shape), (0 if lines else rng.uniform(0.5, 1.6),) * 2)
        noise = (noise + rng.normal(size=(row_count, 1)) * (rng.uniform(0, 0.8) if lines else 0)).ravel()
        pixels, noise = np.stack([u.ravel(), v.ravel()], 1), noise / noise.std()
        if not flying_pixels:
            return self._sample_pixels(camera, pixels, noise)
        is_mixed, outliers = self._mix_edge_pixels(camera, pixels, 2 / side, rng)
        return self._sample_pixels(camera, pixels[~is_mixed], noise[~is_mixed]) + outliers

    def sample_visible_surface(self, camera: Camera, point_count: int, rng: Generator) -> Samples:
        """Return about `point_count` random points on the surface that `camera` sees."""
        pixel_count = int(point_count / self._estimate_coverage(camera, rng))
        return self._sample_pixels(camera, rng.uniform(-1, 1, (pixel_count, 2)))

    def _estimate_coverage(self, camera: Camera, rng: Generator) -> float:
        return max(0.12, len(self._sample_pixels(camera, rng.uniform(-1, 1, (1000, 2)))) / 1000)

    def _cast_rays(self, camera: Camera, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the directions, depths (NaN without a hit) and unit normals for `pixels` (N, 2)."""
        directions = (pixels @ camera.axes[:2] + camera.axes[2]).astype(np.float32)
        hits = self._scene.run(np.tile(camera.origin.astype(np.float32), (len(pixels), 1)), directions, output=1)
        is_hit = hits["geomID"] >= 0
        normals = np.where(is_hit[:, None], hits["Ng"], 0)
        return directions, np.where(is_hit, hits["tfar"], np.nan), normals / (compute_norms(normals)[:, None] + 1e-30)

    def _sample_pixels(self, camera: Camera, pixels: np.ndarray, shared_noise: np.ndarray | float = 0.0) -> Samples:
        directions, depths, normals = self._cast_rays(camera, pixels)
        projections = np.abs(np.einsum("ij,ij->i", normals, directions)) + 1e-9
        areas = 4 * camera.half_width**2 / max(1, len(pixels)) * depths**2 / projections
        rays = directions * depths[:, None]
        samples = Samples.from_columns(camera.origin + rays, normals, areas, rays, shared_noise)
        return samples[projections > _MIN_INCIDENCE_COSINE * compute_norms(directions)]

    def _mix_edge_pixels(
        self, camera: Camera, pixels: np.ndarray, pitch: float, rng: Generator
    ) -> tuple[np.ndarray, Samples]:
        """Return the mask of `pixels` that straddle a depth edge, and their returns between the two surfaces."""
        angles = rng.uniform(0, 2 * np.pi, len(pixels))
        shifts = np.column_stack([np.cos(angles), np.sin(angles)]) * pitch * rng.uniform(0.4, 1.3)
        directions, depths, normals = self._cast_rays(camera, pixels)
        shifted_directions, shifted_depths, _ = self._cast_rays(camera, pixels + shifts)
        footprints, jumps = depths * pitch * camera.half_width, shifted_depths - depths
        # A grazing surface also has large jumps, so the second hit must lie far from the plane of the first.
        offsets = shifted_directions * shifted_depths[:, None] - directions * depths[:, None]
        is_off_plane = np.abs(np.einsum("ij,ij->i", offsets, normals)) > 3 * footprints
        is_mixed = (np.abs(jumps) > 10 * footprints) & is_off_plane
        clearances = 3.5 * footprints[is_mixed] / np.abs(jumps[is_mixed])
        mixed_depths = depths[is_mixed] + jumps[is_mixed] * rng.uniform(clearances, 1 - clearances)
        rays = directions[is_mixed] * mixed_depths[:, None]
        return is_mixed, Samples.from_columns(camera.origin + rays, rays=rays, point_class=PointClass.OUTLIER)


def sample_object_camera(rng: Generator) -> Camera:
    direction, distance = rng.normal(size=3), sample_log_uniform(rng, 1.5, 6)
    origin = direction * distance / np.linalg.norm(direction)
    return Camera.look_at_center(origin, rng.uniform(0.5, 0.9) / distance, rng.normal(size=3))


def sample_landscape_camera(rng: Generator, is_airborne: bool) -> Camera:
    """Return a camera in an aircraft, or on a tripod at the edge of the site."""
    azimuth = rng.uniform(0, 2 * np.pi)
    outward = np.array([np.cos(azimuth), np.sin(azimuth), 0])
    if is_airborne:
        return Camera.look_at_center(outward * rng.uniform(0, 2.5) + (0, 0, 6), 0.14, rng.normal(size=3))
    return Camera.look_at_center(outward * 1.1 + (0, 0, rng.uniform(0.25, 0.7)), 0.6, np.array([0, 0, 1.0]))
