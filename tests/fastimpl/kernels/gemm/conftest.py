import pytest
import torch

from fastimpl import runtime
from fastimpl.kernels import gemm_plan

GPUS = ["cuda", "cuda:mma"] if torch.cuda.is_available() else []


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    monkeypatch.setattr(gemm_plan, "_remembered", {})
    torch.manual_seed(0)
    monkeypatch.delenv("FASTIMPL_GEMM", raising=False)
    monkeypatch.delenv("FASTIMPL_SIM_ARCH", raising=False)


@pytest.fixture(params=["sm_80", "sm_90a", *GPUS])
def device(request, monkeypatch):
    """Both simulated architectures, and both paths on a GPU if there is one."""
    if request.param.startswith("sm_"):
        monkeypatch.setenv("FASTIMPL_SIM_ARCH", request.param)
        return torch.device("cpu")
    if request.param.endswith("mma"):
        monkeypatch.setenv("FASTIMPL_GEMM", "mma")
    return torch.device("cuda", 0)


@pytest.fixture
def launches():
    with runtime.observe_launches() as seen:
        yield seen
