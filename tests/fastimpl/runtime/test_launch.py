"""Launches, in the simulator and on a GPU if there is one."""

import numpy as np
import pytest
import torch

from fastimpl import runtime
from fastimpl.runtime import Kernel
from fastimpl.simulator import KernelFault

AXPY = """struct Shift { int times; float by; };
__global__ void axpy(float* y, const float* x, float a, unsigned n, Shift shift) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = a * (x ? x[i] : 1) + shift.times * shift.by + __CUDA_ARCH__ * WITH_ARCH;
}"""
SHIFT = np.array((3, 0.5), dtype=[("times", "i4"), ("by", "f4")])[()]
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]

axpy = Kernel(AXPY, "axpy", {"WITH_ARCH": False})


@pytest.mark.parametrize("device", DEVICES)
def test_python_values_arrive_in_the_kernels_types(device):
    x, y = torch.arange(40.0, device=device), torch.zeros(40, device=device)
    axpy(2, 32, (y, x, 2, 40, SHIFT))
    assert torch.equal(y, 2 * x + 1.5)
    axpy((2, 1), (32,), (y, None, 0.25, np.int64(40), SHIFT))
    assert y.unique().tolist() == [1.75]


@pytest.mark.parametrize("device", DEVICES)
def test_subnormals_are_not_flushed(device):
    x = torch.full((1,), 2.0**-140, device=device)
    axpy(1, 32, (x, x, 0.5, 1, bytes(8)))
    assert x.item() == 2.0**-141


def test_the_architecture_is_chosen_at_each_launch(monkeypatch):
    kernel, y = Kernel(AXPY, "axpy", {"WITH_ARCH": True}), torch.zeros(1)
    for arch, number in (("sm_80", 800), ("sm_90a", 900)):
        monkeypatch.setenv("FASTIMPL_SIM_ARCH", arch)
        kernel(1, 32, (y, None, 0, 1, bytes(8)))
        assert y.item() == number


def test_an_edit_reaches_a_kernel_that_has_already_run_and_then_ends():
    def result():
        axpy(1, 32, (y := torch.zeros(1), None, 4, 1, SHIFT))
        return y.item()

    assert result() == 5.5
    with runtime.edit_sources(lambda name, text: text.replace("+ shift", "- shift")):
        assert result() == 2.5
    assert result() == 5.5


def test_observers_get_the_counters_unless_the_checks_are_off(monkeypatch):
    y = torch.zeros(32)
    with runtime.observe_launches() as launches:
        axpy(1, 32, (y, y, 1, 32, SHIFT))
        monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
        axpy(1, 32, (y, y, 1, 32, SHIFT))
    assert launches[0].counters.global_bytes_written == 128
    assert launches[1].counters is None


def test_a_fault_names_the_source_line():
    with pytest.raises(KernelFault, match=r"^axpy: out of bounds at kernel\.cu:4"):
        axpy(1, 32, (torch.zeros(31), None, 1, 32, SHIFT))


def test_a_bare_tensor_is_not_taken_for_the_args():
    with pytest.raises(TypeError, match="must be a tuple"):
        axpy(1, 32, torch.zeros(5))


def test_the_device_must_be_clear():
    with pytest.raises(ValueError, match=r"args\[1\] of axpy is on meta"):
        axpy(1, 32, (torch.zeros(1), torch.zeros(1, device="meta"), 1, 1, SHIFT))
    with pytest.raises(ValueError, match="not on meta"):
        axpy(1, 32, (torch.zeros(1, device="meta"), None, 1, 1, SHIFT))
    with pytest.raises(ValueError, match="needs a tensor"):
        axpy(1, 32, (None, None, 1, 0, SHIFT))
    with pytest.raises(ValueError, match="grid must be"):
        axpy((1.5,), 32, (torch.zeros(1), None, 1, 1, SHIFT))
