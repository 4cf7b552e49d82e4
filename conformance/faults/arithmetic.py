"""Other legitimate ways to multiply and to sum. The correct variants put them into a copy of `refimpl`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SHUFFLER = torch.Generator().manual_seed(0)


def _batched(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Lets a product of two matrices take stacks of them, as attention's are."""

    @functools.wraps(product)
    def each(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if a.ndim == 2:
            return product(a, b, *args, **kwargs)
        parts = [each(left, right, *args, **kwargs) for left, right in zip(a, b, strict=True)]
        return torch.stack(parts) if parts else a @ b

    return each


@_batched
def backwards(a: Tensor, b: Tensor) -> Tensor:
    """One product after another from the last to the first, each rounded. No order has a longer chain."""
    total = a.new_zeros(len(a), b.shape[1])
    for k in reversed(range(len(b))):
        total += a[:, k, None] * b[k]
    return total


@_batched
def split_k(a: Tensor, b: Tensor, parts: int = 5) -> Tensor:
    """Each part takes every fifth product."""
    return torch.stack([a[:, first::parts] @ b[first::parts] for first in range(parts)]).sum(0)


@_batched
def shuffled(a: Tensor, b: Tensor) -> Tensor:
    """In another order at every call, as with atomics."""
    order = torch.randperm(len(b), generator=_SHUFFLER).to(b.device)
    return a[:, order] @ b[order]


def tf32(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Truncates `a` and rounds `b` to 10 fraction bits, since libraries do either."""
    cut = (a.view(torch.int32) & -(2**13)).view(torch.float32)
    near = (b.view(torch.int32) + 2**12 & -(2**13)).view(torch.float32)
    return cut.where(a.isfinite(), a), near.where(b.isfinite(), b)


def welford(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean and variance in one pass, with the gradients of the usual formulas."""
    with torch.no_grad():
        mean = squares = torch.zeros_like(x[..., :1])
        for count, value in enumerate(x.split(1, -1), 1):
            step = value - mean
            mean = mean + step / count
            squares = squares + step * (value - mean)
    centre = x.mean(-1, keepdim=True)
    centre = mean + (centre - centre.detach())
    spread = (x - centre).square().mean(-1, keepdim=True)
    return centre, squares / x.shape[-1] + (spread - spread.detach())


class Unit(NamedTuple):
    """A tensor core aligns `block` products and its accumulator, and truncates the terms and the sum."""

    block: int
    term_bits: int
    sum_bits: int


AMPERE, HOPPER_FP8 = Unit(8, 24, 23), Unit(32, 13, 13)


def _power(x: Tensor) -> Tensor:
    """The largest power of two that is not above |x|, and 0 for 0."""
    return (x.view(torch.int64) & 0x7FF << 52).view(torch.float64)


def _truncated(x: Tensor, step: Tensor) -> Tensor:
    return torch.where(step > 0, (x / step).trunc() * step, x)


@_batched
def tensor_core(a: Tensor, b: Tensor, unit: Unit) -> Tensor:
    wide_a, wide_b = a.double()[:, :, None], b.double()[None]
    total = wide_a.new_zeros(len(a), 1, b.shape[1])
    for first in range(0, len(b), unit.block):
        left, right = wide_a[:, first : first + unit.block], wide_b[:, first : first + unit.block]
        largest = torch.maximum((_power(left) * _power(right)).amax(1, keepdim=True), _power(total))
        step = largest * 2.0**-unit.term_bits
        total = _truncated(left * right, step).sum(1, keepdim=True) + _truncated(total, step)
        total = _truncated(total, _power(total) * 2.0**-unit.sum_bits)
    plain = a.double() @ b.double()  # float64, which torch.autocast leaves alone
    return total[:, 0].where(plain.isfinite(), plain).to(a.dtype)


def ampere(a: Tensor, b: Tensor) -> Tensor:
    """Operands that need fp32 cannot use the tensor cores."""
    narrow = not any((operand.view(torch.int32) & 2**13 - 1).any() for operand in (a, b))
    return tensor_core(a, b, AMPERE) if narrow else a @ b


class Coded(NamedTuple):
    """A matrix as FP8 codes, each with its inverse scale. It stands in for the dequantized matrix."""

    codes: Tensor
    scale_inv: Tensor
    block: int  # how many codes along the summed dimension share a scale; 0 for all

    def t(self) -> "Coded":
        return Coded(self.codes.T, self.scale_inv.T, self.block)


def coded(quantizer: Any, form: Any) -> Coded:
    codes = form.data.view(quantizer.fp8_dtype).float()
    ones = torch.ones_like(codes).to(quantizer.fp8_dtype).view(torch.uint8)
    scale_inv = quantizer.decode(form._replace(data=ones), torch.float32)
    return Coded(codes, scale_inv, getattr(quantizer, "block", (0, 0))[1])


def hopper_fp8(a: Coded, b: Coded, fast: bool = False) -> Tensor:
    """Moves the narrow accumulator into fp32 every 128 products, or at each new scale.

    With `fast` and one scale per tensor, it does so only at the end.
    """
    length = len(b.codes)
    run = a.block or (max(length, 1) if fast else 128)
    total = a.codes.new_zeros(len(a.codes), b.codes.shape[1])
    for k in range(0, length, run):
        part = tensor_core(a.codes[:, k : k + run], b.codes[k : k + run], HOPPER_FP8)
        total += part * (a.scale_inv[:, k, None] * b.scale_inv[k])
    return total
