"""Judges tensor and sequence parallelism, and the reduction of amax, against the unsharded reference."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.program import Step
from conformance.cases.rank_rules import has_outliers
from conformance.engine.drive.construction import Offered, require_sizes
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.drive.lowering import Lowering
from conformance.engine.drive.primitives import recipes_of
from conformance.engine.drive.reference import reference_loop
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.inputs.memory import dirty_allocator
from conformance.engine.judge.results import judge_memory, judge_results
from conformance.engine.judge.values import ValueJudge
from conformance.engine.ranks import shards
from conformance.engine.ranks.comparison import compare_ranks
from conformance.engine.ranks.shards import PARTIAL, WHOLE, ShardData, Share
from conformance.engine.signals import Malformed
from conformance.runs.records import Finding
from conformance.subjects import Subject

Tensors = dict[tuple[str, int], Tensor | None]  # by name and microbatch


@dataclass
class RankResult:
    """What one rank saw."""

    iterations: list[Tensors] = field(default_factory=list)
    tagged: set[str] = field(default_factory=set)  # parameters whose gradients the caller is asked to sum
    checked: list[str] = field(default_factory=list)  # the clauses that it judged by itself,
    findings: list[Finding] = field(default_factory=list)  # and what it found
    malformed: bool = False


def require_support(case: Case, subject: Subject) -> None:
    getattr(Offered(subject.module), case.layer)
    if case.fp8:
        getattr(Offered(recipes_of(subject.module)), case.fp8_setting.kind.class_name)
    weights = [
        shape for shape in ShardData(case, 0, case.ranks).parameter_shapes().values() if len(shape) == 2
    ]
    tokens = case.m_splits if case.description.grouped else [case.rows // case.ranks]
    require_sizes(subject, [*tokens, case.width, *sum(weights, ())])


def observe(case: Case, namespace: Any, device: str, group: Any) -> RankResult:
    return observe_on(ShardData(case, dist.get_rank(group), case.ranks), namespace, device, group)


def observe_on(data: Data, namespace: Any, device: str, group: Any) -> RankResult:
    """`data` are this rank's."""
    case = data.case
    code = Lowering(case, data, data.dtype)
    code.variables["group"] = group
    code.region_keywords = {"amax_reduction_group": "group"}
    if case.parallel != "off":
        code.extra_keywords = {"tp_size": str(case.ranks)} | (
            {} if case.late_group else {"tp_group": "group"}
        )
    result, log = RankResult(), FindingLog()
    try:
        with dirty_allocator():
            play(TrainingLoop(namespace, code, device), result, ValueJudge(log, data.layer, data.dtype))
    except Malformed as error:
        if (
            error.clause == "API-6" or error.tensor in data.layer.outputs
        ):  # here a shape is a matter of sharding
            error.clause = "API-17" if error.clause == "API-6" else "TP-1"
        log.malformed(error)
        result.malformed = True
    except (AssertionError, ValueError, RuntimeError):
        if not (case.unreduced and log.step == 1):  # a subject may refuse what it cannot get right
            raise
    result.checked, result.findings = list(log.checked), list(log.findings.values())
    return result


def play(loop: TrainingLoop, result: RankResult, values: ValueJudge | None = None) -> RankResult:
    """Takes the case's steps. With `values`, it judges on the way whatever needs no reference."""
    with closing(loop):
        loop.construct()
        result.tagged = {s.label for s in loop.states if getattr(s.parameter, "sequence_parallel", False)}
        seen: Tensors = {}
        steps = loop.code.steps
        for number, step in enumerate(steps, 1):
            if values:
                values.log.step = step.iteration + 1
            loop.perform(number)
            if values and step.action == "forward":
                judge_results(values, loop, step.calls[0])
            if values:
                judge_memory(values.log, loop)
            seen |= _results(loop, step)
            if number == len(steps) or steps[number].action == "start":
                seen |= {(s.label, 0): s.main_grad if s.fused else s.grad for s in loop.states}
                kept = {
                    key: None if t is None else t.detach().to("cpu", copy=True) for key, t in seen.items()
                }
                result.iterations.append(kept)
    return result


def _results(loop: TrainingLoop, step: Step) -> Tensors:
    """Of a microbatch whose backward is over, as matrices."""
    if step.action != "backward":
        return {}
    layer, (call,) = loop.code.layer, step.calls
    found = {name: loop.of(name, call) for name in layer.outputs}
    found |= {f"{name}.grad": loop.of(name, call).grad for name in layer.inputs}
    return {(name, step.microbatch): None if t is None else t.flatten(0, -2) for name, t in found.items()}


def judge(case: Case, seen: list[RankResult], log: FindingLog) -> None:
    judge_with(_judge_values, case, seen, log)


def judge_with(
    judge_values: Callable[[Case, list[RankResult], FindingLog], None],
    case: Case,
    seen: list[RankResult],
    log: FindingLog,
) -> None:
    log.mark("API-17", *(clause for result in seen for clause in result.checked))
    if all(len(result.iterations) == case.steps for result in seen):
        judge_values(case, seen, log)
    elif not any(result.malformed for result in seen):
        outcomes = {"a result" if result.iterations else "a refusal" for result in seen}
        log.require("TP-5", "reduce_amax=False", "a refusal", " and ".join(sorted(outcomes)), show=True)
    for rank, result in enumerate(seen):
        for finding in result.findings:
            log.step, finding.message = finding.step, f"on rank {rank}, {finding.message}"
            log.show(finding.tensor, "no finding", finding.message, False)
            log.add(finding)


def _judge_values(case: Case, seen: list[RankResult], log: FindingLog) -> None:
    # fp32 holds these data exactly, and absorbs eps as it does in the subject.
    reference = play(reference_loop(ShardData(case, 0, 1), torch.float32), RankResult())
    for index, expected in enumerate(reference.iterations):
        log.step, log.action = index + 1, f"forward and backward of step {index + 1}"
        # A delayed scale is 1 in the first step, on every rank.
        recipe = case.fp8_setting.kind if case.fp8 else None
        scales_matter = recipe and recipe.per_tensor and (index > 0 or not recipe.delayed)
        for key, whole in expected.items():
            clause, label, share = _role(case, key[0], seen[0].tagged)
            observed = [result.iterations[index][key] for result in seen]
            _compare(case, "TP-5" if scales_matter else clause, label, share, whole, observed, log)
        if log.findings:
            return


def _role(case: Case, name: str, tagged: set[str]) -> tuple[str, str, Share]:
    """The clause about a tensor, its name in a finding, and how the ranks share it."""
    parameter = case.description.parameters.get(name)
    if parameter is None:
        return "TP-1" if name in case.description.outputs else "TP-2", name, shards.result_share(case, name)
    fused = case.fused and parameter.role == "weight" and name in case.trainable
    label, share = f"{name}.{'main_grad' if fused else 'grad'}", shards.parameter_share(case, parameter)
    if share != WHOLE:
        return "TP-3", label, share
    return "TP-4", label, PARTIAL if name in tagged or shards.data_parallel(case) else WHOLE


def _compare(
    case: Case,
    clause: str,
    label: str,
    share: Share,
    whole: Tensor | None,
    observed: list[Any],
    log: FindingLog,
) -> None:
    if any((tensor is None) != (whole is None) for tensor in observed):
        clause = "GRAD-2" if whole is None else "GRAD-1"
    elif share.partial and whole is not None and all(tensor.shape == whole.shape for tensor in observed):
        observed = [torch.stack(observed).double().sum(0)]
    expected = [
        None if whole is None else share.of(whole.double(), r, case.ranks) for r in range(len(observed))
    ]
    # A norm need not be exact, even on these data. Every result is a multiple of 1 / 64, so one that is
    # nearer to the right multiple than to any other has lost no term and gained none.
    # Nor need FP8 be, without outliers. A scale of its own would move a rank's results by three times that.
    bound = 0.5 / 64 if case.description.norm or (case.fp8 and not has_outliers(case)) else 0.0
    compare_ranks(log, case.description, clause, label, expected, observed, bound)
