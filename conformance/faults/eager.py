"""A correct variant, written as a user would: two autograd functions, and eager 16-bit operations.

It shares no code with `refimpl`, and has only the common options.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, fused: bool, first: bool | None) -> Tensor:
        ctx.weight, ctx.fused = weight, fused
        ctx.overwrite = first or getattr(weight, "overwrite_main_grad", False)
        cast = weight.to(x.dtype)
        ctx.save_for_backward(x, cast)
        return x @ cast.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, cast = ctx.saved_tensors
        dx = dy @ cast if ctx.needs_input_grad[0] else None
        dy, x = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
        if not ctx.needs_input_grad[1]:
            return dx, None, None, None
        dw = _accumulate(ctx.weight, dy, x, ctx.overwrite) if ctx.fused else dy.T @ x
        return dx, dw, None, None


def _accumulate(weight: Any, dy: Tensor, x: Tensor, overwrite: bool) -> Tensor | None:
    if hasattr(weight, "__fsdp_param__"):
        weight.main_grad = weight.get_main_grad()
    main_grad = weight.main_grad
    if overwrite:
        main_grad.zero_()
    main_grad += dy.T.to(main_grad.dtype) @ x.to(main_grad.dtype)
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
        mean = x.float().mean(-1, keepdim=True) * (beta is not None)
        centred = x.float() if beta is None else x.float() - mean
        rstd = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
        ctx.save_for_backward(x, gamma, None if beta is None else mean, rstd)
        y = centred * rstd * gamma
        return (y if beta is None else y + beta).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gamma, mean, rstd = ctx.saved_tensors
        xhat, dy = (x.float() if mean is None else x - mean) * rstd, dy.float()
        g = dy * gamma
        dx = g - xhat * (g * xhat).mean(-1, keepdim=True)
        if mean is not None:
            dx -= g.mean(-1, keepdim=True)
        dgamma, dbeta = (t.reshape(-1, x.shape[-1]).sum(0) for t in (dy * xhat, dy))
        return (dx * rstd).to(x.dtype), dgamma, None if mean is None else dbeta, None


def _gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda h: function(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]


def _gelu(h: Tensor) -> Tensor:
    return F.gelu(h, approximate="tanh")


def _srelu(h: Tensor) -> Tensor:
    return F.relu(h).square()


PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _gelu,
    "relu": F.relu,
    "srelu": _srelu,
    "silu": F.silu,
}
GATED = {"geglu": _gated(_gelu), "reglu": _gated(F.relu), "sreglu": _gated(_srelu), "swiglu": _gated(F.silu)}


class _Layer(nn.Module):
    def __init__(
        self,
        bias: bool = True,
        fuse_wgrad_accumulation: bool = False,
        normalization: str = "LayerNorm",
        eps: float = 1e-5,
        zero_centered_gamma: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.has_bias, self.fused = bias, fuse_wgrad_accumulation
        self.centred, self.eps, self.plus_one = normalization == "LayerNorm", eps, zero_centered_gamma
        self.place: dict[str, Any] = {"dtype": params_dtype, "device": device}

    def add_norm(self, prefix: str, width: int) -> None:
        gamma = torch.full((width,), 1.0 - self.plus_one, **self.place)
        self.register_parameter(f"{prefix}weight", nn.Parameter(gamma))
        self.register_parameter(
            f"{prefix}bias", nn.Parameter(torch.zeros_like(gamma)) if self.centred else None
        )

    def add_gemm(self, name: str, width: int, out: int) -> None:
        weight, bias = torch.randn(out, width, **self.place) / 50, torch.zeros(out, **self.place)
        self.register_parameter(name.format("weight"), nn.Parameter(weight))
        self.register_parameter(name.format("bias"), nn.Parameter(bias) if self.has_bias else None)

    def normalize(self, prefix: str, x: Tensor) -> Tensor:
        x, gamma, beta = _cast(x), getattr(self, f"{prefix}weight"), getattr(self, f"{prefix}bias")
        if x.shape[-1] != len(gamma):
            raise ValueError(f"the input has {x.shape[-1]} columns, not {len(gamma)}")
        beta = None if beta is None else beta.to(x.dtype).float()
        return _Normalize.apply(x, gamma.to(x.dtype).float() + self.plus_one, beta, self.eps)

    def project(self, name: str, x: Tensor, first: bool | None) -> Tensor:
        y = _Matmul.apply(_cast(x), getattr(self, name.format("weight")), self.fused, first)
        return y + getattr(self, name.format("bias")).to(y.dtype) if self.has_bias else y


def _cast(x: Tensor) -> Tensor:
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


class LayerNorm(_Layer):
    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(**options)
        self.add_norm("", width)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize("", x)


class RMSNorm(LayerNorm):
    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(width, normalization="RMSNorm", **options)


class Linear(_Layer):
    def __init__(self, width: int, out: int, **options: Any) -> None:
        super().__init__(**options)
        self.add_gemm("{}", width, out)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        return self.project("{}", x, is_first_microbatch)


class LayerNormLinear(Linear):
    def __init__(self, width: int, out: int, **options: Any) -> None:
        super().__init__(width, out, **options)
        self.add_norm("layer_norm_", width)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        return super().forward(self.normalize("layer_norm_", x), is_first_microbatch)


class LayerNormMLP(_Layer):
    def __init__(self, width: int, ffn: int, activation: str = "gelu", **options: Any) -> None:
        super().__init__(**options)
        if activation not in PLAIN | GATED:
            raise NotImplementedError(activation)
        self.activation = activation
        self.add_norm("layer_norm_", width)
        self.add_gemm("fc1_{}", width, 2 * ffn if activation in GATED else ffn)
        self.add_gemm("fc2_{}", ffn, width)

    def forward(self, x: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        h = self.project("fc1_{}", self.normalize("layer_norm_", x), is_first_microbatch)
        return self.project("fc2_{}", (PLAIN | GATED)[self.activation](h), is_first_microbatch)


class GroupedLinear(_Layer):
    def __init__(self, experts: int, width: int, out: int, **options: Any) -> None:
        super().__init__(**options)
        self.names = [f"{{}}{expert}" for expert in range(experts)]
        for name in self.names:
            self.add_gemm(name, width, out)

    def forward(self, x: Tensor, m_splits: Sequence[int], is_first_microbatch: bool | None = None) -> Tensor:
        runs = x.reshape(-1, x.shape[-1]).split([int(rows) for rows in m_splits])
        y = torch.cat(
            [self.project(*pair, is_first_microbatch) for pair in zip(self.names, runs, strict=True)]
        )
        return y.view(*x.shape[:-1], y.shape[-1])
