"""`L2Normalization`, which attention can apply to each query and key."""

from typing import Any

from torch import Tensor

from fastimpl import arguments
from fastimpl.cast import as_rows, shaped
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.kernels import l2norm as kernels
from fastimpl.layer import Layer


class _L2NormCall(Call):
    def __init__(self, eps: float) -> None:
        self.eps = eps

    def forward(self, inp: Tensor) -> tuple[Tensor, Any]:
        x = as_rows(inp, inp.shape[-1], inp.dtype)
        return shaped(kernels.forward(x, self.eps), inp.shape), (x,)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        (x,) = saved
        return kernels.backward(as_rows(grads[0], x.shape[1], x.dtype), x, self.eps), []


class L2Normalization(Layer):
    """y = x / sqrt(sum(x²) + eps), over the last dimension."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = arguments.epsilon(eps)

    @eager
    def forward(self, input: Tensor) -> Tensor:
        arguments.check_input("input", input)
        return _L2NormCall(self.eps).run(input, [])
