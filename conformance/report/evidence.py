"""What a failing record shows of one clause: its findings, its steps, and the map of wrong elements."""

from markupsafe import Markup

from conformance.report.figures import map_figure
from conformance.report.output import environment
from conformance.report.words import ClauseTitles
from conformance.runs.records import Record

_MOST_STEPS = 80


def render_evidence(record: Record, clause: str, titles: ClauseTitles) -> Markup:
    """The findings under `clause` come first, and the table opens at the first of them."""
    findings = sorted(record.findings, key=lambda finding: finding.clause != clause)
    maps = ((finding, map_figure(finding.wrong)) for finding in findings if finding.wrong)
    wrong = [index for index, line in enumerate(record.steps) if not line.ok]
    places = [(finding.step, finding.tensor) for finding in findings[:1]]
    wrong.sort(key=lambda index: (record.steps[index].step, record.steps[index].tensor) not in places)
    start = max(wrong[0] - _MOST_STEPS // 2, 0) if wrong else 0
    template = environment().get_template("evidence.html")
    return Markup(
        template.render(
            record=record,
            titles=titles,
            findings=findings,
            map=next((pair for pair in maps if pair[1]), None),
            steps=record.steps[start : start + _MOST_STEPS],
            blamed=record.steps[wrong[0]] if wrong else None,
        )
    )
