"""Runs a case up to one of its findings, and shows what was there at that moment."""

import pdb
import sys
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

import refimpl
from conformance.cases.case import Case
from conformance.devices import Device
from conformance.engine.finding_log import FindingLog
from conformance.engine.judge.verdicts import Allowed
from conformance.engine.run import judge_case, new_judge
from conformance.engine.signals import Raised, Unsupported
from conformance.runs.records import Finding
from conformance.subjects import Subject


@dataclass
class Compared:
    """One comparison of the finding's tensor with what was allowed."""

    step: int
    observed: Tensor
    allowed: Allowed
    accumulates: bool


class _Stop(BaseException):
    """Not an Exception, which would be taken for the subject's."""


class Inspection(FindingLog):
    """Stops at the wanted finding, after it has called `visit` while the case's variables still exist."""

    def __init__(self, wanted: Finding, visit: Callable[["Inspection"], None] = lambda _: None) -> None:
        super().__init__()
        self.wanted, self.visit = wanted, visit
        self.history: list[Compared] = []
        self.found: Finding | None = None
        self.error: Exception | None = None

    def run(self, case: Case, subject: Subject, device: Device) -> "Inspection":
        device.activate()
        self.judge = new_judge(case, subject, device, self)
        try:
            judge_case(self.judge, device)
        except _Stop:
            pass
        except (Raised, Unsupported) as error:
            self.error = error
        return self

    def compared(self, name: str, observed: Tensor, allowed: Allowed, accumulates: bool) -> None:
        if name == self.wanted.tensor:
            allowed.exact = allowed.exact.clone()  # the reference goes on to adopt the subject's values
            self.history.append(Compared(self.step, observed, allowed, accumulates))

    def add(self, finding: Finding) -> None:
        if (finding.clause, finding.tensor) == (self.wanted.clause, self.wanted.tensor):
            self.found = finding
            self.visit(self)
            raise _Stop


def debug(case: Case, subject: Subject, device: Device, finding: Finding) -> None:
    """Opens pdb at the finding: in the frame that raised, or else beside the tensors."""

    def stop(inspection: Inspection) -> None:
        judge, runs = inspection.judge, finding.target.runs if finding.target else [0]
        names = {"reference": judge.reference.variables.get("layer"), "recording": recording, "judge": judge}
        if inspection.history and finding.target and finding.target.demand == "value":
            observed, allowed = inspection.history[-1].observed, inspection.history[-1].allowed
            names |= {"found": observed, "expected": allowed.exact, "wrong": allowed.wrong(observed)}
            names |= {"low": allowed.low, "high": allowed.high}
        print(f"Stopped in step {finding.step}, at {finding.tensor}. You have: {', '.join(names)},")
        print("and the variables of the script, such as layer and output_1.")
        sys.stdout.flush()
        pdb.run("pass", {**judge.runs[runs[-1]].variables, "__name__": "explain", **names})

    with refimpl.record() as recording:
        if error := Inspection(finding, stop).run(case, subject, device).error:
            print(f"Stopped at the exception: {error}")
            pdb.post_mortem((error.__cause__ or error).__traceback__)
