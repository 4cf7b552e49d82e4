"""The pytest plugin inside a worker: one test item per (case, device), and one report per item."""

import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytest

from conformance.cases.case import Case, read_id
from conformance.cases.reduction import reduce
from conformance.plain_data import from_plain, to_plain
from conformance.process.inside import forget_output
from conformance.runs.records import Record
from conformance.runs.results import error_record, local_name

Run = Callable[[str, str], tuple[Record, bool]]  # a backend's way to run a case on a device


@dataclass
class Job:
    backend: str
    subject: str
    items: list[tuple[str, str]]  # all of the phase, since xdist names an item by its index
    device: str  # the one to set up before the subject is imported
    gpus: list[int]  # counted among those that the host's CUDA_VISIBLE_DEVICES leaves
    trace_clauses: bool  # find out what an unsupported case would have checked
    reduces: bool  # find out what is left of an unsupported case
    fatal: list[str]  # the trials that have ended a worker


class CaseItem(pytest.Item):
    def runtest(self) -> None:
        raise NotImplementedError("`pytest_runtest_protocol` runs the case")


def visible_gpus(gpus: list[int], inherited: str | None) -> str:
    """The CUDA_VISIBLE_DEVICES that leaves just `gpus` of those that `inherited` left."""
    names = inherited.split(",") if inherited else None
    return ",".join(names[gpu].strip() if names else str(gpu) for gpu in gpus)


def _enter(device: str) -> str:
    """Publishes the run's name for the device, and returns this process's: a pinned GPU is cuda:0."""
    os.environ["CONFORMANCE_DEVICE"] = device
    return "cuda:0" if device.startswith("cuda") else local_name(device)


def _restore_import_path() -> None:
    """xdist puts the working directory first, where a file of the user's would hide an installed module.

    The worker would then check another subject than the one whose version the run records.
    """
    here = os.getcwd()
    if sys.path[0] == here:
        del sys.path[0]
    if rest := os.environ.pop("PYTHONPATH", "").removeprefix(here + os.pathsep):
        os.environ["PYTHONPATH"] = rest


def _report(item: pytest.Item, case: str, record: Record) -> None:
    properties: list[tuple[str, object]] = [("record", json.dumps(to_plain(record)))]
    location = ("", None, case)
    report = pytest.TestReport(item.nodeid, location, {}, "passed", None, "call", user_properties=properties)
    item.config.hook.pytest_runtest_logreport(report=report)


def pytest_configure(config: pytest.Config) -> None:
    if job := getattr(config, "workerinput", {}).get("conformance"):
        _restore_import_path()
        config.pluginmanager.register(Worker(from_plain(Job, json.loads(job))))


class Worker:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.subject: Any = None
        self._refusals: dict[tuple[str, str], str | None] = {}  # of each (case, device) that has run here
        # CUDA reads this once, when it starts. A probe that has started it saw just these GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus(job.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        if self.job.items:
            self._load()
        session.items = [
            CaseItem.from_parent(session, name=case, nodeid=str(index))
            for index, (case, _) in enumerate(self.job.items)
        ]
        session.testscollected = len(session.items)
        session.config.hook.pytest_collection_finish(session=session)
        return True

    def _load(self) -> None:
        gc.disable()  # imports make many objects and no garbage
        try:
            backend = importlib.import_module(self.job.backend)
            self.subject = backend.LoadedSubject(
                self.job.subject, _enter(self.job.device), self.job.trace_clauses
            )
        except BaseException:
            # The controller treats every failure to start alike: it reads the output and tries again.
            traceback.print_exc()
            os._exit(1)
        gc.freeze()  # torch's own objects never die, and would be walked by every full collection
        gc.enable()

    def pytest_sessionfinish(self) -> None:
        gc.freeze()  # or the exit would spend half a second on what the cases have imported

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Cases have no fixtures, so pytest's set-up and tear-down reports would only triple the traffic."""
        case, device = self.job.items[int(item.nodeid)]
        record, healthy = self._run(item, self.subject.run, case, device)
        if record.outcome == "unsupported" and healthy and self.job.reduces:
            found = reduce(read_id(case), record.message, lambda trial: self._try(item, trial, device))
            if found:
                record.reduced, record.lacks = found.case.id, found.lacks
        _report(item, case, record)
        if not healthy:
            os._exit(0)  # the report is already in the pipe, and xdist replaces a worker that vanishes
        return True

    def _run(self, item: pytest.Item, run: Run, case: str, device: str) -> tuple[Record, bool]:
        """The controller learns which case this is, and starts its clock."""
        forget_output()
        item.config.hook.pytest_runtest_logstart(nodeid=item.nodeid, location=("", None, case))
        try:
            record, healthy = run(case, _enter(device))
        except BaseException as error:
            record, healthy = error_record(case, device, error), False
        self._refusals[case, device] = record.message if record.outcome == "unsupported" else None
        return record, healthy

    def _try(self, item: pytest.Item, trial: Case, device: str) -> str | None:
        """Why the subject refuses it, if it does. After a death here, another worker begins `item` again."""
        if (trial.id, device) not in self._refusals and trial.id not in self.job.fatal:
            record, healthy = self._run(item, self.subject.attempt, trial.id, device)
            if not healthy:
                _report(item, trial.id, record)
                os._exit(0)
        return self._refusals.get((trial.id, device))
