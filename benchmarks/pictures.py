"""Render point cloud files side by side with shared cameras: an overview, a close-up and a thin cross-section.

python benchmarks/pictures.py scan.laz scan_denoised.laz -o scan.png
"""

from pathlib import Path
from typing import Any

from common import create_parser

import pcclean
from pcclean.reports.camera import CLOSE_UP_POINTS, select_views
from pcclean.reports.picture import draw_clouds


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("clouds", nargs="+", type=Path, help="the cameras are fitted to the first cloud")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the PNG file to write")
    parser.add_argument("--width", type=int, default=640, help="the width of a column in pixels")
    parser.add_argument("--close-up-points", type=int, default=CLOSE_UP_POINTS, help="a lower count zooms in further")
    vector_option: dict[str, Any] = {"nargs": 3, "type": float, "metavar": ("X", "Y", "Z")}
    parser.add_argument("--focus", **vector_option, help="the center of the close-up and the cross-section")
    parser.add_argument("--towards", **vector_option, help="the direction from the cloud to the camera")
    parser.add_argument("--up", **vector_option, help="the camera's up vector")
    options = parser.parse_args()

    clouds = [cloud.positions[cloud.valid] for cloud in map(pcclean.read, options.clouds)]
    views = select_views(
        clouds[0], towards=options.towards, up=options.up, focus=options.focus, close_up_points=options.close_up_points
    )
    panels = {
        f"{column_number}. {path.name} ({len(points):,})": points
        for column_number, (path, points) in enumerate(zip(options.clouds, clouds, strict=True), 1)
    }
    draw_clouds(panels, options.output, rows=("whole", "close_up", "section"), views=views, width=options.width)
    print(f"{options.output}: close-up at", *(f"{coordinate:.10g}" for coordinate in views.close_up.center))


if __name__ == "__main__":
    main()
