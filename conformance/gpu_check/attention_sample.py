"""The sample's launches of the attention kernels, of RoPE and of the residual step."""

import dataclasses
from types import ModuleType

import torch
from torch import Tensor

from fastimpl.kernels import attention, residual, rope
from fastimpl.kernels.attention import Problem, Sequences, portable, statistics, wgmma
from fastimpl.kernels.dropout import Dropout

_HEADS, _GROUPS = 2, 1
_DROPOUT = Dropout(0.25, key=1)


class _Inputs:
    """Made on the CPU, so that every device gets the same bits."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype).to(self.device)

    def totals(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def problem(self, batch: int, queries: int, keys: int, width: int, v_width: int) -> Problem:
        """In 16 bits every score is 0 or -256, so that the approximate exponential is exact.

        A weight that rounded the other way would move a result by more than the comparison allows.
        """
        q, k = self.normal(batch, queries, _HEADS, width), self.normal(batch, keys, _GROUPS, width)
        if self.dtype is not torch.float32:
            q[..., 1::2], k[..., 2::2] = 0, 0
            q[..., 0], k[..., 0] = 32, -64 * (k[..., 0] > 0)
        return Problem(q, k, self.normal(batch, keys, _GROUPS, v_width), scale=0.125)


def _both_passes(problem: Problem, inputs: _Inputs, family: ModuleType = portable) -> list[Tensor]:
    """The results, with 0 for infinities, which the comparison does not take."""
    batch, tokens, heads, _ = problem.q.shape
    dout = inputs.normal(batch, tokens, heads, problem.v.shape[3])
    out, lse = torch.empty_like(dout), dout.new_empty((batch, heads, tokens), dtype=torch.float32)
    family.forward(problem, out, lse)
    results = [out, lse.nan_to_num(neginf=0), attention.row_sums(dout, dout, lse)]
    if inputs.dtype is not torch.float32:  # so that every probability is 0 or 1
        lse = torch.zeros_like(lse)
    delta = inputs.normal(*lse.shape).float()
    gradients = [torch.empty_like(operand) for operand in (problem.q, problem.k, problem.v)]
    family.backward(problem, dout, lse, delta, *gradients)
    if problem.bias is not None:
        gradients.append(portable.bias_gradient(problem, dout, lse, delta))
    return results + gradients


def _packed(inputs: _Inputs, width: int, v_width: int) -> Problem:
    """Causal sequences with gaps, one of which has no keys."""
    return dataclasses.replace(
        inputs.problem(1, 165, 150, width, v_width),
        packed=True,
        queries=Sequences(inputs.totals(0, 3, 140, 157), inputs.totals(0, 5, 145, 163)),
        keys=Sequences(inputs.totals(0, 0, 131, 150)),
        window=(-1, 0),
    )


def packed(dtype: torch.dtype, width: int, device: torch.device) -> list[Tensor]:
    """The tuned portable kernels."""
    inputs = _Inputs(dtype, device)
    return _both_passes(_packed(inputs, width, width), inputs)


def hopper(dtype: torch.dtype, form: wgmma.Form, device: torch.device) -> list[Tensor]:
    """One set of the Hopper kernels. On any other GPU, the portable ones take the problem."""
    inputs = _Inputs(dtype, device)
    problem = _packed(inputs, form.width, form.v_width - 8)
    if form.extras:  # The cap leaves a score of -256 low enough for a weight of 0.
        problem = dataclasses.replace(problem, cap=200.0, dropout=_DROPOUT)
    return _both_passes(problem, inputs, wgmma if wgmma.takes(problem) else portable)


def general(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """The kernels that take any width and every option."""
    inputs = _Inputs(dtype, device)
    problem = dataclasses.replace(
        inputs.problem(2, 70, 45, 24, 136),
        keys=Sequences(padding=torch.arange(45, device=device) >= inputs.totals(45, 20)[:, None]),
        window=(30, 9),
        bottom_right=True,
        bias=-256 * (inputs.normal(1, _HEADS, 70, 45) > 1).to(dtype),
        mask=inputs.normal(2, 1, 70, 45) > 1,
        dropout=_DROPOUT,
    )
    if dtype is torch.float32:
        slopes, sinks = inputs.normal(1, _HEADS, 1, 1).abs() / 16, inputs.normal(_HEADS)
        problem = dataclasses.replace(problem, cap=2.0, slopes=slopes, sinks=sinks)
    return _both_passes(problem, inputs)


def row_statistics(device: torch.device) -> list[Tensor]:
    normal = _Inputs(torch.float32, device).normal
    out, lse = normal(2, 300, 3, 24), normal(2, 3, 300)
    dsinks = statistics.sinks_gradient(normal(3), lse, normal(*lse.shape).abs())
    largest = attention.largest_scores(lse, torch.float32)
    attention.merge(out, lse, normal(*out.shape), normal(*lse.shape))
    return [dsinks, largest, out, lse]


def rotations(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    inputs = _Inputs(dtype, device)
    table = rope.angles(inputs.normal(16).float(), 1000, 30, 1.5, interleaved=False)
    rotation, results = rope.Rotation(table[:, 0, 0], inputs.totals(0, 9, 9, 28)), [table]
    for width, interleaved in ((40, False), (35, True)):
        x = inputs.normal(1, 30, 5, width)
        y, rotation = torch.empty_like(x), rotation._replace(interleaved=interleaved)
        rope.rotate(x, y, rotation, transposed=interleaved)
        results += [y, rope.angles_gradient(x, y, rotation)]
    return results


def residuals(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    normal = _Inputs(dtype, device).normal
    return [
        residual.bias_dropout_add(normal(70, width), normal(width), normal(70, width), _DROPOUT, dtype, whole)
        for width in (72, 75)
        for whole in (False, True)
    ]
