"""The GEMM stage under `autocast`: quantize, dequantize to the wide dtype, and multiply as usual.

Blocks run along the summed dimension (FP-12):

    Y  = X rowwise     · W rowwise
    dX = dY rowwise    · W columnwise
    dW = dY columnwise · X columnwise
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from . import scaling
from .fp8_context import Mode, Region
from .fp8_state import Fp8State
from .gemm import dgrad, fprop, product, wgrad
from .precision import operand, round_to, substitute
from .quantized import Form, Quantized
from .quantized_tensor import QuantizedTensor
from .quantizer import Float8Quantizer, Quantizer
from .recipe import DelayedScaling, Recipe, Role
from .recording import Note, Phase


@dataclass(frozen=True)
class Fp8Options:
    """What the caller and the layer ask of one forward call."""

    is_first_microbatch: bool | None = None
    save_original_input: bool = False
    fp8_output: bool = False
    fp8_grad: bool = False


@dataclass
class Fp8Call:
    """FP8 in one forward call. It remembers what it used, so running it again is a replay."""

    mode: Mode
    state: Fp8State
    dtype: torch.dtype
    options: Fp8Options
    stored: Sequence[Quantized | None]
    """For each GEMM, the weight if it is stored quantized."""
    _quantizers: dict[tuple[int, Role], Quantizer] = field(default_factory=dict)
    _weights: dict[int, Quantized] = field(default_factory=dict)

    def check_rows(self, what: str, rows: int, summed: bool) -> None:
        """FP-16, for the tokens. If dW will sum over them, a count that it would refuse fails now."""
        recipe = self.mode.recipe
        multiple = recipe.multiple if summed or recipe.multiple > 16 else 8
        if self.mode.enabled and rows % multiple:
            raise ValueError(
                f"{what} has {rows} rows, and {type(recipe).__name__} needs a multiple of {multiple}"
            )

    def quantizer(self, gemm: int, role: Role, device: torch.device) -> Quantizer:
        """The live quantizer at first. In a replay, one with the scale of that time and no side effect."""
        if (gemm, role) in self._quantizers:
            return self._quantizers[gemm, role]
        self.state.adopt(self.mode.recipe, device)
        if self.mode.enabled and self.mode.region is not None:
            self.mode.region.members[self.state] = (self.mode.recipe, self.mode.group)
        live = self.state.quantizer(self.mode.recipe, gemm, role)
        self._quantizers[gemm, role] = live.frozen()
        return live

    def weight(self, gemm: int, weight: Tensor, columnwise: bool) -> Quantized:
        if gemm not in self._weights:
            self._weights[gemm] = replace(self._find_weight(gemm, weight, columnwise))
        return self._weights[gemm]

    def _find_weight(self, gemm: int, weight: Tensor, columnwise: bool) -> Quantized:
        """FP-14 and FP-15: the stored weight, the cached one, or a fresh one."""
        quantizer = self.quantizer(gemm, "weight", weight.device)
        if (stored := self.stored[gemm]) is not None:
            stored.quantizer = quantizer  # The optimizer's next update uses, and feeds, this slot.
            if columnwise:
                stored.build_columnwise()
            return stored
        first = self.options.is_first_microbatch
        if first is not None and not first and (cached := self.state.cached(gemm, weight, columnwise)):
            return cached
        fresh = quantizer.quantize(weight, self.dtype, True, columnwise)
        if first is not None:
            self.state.keep(gemm, fresh)
        return fresh

    def product(self, gemm: int, x: Tensor, weight: Tensor, note: Note) -> Tensor:
        """X·Wᵀ of wide operands, differentiable."""
        if not self.mode.enabled:
            self._calibrate(gemm, "input", x)
            self._calibrate(gemm, "weight", weight)
            return product(x, weight)
        override = self.mode.recipe.backward_override
        fp8_backward = torch.is_grad_enabled() and override is None
        needs_dgrad, needs_wgrad = fp8_backward and x.requires_grad, fp8_backward and weight.requires_grad
        columnwise = needs_wgrad and not self.options.save_original_input
        qx = self.quantizer(gemm, "input", x.device).quantize(x, self.dtype, True, columnwise)
        qw = self.weight(gemm, weight, needs_dgrad)
        show(note, "forward", "quantized_input", qx)
        show(note, "forward", "quantized_weight", qw)
        y = fprop(qx.matrix(False, x.dtype), qw.matrix(False, x.dtype))
        if override == "dequantized":
            x = substitute(x, operand(qx.matrix(False, x.dtype), self.dtype))
            weight = substitute(weight, operand(qw.matrix(False, x.dtype), self.dtype))
        if override is not None:
            return substitute(product(x, weight), y)
        if not needs_dgrad and not needs_wgrad:
            return y
        region = self.mode.region
        closes = region if region is not None and region.is_first_with_gradient() else None
        backward = Backward(
            self.state, self.mode.recipe, gemm, self.dtype, self.options.fp8_grad, closes, note
        )
        return _Fp8Product.apply(x, weight, lambda: (y, qx, qw), backward)

    def _calibrate(self, gemm: int, role: Role, x: Tensor) -> None:
        quantizer = self.quantizer(gemm, role, x.device)
        if isinstance(quantizer, Float8Quantizer):
            quantizer.observe(scaling.tensor_amax(x.detach().float()))

    def bias(self, bias: Tensor) -> Tensor:
        """FP-17: beside FP8 operands, an fp32 bias is added as bf16. Its gradient is not rounded."""
        if self.mode.enabled and self.dtype == torch.float32:
            return substitute(bias, operand(bias.detach(), torch.bfloat16))
        return bias

    def output(self, out: Tensor) -> Tensor:
        if not (self.mode.enabled and self.options.fp8_output):
            return out
        quantized = self.quantizer(0, "output", out.device).quantize(out, self.dtype, True, False)
        return substitute(out, QuantizedTensor([replace(quantized, quantizer=quantized.quantizer.frozen())]))


def check_weight_shapes(recipe: Recipe, weights: Mapping[str, Sequence[int]]) -> None:
    """FP-16, for the features."""
    for name, shape in weights.items():
        if any(size % recipe.multiple for size in shape):
            raise ValueError(
                f"{name} has shape {list(shape)}, "
                f"and {type(recipe).__name__} needs a multiple of {recipe.multiple} in both dimensions"
            )


def show(note: Note, phase: Phase, name: str, quantized: Quantized) -> None:
    if note.targets:
        note.keep(phase, name, QuantizedTensor([quantized]))


@dataclass(frozen=True)
class Backward:
    """What one GEMM's backward needs besides tensors. `closes` is the region whose last GEMM it is."""

    state: Fp8State
    recipe: Recipe
    gemm: int
    dtype: torch.dtype
    fp8_grad: bool
    closes: Region | None
    note: Note

    def quantizer(self, role: Role, device: torch.device) -> Quantizer:
        """Gradients are quantized with the scale that is live during backward."""
        if isinstance(self.recipe, DelayedScaling):
            self.state.adopt(self.recipe, device)
        return self.state.quantizer(self.recipe, self.gemm, role)

    def run(self, dy: Tensor, x: Tensor | None, weight: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """dX and dW from the dequantized columnwise forms. The bias gradient never sees the quantized dY."""
        qdy = self.quantizer("grad_output", dy.device).quantize(
            dy, self.dtype, weight is not None, x is not None
        )
        show(self.note, "backward", "quantized_grad_output", qdy)
        dx = None if weight is None else dgrad(qdy.matrix(False, dy.dtype), weight)
        dw = None if x is None else wgrad(qdy.matrix(True, dy.dtype), x)
        if dx is not None and self.fp8_grad:
            qdx = self.quantizer("grad_input", dy.device).quantize(
                round_to(dx, self.dtype), self.dtype, True, False
            )
            dx = qdx.matrix(False, dy.dtype)
        if self.closes is not None:
            self.closes.update("scaling_bwd")
        return dx, dw


class _Fp8Product(torch.autograd.Function):
    """Saves the columnwise forms as tensors, so that checkpointing and saved-tensor hooks see them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, results: Any, backward: Backward) -> Tensor:
        y, qx, qw = results()
        needs_dgrad, needs_wgrad = ctx.needs_input_grad[:2]
        ctx.plan, ctx.input_quantizer, ctx.weight_quantizer = backward, qx.quantizer, qw.quantizer
        original = x if needs_wgrad and qx.columnwise is None else None
        absent = (None, None)
        ctx.save_for_backward(
            original, *(qx.columnwise or absent), *(qw.form(True) if needs_dgrad else absent)
        )
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        original, x_data, x_scale_inv, weight_data, weight_scale_inv = ctx.saved_tensors
        if original is not None:  # API-21: the columnwise form is only made now.
            x_data, x_scale_inv = ctx.input_quantizer.quantize(original, ctx.plan.dtype, False, True).form(
                True
            )
        x = restore(ctx.input_quantizer, x_data, x_scale_inv, dy.dtype)
        weight = restore(ctx.weight_quantizer, weight_data, weight_scale_inv, dy.dtype)
        return *ctx.plan.run(dy, x, weight), None, None


def restore(
    quantizer: Quantizer, data: Tensor | None, scale_inv: Tensor, dtype: torch.dtype
) -> Tensor | None:
    """A matrix from its saved columnwise form."""
    return None if data is None else quantizer.decode(Form(data, scale_inv), dtype).T.contiguous()
