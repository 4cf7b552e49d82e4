"""The GEMM stage. X is [rows, in] and W is [out, in]. All operands are wide, and nothing here rounds."""

from typing import Any

import torch
from torch import Tensor

from .precision import matmul
from .tracing import is_exporting


def fprop(x: Tensor, weight: Tensor) -> Tensor:
    """Y = X·Wᵀ"""
    return matmul(x, weight.T)


def dgrad(dy: Tensor, weight: Tensor) -> Tensor:
    """dX = dY·W"""
    return matmul(dy, weight)


def wgrad(dy: Tensor, x: Tensor) -> Tensor:
    """dW = dYᵀ·X, which is zero if there are no rows (MG-12)."""
    return matmul(dy.T, x)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """X·Wᵀ, differentiable."""
    return fprop(x, weight) if is_exporting() else _Product.apply(x, weight)


class _Product(torch.autograd.Function):
    """Spelt out because autograd's own backward of a matmul would obey a surrounding `torch.autocast`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        needs_dgrad, needs_wgrad = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_wgrad else None, weight if needs_dgrad else None)
        return fprop(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return None if weight is None else dgrad(dy, weight), None if x is None else wgrad(dy, x)


def add_bias(y: Tensor, bias: Tensor) -> Tensor:
    """Y + b, before Y is rounded. Autograd makes db the sum of dY's rows."""
    return y + bias
