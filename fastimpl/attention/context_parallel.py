"""Context parallelism: how the ranks that share each sequence bring its queries and keys together.

"p2p" is in `ring.py`. "all_gather" and "a2a" put tokens back in order, and then need one attention each.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastimpl.arguments import one_of
from fastimpl.attention.formula import Attended, Formula
from fastimpl.attention.ring import RingFormula
from fastimpl.attention.sequences import Share, batch_first, in_format
from fastimpl.cast import contiguous, rounded, zeros
from fastimpl.function import Call, Grads
from fastimpl.kernels import attention as kernels
from fastimpl.kernels import elementwise
from fastimpl.kernels.attention import Gradients, Problem, Sequences, zigzag
from fastimpl.sharding.tensor_parallel import Sharding


class ContextParallel(NamedTuple):
    """A layer's group, which may be None or have one rank."""

    group: Any
    share: Share
    comm_type: str

    @classmethod
    def of(cls, group: Any, global_ranks: Sequence[int] | None, comm_type: str) -> "ContextParallel":
        if comm_type == "a2a+p2p" or isinstance(group, list):
            raise NotImplementedError("there is no cp_comm_type='a2a+p2p', so cp_group must be one group")
        one_of("cp_comm_type", comm_type, ("p2p", "all_gather", "a2a"))
        if group is None:
            return cls(None, Share(), comm_type)
        ranks = dist.get_process_group_ranks(group)
        if global_ranks is not None and list(global_ranks) != ranks:
            raise ValueError(
                f"cp_global_ranks must be the ranks of cp_group, {ranks}; got {list(global_ranks)}"
            )
        return cls(group, Share(len(ranks), dist.get_rank(group)), comm_type)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, format: str, terms: dict[str, Any]) -> Tensor:
        """As `Formula` does it on one rank."""
        if self.share.size == 1:
            return Formula(format, **terms)(q, k, v)
        if "mask" in terms:
            raise NotImplementedError("context parallelism cannot take attn_mask_type='arbitrary'")
        if self.comm_type == "p2p":
            return RingFormula(self.group, format, **terms)(q, k, v)
        terms = terms | {"dropout": terms["dropout"].stream(self.share.rank)}  # The ranks may have one seed.
        if self.comm_type == "all_gather":
            return _GatheredFormula(self.group, format, **terms)(q, k, v)
        return self._with_own_heads(q, k, v, format, terms)

    def largest(self, per_head: Tensor) -> Tensor:
        """Over the ranks, in place."""
        if self.share.size > 1:
            dist.all_reduce(per_head, dist.ReduceOp.MAX, group=self.group)
        return per_head

    def _with_own_heads(self, q: Tensor, k: Tensor, v: Tensor, format: str, terms: dict[str, Any]) -> Tensor:
        size, rank = self.share
        if k.shape[-2] % size:
            raise ValueError(
                f"with cp_comm_type='a2a', this rank's num_gqa_groups={k.shape[-2]} "
                f"must be a multiple of the {size} ranks of cp_group"
            )
        if "bias" in terms:
            raise NotImplementedError("cp_comm_type='a2a' cannot take core_attention_bias")
        heads, packed = q.shape[-2] // size, format == "thd"
        own = slice(rank * heads, (rank + 1) * heads)
        queries, keys = (_Trade(self, format, _offsets(terms[side], packed)) for side in ("queries", "keys"))
        q, k, v = queries.for_heads(q), keys.for_heads(k), keys.for_heads(v)

        whole: dict[str, Any] = terms | {side: _unshared(terms[side]) for side in ("queries", "keys")}
        if terms["sinks"] is not None:
            whole["sinks"] = _Narrow(own).run(terms["sinks"], [])
        if "slopes" in terms:
            whole["slopes"] = terms["slopes"][:, own]
        if "row_maxima" in terms:
            batch, _, tokens = terms["row_maxima"].shape
            whole["row_maxima"] = q.new_empty((batch, heads, size * tokens), dtype=torch.float32)
            elementwise.fill(whole["row_maxima"], -math.inf)
        out = Formula(queries.whole_format, **whole)(q, k, v)
        if "row_maxima" in terms:
            of_own_heads = terms["row_maxima"][:, own]
            largest = kernels.largest_scores(whole["row_maxima"], torch.float32)
            elementwise.copy(of_own_heads, largest[:, None].expand_as(of_own_heads))
        return queries.for_tokens(out.unflatten(-1, (heads, v.shape[-1]))).flatten(-2)


def _unshared(sequences: Sequences) -> Sequences:
    return sequences._replace(rank=0, ranks=1)


def _offsets(sequences: Sequences, packed: bool) -> Tensor | None:
    if not packed:
        return None
    return sequences.cu_seqlens if sequences.offsets is None else sequences.offsets


class _GatheredFormula(Formula):
    """Each rank's queries with all keys. Backward gathers them again, and sums their gradients in fp32."""

    def __init__(self, group: Any, format: str, **terms: Any) -> None:
        super().__init__(format, **terms)
        self.ranks = Sharding(group, terms["keys"].ranks, column=True, sequence=True)

    def attend(self, problem: Problem) -> Attended:
        return super().attend(self._with_all_keys(problem))

    def differentiate(self, problem: Problem, attended: Attended, dout: Tensor) -> Gradients:
        delta = kernels.row_sums(attended.output, dout, attended.lse)
        whole, offsets = self._with_all_keys(problem), _offsets(problem.keys, problem.packed)
        found = kernels.backward(whole, dout, attended.lse, delta, torch.float32, *self.wanted[3:])
        dk, dv = (
            self.ranks.sum(zigzag.to_ranked(contiguous(x, x.dtype), offsets, self.ranks.size))[0]
            for x in (found.dk, found.dv)
        )
        dq, dk, dv = (rounded(x, dout.dtype) for x in (found.dq, dk, dv))
        return found._replace(dq=dq, dk=dk, dv=dv)

    def _with_all_keys(self, problem: Problem) -> Problem:
        offsets = _offsets(problem.keys, problem.packed)
        k, v = (
            zigzag.to_whole(self.ranks.gather(contiguous(x, x.dtype)[None]), offsets)
            for x in (problem.k, problem.v)
        )
        return dataclasses.replace(problem, k=k, v=v, keys=_unshared(problem.keys))


class _Trade(NamedTuple):
    """Between a rank's own tokens with all heads, and all tokens with its own heads."""

    ranks: ContextParallel
    format: str
    offsets: Tensor | None

    @property
    def whole_format(self) -> str:
        return "thd" if self.format == "thd" else "bshd"

    def for_heads(self, x: Tensor) -> Tensor:
        return _Move(self._to_heads, self._to_tokens).run(x, [])

    def for_tokens(self, x: Tensor) -> Tensor:
        return _Move(self._to_tokens, self._to_heads).run(x, [])

    def _to_heads(self, x: Tensor) -> Tensor:
        received = self._exchanged(contiguous(self._by_rank(x), x.dtype))
        return in_format(zigzag.to_whole(received, self.offsets), self.whole_format)

    def _to_tokens(self, whole: Tensor) -> Tensor:
        size, whole = self.ranks.share.size, batch_first(contiguous(whole, whole.dtype), self.whole_format)
        received = self._exchanged(zigzag.to_ranked(whole, self.offsets, size))
        *leading, heads, width = in_format(received[0], self.format).shape
        x = received.new_empty((*leading, size * heads, width))
        elementwise.copy(self._by_rank(x), received)
        return x

    def _by_rank(self, x: Tensor) -> Tensor:
        """A view as [rank, batch, token, head of that rank, width]."""
        size = self.ranks.share.size
        return batch_first(x, self.format).unflatten(2, (size, x.shape[-2] // size)).movedim(2, 0)

    def _exchanged(self, sent: Tensor) -> Tensor:
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent.detach(), group=self.ranks.group)
        return received


class _Move(Call):
    """Moves values one way in forward, and their gradients the other way in backward."""

    def __init__(self, move: Any, move_back: Any) -> None:
        self.move, self.move_back = move, move_back

    def forward(self, inp: Tensor) -> tuple[Tensor, Any]:
        return self.move(inp), ()

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        return self.move_back(grads[0]), []


class _Narrow(Call):
    """A slice of a vector, whose gradient is zero elsewhere."""

    def __init__(self, own: slice) -> None:
        self.own = own

    def forward(self, inp: Tensor) -> tuple[Tensor, Any]:
        return inp[self.own], (len(inp),)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        whole = zeros(saved, grads[0].dtype, grads[0].device)
        elementwise.copy(whole[self.own], grads[0])
        return whole, []
