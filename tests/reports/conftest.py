from reports.helpers import degenerate_cloud, denoise_run, square_mesh  # noqa: F401
