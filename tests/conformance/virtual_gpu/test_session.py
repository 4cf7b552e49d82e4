"""Entering and leaving a simulation, and our own layers inside one."""

import os
import sys
import threading

import pytest
import torch
import triton

import conformance
import fastimpl
import refimpl
from fastimpl import runtime
from fastimpl.simulator import KernelFault

PATCHED = [
    torch,
    torch._C,
    torch.Tensor,
    torch.UntypedStorage,
    torch.autograd,
    torch.cuda,
    torch.version,
    torch.distributed.distributed_c10d,
    threading.Thread,
    triton.JITFunction,
    triton.runtime.Autotuner,
    triton.runtime.driver,
    runtime.Kernel,
]


def state():
    attributes = [{name: id(value) for name, value in vars(owner).items()} for owner in PATCHED]
    modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
    return attributes, modes, dict(os.environ), list(sys.meta_path), torch.cuda.is_available()


def test_leaving_restores_everything_even_after_an_error():
    before = state()
    with pytest.raises(ZeroDivisionError), conformance.simulate():  # noqa: PT012
        kept, is_available = torch.ones(2, device="cuda"), torch.cuda.is_available
        assert state() != before
        raise ZeroDivisionError
    assert state() == before
    assert (kept + torch.ones(2)).is_cpu
    assert is_available() == before[-1]


def test_an_inner_simulation_has_its_own_gpu_and_the_outer_hears_of_its_launches():
    with conformance.simulate("sm_90a") as outer:
        with conformance.simulate("sm_80") as inner:
            assert torch.cuda.get_device_capability() == (8, 0)
            fastimpl.RMSNorm(8)(torch.ones(2, 8, device="cuda"))
        assert "simulated sm_90a" in torch.cuda.get_device_name()
    assert outer.launches == inner.launches != {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_100"}, "not 'sm_100'"),
        ({"gpus": 0}, "at least 1"),
        ({"waive": {"shared-memory race": " "}}, "needs a reason"),
        ({"waive": {"bad luck": "why not"}}, "cannot be waived"),
    ],
)
def test_bad_options_change_nothing(options, message):
    before = state()
    with pytest.raises(ValueError, match=message), conformance.simulate(**options):
        pass
    assert state() == before


def step(package, layer, fp8, device):
    torch.manual_seed(0)
    arguments = {"LayerNormMLP": (128, 128), "GroupedLinear": (2, 128, 128)}[layer]
    module = getattr(package, layer)(*arguments, params_dtype=torch.bfloat16, device="cpu").to(device)
    x = torch.randn(32, 128).bfloat16().to(device).requires_grad_()
    with package.autocast(enabled=fp8, recipe=package.DelayedScaling()):
        y = module(x, [16, 16]) if layer == "GroupedLinear" else module(x)
    y.backward(torch.ones_like(y))
    module.load_state_dict(module.state_dict())
    return [y, x.grad, *(parameter.grad for parameter in module.parameters())]


@pytest.mark.parametrize("package", [fastimpl, refimpl])
@pytest.mark.parametrize(("layer", "fp8"), [("LayerNormMLP", True), ("GroupedLinear", False)])
def test_our_layers_give_what_they_give_on_cpu_tensors(package, layer, fp8, monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    expected = step(package, layer, fp8, "cpu")
    with conformance.simulate("sm_90a") as summary:
        assert package.RMSNorm(8).weight.is_cuda
        results = step(package, layer, fp8, "cuda")
        assert all(result.is_cuda for result in results)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    assert bool(summary.launches) == (package is fastimpl)


def test_cuda_source_is_checked_and_its_tensors_must_be_on_one_device():
    kernel = runtime.Kernel("__global__ void copy(float* y, float* x) { y[threadIdx.x] = x[0]; }", "copy")
    with conformance.simulate() as summary:
        y = torch.zeros(2, device="cuda")
        kernel(1, 2, (y, y[:1] + 1))
        assert y.tolist() == [1, 1]
        with pytest.raises(ValueError, match="on cpu and cuda:0"):
            kernel(1, 2, (y, torch.ones(1)))
        with pytest.raises(KernelFault, match="out of bounds"):
            kernel(1, 3, (y, y + 1))
    assert (summary.launches, len(summary.faults)) == ({"copy": 2}, 1)


def test_with_the_checks_off_the_summary_does_not_say_that_all_is_well(monkeypatch, capsys):
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "0")
    with conformance.simulate():
        fastimpl.RMSNorm(8)(torch.ones(2, 8, device="cuda"))
    printed = capsys.readouterr().err
    assert "turned the hazard checks off" in printed
    assert "No hazard" not in printed
