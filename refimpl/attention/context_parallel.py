"""Context parallelism: each rank holds two chunks of every sequence, and attends with its own queries.

The formula knows a token by its position and not by its slot, so keys serve in whatever order they arrive.
Each exchange is a collective in forward and its adjoint in backward, on wide tensors.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ..arguments import check_choice
from ..sharding.tensor_parallel import Group, all_gather, exchange, reduce_scatter
from .formula import Attended, Formula, softmax
from .sequences import Share, Tokens

COMM_TYPES = ("p2p", "all_gather", "a2a")
HEADS, SLOTS = 1, 2


@dataclass(frozen=True)
class ContextParallel:
    """The ranks among which the sequences are shared. There may be only one."""

    group: Group
    share: Share
    comm_type: str

    @classmethod
    def of(cls, group: Group, global_ranks: Sequence[int] | None, comm_type: str) -> "ContextParallel":
        if isinstance(group, list) or comm_type == "a2a+p2p":
            raise NotImplementedError('cp_comm_type="a2a+p2p", with a list as cp_group, is not supported')
        check_choice("cp_comm_type", comm_type, COMM_TYPES)
        if group is None:
            return cls(None, Share(), comm_type)
        members = dist.get_process_group_ranks(group)
        if global_ranks is not None and list(global_ranks) != members:
            raise ValueError(f"cp_global_ranks is {list(global_ranks)}, but cp_group has the ranks {members}")
        return cls(group, Share(len(members), dist.get_rank(group)), comm_type)

    def attend(
        self, formula: Formula, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens
    ) -> Attended:
        if self.share.size == 1:
            return formula(q, k, v, queries, keys)
        if formula.hidden is not None:
            raise NotImplementedError('attn_mask_type="arbitrary" is not supported with context parallelism')
        if formula.keep is not None:
            raise NotImplementedError("keep_mask is not supported with context parallelism")
        # The ranks may have one seed, and each needs a mask for every step of a ring.
        formula = replace(formula, dropout=formula.dropout.stream(self.share.rank * self.share.size))
        method = {"p2p": self._round_a_ring, "all_gather": self._with_all_keys, "a2a": self._with_own_heads}
        attended = method[self.comm_type](formula, q, k, v, queries, keys)
        dist.all_reduce(attended.max_logit, dist.ReduceOp.MAX, group=self.group)
        return attended

    def _round_a_ring(
        self, formula: Formula, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens
    ) -> Attended:
        """Attend to each rank's keys in turn. A softmax over the parts' denominators gives their weights."""
        size, rank = self.share
        forward, backward = partial(pass_on, step=1), partial(pass_on, step=-1)
        kv = torch.cat([k, v], dim=-1)
        parts = []
        for step in range(size):
            if step > 0:
                kv = exchange(kv, self.group, forward, backward)
            theirs = keys.on_rank(Share(size, (rank - step) % size))
            dropout, note = formula.dropout.stream(step), formula.note.within(f"step{step}")
            part = replace(for_keys(formula, theirs), sink=None, dropout=dropout, note=note)
            k, v = kv.split([k.shape[-1], v.shape[-1]], dim=-1)
            parts.append(part(q, k, v, queries, theirs))

        weights, log_sum = softmax(torch.cat([part.log_sum for part in parts], dim=-1), formula.sink)
        outputs = torch.stack([part.output for part in parts], dim=-1)
        max_logit = torch.stack([part.max_logit for part in parts]).amax(dim=0)
        return Attended((outputs * weights[..., None, :]).sum(dim=-1), log_sum, max_logit)

    def _with_all_keys(
        self, formula: Formula, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens
    ) -> Attended:
        kv = torch.cat([k, v], dim=-1).movedim(SLOTS, 0)
        kv = exchange(kv, self.group, all_gather, reduce_scatter).movedim(0, SLOTS)
        keys = keys.on_all_ranks(self.share.size)
        k, v = kv.split([k.shape[-1], v.shape[-1]], dim=-1)
        return for_keys(formula, keys)(q, k, v, queries, keys)

    def _with_own_heads(
        self, formula: Formula, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens
    ) -> Attended:
        """Trade tokens for heads, attend to whole sequences, and trade back."""
        size, rank = self.share
        if k.shape[HEADS] % size:
            raise ValueError(
                f'cp_comm_type="a2a" over {size} ranks needs num_gqa_groups ({k.shape[HEADS]} on this rank) '
                f"to be a multiple of {size}"
            )
        if formula.pre_scale_bias is not None or formula.post_scale_bias is not None:
            raise NotImplementedError('core_attention_bias is not supported with cp_comm_type="a2a"')
        to_heads = partial(all_to_all, cut=HEADS, join=SLOTS)
        to_slots = partial(all_to_all, cut=SLOTS, join=HEADS)
        own = slice(rank * q.shape[HEADS] // size, (rank + 1) * q.shape[HEADS] // size)
        max_logit = q.new_full((q.shape[HEADS],), -torch.inf)

        q, k, v = (exchange(x, self.group, to_heads, to_slots) for x in (q, k, v))
        formula = replace(
            formula,
            sink=None if formula.sink is None else formula.sink[own],
            slopes=None if formula.slopes is None else formula.slopes[:, own],
        )
        part = formula(q, k, v, queries.on_all_ranks(size), keys.on_all_ranks(size))
        max_logit[own] = part.max_logit
        return Attended(exchange(part.output, self.group, to_slots, to_heads), part.log_sum, max_logit)


def for_keys(formula: Formula, keys: Tokens) -> Formula:
    """A bias has a row for each of this rank's queries, and a column for every key. Take those of `keys`."""

    def columns(bias: Tensor | None) -> Tensor | None:
        return None if bias is None else bias.take_along_dim(keys.positions[:, None, None, :], dim=-1)

    return replace(
        formula,
        pre_scale_bias=columns(formula.pre_scale_bias),
        post_scale_bias=columns(formula.post_scale_bias),
    )


def pass_on(x: Tensor, group: Group, step: int) -> Tensor:
    """Send `x` to the rank `step` further round the ring, and return what the rank as far behind sent."""
    members, rank = dist.get_process_group_ranks(group), dist.get_rank(group)
    x = x.contiguous()
    received = torch.empty_like(x)
    send = dist.P2POp(dist.isend, x, members[(rank + step) % len(members)], group)
    receive = dist.P2POp(dist.irecv, received, members[(rank - step) % len(members)], group)
    # NCCL runs unbatched operations in order, so a ring in which every rank sent first would deadlock.
    operations = [send, receive] if rank % 2 == 0 else [receive, send]
    if os.environ.get("NVTE_BATCH_MHA_P2P_COMM", "0") != "0":
        requests = dist.batch_isend_irecv(operations)
    else:
        requests = [operation.op(operation.tensor, operation.peer, group) for operation in operations]
    for request in requests:
        request.wait()
    return received


def all_to_all(x: Tensor, group: Group, cut: int, join: int) -> Tensor:
    """Send each rank its share of dimension `cut`, and join what arrives along dimension `join`."""
    shares = torch.stack(x.tensor_split(dist.get_world_size(group), dim=cut)).contiguous()
    received = torch.empty_like(shares)
    dist.all_to_all_single(received, shares, group=group)
    return torch.cat(received.unbind(), dim=join)
