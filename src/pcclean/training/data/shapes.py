"""Generated training meshes: machined, organic and thin-walled objects, and landscapes."""

import numpy as np
from manifold3d import CrossSection, Manifold, OpType
from numpy.random import Generator
from trimesh import Trimesh
from trimesh.smoothing import filter_laplacian

from pcclean.geometry.mesh import Mesh
from pcclean.training.data.sampling import sample_log_uniform


def normalize_mesh(mesh: Mesh) -> Mesh:
    """Return `mesh` centered and scaled to the unit sphere."""
    corners = mesh.triangles.reshape(-1, 3)
    center = (corners.min(0) + corners.max(0)) / 2
    return Mesh((mesh.vertices - center) / np.linalg.norm(corners - center, axis=1).max(), mesh.faces)


def generate_object(rng: Generator) -> Mesh:
    generators = (
        _generate_machined_mesh,
        _generate_machined_mesh,
        _generate_organic_mesh,
        _generate_organic_mesh,
        _generate_thin_walled_mesh,
        _generate_primitive_mesh,
    )
    return normalize_mesh(generators[rng.integers(len(generators))](rng))


def generate_landscape(rng: Generator, max_structure_count: int) -> Mesh:
    """Return terrain from -1 to 1 in x and y, with z up, that has buildings and poles."""
    ground = _to_mesh(Manifold.cube((2, 2, 0.02), True).refine_to_length(0.04))
    hills = _sample_wave_displacement(ground.vertices, rng, ((3, 0.08), (10, 0.012), (30, 0.003)))
    ground = Mesh(ground.vertices + hills * (0, 0, 1), ground.faces)
    solids = []
    for _ in range(rng.integers(1, max_structure_count + 1)):
        width, depth, height = rng.uniform(0.03, 0.22, 3)
        walls = [(x, y, z) for x in (-width, width) for y in (-depth, depth) for z in (-0.2, height)]
        ridge = [(x * rng.choice([1, 0.5]), 0, height + depth * rng.choice([0, 0.4, 0.9])) for x in (-width, width)]
        pole = Manifold.cylinder(height + 0.35, rng.uniform(0.003, 0.02), -1, 16).translate((0, 0, -0.2))
        solid = Manifold.hull_points(np.array(walls + ridge)) if rng.random() < 0.7 else pole
        solids.append(solid.rotate((0, 0, rng.uniform(0, 360))).translate((*rng.uniform(-0.8, 0.8, 2), 0)))
    return merge_meshes(ground, _to_mesh(Manifold.batch_boolean(solids, OpType.Add)))


def merge_meshes(first: Mesh, second: Mesh) -> Mesh:
    faces = np.concatenate([first.faces, second.faces + len(first.vertices)])
    return Mesh(np.concatenate([first.vertices, second.vertices]), faces)


def _generate_machined_mesh(rng: Generator) -> Mesh:
    solid = _sample_primitive(rng)
    for _ in range(rng.integers(1, 10)):
        component = _apply_random_pose(_sample_primitive(rng), rng, axis_aligned=rng.random() < 0.7)
        solid = _subtract_solid(solid, component) if rng.random() < 0.35 else solid + component
    return _smooth_solid(solid, rng, iteration_count=rng.integers(1, 4)) if rng.random() < 0.2 else _to_mesh(solid)


def _generate_organic_mesh(rng: Generator) -> Mesh:
    """Return a body with bent, tapering limbs, rings and fins."""
    components = [Manifold.sphere(1, 32).scale(tuple(rng.uniform(0.12, 0.55, 3)))]
    for _ in range(rng.integers(2, 9)):
        joint, direction, radius = rng.normal(size=3) * 0.15, rng.normal(size=3), sample_log_uniform(rng, 0.03, 0.2)
        if rng.random() < 0.3:
            fin = Manifold.sphere(1, 32).scale((rng.uniform(0.1, 0.4), rng.uniform(0.1, 0.3), radius / 2))
            components.append(
                _apply_random_pose(fin if rng.random() < 0.5 else _make_torus(radius, rng.uniform(0.1, 0.4)), rng)
            )
            continue
        for _ in range(rng.integers(1, 4)):
            direction = direction / np.linalg.norm(direction) + rng.normal(size=3) * 0.4
            end, tip = joint + direction * rng.uniform(0.15, 0.4), max(0.018, radius * rng.uniform(0.5, 1.15))
            spheres = [
                Manifold.sphere(size, 20).translate(tuple(center)) for size, center in ((radius, joint), (tip, end))
            ]
            components.append(Manifold.batch_hull(spheres))
            joint, radius = end, tip
    mesh = _smooth_solid(Manifold.batch_boolean(components, OpType.Add), rng, iteration_count=rng.integers(1, 10))
    return Mesh(
        mesh.vertices + _sample_wave_displacement(mesh.vertices, rng, ((3, 0.08), (9, 0.015), (25, 0.004))), mesh.faces
    )


def _generate_thin_walled_mesh(rng: Generator) -> Mesh:
    """Return plates, pipes and rods about as thin as the noise, on which denoisers do worst."""
    wall_thickness = sample_log_uniform(rng, 0.025, 0.16)
    components = []
    for _ in range(rng.integers(2, 9)):
        size, thickness = rng.uniform(0.15, 0.8, 2), wall_thickness * rng.uniform(0.7, 1.4)
        circle = CrossSection.circle(size[0] * 0.6 + thickness, 48)
        sections = (
            (CrossSection.square(tuple(2 * size), True), thickness),
            (circle.scale((1.5, 1.5)), thickness),
            (circle - CrossSection.circle(size[0] * 0.6, 48), size[1]),
            (CrossSection.circle(thickness * 0.7, int(rng.choice([4, 24]))), 2 * size[1]),
        )
        section, height = sections[rng.integers(len(sections))]
        components.append(
            _apply_random_pose(section.extrude(height).translate((0, 0, -height / 2)), rng, rng.random() < 0.8)
        )
    solid = Manifold.batch_boolean(components, OpType.Add)
    for _ in range(rng.integers(4)):
        solid = _subtract_solid(
            solid,
            _apply_random_pose(Manifold.cylinder(3, rng.uniform(0.03, 0.12), -1, 32, True), rng, axis_aligned=True),
        )
    return _smooth_solid(solid, rng, iteration_count=rng.integers(1, 3)) if rng.random() < 0.25 else _to_mesh(solid)


def _generate_primitive_mesh(rng: Generator) -> Mesh:
    """Return one or two large primitives."""
    solid = Manifold.sphere(1, 96) if rng.random() < 0.15 else _sample_primitive(rng, min_size=0.5)
    return _to_mesh(
        solid + _apply_random_pose(_sample_primitive(rng, min_size=0.4), rng) if rng.random() < 0.5 else solid
    )


def _sample_primitive(rng: Generator, min_size: float = 0.15) -> Manifold:
    size = np.array([sample_log_uniform(rng, min_size, 1) for _ in range(3)])
    match rng.integers(7):
        case 0:
            return Manifold.sphere(1, 64).scale(tuple(size))
        case 1 | 2:
            return Manifold.cube(tuple(2 * size), True)
        case 3:
            top, side_count = size[1] * rng.choice([1, 1, rng.random()]), int(rng.choice([64, 64, 64, 3, 6, 8]))
            return Manifold.cylinder(2 * size[0], size[1], top, side_count, True)
        case 4:
            return _make_torus(size[0] * 0.35, size[1] * 0.7)
    directions = rng.normal(size=(rng.integers(6, 20), 3))
    return Manifold.hull_points(directions / np.linalg.norm(directions, axis=1, keepdims=True) * size)


def _make_torus(tube_radius: float, hole_radius: float) -> Manifold:
    return CrossSection.circle(tube_radius, 32).translate((tube_radius + hole_radius, 0)).revolve(64)


def _subtract_solid(solid: Manifold, component: Manifold) -> Manifold:
    """Return `solid` less `component`, unless too little volume would remain."""
    difference = solid - component
    return difference if difference.volume() > 0.3 * solid.volume() else solid


def _apply_random_pose(solid: Manifold, rng: Generator, axis_aligned: bool = False) -> Manifold:
    angles = rng.integers(4, size=3) * 90.0 if axis_aligned else rng.uniform(0, 360, 3)
    return solid.rotate(tuple(angles)).translate(tuple(rng.normal(size=3) * 0.27))


def _to_mesh(solid: Manifold) -> Mesh:
    mesh = solid.to_mesh()
    return Mesh(np.array(mesh.vert_properties[:, :3]), np.array(mesh.tri_verts))


def _smooth_solid(solid: Manifold, rng: Generator, iteration_count: int | np.integer) -> Mesh:
    mesh = _to_mesh(solid.refine_to_length(np.sqrt(solid.surface_area() / rng.uniform(4000, 9000))))
    smoothed = Trimesh(mesh.vertices, mesh.faces, process=False)
    filter_laplacian(smoothed, lamb=0.6, iterations=int(iteration_count), volume_constraint=False)
    return Mesh(smoothed.vertices, mesh.faces)


def _sample_wave_displacement(
    positions: np.ndarray, rng: Generator, bands: tuple[tuple[float, float], ...]
) -> np.ndarray:
    """Return smooth random displacements (N, 3), with waves for each (frequency, maximum amplitude) in `bands`."""
    return sum(
        (
            np.sin(positions @ rng.normal(size=(3, 5)) * 0.6 * frequency + rng.uniform(0, 7, 5))
            @ rng.normal(size=(5, 3))
            * (0.6 * amplitude * rng.random())
            for frequency, amplitude in bands
        ),
        np.zeros_like(positions),
    )
