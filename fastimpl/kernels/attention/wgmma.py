"""Launches the Hopper kernels: wgmma_forward.cu, wgmma_dq.cu and wgmma_dkv.cu."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import tuning
from fastimpl.kernels.attention.problem import Problem, address, heads_struct, kernel
from fastimpl.kernels.pack import Variants
from fastimpl.runtime import Kernel, target
from fastimpl.tensor_map import TensorMap

ARCH = "sm_90a"
SECTIONS = {f"sections of {size} MB": size << 20 for size in (4, 8, 16, 32, 64)}
"""The variants: how much the heads that are worked on together may stream, in the hope that L2 keeps it."""

_ESTIMATED_SECTION = "sections of 16 MB"
_DTYPES = (torch.bfloat16, torch.float16)
_SHARED_BYTES = 227 * 1024
_WARP_ROWS = 16
_ORDER = struct.Struct("Q4i")
_NULL = bytes(8)


class Tiling(NamedTuple):
    tile_rows: int  # that a block keeps
    step_rows: int  # of the other side, in one stage
    stages: int
    in_registers: bool = False  # the tile's operands; else wgmma reads them from shared memory


class Form(NamedTuple):
    """What one set of kernels takes. TMA fills a narrower head up with zeros."""

    width: int
    v_width: int
    extras: bool  # the cap and dropout

    def __str__(self) -> str:
        return f"widths {self.width} and {self.v_width}{' with the cap and dropout' if self.extras else ''}"


# The first form that takes a problem serves it. The tilings are forward's, dQ's, and that of dK and dV.
TILINGS = {
    Form(64, 64, False): (Tiling(128, 128, 4, True), Tiling(128, 128, 4, True), Tiling(128, 96, 4, True)),
    Form(64, 64, True): (Tiling(128, 128, 4), Tiling(128, 64, 4, True), Tiling(128, 64, 4, True)),
    Form(128, 128, False): (Tiling(128, 128, 2), Tiling(128, 128, 2), Tiling(128, 64, 4)),
    Form(128, 128, True): (Tiling(128, 128, 2), Tiling(128, 64, 4), Tiling(128, 48, 4)),
    Form(192, 128, False): (Tiling(128, 128, 2), Tiling(128, 64, 3), Tiling(128, 32, 4)),
    Form(256, 256, True): (Tiling(128, 64, 2), Tiling(128, 32, 2), Tiling(128, 32, 2)),
}
_STAGES = ("forward", "dq", "dkv")


def variants() -> Variants:
    return [
        (each, (ARCH,))
        for form, tilings in TILINGS.items()
        for stage, tiling in zip(_STAGES, tilings, strict=True)
        for dtype in _DTYPES
        for each in _kernels(stage, form, tiling, dtype)
    ]


@functools.cache
def _kernels(stage: str, form: Form, tiling: Tiling, dtype: torch.dtype) -> list[Kernel]:
    defines = {
        "FP16": dtype is torch.float16,
        "WIDTH": form.width,
        "V_WIDTH": form.v_width,
        "EXTRAS": form.extras,
        "TILE_ROWS": tiling.tile_rows,
        "STEP_ROWS": tiling.step_rows,
        "STAGES": tiling.stages,
        "RESIDENT_IN_REGISTERS": tiling.in_registers,
        "SHARED_BYTES": _SHARED_BYTES,
    }
    parts: list[dict[str, int]] = [{}]
    if stage == "dkv":
        parts = [{"GRADIENTS": gradients} for gradients in ((1, 2) if form.v_width == 256 else (3,))]
    return [kernel(f"wgmma_{stage}", f"attention_{stage}_wgmma", defines | part) for part in parts]


def takes(problem: Problem) -> bool:
    """A row's largest product is taken for its largest score, so the scale must be positive."""
    q = problem.q
    unsupported = problem.bias, problem.mask, problem.slopes, problem.row_maxima
    return (
        q.dtype in _DTYPES
        and target(q.device).arch == ARCH
        and all(tensor is None for tensor in unsupported)
        and 2.0**-100 < problem.scale < 2.0**100
        and q.numel() > 0
        and problem.k.numel() > 0
    )


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    _launch("forward", problem, [problem.q], [out], [lse])


def backward(
    problem: Problem, dout: Tensor, lse: Tensor, delta: Tensor, dq: Tensor, dk: Tensor, dv: Tensor
) -> None:
    _launch("dq", problem, [problem.q, dout], [dq], [heads_struct(dout), lse, delta])
    _launch("dkv", problem, [problem.q, dout], [dk, dv], [heads_struct(dout), lse, delta])


def _launch(
    stage: str, problem: Problem, of_queries: list[Tensor], results: list[Tensor], more: list[object]
) -> None:
    q, keeps_keys = problem.q, stage == "dkv"
    form = _form(q.shape[3], problem.v.shape[3], not problem.plain)
    tiling = TILINGS[form][_STAGES.index(stage)]
    query_rows = tiling.step_rows if keeps_keys else tiling.tile_rows
    key_rows = tiling.tile_rows if keeps_keys else tiling.step_rows
    args: list[object] = [_map(tensor, query_rows) for tensor in of_queries]
    args += _map(problem.k, key_rows), _map(problem.v, key_rows)
    for result in results:
        if result.dtype is torch.float32:  # which needs no map
            args += args[0], heads_struct(result)
        else:
            args += _map(result, _WARP_ROWS), _NULL + heads_struct(result)[len(_NULL) :]

    batch, _, heads, _ = results[0].shape
    tiles = problem.tiles(tiling.tile_rows, keeps_keys) * heads
    blocks, columns = min(tiles, target(q.device).sms), batch * heads
    section = min(_heads_per_section(stage, problem, form), columns)
    for each in _kernels(stage, form, tiling, q.dtype):
        drawn = q.new_zeros(1, dtype=torch.int32) if tiles > blocks else None
        order = _ORDER.pack(address(drawn), heads, columns, tiles // columns, section)
        buffers = [tensor for tensor in (*problem.buffers, *results, drawn) if tensor is not None]
        all_args = (*args, *more, problem.struct, order)
        each(blocks, 128 + 2 * tiling.tile_rows, all_args, _SHARED_BYTES, buffers)


@functools.cache
def _form(width: int, v_width: int, extras: bool) -> Form:
    return next(
        form for form in TILINGS if form.width >= width and form.v_width >= v_width and form.extras >= extras
    )


def _heads_per_section(stage: str, problem: Problem, form: Form) -> int:
    q, v = problem.q, problem.v
    group = q.shape[2] // v.shape[2]
    tokens = (q if stage == "dkv" else v).shape[1] * len(q) // max(problem.sequences, 1)
    shape = (
        f"attention {'forward' if stage == 'forward' else 'backward'}, width {form.width}, "
        f"tokens {tuning.size_class(v.shape[1])}, {'causal' if problem.window[1] == 0 else 'full'}"
    )
    room = SECTIONS[tuning.choose(q.device, shape, SECTIONS, _ESTIMATED_SECTION)]
    fitting = room // (max(tokens, 1) * (q.shape[3] + v.shape[3]) * q.itemsize)
    return max(fitting // group, 1) if stage == "dkv" else max(fitting, 1) * group


def _map(tensor: Tensor, rows: int) -> TensorMap:
    """Coordinates (column, place in a window, low, high), where the last two move it: see `SharedTile`.

    The map must start within the tensor, even where its first window starts before it. With a start that is
    not mapped memory, a load can fault although every row that is in bounds is there.
    """
    _, tokens, _, width = tensor.shape
    pitch = tensor.stride(1) * tensor.itemsize if tokens > 1 else 0
    return TensorMap(tensor, (width, rows, 2**30, 2**30), (pitch, 16, 2**34), (64, rows, 1, 1), 128)
