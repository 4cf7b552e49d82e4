"""Judges a function whose ranks each hold a shard of the classes.

Every rank runs the case as if it were alone, on a wrapper that hands the subject this rank's shard and
gathers the shards' gradients. So each rank's result meets the verdicts of the unsharded one.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.cases.case import Case
from conformance.engine.drive.construction import Offered
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.judge.lockstep import Judge
from conformance.engine.ranks.parallel import RankResult, adopt_findings
from conformance.engine.signals import Malformed, Raised, Unsupported
from conformance.subjects import Subject

CLAUSE = "CE-4"


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return whole.chunk(dist.get_world_size(group), -1)[dist.get_rank(group)].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous()
        shards = [torch.empty_like(grad) for _ in range(dist.get_world_size(ctx.group))]
        dist.all_gather(shards, grad, group=ctx.group)
        return torch.cat(shards, -1), None


def require_support(case: Case, subject: Subject) -> None:
    getattr(Offered(subject.module), case.layer)


def observe(case: Case, namespace: Any, device: str, group: Any) -> RankResult:
    def sharded(logits: Tensor, *args: Any, **keywords: Any) -> Any:
        function = getattr(namespace, case.layer)
        return function(_Shard.apply(logits, group), *args, dist_process_group=group, **keywords)

    log = FindingLog()
    with Judge(Subject("a rank", SimpleNamespace(**{case.layer: sharded})), Data(case), device, log) as judge:
        try:
            judge.take_steps()
        except Malformed as error:
            log.malformed(error)
        except (Raised, Unsupported) as error:  # The pool reports the subject's own exception, with its rank.
            raise error.__cause__ or error from None
    return RankResult(checked=list(log.checked), findings=list(log.findings.values()))


def judge(case: Case, seen: list[RankResult], log: FindingLog) -> None:
    """A wrong value is charged to the sharding, since other cases judge the values on one rank."""
    own = {clause for tensor in ("output", "input.grad") for clause in case.description.clauses(tensor)}
    log.mark(CLAUSE, *(clause for result in seen for clause in result.checked if clause not in own))
    for result in seen:
        for finding in result.findings:
            finding.clause, finding.target = CLAUSE if finding.clause in own else finding.clause, None
    adopt_findings(seen, log)
