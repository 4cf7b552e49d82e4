"""`conformance compare`."""

from pathlib import Path

import click

from conformance.cli.terminal import say
from conformance.layouts.comparison import Comparison, compare
from conformance.report.output import render, write_page

_SHOWN = 3


@click.command("compare")
@click.argument("first", type=click.Path(path_type=Path))
@click.argument("second", type=click.Path(path_type=Path))
@click.option(
    "--html", "page", type=click.Path(path_type=Path), help="The page. Default: SECOND/compare.html."
)
def command(first: Path, second: Path, page: Path | None) -> None:
    """Compare two records of a training step, and name the first module and tensor that differ.

    FIRST and SECOND are folders that conformance.record_step wrote: on one rank and under some parallel
    layout, or before and after an upgrade. The exit status is 1 if a gradient differs by more than rounding
    explains, or if half of them or more could not be judged.
    """
    comparison = compare(first, second)
    say(*_lines(comparison))
    say(f"Page: {write_page('compare', render('compare.html', comparison=comparison), page or second)}")
    raise SystemExit(int(not comparison.agrees))


def _lines(comparison: Comparison) -> list[str]:
    steps = comparison.first, comparison.second
    lines = [f"{step.folder}: {step.header.layout}; recorded {step.header.time}" for step in steps]
    for title, names in comparison.not_checked.items():
        more = f", and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        lines.append(f"Not checked. {title}: {', '.join(names[:_SHOWN])}{more}.")
    lines.append(f"{comparison.verdict}.")
    if row := comparison.culprit:
        lines.append(f"First: {row.place} {row.look}. Rounding explains {row.limit:.2g} of its norm.")
    return lines
