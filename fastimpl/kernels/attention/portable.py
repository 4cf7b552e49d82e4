"""Plans launches of the portable kernels, which take every problem on every GPU."""

import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels.attention.problem import Problem, heads_struct, kernel, per_score_struct
from fastimpl.kernels.pack import DTYPE_CODES, ceil_div, round_up
from fastimpl.runtime import Kernel, target

GENERAL = 0  # in place of a head width: the kernel that takes any, and every option

_SLAB = 128  # as in portable_tiles.cuh
_STATISTICS = struct.Struct("QQ")


class Tiling(NamedTuple):
    warps: int  # A general kernel is launched with fewer if they would be idle, or would not fit.
    slices: int  # of 16 rows, that each warp owns
    step: int  # streamed rows in one stage


_PLAIN_TILINGS = {
    ("forward", 64): Tiling(4, 2, 64),
    ("forward", 128): Tiling(4, 2, 32),
    ("dq", 64): Tiling(4, 2, 32),
    ("dq", 128): Tiling(4, 1, 64),
    ("dkv", 64): Tiling(4, 1, 64),
    ("dkv", 128): Tiling(4, 1, 32),
}


class Variant(NamedTuple):
    kernel: Kernel
    tiling: Tiling


def variant(stage: str, dtype: torch.dtype, width: int, tiling: Tiling) -> Variant:
    defines = {"DTYPE": DTYPE_CODES[dtype], "WIDTH": width}
    defines |= {"WARPS": tiling.warps, "SLICES": tiling.slices, "STEP": tiling.step}
    return Variant(kernel(f"portable_{stage}", f"attention_{stage}", defines), tiling)


VARIANTS = {
    (stage, dtype, GENERAL): variant(stage, dtype, GENERAL, Tiling(4, 1, 64 // dtype.itemsize))
    for stage in ("forward", "dq", "dkv", "dbias")
    for dtype in DTYPE_CODES
} | {
    (stage, dtype, width): variant(stage, dtype, width, tiling)
    for (stage, width), tiling in _PLAIN_TILINGS.items()
    for dtype in (torch.bfloat16, torch.float16)
}
KERNELS = [each.kernel for each in VARIANTS.values()]


class _Plan(NamedTuple):
    kernel: Kernel
    threads: int
    rows: int  # that a block owns
    step: int
    shared_mem: int

    def launch(self, problem: Problem, blocks: int, args: tuple[Any, ...], *buffers: Tensor) -> None:
        self.kernel(blocks, self.threads, (problem.struct, *args), self.shared_mem, problem.buffers + buffers)


def _plan(stage: str, problem: Problem, most_rows: int) -> _Plan:
    dtype, width, v_width = problem.q.dtype, problem.q.shape[3], problem.v.shape[3]
    tuned = VARIANTS.get((stage, dtype, width)) if problem.plain and width == v_width else None
    chosen, (warps, slices, step) = tuned or VARIANTS[stage, dtype, GENERAL]
    scored, valued = (round_up(columns * dtype.itemsize, 128) for columns in (width, v_width))
    owned = 16 * slices * (scored if stage == "forward" else scored + valued)
    streamed = step * (scored + valued + (8 if stage == "dkv" else 0)) * (2 if stage in ("dq", "dkv") else 1)
    if tuned is None:
        fitting = (target(problem.q.device).max_shared - streamed) // owned
        warps = min(warps, fitting, ceil_div(max(most_rows, 1), 16 * slices))
    return _Plan(chosen, 32 * warps, 16 * slices * warps, step, warps * owned + streamed)


def _launch(
    stage: str, problem: Problem, args: tuple[Any, ...], results: list[Tensor], *read: Tensor
) -> None:
    """One block for each tile of rows, head and slab of the results."""
    _, tokens, heads, _ = results[0].shape
    plan = _plan(stage, problem, tokens)
    tiles = problem.tiles(plan.rows, keys=stage == "dkv")
    slabs = ceil_div(max(result.shape[3] for result in results), _SLAB)
    args = (*args, *map(heads_struct, results), results[0].dtype is torch.float32, tiles, slabs)
    plan.launch(problem, tiles * heads * slabs, args, *results, *read)


def _upstream(dout: Tensor, lse: Tensor, delta: Tensor) -> bytes:
    return heads_struct(dout) + _STATISTICS.pack(lse.data_ptr(), delta.data_ptr())


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    _launch("forward", problem, (lse, problem.row_maxima), [out])


def backward(
    problem: Problem, dout: Tensor, lse: Tensor, delta: Tensor, dq: Tensor, dk: Tensor, dv: Tensor
) -> None:
    args = (_upstream(dout, lse, delta),)
    _launch("dq", problem, args, [dq], dout, lse, delta)
    _launch("dkv", problem, args, [dk, dv], dout, lse, delta)


def bias_gradient(problem: Problem, dout: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    assert problem.bias is not None
    batch, heads, rows, columns = problem.bias.shape
    dbias = lse.new_empty(problem.bias.shape)
    plan = _plan("dbias", problem, rows)
    blocks = batch * heads * ceil_div(rows, plan.rows) * ceil_div(columns, plan.step)
    args = (_upstream(dout, lse, delta), per_score_struct(dbias))
    plan.launch(problem, blocks, args, dbias, dout, lse, delta)
    return dbias
