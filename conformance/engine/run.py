"""Runs one case on one subject, and returns its record."""

import time
import traceback
from pathlib import Path

import torch

from conformance.cases.case import Case
from conformance.cases.rules import claim_needed
from conformance.devices import Device
from conformance.engine import ranks
from conformance.engine.checks import follow_up
from conformance.engine.composite.judge import CompositeJudge
from conformance.engine.drive import capacity, streams
from conformance.engine.drive.construction import require_recipe, require_sizes
from conformance.engine.drive.loop import CASE_FILE
from conformance.engine.drive.phrases import IGNORED_RECIPE
from conformance.engine.drive.settings import torch_settings
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.judge.lockstep import Judge
from conformance.engine.ranks.pool import RankFailure
from conformance.engine.signals import Malformed, Raised, Skipped, Unsupported
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.recipes import RECIPES
from conformance.runs.records import Finding, Outcome, Record
from conformance.subjects import Subject


def run_case(case: Case, subject: Subject, device: Device) -> Record:
    """Nothing that the subject does makes this raise."""
    record = Record(
        case.id, device.name, "pass", layer=case.layer, simulated=device.simulated, size=case.size
    )
    log, started = FindingLog(), time.perf_counter()
    try:
        if (claim := claim_needed(case)) and claim not in subject.claims:
            raise Unsupported(f"the case is only for subjects that claim {claim}")
        device.activate()
        if case.fp8 or case.nested:
            require_recipe(subject, RECIPES[case.recipe if case.fp8 else IGNORED_RECIPE])
        if case.ranks:
            ranks.judge_case(case, subject, device, log)
        else:
            judge_case(new_judge(case, subject, device, log), device)
            if not (log.informative or log.findings):
                raise Skipped("uninformative: zeros, or the previous answer, would pass every comparison")
    except Skipped as error:
        record.outcome, record.message = "skipped", str(error)
    except Unsupported as error:
        _end_early(record, log, subject, "unsupported", str(error)[:2000])
    except Raised as error:
        _end_early(record, log, subject, error.outcome, str(error)[:2000] + _origin(error))
    except RankFailure as failure:
        _end_early(record, log, subject, failure.outcome, str(failure)[:40_000])
    log.fill(record)
    if record.clauses and record.outcome != "error":
        record.outcome = "fail"
    if record.outcome in ("unsupported", "skipped"):
        record.checked = {}
    record.seconds = round(time.perf_counter() - started, 4)
    return record


def new_judge(case: Case, subject: Subject, device: Device, log: FindingLog) -> Judge:
    kind = CompositeJudge if isinstance(case.description, Composite) else Judge
    return kind(subject, Data(case, capacity.reference_device(case, device)), device.torch_device, log)


def judge_case(judge: Judge, device: Device) -> None:
    """Takes the case's steps and its check, with torch's settings in place. The device is active."""
    case, subject = judge.case, judge.subject
    require_sizes(subject, [*(rows * case.repeat for rows in case.m_splits), *case.widths])
    with capacity.room(case, device), streams.surroundings(case, device), torch_settings(subject), judge:
        try:
            judge.take_steps()
            follow_up(judge)
        except Malformed as error:
            judge.log.malformed(error)


def _end_early(record: Record, log: FindingLog, subject: Subject, outcome: Outcome, message: str) -> None:
    """Our own subjects may lack nothing."""
    record.message = message
    if outcome == "skipped" and subject.ours:
        outcome = "error"
    if not log.findings:
        record.outcome = outcome
    if outcome == "error" or (outcome == "unsupported" and subject.ours):
        log.show("exception", "none", message.partition("\n")[0][:200], False)
        log.add(Finding("RUN-1", "state", log.step, "exception", message))


def _origin(error: Exception) -> str:
    """The innermost frame that is not torch's, the launcher's or the simulator's."""
    frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
    library = (f"{Path(torch.__file__).parent}/", "/fastimpl/runtime/", "/fastimpl/simulator/", CASE_FILE)
    frame = next((f for f in reversed(frames) if not any(part in f.filename for part in library)), frames[-1])
    return f" (in {frame.name}, {Path(frame.filename).name}:{frame.lineno})"
