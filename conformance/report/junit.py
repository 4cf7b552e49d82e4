"""junit.xml: one suite per device, and one for the reasons of a red verdict that no record shows."""

from collections import Counter, defaultdict
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from conformance.report.causes import layer_of
from conformance.report.words import ClauseTitles
from conformance.runs.assessment import Assessment, repeat_command
from conformance.runs.outcomes import word
from conformance.runs.reasons import refusal
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES, Run
from conformance.text import excerpt, first_line, inert

_TAGS = {"fail": "failure", "error": "error", "crash": "error", "timeout": "error"}


def render_junit(run: Run, assessment: Assessment) -> str:
    root = Element("testsuites", name=excerpt(f"layer-conformance: {run.header.subject}", 300))
    by_device: dict[str, list[Record]] = defaultdict(list)
    for record in run.records:
        by_device[record.device].append(record)
    simulated, titles = run.simulated_devices(), ClauseTitles(run.header.clauses)
    for device, records in sorted(by_device.items()):
        label = f"{device} (simulated)" if device in simulated else device
        suite = _suite(root, run, label)
        for record in sorted(records, key=lambda record: record.case):
            _testcase(suite, run, record, label, titles)
        _tally(suite)
    if assessment.problems:
        suite = _suite(root, run, "the run as a whole")
        for problem in assessment.problems:
            case = SubElement(suite, "testcase", classname="run", name=first_line(problem, 300), time="0")
            SubElement(case, "failure", message=excerpt(problem), type="problem")
        _tally(suite)
    _tally(root)
    del root.attrib["skipped"]  # the schema has it on a suite only
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(root: Element, run: Run, name: str) -> Element:
    header = run.header
    suite = SubElement(root, "testsuite", name=excerpt(name))
    properties = SubElement(suite, "properties")
    for key, value in [("subject", header.subject), ("note", header.note), *header.versions.items()]:
        if value:
            SubElement(properties, "property", name=excerpt(key), value=excerpt(value))
    return suite


def _testcase(suite: Element, run: Run, record: Record, device: str, titles: ClauseTitles) -> None:
    # CI systems identify a test by classname and name, so the device is part of them.
    classname = excerpt(f"{device}.{layer_of(record)}")
    case = SubElement(
        suite, "testcase", classname=classname, name=inert(record.case), time=f"{record.seconds:.3f}"
    )
    if record.outcome == "pass":
        return
    lines = [
        f"{titles.plain(f.clause)}, step {f.step}, {f.tensor}: {f.message}" for f in record.findings[:20]
    ]
    if record.message:
        lines.append(refusal(record.message).text if record.outcome == "unsupported" else record.message)
    if record.reduced:
        lines.append(f"the rest of the case is {record.reduced}")
    if record.outcome == "known":
        lines[:0] = [f"{word('known')} of {titles.plain(e.clause)}: {e.reason}" for e in run.excuses(record)]
    summary = first_line(lines[0] if lines else ", ".join(record.clauses) or word(record.outcome), 300)
    result = SubElement(case, _TAGS.get(record.outcome, "skipped"), message=summary, type=record.outcome)
    if record.outcome in BAD_OUTCOMES:
        result.text = excerpt("\n".join(lines), 8000) + inert(f"\n\n{repeat_command(run.header, record)}")
    elif record.reduced:
        result.text = excerpt("\n".join(lines), 8000)


def _tally(parent: Element) -> None:
    tags = Counter(element.tag for element in parent.iter())
    seconds = sum(float(case.attrib["time"]) for case in parent.iter("testcase"))
    totals = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    parent.attrib |= {name: str(tags[tag]) for name, tag in totals.items()} | {"time": f"{seconds:.3f}"}
