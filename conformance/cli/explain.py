"""`conformance explain`."""

import contextlib
import os
import shlex
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance import cases
from conformance.cli.terminal import say, wrapped
from conformance.contract import CLAUSES
from conformance.devices import Device, parse_device
from conformance.errors import UsageError
from conformance.explain.shrink import action_at, symptom
from conformance.runner import flags
from conformance.runs.cures import advice
from conformance.runs.outcomes import word
from conformance.runs.reasons import reason_of
from conformance.runs.records import Record
from conformance.text import count

if TYPE_CHECKING:
    from conformance.explain.case_runner import CaseRunner

MOST_STEPS = 16


@click.command("explain")
@click.argument("case")
@click.argument("subject", default="fastimpl")
@flags.comma_list("--devices", "As for `conformance run`. The first on which the case fails is used.")
@flags.out(Path("reports/explain"), "Where to write the script.")
@flags.timeout("The time allowed for one case. Default: 300.", default=300)
@click.option("--pdb", is_flag=True, help="Stop in the debugger where the smallest case first goes wrong.")
def command(case: str, subject: str, devices: list[str], out: Path, timeout: float, pdb: bool) -> None:
    """Shrink a failing CASE, say where and how it first goes wrong, and write a script that repeats it.

    CASE is an id such as Linear:fused:micro-2. A red `conformance run` prints the whole command for each
    failure. SUBJECT is as for `conformance run`, and by default fastimpl.

    The exit status is 0 if CASE passes on SUBJECT, and 1 if it fails or is not checked.
    """
    parsed, named = _parse(case, subject), [parse_device(name) for name in devices]
    from conformance.explain.case_runner import IsolatedCaseRunner

    with contextlib.closing(IsolatedCaseRunner(subject)) as runner:
        outcomes = []
        for device in runner.devices(named):
            record = runner.run(parsed, device, timeout)
            where = f"{subject} on {device.name}{' (simulated)' * device.simulated}"
            say(f"{parsed.id} with {where}: {word(record.outcome)}")
            if symptom(record):
                smallest = _explain(record, runner, device, out, timeout)
                break
            outcomes.append(record.outcome)
            if reason := reason_of(record):
                say(wrapped(f"Not checked: {reason.text}"))
        else:
            raise SystemExit(int("pass" not in outcomes))
    again = ["conformance", "run", subject, "--case", smallest.case, "--devices", device.name]
    _field("Again", shlex.join([*again, "--out", "reports/repeat"]))
    if pdb:
        _debug(smallest, subject, device)
    raise SystemExit(1)


def _parse(case: str, subject: str) -> cases.Case:
    if subject.partition(":")[0] in cases.CLASSES and case.partition(":")[0] not in cases.CLASSES:
        raise UsageError(f"the case comes first: {shlex.join(['conformance', 'explain', subject, case])}")
    if case in CLAUSES or (case not in cases.CLASSES and os.path.exists(case)):
        raise UsageError(
            f"explain takes the id of a case, such as Linear:fused, and not {case}; "
            "`conformance report RUN` prints the command for each of a run's failures"
        )
    return cases.parse(case)


def _field(name: str, text: str) -> None:
    say(f"{name + ':':12}{textwrap.indent(text.rstrip(), ' ' * 12).lstrip()}")


def _prose(name: str, text: str) -> None:
    _field(name, textwrap.dedent(wrapped(text, 12, hang=0)))


def _explain(failure: Record, runner: "CaseRunner", device: Device, out: Path, timeout: float) -> Record:
    from conformance.explain.explanation import choose, explain, save

    if failure.findings:
        first = failure.findings[0]
        action = action_at(failure, first.step)[1]
        say(f"It first goes wrong at step {first.step} ({action}), in {first.tensor}.")
    explanation = explain(failure, runner, device, timeout)
    record = explanation.record
    say("")
    effort = count(explanation.trials, "trial") if explanation.finished else "stopped for time"
    _field("Smallest", f"{record.case}  ({effort})")
    if record.findings:
        _describe(record, explanation.stage)
    else:
        _field(word(record.outcome).capitalize(), record.message)
    if declaration := runner.cure(failure, device, timeout):
        _prose("Declare", advice(declaration, "The case"))
    script, trial = choose(runner.scripts(record, device, timeout), record)
    notes = [trial]
    notes += ["it needs the suite to set the case up"] * (not script.standalone)
    _field("Script", f"{save(script, record, out)}  ({'; '.join(notes)})")
    return record


def _describe(record: Record, stage: str) -> None:
    first, clause = record.findings[0], CLAUSES[record.findings[0].clause]
    _prose("Clause", f"{clause.id} {clause.title}. {clause.text}")
    _field("Step", f"{first.step}, {action_at(record, first.step)[1]}")
    _prose("Stage", stage)
    (_field if "\n" in first.message else _prose)("Tensor", f"{first.tensor}: {first.message}")
    if first.pattern:
        _prose("Looks like", first.pattern)
    if others := [f"{f.tensor} ({f.clause}, step {f.step})" for f in record.findings[1:]]:
        _prose("Also wrong", ", ".join(others))
    lines = [line for line in record.steps if line.step <= first.step][-MOST_STEPS:]
    rows = [("step", "tensor", "expected", "observed")]
    rows += [(f"{c.step} {c.action}", c.tensor, c.expected, c.observed + "  <--" * (not c.ok)) for c in lines]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    table = ["  " + "  ".join(map(str.ljust, row, [*widths, 0])) for row in rows]
    say("", *[*table, ""] * bool(lines))


def _debug(record: Record, subject: str, device: Device) -> None:
    from conformance import subjects
    from conformance.explain.inspection import debug

    case = cases.parse(record.case)
    if case.ranks or not record.findings:
        say("--pdb cannot stop in another process, or at a step that is not known. Start from the script.")
    else:
        debug(case, subjects.load(subject), device, record.findings[0])
