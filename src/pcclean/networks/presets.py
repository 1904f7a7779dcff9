"""The network configurations, by model name and preset name."""

from dataclasses import replace

from pcclean.errors import InputError
from pcclean.networks.ounet.model import OUNet, OUNetConfig
from pcclean.networks.pd_refiner.model import PDRefiner, PDRefinerConfig

Network = PDRefiner | OUNet
NetworkConfig = PDRefinerConfig | OUNetConfig

_WIDE_SCALES = ((0, 12), (2, 12), (3, 8))
_MEDIUM_SCALES = ((0, 16), (1, 12), (2, 12))
_NARROW_SCALES = ((0, 16), (1, 8), (2, 4))
_PAPER_SCALES = ((0, 8), (0, 16), (0, 32))

_DEFAULT_PD_REFINER = PDRefinerConfig(
    width=96,
    edge_width=16,
    hidden_width=128,
    neighbor_counts=(16, 12, 12, 8),
    refiners=(_WIDE_SCALES, *[_MEDIUM_SCALES] * 3, *[_NARROW_SCALES] * 4),
    knn_refresh_indices=(2, 4, 6),
    fast_refiners=2,
)
_FAST_PD_REFINER = replace(
    _DEFAULT_PD_REFINER,
    neighbor_counts=(12, 10, 10, 8),
    refiners=(((0, 10), (2, 10), (3, 6)), ((0, 12), (1, 10), (2, 8)), ((0, 12), (1, 10), (2, 6))),
    knn_refresh_indices=(),
    fast_refiners=3,
    tangential_motion=False,
    interpolation_neighbor_count=4,
)
_DEFAULT_OUNET = OUNetConfig(
    widths=(32, 64, 64, 96),
    encoder_blocks=(0, 1, 1, 1),
    decoder_blocks=(1, 1, 1, 1),
    bottleneck_ratio=2,
    cells_per_spacing=1.15,
    key_width=16,
    stem=replace(
        _FAST_PD_REFINER,
        interpolation_neighbor_count=6,
        full_resolution_refiners=(((0, 16), (1, 6), (2, 6)), ((0, 16), (1, 6), (2, 4))),
    ),
)


def _make_paper_config(width: int, refiner_count: int) -> PDRefinerConfig:
    return PDRefinerConfig(
        width=width,
        edge_width=width // 4,
        hidden_width=2 * width,
        neighbor_counts=(32, 12, 12, 8),
        refiners=(_PAPER_SCALES,) * refiner_count,
        knn_refresh_indices=tuple(range(1, refiner_count)),
        fast_refiners=refiner_count // 2,
    )


PRESETS: dict[str, dict[str, NetworkConfig]] = {
    "pd-refiner": {
        "default": _DEFAULT_PD_REFINER,
        "fast": _FAST_PD_REFINER,
        "paper-tiny": _make_paper_config(256, 4),
        "paper": _make_paper_config(512, 8),
    },
    "ounet": {
        "default": _DEFAULT_OUNET,
        "paper": replace(
            _DEFAULT_OUNET,
            widths=(32, 64, 64, 128, 128, 256, 256),
            encoder_blocks=(2,) * 7,
            decoder_blocks=(2,) * 7,
            cells_per_spacing=3.3,
            key_width=32,
            stem=replace(
                _DEFAULT_PD_REFINER,
                refiners=(_WIDE_SCALES, *[_MEDIUM_SCALES] * 2, *[_NARROW_SCALES] * 3),
                knn_refresh_indices=(2, 4),
                tangential_motion=False,
            ),
        ),
    },
}


def get_preset_config(model_name: str, preset: str) -> NetworkConfig:
    """Return the configuration of `preset` for `model_name`, or raise `InputError` if either is unknown."""
    if model_name not in PRESETS:
        raise InputError(f"model must be {' or '.join(PRESETS)}, got {model_name!r}")
    if preset not in PRESETS[model_name]:
        raise InputError(f"preset for {model_name} must be one of {', '.join(PRESETS[model_name])}, got {preset!r}")
    return PRESETS[model_name][preset]


def build_network(config: NetworkConfig) -> Network:
    """Build a randomly initialized network from `config`."""
    return PDRefiner(config) if isinstance(config, PDRefinerConfig) else OUNet(config)
