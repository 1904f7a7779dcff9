"""Growing a trained PD-Refiner by refiners that initially change its output little."""

from dataclasses import replace
from itertools import groupby

from torch import Tensor

from pcclean.networks.pd_refiner.model import PDRefinerConfig
from pcclean.networks.presets import NetworkConfig
from pcclean.networks.weights import Weights, get_submodule_tensors
from pcclean.outcome import PointClass

_PREFIX = "network.refiners"
_STEP_GATE_INDEX = -1 - len(PointClass)
"""Among the outputs of `PositionUpdate.gates`, the step gate precedes the class logits."""
_STEP_GATE_SHIFT = -0.5
"""It shortens a step to about a third. A larger shift would saturate the gate's sigmoid and stall its training."""


def grow_refiners(weights: Weights, config: NetworkConfig) -> Weights:
    """Return `weights` with the architecture `config` if that only adds refiners, and otherwise unchanged."""
    source_indices = find_source_indices(weights.config, config)
    if source_indices is None:
        return weights
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not name.startswith(f"{_PREFIX}.")}
    for index, source_index in enumerate(source_indices):
        source = get_submodule_tensors(weights, f"{_PREFIX}.{source_index}")
        refiner = {name: tensor.clone() for name, tensor in source.items()}
        if source_index in source_indices[:index]:
            _attenuate_refiner(refiner)
        tensors |= {f"{_PREFIX}.{index}.{name}": tensor for name, tensor in refiner.items()}
    return replace(weights, config=config, tensors=tensors)


def find_source_indices(old: NetworkConfig, new: NetworkConfig) -> list[int] | None:
    """Return the refiner of `old` that each refiner of `new` copies, or None unless `new` only adds refiners.

    Consecutive refiners with the same scales form a group, and a group grows by repeating its middle refiner.
    """
    if not (isinstance(old, PDRefinerConfig) and isinstance(new, PDRefinerConfig)):
        return None
    # These two fields count refiners and have no parameters.
    renumbered = replace(old, knn_refresh_indices=new.knn_refresh_indices, fast_refiners=new.fast_refiners)
    if len(new.refiners) <= len(old.refiners) or replace(renumbered, refiners=new.refiners) != new:
        return None
    old_groups, new_groups = (
        [list(indices) for _, indices in groupby(range(len(scales)), scales.__getitem__)]
        for scales in (old.refiners, new.refiners)
    )
    source_indices = list(range(len(old.refiners)))
    for old_group, new_group in zip(old_groups, new_groups, strict=False):
        source_indices += [old_group[len(old_group) // 2]] * (len(new_group) - len(old_group))
    source_indices.sort()
    return source_indices if tuple(old.refiners[index] for index in source_indices) == new.refiners else None


def _attenuate_refiner(tensors: dict[str, Tensor]) -> None:
    """Modify a refiner's `tensors` so that it passes its input features through and takes a short step."""
    tensors["strengthening.fusion.2.weight"].zero_()
    tensors["strengthening.fusion.2.bias"].zero_()
    tensors["position_update.gates.2.bias"][_STEP_GATE_INDEX] += _STEP_GATE_SHIFT
