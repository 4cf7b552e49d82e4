"""From the ranks' chunks of each sequence to whole sequences, and back.

Tensors are contiguous. `offsets` are the starts of packed sequences, and None for other formats.
"""

from torch import Tensor

from fastimpl.kernels.attention.problem import kernel
from fastimpl.kernels.pack import PACK_BYTES, ceil_div

_TOKENS_PER_BLOCK = 8  # as in zigzag.cu
REORDER = kernel("zigzag", "reorder<>")


def to_whole(ranked: Tensor, offsets: Tensor | None) -> Tensor:
    """[rank, batch, token, head, width] as [batch, ranks * token, head, width]."""
    ranks, batch, tokens, *row = ranked.shape
    whole = ranked.new_empty((batch, ranks * tokens, *row))
    _launch(ranked, whole, offsets, True)
    return whole


def to_ranked(whole: Tensor, offsets: Tensor | None, ranks: int) -> Tensor:
    batch, tokens, *row = whole.shape
    ranked = whole.new_empty((ranks, batch, tokens // ranks, *row))
    _launch(ranked, whole, offsets, False)
    return ranked


def _launch(ranked: Tensor, whole: Tensor, offsets: Tensor | None, into_whole: bool) -> None:
    ranks, batch, tokens, heads, width = ranked.shape
    sequences = 0 if offsets is None else len(offsets) - 1
    row_packs = heads * width * ranked.itemsize // PACK_BYTES
    args = (ranked, whole, offsets, sequences, ranks, batch, tokens, row_packs, into_whole)
    REORDER(ceil_div(ranks * batch * tokens, _TOKENS_PER_BLOCK), 32 * _TOKENS_PER_BLOCK, args)
