"""`conformance diff`."""

from pathlib import Path

import click

from conformance.cli.terminal import say
from conformance.report.diff import Diff, compare, render_diff
from conformance.report.output import write_page
from conformance.runs import results
from conformance.runs.assessment import repeat_command
from conformance.text import count

_SHOWN = 10


@click.command("diff")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@click.option("--html", "--out", "page", type=click.Path(path_type=Path), help="Also write a page here.")
@click.option("--all", "everything", is_flag=True, help=f"List every change, not {_SHOWN} of each kind.")
def command(old: Path, new: Path, page: Path | None, everything: bool) -> None:
    """Compare two runs: new failures, fixes, lost coverage, bits and margin.

    OLD and NEW are run folders or results files. The exit status is 1 if NEW has a new failure, or no
    longer checks something that OLD did.
    """
    diff = compare(results.read(old), results.read(new))
    say(*_lines(diff, None if everything else _SHOWN))
    if page:
        say(f"Page: {write_page('diff', render_diff(diff), page)}")
    raise SystemExit(int(diff.regressed))


def _lines(diff: Diff, limit: int | None) -> list[str]:
    lines = [f"{name}: {old} -> {new}" for name, old, new in diff.settings()]
    lines += dict.fromkeys(f"Note: {run.header.note}" for run in (diff.old, diff.new) if run.header.note)
    lines += diff.new_problems
    for title, changes in diff.sections.items():
        if not changes:
            continue
        lines += ["", f"{title}: {len(changes):,}"]
        if changes is diff.new_failures:
            for cause in diff.causes()[:limit]:
                lines.append(f"  {cause.clause} {cause.title} ({count(len(cause.records), 'case')})")
                lines.append(f"    {cause.symptom}")
                lines.append(f"    {repeat_command(diff.new.header, cause.smallest)}")
        lines += [f"  {c.record.case} on {c.record.device}: {c.detail}" for c in changes[:limit]]
        if limit and len(changes) > limit:
            lines.append(f"  and {len(changes) - limit:,} more (--all lists them)")
    added = f", {diff.added:,} newly checked" if diff.added else ""
    return [*lines, "", f"{diff.verdict.capitalize()}: {count(diff.compared, 'case')} compared{added}."]
