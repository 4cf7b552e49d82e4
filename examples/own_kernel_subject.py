"""A subject built on its own CUDA source, which can be checked with or without a GPU:

conformance run examples/own_kernel_subject.py --devices sim:sm_80 -k RMSNorm
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastimpl.runtime import Kernel

# Given CPU tensors, these kernels run in the simulator. The records will say so.
CONFORMANCE = {"simulated": True, "claims": ["deterministic", "batch_invariant"]}

ELEMENTS = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16", torch.float16: "__half"}
WARP = 32


@functools.cache
def kernel(name: str, dtype: torch.dtype) -> Kernel:
    return Kernel(Path(__file__).with_suffix(".cu"), f"{name}<{ELEMENTS[dtype]}>")


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, eps: float, shift: float) -> Tensor:
        x, gamma = x.contiguous(), gamma.contiguous()
        rows, width = x.shape
        y, rstds = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        kernel("forward", x.dtype)(rows, WARP, (x, gamma, y, rstds, width, eps, shift))
        ctx.save_for_backward(x, gamma, rstds)
        ctx.shift = shift
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        dy, x, gamma, rstds = (tensor.contiguous() for tensor in (dy, *ctx.saved_tensors))
        rows, width = x.shape
        dx, dgamma = torch.empty_like(x), torch.empty_like(gamma)
        kernel("input_grad", x.dtype)(rows, WARP, (dy, x, gamma, rstds, dx, width, ctx.shift))
        kernel("gamma_grad", x.dtype)(width, WARP, (dy, x, rstds, dgamma, rows))
        return dx, dgamma, None, None


class RMSNorm(torch.nn.Module):
    """Takes Transformer Engine's arguments. A case that needs any other is reported as unsupported."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        device: torch.device | str | None = None,
        params_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.shift = eps, float(zero_centered_gamma)
        self.weight = torch.nn.Parameter(torch.empty(normalized_shape, device=device, dtype=params_dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 1 - self.shift)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-self.weight.dim() :] != self.weight.shape:
            raise ValueError(f"the input's shape {tuple(x.shape)} must end in {tuple(self.weight.shape)}")
        kind = x.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.weight.dtype
        matrix = x.to(dtype).reshape(-1, self.weight.numel())
        return Normalize.apply(matrix, self.weight.to(dtype).flatten(), self.eps, self.shift).view(x.shape)
