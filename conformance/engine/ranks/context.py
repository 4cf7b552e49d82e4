"""Judges attention whose sequences are shared among the ranks.

Every rank runs the case as if it were alone, on a layer that hands the subject this rank's chunks and gathers
all ranks' results. So the values meet the verdicts of one rank, the reading of the dropout mask included.
"""

import os
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.context_rules import may_be_refused
from conformance.engine.drive.construction import Offered
from conformance.engine.finding_log import FindingLog
from conformance.engine.ranks import alone
from conformance.engine.signals import Unsupported, raised_by_subject
from conformance.subjects import Subject
from conformance.subjects.subject import from_module

BATCHING = "NVTE_BATCH_MHA_P2P_COMM"


class _Chunks:
    """Which places along one dimension each rank holds, of sequences that begin at `offsets`."""

    def __init__(self, offsets: list[int], dim: int, group: Any) -> None:
        self.dim, self.group = dim, group
        ranks = dist.get_world_size(group)
        cut = [
            places.tensor_split(2 * ranks) for places in torch.arange(offsets[-1]).tensor_split(offsets[1:-1])
        ]
        self.held = [torch.cat([chunks[n] for chunks in cut for n in (r, -1 - r)]) for r in range(ranks)]

    def own(self, whole: Tensor) -> Tensor:
        return whole.index_select(self.dim, self.held[dist.get_rank(self.group)].to(whole.device))

    def whole(self, own: Tensor) -> Tensor:
        parts = [torch.empty(own.shape, dtype=own.dtype, device=own.device) for _ in self.held]
        dist.all_gather(parts, own.contiguous(), group=self.group)
        return torch.cat(parts, self.dim).index_select(
            self.dim, torch.cat(self.held).argsort().to(own.device)
        )

    def scatter(self, whole: Tensor) -> Tensor:
        return alone.Move.apply(whole, self.own, self.whole)

    def gather(self, own: Tensor) -> Tensor:
        return alone.Move.apply(own, self.whole, self.own)


def _shared(case: Case, forward: Any, group: Any) -> Any:
    """`forward`, taking and returning whole sequences."""
    dim = int(case.layout == "bshd")

    def chunks(x: Tensor, side: str, keywords: dict[str, Any]) -> _Chunks:
        if case.layout != "thd":
            return _Chunks([0, x.shape[dim]], dim, group)
        # As Megatron does, pass the offsets even without gaps.
        offsets = keywords.setdefault(f"cu_seqlens_{side}_padded", keywords[f"cu_seqlens_{side}"])
        return _Chunks(offsets.tolist(), dim, group)

    def whole_forward(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
        queries, keys = chunks(q, "q", keywords), chunks(k, "kv", keywords)
        keywords.pop("pad_between_seqs", None)  # The subject has to see the gaps for itself.
        if (bias := keywords.get("core_attention_bias")) is not None:
            keywords["core_attention_bias"] = _Chunks([0, bias.shape[2]], 2, group).scatter(bias)
        try:
            output = forward(queries.scatter(q), keys.scatter(k), keys.scatter(v), **keywords)
        except (AssertionError, ValueError) as error:
            if may_be_refused(case) and raised_by_subject(error):
                raise Unsupported(f"refused under context parallelism: {error}") from None
            raise
        return queries.gather(output)

    return whole_forward


def _whole_gradient(grad: Tensor, group: Any) -> Tensor:
    """Each rank has its part of a sink's gradient, or else all have the whole, as in Transformer Engine."""
    grads = [torch.empty_like(grad) for _ in range(dist.get_world_size(group))]
    dist.all_gather(grads, grad.contiguous(), group=group)
    return grad if all(torch.equal(grad, other) for other in grads) else torch.stack(grads).sum(0)


def require_support(case: Case, subject: Subject) -> None:
    getattr(Offered(subject.module), case.layer)


def observe(case: Case, namespace: Any, device: str, group: Any) -> alone.Verdicts:
    def build(*sizes: Any, **options: Any) -> torch.nn.Module:
        layer = getattr(namespace, case.layer)(*sizes, **options)
        stream = None if device == "cpu" else torch.cuda.Stream(device)
        comm_type = "p2p" if case.context == "batched" else case.context
        set_group = Offered(layer, case.layer).set_context_parallel_group
        set_group(group, dist.get_process_group_ranks(group), stream, comm_type)
        layer.forward = _shared(case, layer.forward, group)
        for parameter in layer.parameters():
            parameter.register_hook(lambda grad: _whole_gradient(grad, group))
        torch.manual_seed(
            dist.get_rank(group)
        )  # Only the caller can be asked to make the ranks' dropout differ.
        return layer

    subject = replace(from_module("a rank", namespace), module=SimpleNamespace(**{case.layer: build}))
    with mock.patch.dict(os.environ, {BATCHING: str(int(case.context == "batched"))}):
        return alone.observe(case, subject, device)


def judge(case: Case, seen: list[alone.Verdicts], log: FindingLog) -> None:
    """The ranks saw the same wholes, so the first speaks for all. The subject's memory was not watched."""
    first = seen[0]
    for clause, used in first.checked.items():
        if not clause.startswith("MEM-"):
            log.mark(clause, used=used)
    for finding in first.findings:
        log.step, finding.target = finding.step, None
        log.show(finding.tensor, "no finding", finding.message, False)
        log.add(finding)
