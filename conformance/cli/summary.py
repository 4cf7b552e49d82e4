"""What a run found, for the terminal. The verdict comes last, where the eye lands."""

import shlex
from collections import defaultdict
from pathlib import Path

import click
from rich.console import Console

from conformance.cli import coverage
from conformance.cli.terminal import console, listed, wrapped
from conformance.runs.assessment import Assessment, explain_command, repeat_command
from conformance.runs.cures import hints
from conformance.runs.outcomes import OUTCOMES, tally
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES, Run
from conformance.text import count, inert

_MESSAGE_LINES = 8

details_flag = click.option(
    "--details",
    is_flag=True,
    help="Print the table of clauses, and every reason why something was not checked.",
)


def print_summary(
    run: Run, assessment: Assessment, folder: Path, details: bool, resumable: bool = False
) -> None:
    """`folder` holds the run's results and its report."""
    out = console()
    out.print()
    for title, lines in (coverage.in_detail if details else coverage.in_brief)(run, assessment).items():
        if lines:
            out.print(title, style="bold")
            out.print("\n".join(lines))
    _failures(out, run)
    for hint in hints(run.records):
        out.print(f"\n{wrapped(hint, hang=0)}", style="yellow")
    if assessment.problems:
        out.print("\nProblems", style="bold red")
        out.print("\n".join(wrapped(problem, 2) for problem in assessment.problems))
    if resumable and assessment.unfinished:
        _command(out, shlex.join(["conformance", "run", "--resume", "--out", str(folder)]))
    _verdict(out, run, assessment)
    out.print(inert(f"Report: {folder / 'index.html'}"))
    if not details:
        out.print(inert(f"More: {shlex.join(['conformance', 'report', str(folder), '--details'])}"))


def _heading(run: Run, key: str) -> str:
    """Of a broken clause, or of the outcome of a case that names none."""
    if key in OUTCOMES:
        return f"{OUTCOMES[key].word.capitalize()}: {OUTCOMES[key].meaning.removesuffix('.').lower()}"
    return f"Broken: {key}  {run.header.clauses.get(key, '')}".rstrip()


def _command(out: Console, command: str) -> None:
    out.print(inert(f"  {command}"), style="cyan")


def _failures(out: Console, run: Run) -> None:
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in run.records:
        if record.outcome in BAD_OUTCOMES:
            for key in run.unexpected(record) or [record.outcome]:
                groups[key].append(record)
    for key, records in sorted(groups.items(), key=lambda group: (-len(group[1]), group[0])):
        smallest = min(records, key=Record.simplicity)
        layers = ", ".join(sorted({record.layer for record in records if record.layer}))
        devices = ", ".join(sorted({record.device for record in records}))
        where = f"{count(len(records), 'case')}{layers and ' of '}{layers} on {devices}"
        out.print(f"\n{wrapped(_heading(run, key))}", style="bold red")
        out.print(wrapped(f"In {where}. The smallest is {smallest.case}", 2, hang=0))
        out.print("\n".join(_what_happened(smallest, key)))
        _command(out, explain_command(run.header, smallest) or repeat_command(run.header, smallest))


def _what_happened(record: Record, clause: str) -> list[str]:
    """A stack keeps its lines, so that an editor can follow them."""
    text, looks = record.message, []
    if finding := next((finding for finding in record.findings if finding.clause == clause), None):
        text = ", ".join(filter(None, [f"step {finding.step}", finding.tensor])) + f": {finding.message}"
        looks = [wrapped(f"Looks like: {finding.pattern}", 4)] if finding.pattern else []
    first, *stack = [line[:400] for line in text.splitlines()[:_MESSAGE_LINES]] or [""]
    return [wrapped(first, 4), *(inert(f"    {line}") for line in stack), *looks]


def _verdict(out: Console, run: Run, assessment: Assessment) -> None:
    header = run.header
    outcomes = listed(tally({**assessment.outcomes, "unfinished": len(assessment.unfinished)}).split(", "))
    devices = ", ".join(
        device.name + (" (simulated)" if device.simulated else "") for device in run.devices_used()
    )
    out.print()
    if header.note:
        out.print(wrapped(f"Note: {header.note}"), style="yellow")
    out.print(
        inert(f"{header.subject}: {assessment.verdict}"),
        style="bold green" if assessment.conforms else "bold red",
    )
    out.print(wrapped(f"{outcomes or 'No case ran'}; level {header.level}{devices and '; on '}{devices}"))
