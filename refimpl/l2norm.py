"""`L2Normalization`, one of the norms that attention can apply to queries and keys."""

import torch
from torch import Tensor

from .arguments import check_eps
from .eager import eager
from .layer import Layer
from .precision import result, widen


class L2Normalization(Layer):
    """y = x/√(Σx² + eps) over the last dimension: a sum, where RMSNorm has a mean. Rounds once."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__(None, None)
        self.eps = check_eps(eps)

    @eager
    def forward(self, input: Tensor) -> Tensor:
        x = widen(input)
        return result(x / torch.sqrt((x * x).sum(dim=-1, keepdim=True) + self.eps), input.dtype)
