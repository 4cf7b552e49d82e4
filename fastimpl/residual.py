"""The end of a transformer's sublayer: its bias, dropout and the residual connection."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.cast import contiguous
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.kernels import residual as kernels
from fastimpl.kernels.bias_grad import bias_grad
from fastimpl.kernels.dropout import Dropout


class _ResidualCall(Call):
    """It saves nothing: backward draws the mask again."""

    def __init__(
        self, x: Tensor, bias: Tensor | None, residual: Tensor | None, dropout: Dropout, whole_samples: bool
    ) -> None:
        self.operands = [None if t is None else contiguous(t, t.dtype) for t in (bias, residual)]
        self.wanted = [t.dtype if t is not None and t.requires_grad else None for t in (x, bias, residual)]
        self.dropout, self.whole_samples = dropout, whole_samples
        # A bias does not widen the result, as it would not inside the GEMM that it belongs to.
        self.dtype = reduce(torch.promote_types, (t.dtype for t in (x, residual) if t is not None))

    def forward(self, inp: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        bias, residual = self.operands
        self.operands = []
        x = contiguous(inp, inp.dtype)
        return kernels.bias_dropout_add(x, bias, residual, self.dropout, self.dtype, self.whole_samples), ()

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        (dy,) = grads
        x_dtype, bias_dtype, residual_dtype = self.wanted
        dx = dy = contiguous(dy, dy.dtype)
        if self.dropout.probability and (x_dtype or bias_dtype):
            dx = kernels.bias_dropout_add(
                dy, None, None, self.dropout, x_dtype or dy.dtype, self.whole_samples
            )
        dbias = bias_grad(dx.view(-1, dx.shape[-1]), bias_dtype) if bias_dtype else None
        return dx if x_dtype else None, [dbias, contiguous(dy, residual_dtype) if residual_dtype else None]


@eager
def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    p: float,
    training: bool,
    whole_samples: bool = False,
) -> Tensor:
    """residual + dropout(x + bias), rounded once, in one launch.

    With `whole_samples`, dropout keeps or drops all that shares an index of the first dimension.
    """
    device, _ = arguments.check_input("x", x)
    for name, tensor, shape in (("bias", bias, x.shape[-1:]), ("residual", residual, x.shape)):
        if tensor is not None:
            arguments.check_beside(name, tensor, device)
            if tensor.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    p = arguments.number("p", p, 0, 1)
    call = _ResidualCall(x, bias, residual, Dropout.draw(p if training else 0.0, device), whole_samples)
    return call.run(x, [bias, residual])
