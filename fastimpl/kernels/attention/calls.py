"""Attention's forward and backward, and the choice of their kernels."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.attention import portable, statistics, wgmma, zigzag
from fastimpl.kernels.attention.problem import MEASURE_EXTENTS, Problem
from fastimpl.kernels.gemm.plan import forced_path


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None  # fp32, in the bias's shape
    dsinks: Tensor | None  # fp32


def variants() -> pack.Variants:
    return pack.portable([MEASURE_EXTENTS, *statistics.KERNELS, zigzag.REORDER, *portable.KERNELS])


def _family(problem: Problem) -> ModuleType:
    """The module whose `forward` and `backward` serve this problem."""
    return wgmma if wgmma.takes(problem) and forced_path() != "mma" else portable


def forward(problem: Problem, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The output, as [batch, token, head, width], and the log-sum-exp, as fp32 [batch, head, token].

    `dtype` is that of the inputs, or fp32 for a partial result that is to be merged with others.
    """
    q = problem.q
    batch, tokens, heads, _ = q.shape
    out = problem.new_result(q, problem.v.shape[3], dtype or q.dtype)
    lse = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    _family(problem).forward(problem, out, lse)
    return out, lse


def backward(
    problem: Problem,
    dout: Tensor,
    lse: Tensor,
    delta: Tensor,
    dtype: torch.dtype | None = None,
    need_dbias: bool = False,
    need_dsinks: bool = False,
) -> Gradients:
    """`dout` is `aligned` and of the inputs' dtype, and `delta` is from `row_sums`.

    If `lse` and `delta` are those of an attention over more keys, the result is these keys' share of its
    gradients. `dtype` may then be fp32.
    """
    dq, dk, dv = (
        problem.new_result(x, x.shape[3], dtype or x.dtype) for x in (problem.q, problem.k, problem.v)
    )
    _family(problem).backward(problem, dout, lse, delta, dq, dk, dv)
    dbias = portable.bias_gradient(problem, dout, lse, delta) if need_dbias else None
    dsinks = None
    if need_dsinks and problem.sinks is not None:
        dsinks = statistics.sinks_gradient(problem.sinks, lse, delta)
    return Gradients(dq, dk, dv, dbias, dsinks)
