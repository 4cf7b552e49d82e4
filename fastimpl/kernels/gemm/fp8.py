"""The three GEMMs of a linear layer on FP8 operands, dense or grouped.

Every operand is K-major, so a columnwise form is stored transposed. In a grouped columnwise form, each group
begins at its `groups.padded_start`, and zeros follow it up to the next multiple of 128.
"""

import enum
import functools
import struct
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from fastimpl.kernels import tuning
from fastimpl.kernels.fp8_operand import Operand
from fastimpl.kernels.gemm import destinations, pipeline, plan
from fastimpl.kernels.gemm.plan import Again, Launched, Plan, kernel
from fastimpl.kernels.gemm.problem import (
    Layout,
    Matrices,
    Outer,
    Problem,
    Store,
    alike_pointers,
    check_count,
    count_groups,
    cut_m,
    describe,
    matrices,
    matrix,
)
from fastimpl.kernels.groups import PerGroup, Splits, Tables, pack_per_group
from fastimpl.runtime import Kernel
from fastimpl.runtime.targets import ARCHS

__all__ = ["Operand", "dgrad", "fprop", "variants", "wgrad"]

# The `Scaling` of scales.cuh for each shape of block.
_SCALINGS = {None: 0, (1, 128): 1, (128, 128): 1, (1, 32): 2}
_WIDEN_SHARED_BYTES = 72 * 1024
_pack_strides = struct.Struct("qqi4x").pack
_pack_quantization = struct.Struct("i??2x").pack
# A dense call's `Quantization`: two `Scales` that have no table, each an address and all that follows it.
_SCALE_ADDRESSES = struct.Struct("8xQ32s 8xQ40s")


class _Recipe(enum.IntEnum):
    """The `Recipe` of fp8_wgmma.cu."""

    SPLIT_PER_TENSOR = 0
    FAST_PER_TENSOR = 1
    TILES_OF_B = 2
    LINES_OF_B = 3


_FEW_ROWS = (pipeline.SHORT, pipeline.SMALL)
_PER_TENSOR = (pipeline.WIDE, pipeline.WIDE_BUFFERED, pipeline.SQUARE, *_FEW_ROWS)
# Block scales take room from the epilogue's buffers, so one stage fewer leaves each warp at least two.
_BLOCKS = (pipeline.SQUARE._replace(stages=5), pipeline.SHORT, pipeline.SMALL._replace(stages=12))
_RECIPES = {
    _Recipe.SPLIT_PER_TENSOR: ("FP8", _PER_TENSOR),
    _Recipe.FAST_PER_TENSOR: ("FP8 fast", _PER_TENSOR),
    _Recipe.TILES_OF_B: ("FP8 128x128", (pipeline.WIDE_BUFFERED, pipeline.WIDE, *_BLOCKS)),
    _Recipe.LINES_OF_B: ("FP8 1x128", _BLOCKS[:1]),
}
_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_WGMMA = {
    (recipe, dtype): pipeline.Family(
        "fp8_wgmma", label, {"RECIPE": int(recipe), "A_E5M2": dtype is _E5M2}, torch.bfloat16, tiles
    )
    for recipe, (label, tiles) in _RECIPES.items()
    for dtype in ((_E4M3,) if recipe is _Recipe.FAST_PER_TENSOR else (_E4M3, _E5M2))
}
_WIDEN = {
    dtype: kernel("fp8_widen", {"A_E5M2": dtype is _E5M2, "SHARED_BYTES": _WIDEN_SHARED_BYTES})
    for dtype in (_E4M3, _E5M2)
}


def fprop(
    x: Operand,
    weight: Operand,
    bias: PerGroup | None = None,
    splits: Splits | None = None,
    *,
    out: Tensor,
    fast_accumulation: bool = False,
) -> Tensor:
    """out[rows of g] = x[rows of g] @ weight[g].T + bias[g], from the rowwise forms.

    `fast_accumulation` lets Hopper's tensor cores sum all of K, with their 13 fraction bits.
    """
    if fast_accumulation and (x.block is not None or _single("x", x.data).dtype is not _E4M3):
        raise ValueError("fast accumulation needs E4M3 operands with per-tensor scales")
    return _times_weight("x", x, weight, bias, splits, out, fast_accumulation)


def dgrad(dy: Operand, weight: Operand, splits: Splits | None = None, *, out: Tensor) -> Tensor:
    """out[rows of g] = dy[rows of g] @ weight[g], from the rowwise dy and the columnwise weight."""
    return _times_weight("dy", dy, weight, None, splits, out)


def wgrad(
    dy: Operand, x: Operand, out: destinations.Outputs, mode: destinations.Modes, splits: Splits | None = None
) -> None:
    """out[g] (+)= dy[rows of g].T @ x[rows of g], from the columnwise forms. See `gemm.wgrad`."""
    form = None
    if splits is None and isinstance(mode, Store):
        form = _form(("FP8 wgrad", mode), dy, x, out, None)
        if form and (again := tuning.plans.get(form)):
            again(dy, x, out)
            return
    dy_data = _single("dy", dy.data)
    tables = Tables(dy_data.device)
    a, b = matrix("dy", dy_data, tables), matrix("x", _single("x", x.data), tables)
    scaling = _check_pair("dy", dy, a, "x", x, b)
    rows = a.cols if splits is None else splits.rows
    count = count_groups(splits, rows, tables.device)
    if splits is not None and a.cols != splits.padded_rows:
        raise ValueError(
            f"dy has {a.cols} columns, but these m_splits need {splits.padded_rows} with padding"
        )
    quantization = (
        _scales("dy", dy, a.rows, a.cols, count, False, tables)
        + _scales("x", x, b.rows, b.cols, count, False, tables)
        + _pack_quantization(scaling, True, splits is not None)
    )
    multiply = functools.partial(_launch, recipe=_recipe(x), quantization=quantization)
    again = destinations.launch(Outer(a, b, a.rows, b.rows, rows), out, mode, splits, tables, multiply)
    if form and again:
        tuning.remember(form, _with_scales(again, quantization))


def variants() -> list[tuple[Kernel, tuple[str, ...]]]:
    """Every kernel of this module, with the architectures that it serves."""
    hopper: tuple[str, ...] = (pipeline.ARCH,)
    return [(each, ARCHS) for each in _WIDEN.values()] + [
        (each, hopper) for family in _WGMMA.values() for each in family.kernels()
    ]


def _times_weight(
    name: str,
    rows: Operand,
    weight: Operand,
    bias: PerGroup | None,
    splits: Splits | None,
    out: Tensor,
    fast_accumulation: bool = False,
) -> Tensor:
    form = _form(("FP8", fast_accumulation), rows, weight, out, bias) if splits is None else None
    if form and (again := tuning.plans.get(form)):
        again(rows, weight, out, bias)
        return out
    data = _single(name, rows.data)
    tables = Tables(data.device)
    a = matrix(name, data, tables)
    count = count_groups(splits, a.rows, tables.device)
    b = matrices("weight", weight.data, count, tables)
    scaling = _check_pair(name, rows, a, "weight", weight, b)
    scaled_rows = splits.padded_rows if splits and count > 1 and rows.block == (128, 128) else a.rows
    quantization = (
        _scales(name, rows, scaled_rows, a.cols, count, False, tables)
        + _scales("weight", weight, b.rows, b.cols, count, True, tables)
        + _pack_quantization(scaling, False, False)
    )
    launched = _launch(
        cut_m(Layout.FPROP, a, b, b.rows, bias, splits, out, tables),
        _recipe(weight, fast_accumulation),
        quantization,
    )
    if form:
        tuning.remember(form, _with_scales(launched.again, quantization))
    return out


def _form(operation: Hashable, a: Operand, b: Operand, out: Any, bias: Any) -> Hashable | None:
    """`plan.form`, with that of the scales. None if anything comes as a list, which is not remembered."""
    (a_data, a_scales, a_block), (b_data, b_scales, b_block) = a, b
    try:
        scales = (
            (a_block, a_scales.shape, a_scales.stride(), a_scales.dtype, a_scales.device),
            (b_block, b_scales.shape, b_scales.stride(), b_scales.dtype, b_scales.device),
        )
        return scales, plan.form(operation, a_data, b_data, out, bias)
    except AttributeError:
        return None


def _with_scales(again: Again, quantization: bytes) -> Again:
    """Makes `again` take operands, and fill in the addresses of their scales."""
    _, a_rest, _, b_rest = _SCALE_ADDRESSES.unpack(quantization)

    def repeat(a: Operand[Tensor], b: Operand[Tensor], *others: Tensor | None) -> None:
        scales = a.scale_inv, b.scale_inv
        packed = _SCALE_ADDRESSES.pack(scales[0].data_ptr(), a_rest, scales[1].data_ptr(), b_rest)
        again(a.data, b.data, *others, extra=((packed,), scales))

    return repeat


def _recipe(b: Operand, fast_accumulation: bool = False) -> _Recipe | None:
    """None for MXFP8, which Hopper's tensor cores cannot scale."""
    if b.block is None:
        return _Recipe.FAST_PER_TENSOR if fast_accumulation else _Recipe.SPLIT_PER_TENSOR
    return {(128, 128): _Recipe.TILES_OF_B, (1, 128): _Recipe.LINES_OF_B}.get(b.block)


def _launch(problem: Problem, recipe: _Recipe | None, quantization: bytes) -> Launched:
    dtype, gpu = problem.a.lowest.dtype, pipeline.hopper_for(problem)
    if gpu is None or recipe is None:
        chosen = Plan(_WIDEN[dtype], problem.tiles(128), 256, _WIDEN_SHARED_BYTES, more=(quantization,))
    else:
        maps = pipeline.matrix_map(problem.a), pipeline.matrix_map(problem.b)
        chosen = _WGMMA[recipe, dtype].plan(problem, gpu, *maps, quantization)
    return chosen.launch(problem)


def _single(name: str, tensors: PerGroup) -> Tensor:
    if not isinstance(tensors, Tensor):
        raise ValueError(f"{name} must hold all groups in one tensor")
    return tensors


def _check_pair(a_name: str, first: Operand, a: Matrices, b_name: str, second: Operand, b: Matrices) -> int:
    """Returns the scaling that the two have in common."""
    if a.lowest.dtype not in _WIDEN or b.lowest.dtype is not torch.float8_e4m3fn:
        raise ValueError(
            f"{a_name} must be E4M3 or E5M2, and {b_name} E4M3, not {a.lowest.dtype} and {b.lowest.dtype}"
        )
    if a.cols != b.cols:
        raise ValueError(f"{a_name} has {a.cols} columns, but {b_name} has {b.cols}")
    for name, operand in (a_name, a), (b_name, b):
        if operand.rows and operand.cols and not operand.aligned:
            raise ValueError(
                f"every row of {name} must begin on a multiple of 16 bytes: {describe(operand.lowest)}"
            )
    scaling = _SCALINGS.get(first.block)
    if scaling is None or scaling != _SCALINGS.get(second.block):
        raise ValueError(
            f"cannot multiply {a_name} in blocks of {first.block} by {b_name} in blocks of {second.block}"
        )
    return scaling


def _scales(name: str, operand: Operand, rows: int, k: int, count: int, own: bool, tables: Tables) -> bytes:
    """A `Scales` struct. With `own`, each group has its own matrix of block scales."""
    name, block, scales = f"{name}'s scale_inv", operand.block, operand.scale_inv
    dtype = torch.uint8 if block == (1, 32) else torch.float32
    if block is None or own:
        first, pointers = _of_each_group(name, scales, count, block is None, tables)
    else:
        first = _single(name, scales)
        pointers = pack_per_group(0, first.data_ptr(), 0)
        tables.buffers.append(first)
    if block is None:
        need, fits = [1], first.numel() == 1
    else:
        need = [-(-rows // block[0]), -(-k // block[1])]
        fits = first.dim() == 2 and all(have >= least for have, least in zip(first.shape, need, strict=True))
    if not fits or first.dtype is not dtype or first.device != tables.device:
        raise ValueError(f"{name} must be {dtype} of shape {need} on {tables.device}, not {describe(first)}")
    return pointers + (
        _pack_strides(0, 0, 0) if block is None else _pack_strides(*first.stride(), 7 * (block[0] > 1))
    )


def _of_each_group(
    name: str, scales: PerGroup, count: int, scalar: bool, tables: Tables
) -> tuple[Tensor, bytes]:
    """Group 0's scales, and a `PerGroup` struct of every group's."""
    if not isinstance(scales, Tensor):
        check_count(name, len(scales), count)
        tables.buffers += scales
        return scales[0], tables.values(alike_pointers(name, scales))
    if scales.numel() > 1 if scalar else scales.dim() == 3:
        check_count(name, len(scales), count)
        return scales[0], tables.pointers(scales)
    check_count(name, 1, count)
    tables.buffers.append(scales)
    return scales, pack_per_group(0, scales.data_ptr(), 0)
