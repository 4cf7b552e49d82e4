"""Routing tokens to experts, and back.

A token has slots: one for each expert under a mask, or one for each of its choices under an index map.
A slot that is routed gets one row of the permuted tensor. Rows are sorted by expert, and then by token.

`row_id_map` is int32 [tokens + 1, slots], and holds each slot's row, or -1. Its last line is the number
of rows in use. Callers only pass it on.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import check_choice, check_count, check_floats, check_integers
from .eager import eager
from .precision import result, widen

MAP_TYPES = ("mask", "index")
MASK_DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64)


class _Routes(NamedTuple):
    """Permuted row i holds slot `slot[i]` of token `token[i]`, and is that token's row number `turn[i]`."""

    token: Tensor
    slot: Tensor
    turn: Tensor
    most_turns: int

    @classmethod
    def read(cls, row_id_map: Tensor) -> "_Routes":
        rows = row_id_map[:-1]
        routed = rows != -1
        in_use, order = rows[routed].sort()
        if in_use.tolist() != list(range(int(row_id_map[-1, 0]))):
            raise ValueError("row_id_map is not as moe_permute returned it")
        token, slot = routed.nonzero()[order].unbind(1)
        turn = routed.cumsum(1)[token, slot] - 1
        return cls(token, slot, turn, int(turn.max()) + 1 if len(turn) else 0)


@eager
def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """A copy of each token for each expert that it is routed to, and the `row_id_map` that undoes this.

    `routing_map` is a mask [tokens, experts], or for "index" the experts' numbers [tokens, k], where -1
    is no expert. There are `num_out_tokens` rows, and those that no token needs are zero. With an index
    map 0 stands for tokens * k, and rows that do not fit are dropped. `max_token_num` is only a hint.
    """
    permuted, row_id_map, _ = _permute(inp, routing_map, num_out_tokens, map_type)
    return permuted, row_id_map


@eager
def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` under a mask. Between its two results is each row's entry of `probs`."""
    permuted, row_id_map, routes = _permute(inp, routing_map, num_out_tokens, "mask")
    check_floats("probs", probs, tuple(routing_map.shape), inp.device)
    return permuted, _extended(probs[routes.token, routes.slot], len(permuted)), row_id_map


def _permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, map_type: str
) -> tuple[Tensor, Tensor, _Routes]:
    check_choice("map_type", map_type, MAP_TYPES)
    check_floats("inp", inp, ("tokens", "hidden"))
    rows = check_count("num_out_tokens", num_out_tokens)
    if map_type == "index":
        check_integers("routing_map", routing_map, (len(inp), "k"), inp.device)
        experts, rows = _checked_experts(routing_map), rows or routing_map.numel()
    else:
        check_integers("routing_map", routing_map, (len(inp), "experts"), inp.device, MASK_DTYPES)
        experts = torch.where(routing_map != 0, torch.arange(routing_map.shape[1], device=inp.device), -1)
        if (needed := int(routing_map.count_nonzero())) > rows:
            raise ValueError(f"num_out_tokens is {rows}, but routing_map routes {needed} rows")
    if routing_map.shape[1] == 0:
        raise ValueError("routing_map has no columns")
    row_id_map = _number_rows(experts, rows)
    routes = _Routes.read(row_id_map)
    # Each copy of a token has a place of its own, so autograd adds their gradients in a fixed order.
    copies = widen(inp)[:, None].expand(-1, routes.most_turns, -1)
    permuted = _extended(copies[routes.token, routes.turn], rows)
    return result(permuted, inp.dtype), row_id_map, routes


def _checked_experts(index: Tensor) -> Tensor:
    if (index < -1).any():
        raise ValueError(f"routing_map holds {int(index.min())}, which is neither an expert nor -1")
    ordered = index.sort(1).values
    if ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != -1)).any():
        raise ValueError("routing_map sends a token to the same expert twice")
    return index


def _number_rows(experts: Tensor, rows: int) -> Tensor:
    """`experts` has the expert of each slot, or -1."""
    token, slot = (experts != -1).nonzero().unbind(1)
    by_expert = experts[token, slot].argsort(stable=True)[:rows]
    row_id_map = experts.new_full((len(experts) + 1, experts.shape[1]), -1, dtype=torch.int32)
    row_id_map[token[by_expert], slot[by_expert]] = torch.arange(len(by_expert)).to(row_id_map)
    row_id_map[-1] = len(by_expert)
    return row_id_map


def _extended(used: Tensor, rows: int) -> Tensor:
    return torch.cat([used, used.new_zeros(rows - len(used), *used.shape[1:])])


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
    """out[token] = the sum over the token's routed slots of merging_probs[token, slot] * inp[row].

    The sum is taken in the wide dtype and rounded once. A token with no row gets zeros. The map knows the
    result's shape, so `restore_shape` is only checked. `probs` is an older name of `merging_probs`.
    """
    check_choice("map_type", map_type, MAP_TYPES)
    check_floats("inp", inp, ("rows", "hidden"))
    check_integers("row_id_map", row_id_map, ("tokens + 1", "slots"), inp.device, (torch.int32,))
    if row_id_map.numel() == 0:
        raise ValueError("row_id_map is not as moe_permute returned it")
    if pad_offsets is not None:
        raise NotImplementedError("pad_offsets is not supported; use Fp8Unpadding first")
    if probs is not None:
        if merging_probs is not None:
            raise ValueError("probs is an older name of merging_probs, so pass only one of them")
        warnings.warn("probs is deprecated; pass merging_probs", FutureWarning, stacklevel=3)
        merging_probs = probs
    (tokens, slots), hidden = row_id_map[:-1].shape, inp.shape[1]
    if restore_shape is not None and tuple(restore_shape) != (tokens, hidden):
        raise ValueError(f"restore_shape is {list(restore_shape)}, but the result is {[tokens, hidden]}")
    routes = _Routes.read(row_id_map)
    if len(routes.token) > len(inp):
        raise ValueError(f"row_id_map needs {len(routes.token)} rows, but inp has {len(inp)}")

    rows = widen(inp)[: len(routes.token)]
    if merging_probs is not None:
        check_floats("merging_probs", merging_probs, (tokens, slots), inp.device)
        rows = rows * merging_probs[routes.token, routes.slot, None].to(rows.dtype)
    terms = rows.new_zeros(tokens, routes.most_turns, hidden).index_put((routes.token, routes.turn), rows)
    return result(terms.sum(1), inp.dtype)


@eager
def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts the rows into chunks of `split_sizes`. Chunk i of the result is chunk `sorted_index[i]`."""
    check_floats("inp", inp, ("rows", "hidden"))
    return _reordered(inp, *_read_chunks(split_sizes, sorted_index, len(inp)))


@eager
def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, and of `probs`, which has a value for each row."""
    check_floats("inp", inp, ("rows", "hidden"))
    check_floats("probs", probs, (len(inp),), inp.device)
    sizes, order = _read_chunks(split_sizes, sorted_index, len(inp))
    return _reordered(inp, sizes, order), _reordered(probs, sizes, order)


def _reordered(rows: Tensor, sizes: list[int], order: list[int]) -> Tensor:
    chunks = rows.split(sizes)
    return torch.cat([chunks[index] for index in order])


def _read_chunks(split_sizes: Any, sorted_index: Any, rows: int) -> tuple[list[int], list[int]]:
    check_integers("split_sizes", split_sizes, ("chunks",))
    check_integers("sorted_index", sorted_index, (len(split_sizes),))
    sizes, order = split_sizes.tolist(), sorted_index.tolist()
    if not sizes:
        raise ValueError("split_sizes is empty")
    if min(sizes) < 0 or sum(sizes) != rows:
        raise ValueError(f"split_sizes must not be negative, and must add up to the {rows} rows of inp")
    if sorted(order) != list(range(len(sizes))):
        raise ValueError(f"sorted_index must name each of the {len(sizes)} chunks once")
    return sizes, order
