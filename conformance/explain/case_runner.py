"""Runs cases on a subject for `explain`, in this process or in one that may die."""

import functools
from dataclasses import replace
from typing import Any

from conformance import subjects
from conformance.cases import Case, parse
from conformance.devices import Device, choose_devices
from conformance.engine import run_case
from conformance.errors import UsageError
from conformance.explain import script
from conformance.process.child import Child, ChildDied
from conformance.runner.backend import is_fit_after
from conformance.runner.declarations import cure
from conformance.runs.records import Record
from conformance.runs.results import error_record

START_SECONDS = 600  # for importing the subject


class CaseRunner:
    def __init__(self, subject: str) -> None:
        self.subject = subjects.load(subject)

    def devices(self, named: list[Device]) -> list[Device]:
        return choose_devices(self.subject, named)

    def run(self, case: Case, device: Device, seconds: float) -> Record:
        return run_case(case, self.subject, device)

    def run_and_check(self, case: Case, device: Device) -> tuple[Record, bool]:
        """Returns the record, and whether this process is fit for another case."""
        try:
            record = run_case(case, self.subject, device)
        except Exception as error:
            return replace(error_record(case.id, device.name, error), layer=case.layer), False
        return record, is_fit_after(record, device)

    def cure(self, record: Record, device: Device, seconds: float) -> str:
        """The declaration with which the case would not fail, if any."""
        return cure(parse(record.case), record, self.subject, device)

    def scripts(self, record: Record, device: Device, seconds: float) -> list[script.Script]:
        """The plainer ones first."""
        standalone = script.standalone(record, self.subject, device)
        return [*standalone, script.through_the_suite(record, self.subject, device)]


class IsolatedCaseRunner(CaseRunner):
    """The subject lives in a child process. A crash or a hang costs only the trial that met it."""

    def __init__(self, subject: str) -> None:
        self._name = subject
        self._child: Child | None = None

    def devices(self, named: list[Device]) -> list[Device]:
        return self._must("devices", START_SECONDS, named)

    def run(self, case: Case, device: Device, seconds: float) -> Record:
        try:
            record, fit = self._ask("run_and_check", seconds, case, device)
        except ChildDied as death:
            return Record(case.id, device.name, death.outcome, layer=case.layer, message=str(death))
        if not fit:
            self.close()
        return record

    def cure(self, record: Record, device: Device, seconds: float) -> str:
        if record.outcome != "fail":
            return ""
        try:
            return self._ask("cure", seconds, record, device, seconds)
        except ChildDied:
            return ""

    def scripts(self, record: Record, device: Device, seconds: float) -> list[script.Script]:
        return self._must("scripts", max(seconds, START_SECONDS), record, device, seconds)

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = None

    def _must(self, method: str, seconds: float, *arguments: Any) -> Any:
        try:
            return self._ask(method, seconds, *arguments)
        except ChildDied as death:
            raise UsageError(str(death)) from death

    def _ask(self, method: str, seconds: float, *arguments: Any) -> Any:
        try:
            if self._child is None:
                self._child = Child(f"the process that holds {self._name}")
                self._child.ask(_load, self._name, seconds=START_SECONDS)
            return self._child.ask(_call, self._name, method, arguments, seconds=seconds)
        except ChildDied:
            self.close()
            raise


_runner_for = functools.cache(CaseRunner)


def _load(subject: str) -> None:
    _runner_for(subject)


def _call(subject: str, method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_runner_for(subject), method)(*arguments)
