"""Judges attention whose sequences are shared among the ranks.

Every rank runs the case as if it were alone, on a layer that hands the subject this rank's chunks and gathers
all ranks' results. So the values meet the verdicts of one rank, the reading of the dropout mask included.
A block's children see only the chunks, so a block gets the statistical verdict on the whole.
"""

import os
from dataclasses import replace
from functools import partial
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
from conformance.layers.attention import SINK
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
    dim, packed = int(case.layout == "bshd"), case.layout == "thd"

    def chunks(x: Tensor, side: str, keywords: dict[str, Any]) -> _Chunks:
        offsets = keywords[f"cu_seqlens_{side}_padded"].tolist() if packed else [0, x.shape[dim]]
        return _Chunks(offsets, dim, group)

    def whole_forward(x: Tensor, *kv: Tensor, **keywords: Any) -> Any:
        """Attention takes K and V after Q. A block may have `encoder_output` in their place."""
        for name in keywords.keys() & {"cu_seqlens_q", "cu_seqlens_kv"} if packed else ():
            keywords.setdefault(f"{name}_padded", keywords[name])  # As Megatron does, even without gaps.
        queries = chunks(x, "q", keywords)
        kv = tuple(chunks(one, "kv", keywords).scatter(one) for one in kv)
        if (encoded := keywords.get("encoder_output")) is not None:
            keywords["encoder_output"] = chunks(encoded, "kv", keywords).scatter(encoded)
        if (bias := keywords.get("core_attention_bias")) is not None:
            keywords["core_attention_bias"] = _Chunks([0, bias.shape[2]], 2, group).scatter(bias)
        if kv:  # It has to see the gaps for itself.
            keywords.pop("pad_between_seqs", None)
        try:
            output = forward(queries.scatter(x), *kv, **keywords)
        except (AssertionError, ValueError) as error:
            if may_be_refused(case) and raised_by_subject(error):
                raise Unsupported(f"refused under context parallelism: {error}") from None
            raise
        return queries.gather(output)

    return whole_forward


def _whole_gradient(name: str, group: Any, grad: Tensor) -> Tensor:
    """The sum of the ranks' parts. A sink's may be whole on each already, as it is in Transformer Engine."""
    grads = [torch.empty_like(grad) for _ in range(dist.get_world_size(group))]
    dist.all_gather(grads, grad.contiguous(), group=group)
    is_whole = name.endswith(SINK) and all(torch.equal(grad, other) for other in grads)
    return grad if is_whole else torch.stack(grads).sum(0)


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
        for name, parameter in layer.named_parameters():
            parameter.register_hook(partial(_whole_gradient, name, group))
        # Only the caller can be asked to make the ranks' dropout differ.
        torch.manual_seed(dist.get_rank(group))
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
    log.comparisons += first.comparisons
    for finding in first.findings:
        log.add(replace(finding, target=None))
