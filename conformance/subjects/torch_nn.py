"""Plain `torch.nn` modules under Transformer Engine's names: a subject that shares no code with ours."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__version__ = torch.__version__
CONFORMANCE = {"note": "torch.nn's own Linear, LayerNorm and RMSNorm. They have no fused accumulation."}


class Linear(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, params_dtype)


def _autocast(*tensors: Tensor) -> list[Tensor]:
    """torch keeps norms out of autocast. The contract casts them, as Transformer Engine does."""
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind):
        return list(tensors)
    return [tensor.to(torch.get_autocast_dtype(kind)) for tensor in tensors]


class LayerNorm(nn.LayerNorm):
    def __init__(
        self, width: int, *, eps: float = 1e-5, params_dtype: torch.dtype | None = None, device: Any = None
    ) -> None:
        super().__init__(width, eps, device=device, dtype=params_dtype)

    def forward(self, input: Tensor) -> Tensor:
        x, gamma, beta = _autocast(input, self.weight, self.bias)
        with torch.autocast(x.device.type, enabled=False):
            return F.layer_norm(x, self.normalized_shape, gamma, beta, self.eps)


class RMSNorm(nn.RMSNorm):
    def __init__(
        self, width: int, *, eps: float = 1e-5, params_dtype: torch.dtype | None = None, device: Any = None
    ) -> None:
        super().__init__(width, eps, device=device, dtype=params_dtype)

    def forward(self, x: Tensor) -> Tensor:
        x, gamma = _autocast(x, self.weight)
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, self.normalized_shape, gamma, self.eps)
