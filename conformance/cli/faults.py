"""`conformance faults`."""

import json
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from conformance.cases import LEVELS
from conformance.errors import UsageError
from conformance.files import write_text
from conformance.report.attachments import FORMAT
from conformance.subjects.entries import Fault, faults, omissions, variants

if TYPE_CHECKING:
    from conformance.faults.hunt import Result

FILE_NAME = "faults.json"


@click.command("faults")
@click.argument("words", nargs=-1, metavar="[WORD]...")
@click.option(
    "--level",
    type=click.Choice(LEVELS),
    default="quick",
    show_default=True,
    help="Faults that need a higher level are not run.",
)
@click.option("--list", "listing", is_flag=True, help="Describe the faults, and run nothing.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help=f"Write {FILE_NAME} there. In a run's folder, `conformance report DIR` then shows it.",
)
def command(words: tuple[str, ...], level: str, listing: bool, out: Path | None) -> None:
    """Test the suite itself: plant each bug of its catalogue in a correct layer, and say what catches it.

    With WORDs, only the faults whose id contains one. The exit status is 1 if a fault was missed or none ran.
    """
    chosen = _select(words)
    if listing:
        _describe(chosen, everything=not words)
        return
    from conformance.faults.hunt import hunt

    if out:
        out.mkdir(parents=True, exist_ok=True)
    width = max(len(fault.id) for fault in chosen)
    results = []
    for fault in chosen:
        results.append(result := hunt(fault, level))
        colour = {"caught": "green", "missed": "red", "not run": "yellow"}[result.outcome]
        outcome = click.style(f"{result.outcome:7}", fg=colour)
        click.echo(f"{outcome}  {fault.id:{width}}  {_details(result)}")
    click.echo(f"\n{_summary(results)}")
    if out:
        content = {"format": FORMAT, "level": level, "faults": [asdict(result) for result in results]}
        write_text(out / FILE_NAME, json.dumps(content, indent=1) + "\n")
    outcomes = {result.outcome for result in results}
    sys.exit(0 if "caught" in outcomes and "missed" not in outcomes else 1)


def _select(words: tuple[str, ...]) -> list[Fault]:
    for word in words:
        if not any(word.lower() in name.lower() for name in faults()):
            omitted = omissions().get(word.upper())
            hint = f"it does not apply. {omitted.reason}" if omitted else "see `conformance faults --list`"
            raise UsageError(f"no fault's id contains {word!r}: {hint}")
    return [f for f in faults().values() if not words or any(w.lower() in f.id.lower() for w in words)]


def _details(result: "Result") -> str:
    if result.outcome == "missed":
        return f"by all {result.cases_run} cases of {result.layer}: {result.title}"
    if result.outcome == "not run":
        return result.note
    where = f" on {result.device}" if result.device != "cpu" else ""
    return f"{', '.join(result.clauses)}  {result.case}{where}" + (
        f"  ({result.note})" if result.note else ""
    )


def _summary(results: list["Result"]) -> str:
    count = Counter(result.outcome for result in results)
    usual = Counter(result.allclose for result in results if result.outcome != "not run")
    return (
        f"The suite caught {count['caught']} of {count['caught'] + count['missed']} faults; "
        f"{count['not run']} more were not run.\n"
        f"The usual allclose test caught {usual[True]} of the {usual[True] + usual[False]} that it could try."
    )


def _describe(chosen: list[Fault], everything: bool) -> None:
    for fault in chosen:
        needs = [fault.layer, fault.clause, f"level {fault.level}"]
        needs += ["CUDA source"] * fault.in_cuda + [f"{fault.gpus} GPU"] * bool(fault.gpus)
        source = f" After {fault.source}." if fault.source else ""
        click.echo(f"fault:{fault.id}  ({', '.join(needs)})\n    {fault.title}{source}")
    if everything:
        for variant in variants().values():
            click.echo(f"variant:{variant.id}\n    {variant.title}")
        for row in omissions().values():
            click.echo(f"{row.id} does not apply\n    {row.title} ({row.source}). {row.reason}")
