"""Reading, writing and loading weights files.

A weights file is safetensors, with the format version, network configuration and training metadata as JSON in the
header. Tensor names are `nn.Module` attribute paths and JSON keys are dataclass field names, so renaming either
needs a new format version and a migration.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pcclean.errors import WeightsError
from pcclean.networks.device import select_device
from pcclean.networks.ounet.model import OUNetConfig
from pcclean.networks.pd_refiner.model import PDRefinerConfig
from pcclean.networks.presets import Network, NetworkConfig, build_network
from pcclean.storage.atomic import open_atomic, path_exists

FORMAT_VERSION = 2
_HEADER_KEY = "pcclean"

_FORMAT_1_RENAMES = {
    # Components of tensor names. They are replaced in this order, so qualified names come first.
    "quadrics.edges": "quadrics.edge_layers",
    "quadrics.weights": "quadrics.weight_heads",
    "selection.choose": "selective_kernel.gates",
    "ask": "query",
    "choice": "plane_attention",
    "density": "spacing_embedding",
    "describe": "embedding",
    "downs": "downsamplers",
    "edges": "edge_weights",
    "embed": "input_embedding",
    "finishers": "full_resolution_refiners",  # Also a configuration field.
    "first": "conv1",
    "following": "interpolation",
    "handover": "propagation",
    "hints": "geometry_embeddings",
    "inherit": "centroid_projection",
    "leaf": "leaf_head",
    "mix": "fusion",
    "narrow": "reduction",
    "others": "context_projection",
    "own": "edge_projection",
    "quadrics": "quadric_fit",
    "second": "conv2",
    "splits": "split_heads",
    "stiffness": "damping",
    "strengthen": "strengthening",
    "tell": "key",
    "trust": "plane_gate",
    "update": "position_update",
    "ups": "upsamplers",
    "verdict": "classifier",
    "widen": "expansion",
    # Configuration fields.
    "bottleneck": "bottleneck_ratio",
    "followed": "interpolation_neighbor_count",
    "hidden": "hidden_width",
    "neighbours": "neighbor_counts",
    "searches": "knn_refresh_indices",
    "slides": "tangential_motion",
    # Training metadata.
    "batch": "batch_size",
    "pcclean": "pcclean_version",
    "seconds": "elapsed_seconds",
    "steps": "step_count",
    "surface": "surface_distance",
    "typical surface": "surface_distance_geomean",
    "validation": "validation_metrics",
}
"""The format 2 name of each format 1 name. The formats differ in nothing else."""


@dataclass(frozen=True)
class Weights:
    """The contents of a weights file, in the current format."""

    model_name: str
    config: NetworkConfig
    tensors: dict[str, Tensor]
    training: dict[str, Any]
    """Training metadata: meshes, settings, duration and validation metrics."""


def write_weights(weights: Weights, path: Path) -> None:
    """Write `weights` to `path` atomically."""
    header = {
        "format_version": FORMAT_VERSION,
        "network": weights.model_name,
        "config": asdict(weights.config),
        "training": weights.training,
    }
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.tensors.items()}
    with open_atomic(path) as stream:
        stream.write(save(tensors, {_HEADER_KEY: json.dumps(header)}))


def read_weights(path: Path, model_name: str) -> Weights:
    """Read the weights of `model_name` from `path`, migrating an older format to the current one."""
    try:
        if not (path_exists(path) and path.is_file()):
            raise WeightsError(f"{path}: no such weights file")
        with safe_open(path, "pt") as file:
            header_json = (file.metadata() or {}).get(_HEADER_KEY)
            if header_json is None:
                raise WeightsError(f"{path}: not a pcclean weights file (no {_HEADER_KEY!r} key in the metadata)")
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        header = json.loads(header_json)
        if header["format_version"] == 1:
            header = _migrate_keys(header)
            tensors = {_migrate_tensor_name(name): tensor for name, tensor in tensors.items()}
        elif header["format_version"] != FORMAT_VERSION:
            raise WeightsError(f"{path}: weights format {header['format_version']} requires a newer pcclean")
        if header["network"] != model_name:
            raise WeightsError(f"{path}: expected weights for {model_name}, got weights for {header['network']}")
        return Weights(model_name, _parse_config(header["config"]), tensors, header["training"])
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{path}: not a readable pcclean weights file ({error})") from error


def get_submodule_tensors(weights: Weights, submodule: str) -> dict[str, Tensor]:
    """Return the tensors under the prefix `submodule`. Inference needs only those under "network"."""
    prefix = f"{submodule}."
    return {name.removeprefix(prefix): tensor for name, tensor in weights.tensors.items() if name.startswith(prefix)}


def get_bundled_weights_path(model_name: str, fast: bool = False) -> Path:
    """Return the path of the bundled weights of `model_name`, or of its `fast` preset."""
    package_directory = Path(__file__).parents[1]
    # A wheel has the weights inside the package; a checkout has them beside `src`.
    root = package_directory if (package_directory / "weights").is_dir() else package_directory.parents[1]
    return root / "weights" / f"{model_name}{'-fast' * fast}.safetensors"


def load_network(model_name: str, path: str | PathLike[str] | None, device: str, fast: bool = False) -> Network:
    """Load a network from `path`, or from the bundled weights if it is None. It is cached until the file changes."""
    torch_device = select_device(device)
    file = get_bundled_weights_path(model_name, fast) if path is None else Path(path)
    mtime_ns = file.stat().st_mtime_ns if file.is_file() else 0
    return _load_cached_network(model_name, file.absolute(), mtime_ns, torch_device)


@contextmanager
def wrap_load_errors(path: Path) -> Iterator[None]:
    """Convert a failure to build a module or load its tensors into a `WeightsError` that names `path`."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise WeightsError(f"{path}: the tensors do not match the file's network configuration") from error


@lru_cache(maxsize=4)
def _load_cached_network(model_name: str, path: Path, _mtime_ns: int, device: torch.device) -> Network:
    weights = read_weights(path, model_name)
    if not all(tensor.isfinite().all() for tensor in weights.tensors.values()):
        raise WeightsError(f"{path}: corrupt weights: some values are not finite")
    with wrap_load_errors(path):
        # Parameter initialization must not advance the caller's random state.
        with torch.random.fork_rng(devices=[]):
            network = build_network(weights.config)
        network.load_state_dict(get_submodule_tensors(weights, "network"))
    return network.to(device).eval().requires_grad_(False)


def _migrate_keys(value: Any) -> Any:
    """Rename the format 1 keys of the JSON `value`, at every nesting level."""
    if not isinstance(value, dict):
        return value
    return {_FORMAT_1_RENAMES.get(key, key): _migrate_keys(item) for key, item in value.items()}


def _migrate_tensor_name(name: str) -> str:
    """Rename the format 1 components of the dotted `name`."""
    delimited = f".{name}."
    for old, new in _FORMAT_1_RENAMES.items():
        delimited = delimited.replace(f".{old}.", f".{new}.")
    return delimited[1:-1]


def _parse_config(fields: dict[str, Any]) -> NetworkConfig:
    fields = {name: _convert_lists_to_tuples(value) for name, value in fields.items()}
    if "stem" in fields:
        fields["stem"] = _parse_config(fields["stem"])
        return OUNetConfig(**fields)
    return PDRefinerConfig(**fields)


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value
