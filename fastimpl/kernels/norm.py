"""LayerNorm and RMSNorm over the rows of a matrix: launches norm_forward.cu and norm_backward.cu."""

import functools
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl import runtime
from fastimpl.kernels import pack, tuning
from fastimpl.kernels.bias_grad import sum_partials
from fastimpl.kernels.fp8_sink import NO_SINK, Fp8Sink, Sink
from fastimpl.kernels.pack import PACK_BYTES, ceil_div, round_up
from fastimpl.kernels.quantize import Quantized, Quantizer

_MOST_BLOCKS = 2**31 - 1
_STATIC_SHARED = 512
_RESERVED_SHARED = 1024  # what the driver takes of an SM's shared memory for each block

_FORWARD_STEPS, _FORWARD_BLOCK, _FORWARD_THREADS_PER_SM = 8, 256, 1024
_BACKWARD_STEPS, _BACKWARD_BLOCK = 4, 512
_STAGED, _WIDE, _UNALIGNED = "kStaged", "kWide", "kUnaligned"
# Blocks that each take one round of rows read gamma again, from L2, but leave no SM idle at the end.
_PERSISTENT, _ONE_ROUND, _ONE_ROUND_UNSTAGED = _FORWARD_VARIANTS = (
    "persistent",
    "one round",
    "one round, gamma unstaged",
)
_WHOLE_ROW, _MEASURE_CHUNKS, _APPLY_CHUNKS = range(3)
_pack_shape = struct.Struct("q4i").pack

# The sums for gamma and beta must not depend on the GPU, so this is not read from it. It is an H100's SMs.
_STRIPS_PER_WAVE = 132
_ROWS_FOR_A_WAVE = 1024
_PARTIALS_SHARE = 0.04  # of the bytes that backward must move anyway: the most that further waves may cost

_BOOLS = {False: "false", True: "true"}
_FORWARD = {
    (rms, form): pack.kernel_per_dtype("norm_forward.cu", f"norm_forward<{{}}, {_BOOLS[rms]}, {form}>")
    for rms in _BOOLS
    for form in (_STAGED, _WIDE, _UNALIGNED)
}
_BACKWARD = {
    (rms, aligned): pack.kernel_per_dtype(
        "norm_backward.cu", f"norm_backward<{{}}, {_BOOLS[rms]}, {_BOOLS[aligned]}>"
    )
    for rms in _BOOLS
    for aligned in _BOOLS
}


def variants() -> pack.Variants:
    return pack.portable(
        kernel for form in (*_FORWARD.values(), *_BACKWARD.values()) for kernel in form.values()
    )


def forward(
    x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the statistics that `backward` needs. Without `beta` it is RMSNorm."""
    y, stats = _forward(x, gamma, beta, eps, zero_centered, NO_SINK)
    assert y is not None
    return y, stats


def forward_quantized(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
    zero_centered: bool,
    quantizer: Quantizer,
    keep: bool = False,
) -> tuple[Tensor | None, Tensor, Quantized]:
    """`forward` and `quantize`. The high-precision result may be None unless it is kept."""
    rows, width = x.shape
    sink = Fp8Sink(quantizer, x, (rows, width), width, keep)
    y, stats = _forward(x, gamma, beta, eps, zero_centered, sink)
    return y, stats, sink.finish(y)


def _forward(
    x: Tensor, gamma: Tensor, beta: Tensor | None, eps: float, zero_centered: bool, sink: Sink
) -> tuple[Tensor | None, Tensor]:
    rows, width = x.shape
    y = x.new_empty((rows, width)) if sink.needs_output else None
    rms = beta is None
    stats = x.new_empty((rows, 1 if rms else 3), dtype=torch.float32)  # `Stats` in norm.cuh
    if rows and width:
        packs = ceil_div(width * x.element_size(), PACK_BYTES)
        aligned, device = _aligned(x, gamma, beta), x.device
        target = runtime.target(device)
        key = ("norm forward", device, target, rms, rows, packs, aligned)
        if (plan := tuning.plans.get(key)) is None:
            variant = tuning.choose(device, _shape_class(rms, rows, packs), _FORWARD_VARIANTS, _PERSISTENT)
            plan = _plan_forward(rows, packs, 1 if rms else 2, aligned, target, variant)
            tuning.remember(key, plan)
        args = (
            x,
            x.stride(0),
            gamma,
            beta,
            y,
            stats,
            rows,
            width,
            eps,
            zero_centered,
            plan.capacity,
            sink.target,
        )
        _FORWARD[rms, plan.form][x.dtype](plan.grid, plan.block, args, plan.shared, sink.buffers)
    return y, stats


def backward(
    dy: Tensor,
    x: Tensor,
    stats: Tensor,
    gamma: Tensor,
    rms: bool,
    zero_centered: bool,
    dy2: Tensor | None = None,
    need_dx: bool = True,
    params_dtype: torch.dtype | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx, and given a dtype for them dgamma and dbeta, for the gradient `dy + dy2`."""
    rows, width = x.shape
    dx = x.new_empty((rows, width)) if need_dx else None
    dgamma = dbeta = partials = None
    if params_dtype is not None:
        dgamma = x.new_empty(width, dtype=params_dtype)
        dbeta = None if rms else x.new_empty(width, dtype=params_dtype)
    if width == 0:
        return dx, dgamma, dbeta

    inputs, sums = 2 if dy2 is None else 3, 1 if rms else 2
    plan = _plan_backward(rows, width, x.element_size(), inputs, sums, runtime.target(x.device).max_shared)
    if dgamma is not None:
        partials = x.new_empty((plan.strips, sums * width), dtype=torch.float32)
    reads = (x, x.stride(0), dy, dy.stride(0), dy2, 0 if dy2 is None else dy2.stride(0), stats, gamma)
    kernel = _BACKWARD[rms, _aligned(x, gamma, dy, dy2)][x.dtype]

    def launch(phase: int, partials: Tensor | None, chunk_sums: Tensor | None) -> None:
        args = (*reads, dx, partials, chunk_sums, plan.shape, phase, zero_centered)
        kernel(plan.strips * plan.chunks, plan.block, args, plan.shared)

    if plan.chunks == 1 or dx is None:
        launch(_WHOLE_ROW, partials, None)
    else:
        chunk_sums = x.new_empty((rows, plan.chunks, sums), dtype=torch.float32)
        launch(_MEASURE_CHUNKS, None, chunk_sums)
        launch(_APPLY_CHUNKS, partials, chunk_sums)
    if partials is not None and dgamma is not None:
        sum_partials(partials, dgamma, dbeta)
    return dx, dgamma, dbeta


def _aligned(x: Tensor, *others: Tensor | None) -> bool:
    """Whether every row of these tensors, which have x's width and dtype, is whole and aligned packs."""
    addresses, lengths = x.data_ptr(), x.shape[1] | x.stride(0)
    for tensor in others:
        if tensor is not None:
            addresses |= tensor.data_ptr()
            lengths |= tensor.stride(0) if tensor.ndim == 2 else 0
    return (addresses | lengths * x.element_size()) % PACK_BYTES == 0


def _team_size(packs: int, steps: int) -> int:
    """Enough threads for `steps` packs each, and 8 if the row allows, so that an access covers 128 bytes."""
    threads = max(ceil_div(packs, steps), min(packs, 8))
    return round_up(threads, 32) if threads > 32 else 1 << (threads - 1).bit_length()


def _teams(team: int, block: int, rows: int) -> int:
    """As many as fill the block or as there are rows, in whole warps."""
    return round_up(max(min(block // team, rows), 1), ceil_div(32, team))


def _shape_class(rms: bool, rows: int, packs: int) -> str:
    sizes = f"rows {tuning.size_class(rows)}, bytes {tuning.size_class(packs * PACK_BYTES)}"
    return f"{'RMSNorm' if rms else 'LayerNorm'} forward, {sizes}"


class _ForwardPlan(NamedTuple):
    form: str
    grid: int
    block: tuple[int, int]
    capacity: int
    shared: int


def _plan_forward(
    rows: int, packs: int, parameters: int, aligned: bool, target: runtime.Target, variant: str = _PERSISTENT
) -> _ForwardPlan:
    """Only the team's size bears on the result, and that follows from the width alone."""
    team = min(_team_size(packs, _FORWARD_STEPS), _FORWARD_THREADS_PER_SM)
    teams, steps = _teams(team, _FORWARD_BLOCK, rows), ceil_div(packs, team)
    step_bytes = team * teams * PACK_BYTES

    def blocks_per_sm(shared: int) -> int:
        return (target.max_shared + _RESERVED_SHARED) // (shared + _STATIC_SHARED + _RESERVED_SHARED)

    shared = steps * step_bytes + parameters * packs * PACK_BYTES
    form = _STAGED
    if not aligned or blocks_per_sm(shared) == 0 or variant == _ONE_ROUND_UNSTAGED:
        form = _WIDE if aligned else _UNALIGNED
        steps = min(steps, (target.max_shared - _STATIC_SHARED) // step_bytes)
        shared = steps * step_bytes
    resident = target.sms * min(blocks_per_sm(shared), _FORWARD_THREADS_PER_SM // (team * teams))
    grid = min(ceil_div(rows, teams), resident if variant == _PERSISTENT else _MOST_BLOCKS)
    return _ForwardPlan(form, grid, (team, teams), steps, shared)


class _BackwardPlan(NamedTuple):
    strips: int
    chunks: int
    block: tuple[int, int]
    shape: bytes
    shared: int


@functools.lru_cache(maxsize=1024)
def _plan_backward(
    rows: int, width: int, itemsize: int, inputs: int, sums: int, max_shared: int
) -> _BackwardPlan:
    packs, room = ceil_div(width * itemsize, PACK_BYTES), max_shared - _STATIC_SHARED
    # One stage and gamma must fit, which takes a smaller block on a GPU with 99 KB.
    threads = min(_BACKWARD_BLOCK, room // ((inputs + 1) * _BACKWARD_STEPS * PACK_BYTES) // 32 * 32)
    chunk_packs = ceil_div(packs, ceil_div(packs, threads * _BACKWARD_STEPS))
    team = _team_size(chunk_packs, _BACKWARD_STEPS)
    steps = ceil_div(chunk_packs, team)
    chunks = ceil_div(packs, team * steps)

    # Each strip reads gamma, and writes fp32 sums that are read again. The first wave is worth that, since
    # an idle SM moves nothing. Further waves even out the load on other GPUs, once they cost little.
    cheap_strips = int(rows * _PARTIALS_SHARE * 3 * itemsize / (8 * sums + itemsize))
    wave = max(_STRIPS_PER_WAVE // chunks, 1)
    waves = min(max(cheap_strips // wave, 1), 4)
    strips = min(max(rows * _STRIPS_PER_WAVE // _ROWS_FOR_A_WAVE, 1), waves * wave)

    teams = _teams(team, threads, ceil_div(rows, strips))
    stage, gamma = inputs * steps * team * teams * PACK_BYTES, steps * team * PACK_BYTES
    stages = 2 if 2 * stage + gamma <= room else 1
    shape = _pack_shape(rows, width, chunks, steps, stages)
    return _BackwardPlan(strips, chunks, (team, teams), shape, stages * stage + gamma)
