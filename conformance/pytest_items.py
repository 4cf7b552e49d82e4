"""The contract's cases as items of the user's own pytest run. See docs/reference/subjects.md."""

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType

import pytest

from conformance.cases import Case
from conformance.cases.reduction import reduce
from conformance.errors import UsageError
from conformance.runner.planning import share
from conformance.runner.selection import admits, select
from conformance.runs import expectations
from conformance.runs.outcomes import word
from conformance.runs.reasons import refusal
from conformance.runs.records import Record
from conformance.runs.results import BAD_OUTCOMES

MAX_FINDINGS = 8


def contract_tests(
    subject: str | os.PathLike[str] | ModuleType,
    level: str = "quick",
    *,
    keyword: str = "",
    device: str | None = None,
    expect: str | os.PathLike[str] | None = None,
    strict: bool = False,
) -> Callable[..., None]:
    """A test function with one item for each case. Give it a name that starts with `test`.

    The arguments are those of `conformance run`. The subject is loaded by the first item that runs, and every
    case runs in pytest's own process. A known failure is an xfail. An unsupported case fails if `strict`.
    Otherwise its item runs the reduced case, and fails if that does, or else is skipped.
    """
    cases = select(level, keyword)
    if not cases:
        raise UsageError(f"no case of the level {level} matches {keyword!r}")
    known = expectations.load(os.fspath(expect)) if expect else []
    run = functools.cache(lambda: _runner(subject, device))
    trial = functools.cache(lambda case: run()(case))
    selected = set(cases)

    def why_refused(case: Case) -> str | None:
        return trial(case).message if trial(case).outcome == "unsupported" else None

    def check_the_rest(case: Case, record: Record, refused: str) -> None:
        __tracebackhide__ = True
        found = reduce(case, refused, why_refused)
        if not found or not admits(keyword, found.case):
            return
        if found.case in selected:
            record.message += f"; the rest is the item {found.case.id}"
            return
        rest = trial(found.case)
        expectations.apply(known, found.case, rest, reduced=True)
        if rest.outcome in BAD_OUTCOMES:
            lacks = " and ".join(found.lacks)
            pytest.fail(f"unsupported, and without {lacks} it fails\n{_complaint(rest)}", pytrace=False)
        record.message += f"; the rest ran as {rest.case}: {word(rest.outcome)}"

    @pytest.mark.parametrize("case", cases, ids=lambda case: case.id)
    def test_contract(case: Case, record_property: Callable[[str, object], None]) -> None:
        __tracebackhide__ = True
        record = run()(case)
        record_property("device", record.device)
        expectations.apply(known, case, record)
        if record.outcome == "unsupported":
            refused, record.message = record.message, refusal(record.message).text
            if not strict:
                check_the_rest(case, record, refused)
        _report(record, known, strict)

    return test_contract


def _runner(source: str | os.PathLike[str] | ModuleType, named: str | None) -> Callable[[Case], Record]:
    from conformance import devices, subjects
    from conformance.engine import run_case
    from conformance.runner.backend import is_fit_after

    if isinstance(source, ModuleType):
        subject = subjects.from_module(source.__name__, source)
    else:
        subject = subjects.load(os.fspath(source))
    choices = devices.choose_devices(subject, [devices.parse_device(named)] if named else [])

    def run(case: Case) -> Record:
        device = choices[share(case.id, "device", len(choices))]
        with pytest.MonkeyPatch.context() as patch:
            if device.simulated:  # activating it sets this, which the user's other tests must not inherit
                patch.setenv("FASTIMPL_SIM_ARCH", device.name.removeprefix("sim:"))
            record = run_case(case, subject, device)
        is_fit_after(record, device)
        return record

    return run


def _report(record: Record, known: Sequence[expectations.Entry], strict: bool) -> None:
    __tracebackhide__ = True
    if record.outcome == "skipped" or (record.outcome == "unsupported" and not strict):
        pytest.skip(f"{word(record.outcome)}: {record.message}")
    if record.outcome == "known":
        pytest.xfail("; ".join(entry.reason for entry in known if entry.name in record.expected))
    if record.outcome != "pass":
        pytest.fail(_complaint(record), pytrace=False)


def _complaint(record: Record) -> str:
    lines = [f"{record.case}: {word(record.outcome)} on {record.device}"]
    for finding in record.findings[:MAX_FINDINGS]:
        pattern = f" ({finding.pattern})" if finding.pattern else ""
        lines.append(f"  {finding.clause}, step {finding.step}, {finding.tensor}: {finding.message}{pattern}")
    if more := len(record.findings[MAX_FINDINGS:]):
        lines.append(f"  and {more} more")
    return "\n".join(lines if record.findings else [*lines, record.message])
