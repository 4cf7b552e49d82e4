import pytest
import torch

_GPUS = ["cuda"] if torch.cuda.is_available() else []


def _activate(name, monkeypatch):
    if name == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", name)
    return torch.device("cpu")


@pytest.fixture(params=["sm_90a", *_GPUS])
def device(request, monkeypatch):
    """For kernels that are the same on every architecture."""
    return _activate(request.param, monkeypatch)


@pytest.fixture(params=["sm_80", "sm_90a", *_GPUS])
def each_device(request, monkeypatch):
    return _activate(request.param, monkeypatch)


@pytest.fixture
def dirty_memory(monkeypatch):
    """Fresh tensors hold NaN, so that an element which no kernel wrote shows."""
    new_empty = torch.Tensor.new_empty

    def dirty(*args, **kwargs):
        tensor = new_empty(*args, **kwargs)
        tensor.reshape(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", dirty)
