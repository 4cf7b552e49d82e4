"""Context parallelism by "p2p": K and V go round a ring, and the parts are merged by their log-sum-exp.

A rank attends to one block of keys while the next is on its way. Partial results, and the gradients that
travel behind the keys, stay in fp32, so each result is rounded once however many ranks there are.
"""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastimpl.attention.formula import Attended, Formula
from fastimpl.cast import rounded, zeros
from fastimpl.kernels import attention as kernels
from fastimpl.kernels import elementwise
from fastimpl.kernels.attention import Gradients, Problem


class _Transfer:
    """Starts to send a contiguous tensor to the next rank, and to receive its like from the previous one."""

    def __init__(self, sent: Tensor, group: Any) -> None:
        ranks, rank = dist.get_process_group_ranks(group), dist.get_rank(group)
        self.sent, self.received = sent, torch.empty_like(sent)
        halves = [
            (dist.isend, sent, ranks[(rank + 1) % len(ranks)]),
            (dist.irecv, self.received, ranks[rank - 1]),
        ]
        if rank % 2:  # NCCL runs unbatched operations in order, so some ranks have to receive first.
            halves.reverse()
        if os.environ.get("NVTE_BATCH_MHA_P2P_COMM", "0") == "0":
            self.requests: list[Any] = [start(tensor, peer, group) for start, tensor, peer in halves]
        else:
            self.requests = dist.batch_isend_irecv([dist.P2POp(*half, group) for half in halves])

    def wait(self) -> Tensor:
        for request in self.requests:  # NCCL gives one for a whole batch.
            request.wait()
        return self.received


class RingFormula(Formula):
    def __init__(self, group: Any, format: str, **terms: Any) -> None:
        super().__init__(format, **terms)
        self.group = group

    def attend(self, problem: Problem) -> Attended:
        results = (kernels.forward(part, torch.float32) for part in self._parts(problem))
        out, lse = next(results)
        for part_out, part_lse in results:
            kernels.merge(out, lse, part_out, part_lse)
        return Attended(rounded(out, problem.q.dtype), lse)

    def differentiate(self, problem: Problem, attended: Attended, dout: Tensor) -> Gradients:
        delta = kernels.row_sums(attended.output, dout, attended.lse)
        need_dbias, need_dsinks = self.wanted[3:]
        bias = problem.bias
        dbias = zeros(bias.shape, torch.float32, bias.device) if need_dbias and bias is not None else None
        arriving = None
        for part in self._parts(problem):
            found = kernels.backward(part, dout, attended.lse, delta, torch.float32, need_dbias, need_dsinks)
            if arriving is None:
                dq, dsinks, dkv = found.dq, found.dsinks, _joined(found.dk, found.dv)
            else:
                elementwise.copy(dq, found.dq, add=True)
                dkv = arriving.wait()
                for total, term in zip(_halves(dkv, problem), (found.dk, found.dv), strict=True):
                    elementwise.copy(total, term, add=True)
            arriving = _Transfer(dkv, self.group)  # The last transfer brings the gradients home.
            if dbias is not None and found.dbias is not None:
                for total, term in _bias_columns(dbias, found.dbias, part):
                    elementwise.copy(total, term, add=True)
        assert arriving is not None
        dq, dk, dv = (rounded(x, dout.dtype) for x in (dq, *_halves(arriving.wait(), problem)))
        return Gradients(dq, dk, dv, dbias, dsinks)

    def _parts(self, problem: Problem) -> Iterator[Problem]:
        """This rank's queries with each rank's keys. Its own come first, and only they have the sinks."""
        rank, ranks = problem.keys.rank, problem.keys.ranks
        kv = _joined(problem.k, problem.v)
        for step in range(ranks):
            transfer = _Transfer(kv, self.group) if step < ranks - 1 else None
            k, v = _halves(kv, problem)
            part = dataclasses.replace(
                problem,
                k=k,
                v=v,
                keys=problem.keys._replace(rank=(rank - step) % ranks),
                sinks=None if step else problem.sinks,
                dropout=problem.dropout.stream(rank * ranks + step),
            )
            yield _with_own_bias(part)
            if transfer is not None:
                kv = transfer.wait()


def _joined(k: Tensor, v: Tensor) -> Tensor:
    """One message, with each value after its key."""
    width = k.shape[3]
    kv = k.new_empty((*k.shape[:3], width + v.shape[3]))
    elementwise.copy(kv[..., :width], k)
    elementwise.copy(kv[..., width:], v)
    return kv


def _halves(kv: Tensor, problem: Problem) -> tuple[Tensor, ...]:
    return kv.split([problem.k.shape[3], problem.v.shape[3]], dim=3)


def _with_own_bias(part: Problem) -> Problem:
    """The caller's bias has a column for every key, and the kernels want those of the part's keys."""
    if part.bias is None or part.bias.shape[3] == 1:
        return part
    own = part.bias.new_empty((*part.bias.shape[:3], part.k.shape[1]))
    for source, destination in _bias_columns(part.bias, own, part):
        elementwise.copy(destination, source)
    return dataclasses.replace(part, bias=own)


def _bias_columns(whole: Tensor, own: Tensor, part: Problem) -> list[tuple[Tensor, Tensor]]:
    """Matching views of a tensor with columns for all keys, and of one with columns for the part's."""
    if whole.shape[3] == 1:
        return [(whole, own)]
    chunks, rank = whole.tensor_split(2 * part.keys.ranks, dim=3), part.keys.rank
    return list(zip((chunks[rank], chunks[-1 - rank]), own.tensor_split(2, dim=3), strict=True))
