"""Stand-ins for the compiled kernels that Transformer Engine's unfused attention and fused RoPE call."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from .kernels import kernel, numbered

LAYOUTS = [
    "SBHD",
    "BSHD",
    "THD",
    "BSHD_2SBHD",
    "SBHD_2BSHD",
    "THD_2BSHD",
    "THD_2SBHD",
    "BHSD",
    "QKV_Format_NOT_SET",
]
Format = numbered("Format", [f"NVTE_{layout}" for layout in LAYOUTS])


@kernel
def convert_thd_to_bshd(packed: Tensor, cu_seqlens: Tensor, batch: int, longest: int) -> Tensor:
    padded = packed.new_zeros(batch, longest, *packed.shape[1:])
    for sequence, (start, end) in zip(padded, pairwise(cu_seqlens.tolist()), strict=True):
        sequence[: end - start] = packed[start:end]
    return padded


@kernel
def convert_bshd_to_thd(padded: Tensor, cu_seqlens: Tensor, tokens: int) -> Tensor:
    packed = padded.new_zeros(tokens, *padded.shape[2:])
    for sequence, (start, end) in zip(padded, pairwise(cu_seqlens.tolist()), strict=True):
        packed[start:end] = sequence[: end - start]
    return packed


def sequences(x: Tensor, format: int, cu_seqlens: Tensor, cp_size: int) -> Iterator[Tensor]:
    """Views of `x`, each [tokens, heads, width]."""
    if format == Format.NVTE_THD:
        return (x[start // cp_size : end // cp_size] for start, end in pairwise(cu_seqlens.tolist()))
    return iter(x.unbind(1 if format == Format.NVTE_SBHD else 0))


def rope(
    x: Tensor,
    freqs: Tensor,
    start_positions: Tensor | None,
    format: int,
    interleaved: bool,
    cu_seqlens: Tensor,
    cp_size: int,
    cp_rank: int,
    transposed: bool,
) -> Tensor:
    """Multiply each pair of columns by a 2x2 matrix, or for backward by its transpose."""
    out = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    width = freqs.shape[-1]
    halves = slice(0, width // 2), slice(width // 2, width)
    first, second = (slice(0, width, 2), slice(1, width, 2)) if interleaved else halves
    for index, sequence in enumerate(sequences(out, format, cu_seqlens, cp_size)):
        positions = torch.arange(len(sequence) * cp_size)
        if cp_size > 1:
            positions = positions.view(2 * cp_size, len(sequence) // 2)[[cp_rank, -1 - cp_rank]].flatten()
        angles = freqs[positions + (0 if start_positions is None else start_positions[index]), 0]
        upper, lower = -angles[..., first].sin(), angles[..., second].sin()
        if transposed:
            upper, lower = lower, upper
        a, b = sequence[..., first].clone(), sequence[..., second].clone()
        sequence[..., first] = a * angles[..., first].cos() + b * upper
        sequence[..., second] = b * angles[..., second].cos() + a * lower
    return out.to(x.dtype)


kernel(partial(rope, transposed=False), "fused_rope_forward")
kernel(partial(rope, transposed=True), "fused_rope_backward")
