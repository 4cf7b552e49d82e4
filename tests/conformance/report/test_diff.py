import re

import pytest
from click.testing import CliRunner

from conformance.cli.diff import command
from conformance.errors import UsageError
from conformance.report.diff import compare, render_diff
from conformance.runs import results
from conformance.runs.records import Record
from tests.conformance.report.sample_runs import failing, make_run, passing

UNSUPPORTED = Record("Linear", "sim:sm_80", "unsupported", message="no such option")
CRASH = Record("Linear", "sim:sm_80", "crash")


def raising(message, outcome="error"):
    return Record("Linear", "sim:sm_80", outcome, ["RUN-1"], message=message)


@pytest.mark.parametrize(
    ("old", "new", "sections"),
    [
        (passing("Linear", digest="a"), passing("Linear", digest="a", used=0.25), []),
        (passing("Linear"), failing("Linear"), ["New failures"]),
        (failing("Linear"), failing("Linear"), []),
        (failing("Linear"), failing("Linear", "MG-1"), ["New failures"]),
        (failing("Linear"), CRASH, ["New failures"]),
        (raising("KeyError: 3 (in f, a.py:1)"), raising("KeyError: 4 (in f, a.py:2)"), []),
        (raising("KeyError: 3"), raising("IndexError: 3"), ["New failures"]),
        (raising("KeyError: 3", "known"), raising("IndexError: 3"), ["New failures"]),
        (raising("KeyError: 3"), CRASH, ["New failures"]),
        (None, failing("Linear"), ["New failures"]),
        (failing("Linear"), passing("Linear"), ["Fixed"]),
        (CRASH, passing("Linear"), ["Fixed"]),
        (failing("Linear"), UNSUPPORTED, ["No longer checked"]),
        (failing("Linear"), passing("Linear", checked={"VAL-1": 0.2}), ["No longer checked"]),
        (passing("Linear"), None, ["No longer checked"]),
        (UNSUPPORTED, passing("Linear"), []),
        (passing("Linear", digest="a"), passing("Linear", digest="b"), ["Changed bits"]),
        (passing("Linear"), passing("Linear", used=0.9), ["Lost margin"]),
        (passing("Linear", "cuda:0"), passing("Linear", "cuda:1"), []),
    ],
)
def test_each_kind_of_change(old, new, sections):
    diff = compare(*(make_run([passing("RMSNorm"), *filter(None, [record])]) for record in (old, new)))
    assert [title for title, changes in diff.sections.items() if changes] == sections
    assert diff.regressed == (sections in (["New failures"], ["No longer checked"]))


def test_the_command(tmp_path):
    old, new, page = (str(tmp_path / name) for name in ("old.jsonl", "new.jsonl", "diff.html"))
    results.write(make_run([passing("Linear")]), tmp_path / "old.jsonl")
    broken = failing("Linear", message="\x1b[2J is None")
    results.write(make_run([broken], versions={"torch": "2.14"}), tmp_path / "new.jsonl")

    result = CliRunner().invoke(command, [old, new, "--html", page], color=True)
    assert result.exit_code == 1
    for words in ("torch: 2.13.0 -> 2.14", "New failures: 1", r"\x1b[2J", "conformance run my_layers"):
        assert words in result.output
    assert "Regressed" in (tmp_path / "diff.html").read_text(encoding="utf-8")
    assert CliRunner().invoke(command, [new, old, "--html", page]).exit_code == 0

    assert isinstance(CliRunner().invoke(command, [old, new, "--html", old]).exception, UsageError)
    assert results.read(old).records


def printed(old, new, folder):
    for name, run in (("old", old), ("new", new)):
        results.write(run, folder / name)
    return CliRunner().invoke(command, [str(folder / "old"), str(folder / "new")]).output


def test_a_new_failure_is_headed_by_the_clause_that_newly_broke(tmp_path):
    worse = failing("Linear")
    worse.clauses.append("MG-1")
    worse.findings += failing("Linear", "MG-1", "weight.main_grad", "was overwritten").findings
    old, new = make_run([failing("Linear")]), make_run([worse])
    heading = "New failures: 1\n  MG-1 (The weight gradient is added to main_grad): 1 case\n"
    assert f"{heading}    weight.main_grad: was overwritten" in printed(old, new, tmp_path)
    page = render_diff(compare(old, new))
    for start in ('class="card cause"', 'class="findings"'):
        assert re.search("MG-1|GRAD-1", page[page.index(start) :])[0] == "MG-1"


def test_the_subject_and_its_version_are_told_apart(tmp_path):
    old = make_run([passing("Linear")], versions={"subject": "2.19"})
    new = make_run([passing("Linear")], versions={"subject": "2.20.2"}, subject="theirs")
    lines = printed(old, new, tmp_path).splitlines()
    assert lines[:2] == ["subject: my_layers -> theirs", "subject's version: 2.19 -> 2.20.2"]
    assert re.findall(r"version</dt><dd><b>(.*?)<", render_diff(compare(old, new))) == ["2.19", "2.20.2"]


def test_what_is_no_longer_checked_is_grouped_by_reason(tmp_path):
    fp8 = ["Linear:recipe-delayed", "Linear:rows-16:recipe-delayed"]
    old = make_run([*map(passing, [*fp8, "Linear", "RMSNorm", "LayerNorm"]), passing("Linear", "cuda:0")])
    records = [
        Record(case, "sim:sm_80", "unsupported", message="the subject has no autocast") for case in fp8
    ]
    records.append(passing("Linear", checked={"VAL-1": 0.2, "GRAD-1": None}))
    new = make_run(records, selection="-k Linear")
    new.header.planned.append(("LayerNorm", "sim:sm_80"))
    diff = compare(old, new)
    assert [(reason, len(changes)) for reason, changes in diff.unchecked_by_reason()] == [
        ("FP8: the subject has no FP8", 2),
        ("main_grad accumulation: the case still runs, and checks fewer clauses", 1),
        ("no longer run on cuda:0", 1),
        ("not in the new run, which has selection -k Linear", 1),
        ("the new run ended first", 1),
    ]
    assert "  FP8: the subject has no FP8 (2 cases)\n" in printed(old, new, tmp_path)
    assert "FP8: the subject has no FP8</b>" in render_diff(diff)
