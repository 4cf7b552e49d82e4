"""The three GEMMs of a linear layer in fp32, bf16 and fp16, dense or grouped, with no transposing copies.

A matrix may have any size, offset and row stride, but its rows must be contiguous. Results come from the fp32
accumulator with one rounding to the destination's dtype, which may be any of the three.
"""

import torch
from torch import Tensor

from fastimpl.kernels import gemm_fp32, gemm_mma, gemm_pipeline, gemm_split_k, gemm_wgmma, gemm_wgrad
from fastimpl.kernels.gemm_problem import (
    TYPES,
    Layout,
    Matrices,
    Outer,
    Problem,
    Store,
    count_groups,
    cut_m,
    matrices,
    matrix,
    takes,
)
from fastimpl.kernels.groups import PerGroup, Splits, Tables
from fastimpl.runtime import ARCHS, Kernel

__all__ = ["Store", "dgrad", "fprop", "takes", "variants", "wgrad"]


def fprop(
    x: Tensor,
    weight: PerGroup,
    bias: PerGroup | None = None,
    splits: Splits | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """out[rows of g] = x[rows of g] @ weight[g].T + bias[g]"""
    return _times_weight(Layout.FPROP, "x", x, weight, bias, splits, out)


def dgrad(dy: Tensor, weight: PerGroup, splits: Splits | None = None, *, out: Tensor | None = None) -> Tensor:
    """out[rows of g] = dy[rows of g] @ weight[g]"""
    return _times_weight(Layout.DGRAD, "dy", dy, weight, None, splits, out)


def wgrad(
    dy: Tensor, x: Tensor, out: gemm_wgrad.Outputs, mode: gemm_wgrad.Modes, splits: Splits | None = None
) -> None:
    """out[g] (+)= dy[rows of g].T @ x[rows of g], by each group's `mode`. None in `out` is SKIP."""
    tables = Tables(dy.device)
    a, b = matrix("dy", dy, tables), matrix("x", x, tables)
    _check_dtypes("dy", a, "x", b)
    if a.rows != b.rows:
        raise ValueError(f"dy has {a.rows} rows, but x has {b.rows}")
    count_groups(splits, a.rows, tables.device)
    gemm_wgrad.launch(Outer(a, b, a.cols, b.cols, a.rows), out, mode, splits, tables, _launch)


def variants() -> list[tuple[Kernel, tuple[str, ...]]]:
    """Every kernel that this module can launch, with the architectures that it serves."""
    portable = [*gemm_mma.KERNELS.values(), *gemm_fp32.KERNELS.values(), gemm_split_k.SUM_SLICES]
    hopper = [(kernel, (gemm_pipeline.ARCH,)) for kernel in gemm_wgmma.KERNELS.values()]
    return [*((kernel, ARCHS) for kernel in portable), *hopper]


def _times_weight(
    layout: Layout,
    name: str,
    rows: Tensor,
    weight: PerGroup,
    bias: PerGroup | None,
    splits: Splits | None,
    out: Tensor | None,
) -> Tensor:
    tables = Tables(rows.device)
    a = matrix(name, rows, tables)
    b = matrices("weight", weight, count_groups(splits, a.rows, tables.device), tables)
    _check_dtypes(name, a, "weight", b)
    n, k = (b.rows, b.cols) if layout is Layout.FPROP else (b.cols, b.rows)
    if a.cols != k:
        raise ValueError(f"{name} has {a.cols} columns, but a weight of shape {(b.rows, b.cols)} needs {k}")
    if out is None:
        out = rows.new_empty((a.rows, n))
    _launch(cut_m(layout, a, b, n, bias, splits, out, tables))
    return out


def _check_dtypes(a_name: str, a: Matrices, b_name: str, b: Matrices) -> None:
    first, second = a.lowest.dtype, b.lowest.dtype
    if first is not second or first not in TYPES:
        raise ValueError(f"{a_name} and {b_name} must be both fp32, bf16 or fp16, not {first} and {second}")


def _launch(problem: Problem) -> None:
    if problem.a.lowest.dtype is torch.float32:
        gemm_fp32.launch(problem)
    elif gpu := gemm_pipeline.hopper_for(problem):
        gemm_wgmma.launch(problem, gpu)
    else:
        gemm_mma.launch(problem)
