"""Row maps: which permuted row holds each slot of each token. row_map.cu gives their layout."""

import struct

import torch
from torch import Tensor

from fastimpl.kernels import elementwise, pack
from fastimpl.kernels.groups import Splits, Tables
from fastimpl.kernels.pack import ceil_div

MAX_EXPERTS = 1024  # kMapThreads in row_map.cu
MAX_CHUNKS = 8192
MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)

_BANDS = 128  # About one for each SM. Every block reads every band's counts, so there are no more.
_BITMAP_WORDS = 8192
_CHUNK_THREADS, _CHUNK_BLOCKS = 256, 128

_pack_integers = struct.Struct("Qqqq").pack
_pack_sizes = struct.Struct("6i").pack

_COUNT_ROUTES = pack.kernel("row_map.cu", "count_routes<>")
_NUMBER_ROUTES = pack.kernel("row_map.cu", "number_routes<>")
_NUMBER_CHUNKS = pack.kernel("row_map.cu", "number_chunks<>")


def variants() -> pack.Variants:
    return pack.portable([_COUNT_ROUTES, _NUMBER_ROUTES, _NUMBER_CHUNKS])


def of_routing(routing: Tensor, is_index: bool, rows: int) -> Tensor:
    """For a mask [tokens, experts], or for experts' numbers [tokens, k], and `rows` permuted rows."""
    tokens, slots = routing.shape
    row_map = routing.new_empty((tokens + 1, slots), dtype=torch.int32)
    if tokens == 0:
        elementwise.fill(row_map)
        return row_map
    experts = MAX_EXPERTS if is_index else slots
    words = min(ceil_div(tokens, 32 * _BANDS), _BITMAP_WORDS // experts)
    bands, across = ceil_div(tokens, 32 * words), 1 << (slots - 1).bit_length()
    block, shared = (across, MAX_EXPERTS // across), 4 * words * experts
    described = _integers(routing) + _pack_sizes(tokens, slots, experts, words, is_index, rows)
    counts = row_map.new_empty((experts + 2, bands))
    _COUNT_ROUTES(bands, block, (described, counts), shared, [routing])
    _NUMBER_ROUTES(bands, block, (described, counts, row_map), shared, [routing])
    return row_map


def of_chunks(
    splits: Splits, tokens: int, device: torch.device, order: Tensor | None = None, align: int = 1
) -> Tensor:
    """The chunks are the rows. The tokens are the same chunks in `order`, each padded to `align`."""
    row_map = torch.empty((tokens + 1, 1), dtype=torch.int32, device=device)
    tables = Tables(device)
    if order is not None:
        tables.buffers.append(order)
    places = _pack_integers(0, 0, 0, 0) if order is None else _integers(order[:, None])
    args = (tables.splits(splits, splits.rows), places, align, tokens, row_map)
    # Every block reads all the sizes, so many chunks get few blocks.
    blocks = min(ceil_div(tokens + 1, max(_CHUNK_THREADS, splits.count)), _CHUNK_BLOCKS)
    _NUMBER_CHUNKS(blocks, _CHUNK_THREADS, args, 4 * (3 * splits.count + 1), tables.buffers)
    return row_map


def _integers(matrix: Tensor) -> bytes:
    size = matrix.itemsize
    return _pack_integers(matrix.data_ptr(), matrix.stride(0) * size, matrix.stride(1) * size, size)
