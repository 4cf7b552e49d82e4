"""Where a block's graph branches. Left to autograd, the gradients would be joined by torch's arithmetic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastimpl.cast import contiguous
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.kernels import elementwise
from fastimpl.kernels.dropout import Dropout
from fastimpl.kernels.residual import bias_dropout_add


class _Fork(Call):
    def forward(self, inp: Tensor) -> tuple[tuple[Tensor, ...], Any]:
        return (inp.view_as(inp), inp.view_as(inp)), ()

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        first, second = grads
        if first is None or second is None:
            return second if first is None else first, []
        dtype = first.dtype
        return bias_dropout_add(
            contiguous(first, dtype), None, contiguous(second, dtype), Dropout(), dtype
        ), []


def fork(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """`tensor` twice, for two users."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor, tensor
    return _Fork().run(tensor, [])


def _parts(projected: Tensor, per_group: Sequence[int], groups: int, interleaved: bool) -> Sequence[Tensor]:
    """Views as [..., group, head of the group, width]."""
    width = projected.shape[-1] // (groups * sum(per_group))
    if interleaved:
        return projected.unflatten(-1, (groups, sum(per_group), width)).split(list(per_group), dim=-2)
    heads = projected.unflatten(-1, (groups * sum(per_group), width))
    runs = heads.split([groups * count for count in per_group], dim=-2)
    return [run.unflatten(-2, (groups, count)) for run, count in zip(runs, per_group, strict=True)]


def _as_heads(part: Tensor) -> Tensor:
    """Only the interleaved queries of several groups are not evenly spaced, and have to be copied."""
    groups, count, _ = part.shape[-3:]
    if groups > 1 and count > 1 and part.stride(-3) != count * part.stride(-2):
        part = elementwise.converted(part)
    return part.flatten(-3, -2)


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, *layout: Any) -> tuple[Tensor, ...]:
        ctx.state = projected.shape, layout
        ctx.set_materialize_grads(False)
        return tuple(map(_as_heads, _parts(projected, *layout)))

    @staticmethod
    @eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        shape, layout = ctx.state
        joined = next((grad.new_empty(shape) for grad in grads if grad is not None), None)
        for part, grad in () if joined is None else zip(_parts(joined, *layout), grads, strict=True):
            if grad is None:
                elementwise.fill(part)
            else:
                elementwise.copy(part, grad.unflatten(-2, part.shape[-3:-1]))
        return joined, *(None for _ in layout)


def split_heads(
    projected: Tensor, per_group: Sequence[int], groups: int, interleaved: bool
) -> Sequence[Tensor]:
    """Cuts a projection into tensors [..., head, width], with `per_group[i]` heads of each group in the i-th.

    Interleaved features hold one group after the other, and other features one tensor after the other.
    """
    return _SplitHeads.apply(projected, per_group, groups, interleaved)
