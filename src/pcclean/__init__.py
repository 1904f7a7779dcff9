"""Denoise and upsample point clouds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pcclean import errors as errors

if TYPE_CHECKING:
    from pcclean.api import denoise as denoise
    from pcclean.api import downsample as downsample
    from pcclean.api import upsample as upsample
    from pcclean.cloud import PointCloud as PointCloud
    from pcclean.errors import PccleanError as PccleanError
    from pcclean.formats import read as read
    from pcclean.formats import write as write
    from pcclean.metrics.distances import compare as compare
    from pcclean.outcome import Outcome as Outcome
    from pcclean.tiling.mosaic import Mosaic as Mosaic

__version__ = "0.1.0"

# Each export is imported on first access, so that `pcclean --help` imports neither numpy nor torch.
_EXPORT_MODULES = {
    "Mosaic": "tiling.mosaic",
    "Outcome": "outcome",
    "PccleanError": "errors",
    "PointCloud": "cloud",
    "compare": "metrics.distances",
    "denoise": "api",
    "downsample": "api",
    "read": "formats",
    "upsample": "api",
    "write": "formats",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'pcclean' has no attribute {name!r}")
    return getattr(import_module(f"pcclean.{_EXPORT_MODULES[name]}"), name)
