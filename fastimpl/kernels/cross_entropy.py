"""Cross-entropy over one shard of the vocabulary. The caller gathers the ranks' summaries."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import pack
from fastimpl.kernels.pack import PACK_BYTES, ceil_div

MAX_WIDTH = 2**30

_MOST_WARPS, _PACKS_PER_TURN = 4, 4  # as in cross_entropy.cu
_GRADIENT_TURNS = 2  # of a block, so that its wait for the row's statistics is a small share
_ROW_THREADS = 256

_pack_problem = struct.Struct("Q5q3if").pack

_SUMMARIZE = pack.kernel_per_dtype("cross_entropy.cu", "summarize_rows<{}>")
_WRITE_GRADIENT = pack.kernel_per_dtype("cross_entropy.cu", "write_gradient<{}>")
_FINISH = pack.kernel("cross_entropy.cu", "finish_rows<>")
_AVERAGE = pack.kernel("cross_entropy.cu", "average_rows<>")


class Options(NamedTuple):
    smoothing: float = 0.0
    ignored: int = -100
    rank: int = 0
    ranks: int = 1


class Problem(NamedTuple):
    logits: Tensor  # [outer, inner, width], with a last stride of 1
    targets: Tensor  # int64, contiguous
    options: Options = Options()

    def packed(self) -> bytes:
        logits, targets, (smoothing, ignored, rank, ranks) = self
        (_, inner, width), (outer_stride, inner_stride, _) = logits.shape, logits.stride()
        offsets = logits.data_ptr() | (outer_stride | inner_stride | width) * logits.itemsize
        vocabulary = rank * width, ranks * width, ignored
        rest = inner, width, offsets % PACK_BYTES == 0, smoothing
        return _pack_problem(targets.data_ptr(), outer_stride, inner_stride, *vocabulary, *rest)


def variants() -> pack.Variants:
    return pack.portable([*_SUMMARIZE.values(), *_WRITE_GRADIENT.values(), _FINISH, _AVERAGE])


def summarize(problem: Problem) -> Tensor:
    """[rows + 1, 4]: all that the other ranks need to know of this shard."""
    logits, rows = problem.logits, problem.targets.numel()
    summaries = logits.new_empty((rows + 1, 4), dtype=torch.float32)
    threads = 32 * min(_warp_turns(logits), _MOST_WARPS)
    _SUMMARIZE[logits.dtype](rows, threads, (problem.packed(), logits, summaries), 0, [problem.targets])
    return summaries


def finish(problem: Problem, summaries: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' losses, and what `gradient` needs, from all the ranks' summaries in order."""
    rows = problem.targets.numel()
    losses, stats = summaries.new_empty(problem.logits.shape[:2]), summaries.new_empty((rows, 2))
    args = (problem.packed(), summaries, problem.options.ranks, rows, losses, stats)
    _FINISH(ceil_div(rows, _ROW_THREADS), _ROW_THREADS, args, 0, [problem.targets])
    return losses, stats


def average(problem: Problem, losses: Tensor) -> tuple[Tensor, Tensor]:
    """The mean over the rows that are not ignored, and what it was divided by."""
    mean, divisor = losses.new_empty(1), losses.new_empty(1)
    args = (problem.packed(), losses, losses.numel(), mean, divisor)
    _AVERAGE(1, _ROW_THREADS, args, 0, [problem.targets])
    return mean, divisor


def gradient(
    problem: Problem, stats: Tensor, d_losses: Tensor, divisor: Tensor | None = None, overwrite: bool = False
) -> Tensor:
    """`d_losses` is fp32 [rows], with any stride. `overwrite` needs contiguous logits."""
    logits = problem.logits
    out = logits if overwrite else logits.new_empty(logits.shape)
    warp_turns = _warp_turns(logits)
    warps = min(ceil_div(warp_turns, _GRADIENT_TURNS), _MOST_WARPS)
    piece_packs = 32 * warps * _GRADIENT_TURNS * _PACKS_PER_TURN
    pieces = ceil_div(warp_turns, warps * _GRADIENT_TURNS)
    args = (problem.packed(), logits, stats, d_losses, d_losses.stride(0), divisor, pieces, piece_packs, out)
    _WRITE_GRADIENT[logits.dtype](len(stats) * pieces, 32 * warps, args, 0, [problem.targets])
    return out


def _warp_turns(logits: Tensor) -> int:
    """How many turns one warp would take for a row."""
    return ceil_div(logits.shape[2] * logits.itemsize, 32 * _PACKS_PER_TURN * PACK_BYTES)
