"""One attention as its kernels take it: the host's side of attention_problem.cuh and extents.cu."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastimpl.kernels import elementwise
from fastimpl.kernels.dropout import Dropout
from fastimpl.kernels.pack import DTYPE_CODES, PACK_BYTES, ceil_div, round_up
from fastimpl.runtime import Kernel

MAX_WIDTH = 256
MAX_TOKENS = 2**29 - 2**10  # of one sequence, or of all that are packed, over all ranks

_UNLIMITED = 2**30
_EXTENT_WORDS = 14
_HEADS, _PER_SCORE = struct.Struct("Q3q"), struct.Struct("Q4q")
_SEQUENCES = struct.Struct("3Q2q3i4x")
_REST = struct.Struct("2Q 13if 12i 2f")
_MEASURING_THREADS = 256


def kernel(stem: str, name: str, defines: Mapping[str, object] | None = None) -> Kernel:
    """A kernel of this folder's `stem`.cu. Headers are named from the folder above."""
    folder = Path(__file__).parent
    return Kernel(folder / f"{stem}.cu", name, defines, include_dirs=[folder.parent])


MEASURE_EXTENTS = kernel("extents", "measure_extents<>")


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned(tensor: Tensor) -> Tensor:
    """`tensor` itself if kernels can move its rows 16 bytes at a time, else a contiguous copy."""
    offsets = tensor.data_ptr()
    for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False):
        offsets |= stride * tensor.itemsize if size > 1 else 0
    if tensor.stride(-1) == 1 and offsets % PACK_BYTES == 0:
        return tensor
    return elementwise.converted(tensor.resolve_neg())


def _byte_strides(tensor: Tensor) -> list[int]:
    size = tensor.itemsize
    return [
        stride * size if count > 1 else 0 for count, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def heads_struct(tensor: Tensor | None) -> bytes:
    """The `Heads` of an `aligned` [batch, token, head, width] tensor."""
    if tensor is None:
        return bytes(_HEADS.size)
    return _HEADS.pack(tensor.data_ptr(), *_byte_strides(tensor)[:3])


def per_score_struct(tensor: Tensor | None) -> bytes:
    if tensor is None:
        return bytes(_PER_SCORE.size)
    return _PER_SCORE.pack(tensor.data_ptr(), *_byte_strides(tensor))


class Sequences(NamedTuple):
    """Where the sequences of the queries, or of the keys, lie in their tensor.

    With `ranks` above 1, each padded sequence is cut into 2 * ranks chunks, and the tensor holds chunks
    `rank` and 2 * ranks - 1 - `rank`. The other fields still describe the whole sequences.
    """

    cu_seqlens: Tensor | None = None  # contiguous int32 running totals of the real lengths
    offsets: Tensor | None = None  # the same of the padded lengths, for packed sequences with gaps
    padding: Tensor | None = None  # in place of cu_seqlens: bool [batch or 1, position], True at the end
    rank: int = 0
    ranks: int = 1

    def packed(self, tokens: int) -> bytes:
        strides = (0, 0) if self.padding is None else _byte_strides(self.padding)
        pointers = map(address, (self.cu_seqlens, self.offsets, self.padding))
        return _SEQUENCES.pack(*pointers, *strides, tokens, self.rank, self.ranks)

    def unpadded(self, tokens: int) -> tuple[int, ...]:
        """The `Side` of a sequence that fills its batch entry."""
        chunk = tokens // 2
        return 0, tokens, tokens, self.rank * chunk, chunk, 2 * (self.ranks - 1 - self.rank) * chunk


@dataclass(frozen=True, eq=False)
class Problem:
    """out = dropout(softmax(scores)) V, with scores = cap((Q Kᵀ + early bias) scale) + bias - ALiBi.

    `q`, `k` and `v` are `aligned` views as [batch, token, head, width]; packed ones have a batch of 1. The
    layer has checked all arguments but the values on the device, which `extents` checks there.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    packed: bool = False
    tokens_outermost: bool = False  # in the results' memory
    queries: Sequences = field(default_factory=Sequences)
    keys: Sequences = field(default_factory=Sequences)
    window: tuple[int, int] = (-1, -1)  # keys seen on each side of the diagonal; (-1, 0) is causal
    bottom_right: bool = False
    cap: float = 0.0
    sinks: Tensor | None = None  # contiguous fp32 [head]
    # These three have four dimensions, each of which may be 1: sequence, head, query's row, key's row.
    # Packed sequences have no bias and no mask.
    bias: Tensor | None = None
    mask: Tensor | None = None  # True hides
    slopes: Tensor | None = None  # fp32, the same for all rows
    bias_before_scale: bool = False
    dropout: Dropout = field(default_factory=Dropout)
    row_maxima: Tensor | None = (
        None  # laid out as the log-sum-exp: forward raises each to its row's top score
    )

    @property
    def sequences(self) -> int:
        return len(self.extents) if self.packed and self.extents is not None else len(self.q)

    @property
    def plain(self) -> bool:
        """Whether scores are only scaled, hidden only by the window and by padding, and not dropped."""
        extras = self.bias, self.mask, self.slopes, self.row_maxima
        return all(extra is None for extra in extras) and not self.cap and not self.dropout.probability

    def tiles(self, tile_rows: int, keys: bool = False) -> int:
        """How many tiles `find_tile` numbers, for one head."""
        batch, tokens = (self.k if keys else self.q).shape[:2]
        if self.packed and tokens:
            return tokens // tile_rows + self.sequences
        return batch * ceil_div(tokens, tile_rows)

    @cached_property
    def extents(self) -> Tensor | None:
        """Each sequence's `Extent`, by one small launch. None if no sequence has padding."""
        given = [field for field in (*self.queries, *self.keys) if isinstance(field, Tensor)]
        if not given:
            return None
        count = len(self.q) if self.queries.cu_seqlens is None else len(self.queries.cu_seqlens) - 1
        room = max(count, 1)
        extents = self.q.new_empty((room, _EXTENT_WORDS), dtype=torch.int32)
        sides = self.queries.packed(self.q.shape[1]), self.keys.packed(self.k.shape[1])
        has_masks = self.queries.padding is not None or self.keys.padding is not None
        threads = min(32 * room if has_masks else round_up(room, 32), _MEASURING_THREADS)
        MEASURE_EXTENTS(1, threads, (extents, *sides, count, self.packed, self.bottom_right), 0, given)
        return extents

    @cached_property
    def struct(self) -> bytes:
        """The kernels' `Problem`. A launch that takes it must name `buffers`."""
        (_, q_tokens, heads, width), (_, k_tokens, kv_heads, v_width) = self.q.shape, self.v.shape
        shift = k_tokens * self.keys.ranks - q_tokens * self.queries.ranks if self.bottom_right else 0
        rest = _REST.pack(
            *(address(self.sinks), address(self.extents)),
            *(*self.queries.unpadded(q_tokens), *self.keys.unpadded(k_tokens), shift, 0.0),
            *(self.sequences, self.packed, heads, heads // kv_heads, q_tokens, k_tokens, width, v_width),
            *(_UNLIMITED if side < 0 else min(side, _UNLIMITED) for side in self.window),
            *(0 if self.bias is None else DTYPE_CODES[self.bias.dtype], self.bias_before_scale),
            *(self.scale, self.cap),
        )
        operands = map(heads_struct, (self.q, self.k, self.v))
        extras = map(per_score_struct, (self.bias, self.mask, self.slopes))
        return b"".join((self.dropout.packed, *operands, *extras, rest))

    @cached_property
    def buffers(self) -> tuple[Tensor, ...]:
        extras = self.bias, self.mask, self.slopes, self.sinks, self.extents, self.dropout.drawn
        return self.q, self.k, self.v, *(tensor for tensor in extras if tensor is not None)

    def new_result(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised [batch, token, head, width], with the first three sizes of `like`."""
        batch, tokens, heads, _ = like.shape
        if self.tokens_outermost:
            return like.new_empty((tokens, batch, heads, width), dtype=dtype).transpose(0, 1)
        return like.new_empty((batch, tokens, heads, width), dtype=dtype)
