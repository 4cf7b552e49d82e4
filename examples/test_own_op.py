"""`conformance` inside your own tests: a fused op against its plain twin. Run it with `pytest`."""

import pytest
import torch
from torch import Tensor

import conformance


class FusedSwiGLU(torch.autograd.Function):
    """Stands for your kernel: fp32 inside, one rounding at the end, and a backward written by hand."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return (gate.float() * gate.float().sigmoid() * up.float()).to(gate.dtype)

    @staticmethod
    def backward(
        ctx: torch.autograd.function.BackwardCFunction, grad_output: Tensor
    ) -> tuple[Tensor, Tensor]:
        gate, up = (tensor.float() for tensor in ctx.saved_tensors)
        sigmoid = gate.sigmoid()
        dgate = grad_output * up * sigmoid * (1 + gate * (1 - sigmoid))
        dup = grad_output * gate * sigmoid
        return dgate.to(grad_output.dtype), dup.to(grad_output.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def inputs(dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(33, 130, generator=generator).to(dtype).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_swiglu(dtype: torch.dtype) -> None:
    conformance.assert_conforms(FusedSwiGLU.apply, swiglu, *inputs(dtype))


def test_half_a_percent_shows_in_bf16() -> None:
    """About one unit in the last place, which `allclose` has to let through."""

    def slightly_large(gate: Tensor, up: Tensor) -> Tensor:
        return (1.005 * swiglu(gate.float(), up.float())).to(gate.dtype)

    verdict = conformance.check(slightly_large, swiglu, *inputs(torch.bfloat16))
    assert not verdict.conforms
    assert "too large" in verdict.problems[0].message
