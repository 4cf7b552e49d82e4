"""The three GEMMs of a linear layer in fp32, bf16 and fp16, dense or grouped, with no transposing copies.

A matrix may have any size, offset and row stride, but its rows must be contiguous. Results come from the fp32
accumulator with one rounding to the destination's dtype, which may be any of the three.

`checked=True` saves most of the host's time for each expert. It promises that the tensors of every list are
contiguous, and have the right shape and device, and that weights, like biases, have one dtype.
"""

import torch
from torch import Tensor

from fastimpl.kernels import tuning
from fastimpl.kernels.gemm import destinations, fp32, mma, pipeline, plan, split_k, wgmma
from fastimpl.kernels.gemm.problem import (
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
)
from fastimpl.kernels.groups import PerGroup, Splits, Tables
from fastimpl.runtime import Kernel
from fastimpl.runtime.targets import ARCHS


def fprop(
    x: Tensor,
    weight: PerGroup,
    bias: PerGroup | None = None,
    splits: Splits | None = None,
    *,
    out: Tensor | None = None,
    checked: bool = False,
) -> Tensor:
    """out[rows of g] = x[rows of g] @ weight[g].T + bias[g]"""
    return _times_weight(Layout.FPROP, "x", x, weight, bias, splits, out, checked)


def dgrad(
    dy: Tensor,
    weight: PerGroup,
    splits: Splits | None = None,
    *,
    out: Tensor | None = None,
    checked: bool = False,
) -> Tensor:
    """out[rows of g] = dy[rows of g] @ weight[g]"""
    return _times_weight(Layout.DGRAD, "dy", dy, weight, None, splits, out, checked)


def wgrad(
    dy: Tensor,
    x: Tensor,
    out: destinations.Outputs,
    mode: destinations.Modes,
    splits: Splits | None = None,
    *,
    checked: bool = False,
) -> None:
    """out[g] (+)= dy[rows of g].T @ x[rows of g], by each group's `mode`. None in `out` is SKIP."""
    form = None
    if splits is None and isinstance(out, Tensor) and isinstance(mode, Store):
        form = plan.form(("wgrad", mode), dy, x, out, None)
        if again := tuning.plans.get(form):
            again(dy, x, out)
            return
    tables = Tables(dy.device)
    a, b = matrix("dy", dy, tables), matrix("x", x, tables)
    _check_dtypes("dy", a, "x", b)
    if a.rows != b.rows:
        raise ValueError(f"dy has {a.rows} rows, but x has {b.rows}")
    count_groups(splits, a.rows, tables.device)
    outer = Outer(a, b, a.cols, b.cols, a.rows)
    again = destinations.launch(outer, out, mode, splits, tables, _launch, checked)
    if form and again:
        tuning.remember(form, again)


def variants() -> list[tuple[Kernel, tuple[str, ...]]]:
    """Every kernel that this module can launch, with the architectures that it serves."""
    portable = [*mma.KERNELS.values(), *fp32.KERNELS.values(), split_k.SUM_SLICES]
    hopper = [(kernel, (pipeline.ARCH,)) for family in wgmma.FAMILIES.values() for kernel in family.kernels()]
    return [*((kernel, ARCHS) for kernel in portable), *hopper]


def _times_weight(
    layout: Layout,
    name: str,
    rows: Tensor,
    weight: PerGroup,
    bias: PerGroup | None,
    splits: Splits | None,
    out: Tensor | None,
    checked: bool,
) -> Tensor:
    form = None
    if splits is None and isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor)):
        if out is None and rows.dim() == weight.dim() == 2:
            out = rows.new_empty((rows.shape[0], weight.shape[0 if layout is Layout.FPROP else 1]))
        if out is not None:
            form = plan.form(name, rows, weight, out, bias)
            if again := tuning.plans.get(form):
                again(rows, weight, out, bias)
                return out
    tables = Tables(rows.device)
    a = matrix(name, rows, tables)
    b = matrices("weight", weight, count_groups(splits, a.rows, tables.device), tables, checked)
    _check_dtypes(name, a, "weight", b)
    n, k = (b.rows, b.cols) if layout is Layout.FPROP else (b.cols, b.rows)
    if a.cols != k:
        raise ValueError(f"{name} has {a.cols} columns, but a weight of shape {(b.rows, b.cols)} needs {k}")
    if out is None:
        out = rows.new_empty((a.rows, n))
    launched = _launch(cut_m(layout, a, b, n, bias, splits, out, tables, checked))
    if form:
        tuning.remember(form, launched.again)
    return out


def _check_dtypes(a_name: str, a: Matrices, b_name: str, b: Matrices) -> None:
    first, second = a.lowest.dtype, b.lowest.dtype
    if first is not second or first not in TYPES:
        raise ValueError(f"{a_name} and {b_name} must be both fp32, bf16 or fp16, not {first} and {second}")


def _launch(problem: Problem) -> plan.Launched:
    if problem.a.lowest.dtype is torch.float32:
        return fp32.plan(problem).launch(problem)
    gpu = pipeline.hopper_for(problem)
    return (wgmma.plan(problem, gpu) if gpu else mma.plan(problem)).launch(problem)
