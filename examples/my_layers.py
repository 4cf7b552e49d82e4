"""A subject: one fused Linear in plain PyTorch. Check it with `conformance run examples/my_layers.py`.

It has only some of Transformer Engine's options. Cases that need others count as unsupported.
"""

from typing import Any

import torch
from torch import Tensor, nn

CONFORMANCE = {"claims": ["deterministic"]}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, fused: bool, first: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        # The attributes live on the parameter, and a saved tensor may come back as a copy without them.
        ctx.parameter, ctx.fused = weight, fused
        ctx.overwrite = first or getattr(weight, "overwrite_main_grad", False)
        y = x.float() @ weight.float().T
        return (y if bias is None else y + bias.float()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        rows = dy.flatten(0, -2).float()
        dx = (dy.float() @ weight.float()).to(x.dtype) if needs_dx else None
        dw = rows.T @ x.flatten(0, -2).float() if needs_dw else None
        if dw is not None and ctx.fused:
            dw = _hand_off(ctx.parameter, dw, ctx.overwrite)
        return dx, dw, rows.sum(0) if needs_db else None, None, None


def _hand_off(weight: Any, dw: Tensor, overwrite: bool) -> Tensor | None:
    """Writes dW into `main_grad`, and returns what autograd gets in its place."""
    if hasattr(weight, "__fsdp_param__"):
        weight.main_grad = weight.get_main_grad()
    weight.main_grad.copy_(dw if overwrite else weight.main_grad + dw)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


class Linear(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, params_dtype)
        self.fused = fuse_wgrad_accumulation

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        if torch.is_autocast_enabled(inp.device.type):
            raise NotImplementedError("this layer does not support autocast")
        return _Linear.apply(inp, self.weight, self.bias, self.fused, bool(is_first_microbatch))
