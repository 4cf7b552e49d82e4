"""index.html. All but the list of cases is plain markup, and reads without scripts."""

from pathlib import Path
from typing import Any

from markupsafe import Markup

from conformance.errors import UsageError
from conformance.report import attachments, case_table, scope
from conformance.report.causes import group
from conformance.report.evidence import render_evidence
from conformance.report.figures import BINS, bound_uses
from conformance.report.matrix import matrices
from conformance.report.output import render
from conformance.report.words import ClauseTitles
from conformance.runs.assessment import Assessment
from conformance.runs.cures import hints
from conformance.runs.results import Run

MAX_CAUSES = 60  # told in full; the cases of the others are still in the list

_SCRIPTS = "elements evidence grid address history records filters filter_form case_list case_dialog page"


def render_page(run: Run, assessment: Assessment, folder: Path) -> str:
    causes, titles = group(run), ClauseTitles(run.header.clauses)
    return render(
        "index.html",
        scripts=_SCRIPTS.split(),
        header=run.header,
        titles=titles,
        simulated=run.simulated_devices(),
        assessment=assessment,
        numbers=dict(assessment.outcomes, unfinished=len(assessment.unfinished)),
        not_checked=scope.entries(assessment.features, "not checked"),
        partly_checked=scope.entries(assessment.features, "partly checked"),
        causes=causes,
        hints=hints(run.records),
        max_causes=MAX_CAUSES,
        evidence=render_evidence,
        matrices=matrices(run),
        bounds=bound_uses(run),
        bins=BINS,
        cases=Markup(case_table.pack(run, causes, titles)),
        **_attachments(folder),
    )


def _attachments(folder: Path) -> dict[str, Any]:
    """A damaged attachment is named on the page, and does not cost the run its report."""
    values: dict[str, Any] = {"unreadable": []}
    for name, shape in (("bench", attachments.Bench), ("faults", attachments.Faults)):
        try:
            values[name] = attachments.read(shape, folder / f"{name}.json")
        except UsageError as error:
            values[name] = None
            values["unreadable"].append(str(error))
    return values
