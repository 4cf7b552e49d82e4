"""A Triton kernel and its test, as written for a GPU. Without one:

conformance simulate -- python -m pytest examples/test_gpu_kernel.py
"""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(out, x, factor, size, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    values = tl.load(x + offsets, mask=inside)
    tl.store(out + offsets, factor * values, mask=inside)


def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    out = torch.empty_like(x)
    scale_kernel[(triton.cdiv(x.numel(), 128),)](out, x, factor, x.numel(), BLOCK=128)
    return out


def test_scale() -> None:
    x = torch.randn(300, device="cuda")
    torch.testing.assert_close(scale(x, 2.0), 2 * x)
