"""Run a classical denoiser (a peer) from PLY to PLY. PyMeshLab and CGAL are GPL, and only the benchmarks use them.

python benchmarks/peers.py NAME PARAMETER INPUT OUTPUT [INPUT OUTPUT ...]

Each peer imports only its own library, so that its process is timed fairly. CGAL runs this file on Python 3.12.
"""

import sys


def run_apss(input_path: str, output_path: str, filter_scale: int) -> None:
    import pymeshlab

    meshes = pymeshlab.MeshSet()
    meshes.load_new_mesh(input_path)
    # The filter crashes without normals, radii and a second copy to project.
    meshes.compute_normal_for_point_clouds(k=6 * filter_scale)
    meshes.compute_custom_radius_scalar_attribute_per_vertex()
    meshes.generate_copy_of_current_mesh()
    meshes.compute_mls_projection_apss(controlmesh=0, proxymesh=1, filterscale=filter_scale)
    meshes.save_current_mesh(output_path)


def run_jet(input_path: str, output_path: str, neighbor_count: int) -> None:
    from CGAL.CGAL_Point_set_3 import Point_set_3
    from CGAL.CGAL_Point_set_processing_3 import jet_smooth_point_set

    points = Point_set_3(input_path)
    jet_smooth_point_set(points, neighbor_count)
    points.write(output_path)


def run_mls(input_path: str, output_path: str, neighbor_count: int) -> None:
    import open3d

    cloud = open3d.io.read_point_cloud(input_path)
    open3d.io.write_point_cloud(output_path, cloud.smooth_mls(open3d.geometry.KDTreeSearchParamKNN(neighbor_count)))


PEERS = {
    "MeshLab APSS": (run_apss, (2, 3, 4, 5, 6, 8, 11, 15)),
    "CGAL jet": (run_jet, (8, 12, 18, 27, 40, 60, 90, 135, 200, 300, 450)),
    "Open3D MLS": (run_mls, (5, 8, 12, 18, 27, 40, 60, 90, 135, 200, 300)),
}
"""Each peer's function, and the candidate values of its last parameter."""

if __name__ == "__main__":
    name, parameter, *paths = sys.argv[1:]
    for input_path, output_path in zip(paths[::2], paths[1::2], strict=True):
        PEERS[name][0](input_path, output_path, int(parameter))
