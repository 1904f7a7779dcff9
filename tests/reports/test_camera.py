import numpy as np

from pcclean.reports.camera import select_views


def test_select_views_centers_on_edge_with_perpendicular_section():
    ground = np.mgrid[:200, :100, :1].reshape(3, -1).T
    wall = np.mgrid[150:151, :100, 1:30].reshape(3, -1).T
    origin = np.array([5e5, 5e6, 300])
    views = select_views(np.vstack([ground, wall, [[1e6, 0, 0]]]) + origin, close_up_points=1500)
    assert abs(views.close_up.center[0] - origin[0] - 150) < views.close_up.radius
    np.testing.assert_allclose(np.abs(views.section.axes), [[1, 0, 0], [0, 0, 1], [0, 1, 0]], atol=0.05)
    assert views.vertical.tolist() == [0, 0, 1]
    assert 90 < views.whole.half_width < 150


def test_select_views_uses_explicit_direction_and_focus(denoise_run):
    views = select_views(denoise_run.clean, towards=(0, 0, 2), up=(0, 1, 0), focus=(10.4, 10.4, 5))
    np.testing.assert_allclose(views.whole.axes, np.eye(3), atol=1e-12)
    assert views.close_up.center.tolist() == [10.5, 10.5, 0]
