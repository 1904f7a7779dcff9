"""Selection of the device on which a network runs."""

import logging
import re
import warnings
from functools import cache

import torch

from pcclean.errors import DeviceError

_logger = logging.getLogger("pcclean")


def select_device(name: str) -> torch.device:
    """Return the device for `name`: "cpu", "cuda", or "auto" for a GPU that torch can use and otherwise the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise DeviceError(f"device must be auto, cpu or cuda, got {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "torch finds no CUDA GPU" if torch.version.cuda else "this build of torch has no CUDA support"
    elif cause := _describe_missing_kernels():
        if name == "auto":
            _warn_once(f"using the CPU because {cause}; install a torch build that supports it to use the GPU")
    else:
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise DeviceError(f"device cuda is unavailable because {cause}: use cpu or auto")
    return torch.device("cpu")


def _describe_missing_kernels() -> str:
    """Return why this torch build cannot run on the current GPU, or "" if it can."""
    # On initialization, torch warns of the same condition in several paragraphs.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        major, minor = torch.cuda.get_device_capability()
    # A ROCm build lists no architecture of this form.
    architectures = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code (sm) runs on later GPUs of the same major version, and PTX (compute) on all later GPUs.
    if not architectures or any(
        (int(built_major), int(built_minor)) <= (major, minor) and (kind == "compute" or int(built_major) == major)
        for kind, built_major, built_minor in architectures
    ):
        return ""
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name()} "
        f"(compute capability {major}.{minor})"
    )


@cache
def _warn_once(message: str) -> None:
    _logger.warning(message)
