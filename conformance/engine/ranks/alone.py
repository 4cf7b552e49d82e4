"""A rank that runs a case as if it were alone, behind a wrapper that shards and gathers for the subject."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.engine.composite.judge import CompositeJudge
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.judge.lockstep import Judge
from conformance.engine.signals import Malformed
from conformance.layers.kinds.composite.base import Composite
from conformance.runs.records import Comparison, Finding
from conformance.subjects import Subject


@dataclass
class Verdicts:
    checked: dict[str, float | None]  # each clause, with the share of its bound that was used
    findings: list[Finding]
    comparisons: list[Comparison]


class Move(torch.autograd.Function):
    """`apply(x, there, back)` is `there(x)`, and its gradient goes `back`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


def observe(case: Case, wrapped: Subject, device: str) -> Verdicts:
    log, kind = FindingLog(), CompositeJudge if isinstance(case.description, Composite) else Judge
    with kind(wrapped, Data(case), device, log) as judge:
        try:
            judge.take_steps()
        except Malformed as error:
            log.malformed(error)
    return Verdicts(log.checked, list(log.findings.values()), log.comparisons)
