"""`conformance diff`."""

from pathlib import Path

import click

from conformance.cli.terminal import say
from conformance.report.diff import Change, Diff, compare, render_diff
from conformance.report.output import write_page
from conformance.report.words import ClauseTitles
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
    titles = diff.titles
    lines = [f"{name}: {old} -> {new}" for name, old, new in diff.settings()]
    lines += dict.fromkeys(f"Note: {run.header.note}" for run in (diff.old, diff.new) if run.header.note)
    lines += map(titles.within, diff.new_problems)
    for title, changes in diff.sections.items():
        if not changes:
            continue
        lines += ["", f"{title}: {len(changes):,}"]
        if changes is diff.new_failures:
            lines += _causes(diff, limit)
        elif changes is diff.unchecked:
            lines += _reasons(diff, limit)
        else:
            lines += _changes(changes, titles, "  ", limit)
    added = f", {diff.added:,} newly checked" if diff.added else ""
    return [*lines, "", f"{diff.verdict.capitalize()}: {count(diff.compared, 'case')} compared{added}."]


def _causes(diff: Diff, limit: int | None) -> list[str]:
    causes, titles, lines = diff.causes(), diff.titles, []
    change_of = {id(change.record): change for change in diff.new_failures}
    for cause in causes[:limit]:
        heading = titles.plain(cause.clause) if cause.clause else cause.title
        lines += [f"  {heading}: {count(len(cause.records), 'case')}", f"    {cause.symptom}"]
        changes = [change_of[id(record)] for record in cause.records]
        lines += _changes(changes, titles, "    ", limit and 1)
        lines.append(f"    {repeat_command(diff.new.header, cause.smallest)}")
    return lines + _rest(len(causes), limit, "  ", "more cause")


def _reasons(diff: Diff, limit: int | None) -> list[str]:
    groups, titles, lines = diff.unchecked_by_reason(), diff.titles, []
    for reason, changes in groups[:limit]:
        lines.append(f"  {reason} ({count(len(changes), 'case')})")
        lines += _changes(changes, titles, "    ", limit and 1)
    return lines + _rest(len(groups), limit, "  ", "more reason")


def _changes(changes: list[Change], titles: ClauseTitles, indent: str, limit: int | None) -> list[str]:
    lines = [
        f"{indent}{change.record.case} on {change.record.device}: {titles.within(change.detail)}"
        for change in changes[:limit]
    ]
    return lines + _rest(len(changes), limit, indent, "more case")


def _rest(total: int, limit: int | None, indent: str, noun: str) -> list[str]:
    return [f"{indent}and {count(total - limit, noun)} (--all lists them)"] if limit and total > limit else []
