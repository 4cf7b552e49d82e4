"""Gives the verdicts on an observation's tensors, each taken whole or window by window."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Sum
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import DTYPES
from conformance.engine.judge import patterns
from conformance.engine.judge.expectation import Accumulation, Expectation
from conformance.engine.judge.values import ValueJudge, Verdict, worst_element, wrong_elements
from conformance.layers.stages import Shape
from conformance.live.observation import Judgement, Observation
from conformance.runs.records import Finding

# These describe the wrong elements alone. The other patterns describe a whole tensor.
_OF_WRONG_ELEMENTS = (patterns.OLD_NAN, patterns.HIDDEN_NAN, patterns.ROUNDED_EARLY)


@dataclass
class _Tally:
    """The windows of one tensor so far."""

    shape: Shape
    clause: str = ""
    windows: int = 0
    slack: float = 0.0  # the norm of an error that would pass,
    size: float = 0.0  # and that of the tensor
    noisy: Finding | None = None
    wrong: list[tuple[float, str, Finding]] = field(default_factory=list)  # each worst miss, and its place
    count: int = 0
    lines: list[Tensor] = field(default_factory=list)  # the rows and the columns that have a wrong element

    def note_wrong(
        self, finding: Finding, observed: Tensor, verdict: Verdict, window: tuple[slice, ...]
    ) -> None:
        wrong = verdict.allowed.wrong(observed)
        window += (slice(None),) * (len(self.shape) - len(window))
        self.wrong.append(
            (*worst_element(observed, verdict.allowed, wrong, [at.start or 0 for at in window]), finding)
        )
        self.count += int(wrong.sum())
        self.lines = self.lines or [wrong.new_zeros(self.shape[:-1]), wrong.new_zeros(self.shape[-1])]
        self.lines[0][window[:-1]] |= wrong.any(-1)
        self.lines[1][window[-1]] |= patterns.as_matrix(wrong).any(0)

    def finding(self, splits: tuple[int, ...]) -> Finding | None:
        if not self.wrong:
            return self.noisy
        miss, where, worst = max(self.wrong, key=lambda one: one[0])
        if self.windows == 1:
            return worst
        clause, pattern = self.clause, patterns.place_of(self.lines[0].flatten(), self.lines[1], splits)
        found = [finding.pattern for *_, finding in self.wrong]
        everywhere = len(found) == self.windows and patterns.without_place(worst.pattern)
        if len(set(found)) == 1 and worst.pattern in _OF_WRONG_ELEMENTS:
            clause, pattern = worst.clause, worst.pattern
        elif miss >= torch.finfo(torch.float64).max:  # an element is not finite
            pattern = "; ".join(filter(None, [patterns.without_place(worst.pattern), pattern]))
        elif everywhere:
            clause, pattern = worst.clause, worst.pattern
        message = wrong_elements(self.count, math.prod(self.shape), where)
        return replace(worst, clause=clause, message=message, pattern=pattern, wrong=None)


class TensorJudge:
    def __init__(self, observation: Observation, device: torch.device) -> None:
        self.observation, self.context, self.device = observation, observation.context, device
        self.spec, self.dtype = self.context.spec, DTYPES[self.context.dtype]
        self._tallies: dict[str, _Tally] = {}

    def values(self) -> ValueJudge:
        log = FindingLog(digest=False)
        log.step = self.context.step
        inputs = [self.observation.given[name] for name in self.spec.inputs]
        return ValueJudge(
            log,
            self.spec,
            self.dtype,
            self.device,
            self.context.fp8 is not None,
            ordinary_data=True,
            inputs=inputs,
        )

    def judge(
        self,
        name: str,
        exact: Tensor,
        part: Sum,
        references_error: Callable[[], Tensor],
        shape: Shape | None = None,
        window: tuple[slice, ...] = (),
    ) -> None:
        """`exact` and `part` are this call's share of `window`, in the tensor when that has `shape`.

        `references_error` gives the error of a correct result there, in the activation dtype.
        """
        tally = self._tallies.setdefault(name, _Tally(tuple(exact.shape if shape is None else shape)))
        values = self.values()

        def seen(tensor: Tensor) -> Tensor:
            return values.widen(tensor.reshape(tally.shape)[window]).contiguous()

        before, observed = self.observation.before.get(name), seen(self.observation.found[name])
        due = self._expectation(name, exact, part, None if before is None else seen(before))
        verdict = values.judge(name, observed, due, rounded_reference=lambda: due.exact + references_error())
        tally.windows, tally.clause = tally.windows + 1, due.clause
        for finding in values.log.findings.values():
            if finding.kind == "statistical":
                tally.noisy = tally.noisy or finding
            elif window:
                tally.note_wrong(finding, observed, verdict, window)
            else:
                tally.wrong.append((0.0, "", finding))
        if verdict.ok:
            allowed = verdict.allowed
            slack = (allowed.high - allowed.low)[allowed.bounded].norm() / 2
            if verdict.noise:
                slack = slack.minimum(
                    verdict.noise.rms_limit * allowed.total.var[allowed.bounded].sum().sqrt()
                )
            tally.slack = math.hypot(tally.slack, float(slack))
            tally.size = math.hypot(tally.size, float(part.mid.nan_to_num(0, 0, 0).norm()))

    def judgement(self) -> Judgement:
        judgement = Judgement()
        for name in [name for name in self.observation.found if name in self._tallies]:
            tally = self._tallies[name]
            if finding := tally.finding(self._splits(name)):
                judgement.findings.append(finding)
            else:
                judgement.resolution[name] = tally.slack / tally.size if tally.size else 0.0
        return judgement

    def _splits(self, name: str) -> tuple[int, ...]:
        return () if name.rpartition(".")[0] in self.spec.parameters else tuple(self.context.splits)

    def _expectation(self, name: str, exact: Tensor, part: Sum, before: Tensor | None) -> Expectation:
        context, dtype = self.context, self.observation.found[name].dtype
        owner, _, attribute = name.rpartition(".")
        parameter = self.spec.parameters.get(owner)
        if not owner:
            return Expectation("VAL-1", exact, dtype, [part], splits=self._splits(name))
        overwrites = attribute == "main_grad" and (
            context.is_first_microbatch or context.handoffs[owner].overwrite
        )
        exact = exact if before is None or overwrites else exact + before
        has_rows = bool(parameter.rows_of(tuple(context.splits)) if parameter else True)
        accumulation = Accumulation(before, [part], has_rows, context.phase == "backward_dw", self.dtype)
        if attribute == "main_grad":
            return accumulation.in_main_grad(exact, dtype)
        due = accumulation.in_grad(parameter.role if parameter else "input", exact, dtype)
        return replace(due, splits=self._splits(name))
