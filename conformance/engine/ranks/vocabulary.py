"""Judges a function whose ranks each hold a shard of the classes.

Every rank runs the case as if it were alone, on a wrapper that hands the subject this rank's shard and
gathers the shards' gradients. So each rank's results meet the verdicts of the unsharded ones.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.cases.case import Case
from conformance.engine.drive.construction import Offered
from conformance.engine.finding_log import FindingLog
from conformance.engine.ranks import alone
from conformance.subjects import Subject
from conformance.subjects.subject import from_module

CLAUSE = "CE-4"


def require_support(case: Case, subject: Subject) -> None:
    getattr(Offered(subject.module), case.layer)


def observe(case: Case, namespace: Any, device: str, group: Any) -> alone.Verdicts:
    def own(logits: Tensor) -> Tensor:
        return logits.chunk(case.ranks, -1)[dist.get_rank(group)].clone()

    def whole(shard: Tensor) -> Tensor:
        shards = [shard.new_empty(shard.shape) for _ in range(case.ranks)]
        dist.all_gather(shards, shard.contiguous(), group=group)
        return torch.cat(shards, -1)

    def sharded(logits: Tensor, *args: Any, **keywords: Any) -> Any:
        shard = alone.Move.apply(logits, own, whole)
        return getattr(namespace, case.layer)(shard, *args, dist_process_group=group, **keywords)

    wrapped = replace(from_module("a rank", namespace), module=SimpleNamespace(**{case.layer: sharded}))
    return alone.observe(case, wrapped, device)


def judge(case: Case, seen: list[alone.Verdicts], log: FindingLog) -> None:
    """A wrong value is charged to the sharding, since other cases judge the values on one rank.

    The subject's memory was not watched.
    """
    of_values = [clause for name in ("output", "input.grad") for clause in case.description.clauses(name)]
    charged = dict.fromkeys(of_values, CLAUSE)
    for rank, verdicts in enumerate(seen):
        for clause, used in verdicts.checked.items():
            if not clause.startswith("MEM-"):
                log.mark(charged.get(clause, clause), used=used)
        for finding in verdicts.findings:
            clause = charged.get(finding.clause, finding.clause)
            log.step, message = finding.step, f"on rank {rank}, {finding.message}"
            log.show(finding.tensor, "no finding", message, False)
            log.add(replace(finding, clause=clause, message=message, target=None))
