"""Keeps a run's records, and the part of its plan that follows from them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from conformance import cases
from conformance.errors import UsageError
from conformance.runner import folder, planning
from conformance.runner.hosts import Host
from conformance.runner.selection import admits
from conformance.runner.settings import Settings
from conformance.runs import expectations, results
from conformance.runs.outcomes import word
from conformance.runs.reasons import refusal
from conformance.runs.records import Record
from conformance.runs.results import RAISED, DeviceInfo, Run


class Listener(Protocol):
    def begin(self, run: Run, workers: int) -> None: ...

    def extend(self, reduced: int) -> None:
        """The plan has gained that many items."""

    def record(self, record: Record) -> None: ...

    def warn(self, message: str) -> None: ...


class Recorder:
    """Completes each worker's record with what only the controller knows, and stores it."""

    def __init__(
        self,
        run: Run,
        settings: Settings,
        selected: Sequence[cases.Case],
        entries: Sequence[expectations.Entry],
        out: Path,
        listener: Listener,
    ) -> None:
        self._run, self._settings, self._entries = run, settings, entries
        self._out, self._listener = out, listener
        self._selected = {case.id: case for case in selected}  # also those of other shards
        self._simulated = {device.name for device in run.header.devices if device.simulated}
        self.fatal_trials: set[str] = set()

    def add(self, record: Record) -> None:
        case = self._case(record.case)
        record.layer, record.size = case.layer, record.size or case.size
        record.simulated |= record.device in self._simulated
        if record.reduced and not admits(self._settings.keyword, self._case(record.reduced)):
            record.reduced = ""
        if record.outcome == "unsupported":
            self._apply_requirements(record)
        self._apply_expectations(record)
        self._run.records.append(record)
        if not self.restore():
            folder.add(record, self._out)
        self._listener.record(record)

    def add_fatal_trial(self, record: Record) -> None:
        """A case that ended its worker in the search for a reduced case becomes one, with that record."""
        if record.case in self.fatal_trials:
            return
        self.fatal_trials.add(record.case)
        if record.case in self._planned() or not admits(self._settings.keyword, self._case(record.case)):
            self._listener.warn(f"a worker was lost in a trial of {record.case} ({word(record.outcome)})")
        else:
            self._extend_plan([(record.case, record.device)])
            self.add(record)

    def plan_reduced(self, devices: dict[Host, list[DeviceInfo]]) -> None:
        """Adds the cases that records point to, each once and on the devices that its id gives it."""
        owed = [self._case(case) for case in sorted(self._run.originals().keys() - self._planned())]
        if owed:
            self._extend_plan(planning.assign(owed, devices, self._settings))

    def _extend_plan(self, items: list[planning.Item]) -> None:
        header = self._run.header
        added = [self._case(case) for case in dict(items)]
        header.planned += items
        header.reduced += [case.id for case in added]
        joint = [case.id for case in added if planning.needs_several_devices(case)]
        header.multi_device = list(dict.fromkeys(header.multi_device + joint))
        folder.rewrite(self._run, self._out)
        self._listener.extend(len(items))

    def _planned(self) -> set[str]:
        return {case for case, _ in self._run.header.planned}

    def _case(self, case_id: str) -> cases.Case:
        return self._selected.get(case_id) or cases.parse(case_id)

    def restore(self) -> bool:
        if restored := folder.restore(self._run, self._out):
            self._listener.warn(
                f"{self._out / results.FILE_NAME} was deleted or emptied, and is written again"
            )
        return restored

    def _apply_expectations(self, record: Record) -> None:
        reduced = record.case not in self._selected
        expectations.apply(self._entries, self._case(record.case), record, reduced)

    def _apply_requirements(self, record: Record) -> None:
        """`checked` arrives holding the clauses that the case would have checked."""
        missed = [
            name for name in self._run.header.required if name == record.layer or name in record.checked
        ]
        record.checked = {}
        if missed:
            record.outcome, record.clauses = "fail", [RAISED]
            record.message = f"{results.REQUIRED} {', '.join(missed)}: {refusal(record.message).text}"

    def take_over(self, earlier: Run) -> None:
        old, new = earlier.header, self._run.header
        reduced = set(old.reduced)
        chosen = [item for item in old.planned if item[0] not in reduced]
        devices = {device.name for device in new.devices}
        for what, same in {
            "subject": old.subject == new.subject,
            "cases or devices": sorted(chosen) == sorted(new.planned)
            and devices.issuperset(device for _, device in old.planned),
            "--require": old.required == new.required,
            "versions": old.versions == new.versions,
        }.items():
            if not same:
                raise UsageError(
                    f"cannot resume: the run in {self._out} differs in its {what}; it was: {old.command}"
                )
        new.started, new.command = old.started, old.command
        new.planned, new.reduced, new.multi_device = old.planned, old.reduced, old.multi_device
        planned = set(new.planned)
        self._run.records = [record for record in earlier.records if (record.case, record.device) in planned]
        for record in self._run.records:
            self._apply_expectations(record)
