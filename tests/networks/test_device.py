import pytest
import torch

from pcclean.errors import DeviceError
from pcclean.networks import device
from pcclean.networks.device import select_device

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"]


def mock_gpu(monkeypatch, capability, architectures=ARCHITECTURES):
    device._warn_once.cache_clear()
    results = {
        "is_available": True,
        "current_device": 0,
        "get_device_capability": capability,
        "get_device_name": "Test GPU",
        "get_arch_list": architectures,
    }
    for name, result in results.items():
        monkeypatch.setattr(torch.cuda, name, lambda result=result: result)


@pytest.mark.parametrize(
    ("capability", "architectures"),
    [*((capability, ARCHITECTURES) for capability in [(7, 5), (8, 9), (9, 0), (13, 0)]), ((9, 4), ["gfx942"])],
)
def test_auto_selects_supported_gpu(capability, architectures, monkeypatch, caplog):
    mock_gpu(monkeypatch, capability, architectures)
    assert select_device("auto") == select_device("cuda") == torch.device("cuda", 0)
    assert caplog.messages == []


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (10, 0)])
def test_auto_skips_unsupported_gpu_and_warns_once(capability, monkeypatch, caplog):
    mock_gpu(monkeypatch, capability)
    assert select_device("auto") == select_device("auto") == torch.device("cpu")
    cause = f"no kernels for the Test GPU .compute capability {capability[0]}.{capability[1]}"
    with pytest.raises(DeviceError, match=cause):
        select_device("cuda")
    (message,) = caplog.messages
    assert "no kernels for the Test GPU" in message
