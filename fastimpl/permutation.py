"""Routing tokens to experts, and back.

The host never reads a tensor of the input's device. So a routing that is wrong in its values (an expert that
does not exist, too few rows, chunks that do not add up) raises nothing: the results are NaN.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fastimpl.arguments import DTYPES, INDEX_DTYPES, MOVED_DTYPES, check_tensor, count, one_of
from fastimpl.cast import contiguous
from fastimpl.eager import eager
from fastimpl.kernels import row_map
from fastimpl.kernels.groups import MAX_ROWS, Splits
from fastimpl.moves import gather, merge, scatter
from fastimpl.quantized_tensor import dequantized

MAP_TYPES = ("mask", "index")


@eager
def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """Each token's row once for each of its experts, sorted by expert and then by token; and `row_id_map`.

    `routing_map` is a mask [tokens, experts], or for "index" the experts [tokens, k], with -1 for none.
    Spare rows among the `num_out_tokens` are zero. For an index map 0 means tokens * k, and rows beyond
    `num_out_tokens` are dropped. `max_token_num` sizes a workspace that these kernels do not need.
    """
    inp = dequantized(inp)
    row_id_map, rows = _route(inp, routing_map, num_out_tokens, one_of("map_type", map_type, MAP_TYPES))
    return scatter(inp, row_id_map, rows)[0], row_id_map


@eager
def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The permuted rows, each row's entry of `probs` [tokens, experts], and `row_id_map`."""
    inp = dequantized(inp)
    row_id_map, rows = _route(inp, routing_map, num_out_tokens, "mask")
    check_tensor("probs", probs, tuple(routing_map.shape), MOVED_DTYPES, inp.device)
    permuted, permuted_probs = scatter(inp, row_id_map, rows, probs)
    return permuted, permuted_probs, row_id_map


def _route(inp: Tensor, routing_map: Tensor, num_out_tokens: int, map_type: str) -> tuple[Tensor, int]:
    is_index = map_type == "index"
    check_tensor("inp", inp, ("tokens", "hidden"), DTYPES)
    shape = len(inp), "k" if is_index else "experts"
    check_tensor(
        "routing_map", routing_map, shape, INDEX_DTYPES if is_index else row_map.MASK_DTYPES, inp.device
    )
    if not 1 <= routing_map.shape[1] <= row_map.MAX_EXPERTS:
        raise ValueError(
            f"routing_map must have 1 to {row_map.MAX_EXPERTS} columns, got {routing_map.shape[1]}"
        )
    if routing_map.numel() > MAX_ROWS:
        raise ValueError(f"routing_map has {routing_map.numel()} entries, and the kernels take {MAX_ROWS}")
    rows = count("num_out_tokens", num_out_tokens, MAX_ROWS) or (routing_map.numel() if is_index else 0)
    return row_map.of_routing(routing_map, is_index, rows), rows


@eager
def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Adds each token's rows in fp32, times `merging_probs`, which is shaped like the routing map.

    `row_id_map` fixes the result's shape, so `restore_shape` is only checked.
    """
    one_of("map_type", map_type, MAP_TYPES)
    inp = dequantized(inp)
    check_tensor("inp", inp, ("rows", "hidden"), DTYPES)
    check_tensor("row_id_map", row_id_map, ("tokens + 1", "slots"), (torch.int32,), inp.device)
    tokens, slots = len(row_id_map) - 1, row_id_map.shape[1]
    if tokens < 0 or not 1 <= slots <= row_map.MAX_EXPERTS:
        raise ValueError(f"row_id_map has shape {list(row_id_map.shape)}, so moe_permute did not make it")
    if restore_shape is not None and tuple(restore_shape) != (tokens, inp.shape[1]):
        raise ValueError(f"restore_shape must be {[tokens, inp.shape[1]]}, got {list(restore_shape)}")
    if pad_offsets is not None:
        raise NotImplementedError("moe_unpermute cannot take pad_offsets: call Fp8Unpadding first")
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("moe_unpermute got both merging_probs and probs, which is its older name")
        warnings.warn("probs is deprecated: pass merging_probs", FutureWarning, stacklevel=3)
        merging_probs = probs
    row_id_map = contiguous(row_id_map, torch.int32)
    if merging_probs is None:
        return gather(inp, row_id_map)[0]
    check_tensor("merging_probs", merging_probs, (tokens, slots), DTYPES, inp.device)
    return merge(inp, row_id_map, merging_probs)


@eager
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Chunk i of the result is chunk `sorted_index[i]` of `inp`, whose chunks have `split_sizes` rows."""
    inp = dequantized(inp)
    return gather(inp, _chunk_map(inp, split_sizes, sorted_index))[0]


@eager
def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """Sorts `probs` [rows] along with `inp`."""
    inp = dequantized(inp)
    chunk_map = _chunk_map(inp, split_sizes, sorted_index)
    check_tensor("probs", probs, (len(inp),), MOVED_DTYPES, inp.device)
    rows, sorted_probs = gather(inp, chunk_map, probs)
    return rows, sorted_probs


def _chunk_map(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Either list may also be on the host, where it is checked."""
    check_tensor("inp", inp, ("rows", "hidden"), DTYPES)
    check_tensor("split_sizes", split_sizes, ("chunks",), INDEX_DTYPES)
    chunks = len(split_sizes)
    check_tensor("sorted_index", sorted_index, (chunks,), INDEX_DTYPES)
    if not 1 <= chunks <= row_map.MAX_CHUNKS:
        raise ValueError(f"split_sizes must have 1 to {row_map.MAX_CHUNKS} entries, got {chunks}")
    if sorted_index.device != inp.device:
        if sorted(sorted_index.tolist()) != list(range(chunks)):
            raise ValueError(f"sorted_index must hold each number from 0 to {chunks - 1} once")
        sorted_index = sorted_index.to(inp.device)
    try:
        splits = Splits(split_sizes, len(inp), inp.device)
    except ValueError as error:
        raise ValueError(str(error).replace("m_splits", "split_sizes")) from None
    return row_map.of_chunks(splits, len(inp), inp.device, sorted_index)
