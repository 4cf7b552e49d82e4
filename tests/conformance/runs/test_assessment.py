import shlex
from dataclasses import replace

import pytest

from conformance.runs.assessment import Coverage, assess, repeat_command
from conformance.runs.records import Record
from conformance.runs.results import DeviceInfo, Expected, Header, Run, merge

ENTRY = Expected("k.toml, line 1", "MG-1", "why")


def record(outcome, case="Linear", device="cpu", clauses=(), checked=("MG-1",), **fields):
    return Record(case, device, outcome, list(clauses), "Linear", checked=dict.fromkeys(checked), **fields)


def run(*records, **header):
    header.setdefault("planned", [(r.case, r.device) for r in records])
    return Run(Header(clauses={"MG-1": "", "MG-2": ""}, **header), list(records))


@pytest.mark.parametrize(
    ("outcomes", "verdict", "status"),
    [
        ("pass unsupported skipped", "conforms", 0),
        ("known", "conforms, with known failures", 0),
        ("unsupported skipped", "nothing was checked", 1),
        ("", "nothing was checked", 1),
        *[(f"pass {bad}", "does not conform", 1) for bad in ("fail", "error", "crash", "timeout")],
    ],
)
def test_verdicts(outcomes, verdict, status):
    result = assess(run(*[record(outcome, case=outcome) for outcome in outcomes.split()]))
    assert (result.verdict, result.exit_status) == (verdict, status)


def test_a_planned_case_without_a_record_is_not_green():
    result = assess(run(record("pass"), planned=[("Linear", "cpu"), ("Linear", "cuda:0")]))
    assert (result.verdict, result.exit_status, result.unfinished) == (
        "incomplete",
        1,
        [("Linear", "cuda:0")],
    )


def test_coverage_tells_passed_broken_and_known_apart():
    passed = Record("a", "cpu", "pass", checked={"MG-1": 0.25})
    mixed = record("fail", "b", clauses=["MG-1", "MG-3"], expected=[ENTRY.name])
    result = assess(run(passed, mixed, record("unsupported", "c", message="no fusion"), expectations=[ENTRY]))
    assert result.coverage == {"MG-1": Coverage(1, 0, 1, 0.25), "MG-2": Coverage(), "MG-3": Coverage(0, 1, 0)}
    said = " ".join(result.not_checked)
    assert "No case checked MG-2" in said
    assert "no fusion (1 case)" in said


def test_what_is_required_must_be_reached():
    result = assess(run(record("pass"), required=["MG-1", "Linear", "MG-2", "RMSNorm"]))
    assert [problem.split()[0] for problem in result.problems] == ["MG-2", "RMSNorm"]
    assert result.exit_status == 1


def test_an_entry_is_stale_only_when_its_clause_was_seen_to_hold():
    def stale(*records, **header):
        for selected in records:
            selected.expected = [ENTRY.name]
        result = assess(run(record("pass", "other"), *records, expectations=[ENTRY], **header))
        assert bool(result.stale) == any("Stale" in problem for problem in result.problems)
        return bool(result.stale)

    assert stale(record("pass"))
    assert not stale()
    assert not stale(record("pass"), record("known", "b", clauses=["MG-1"]))
    assert not stale(record("pass", checked=["MG-2"]))
    assert not stale(record("unsupported"))
    assert not stale(record("pass"), shards=[(1, 2)])


def test_merged_shards_are_judged_as_a_whole():
    shards = [
        run(record("pass", f"c{i}", expected=[ENTRY.name]), shards=[(i, 3)], expectations=[ENTRY])
        for i in (1, 2, 3)
    ]
    assert assess(replace(shards[0], shard_job=True)).conforms
    assert assess(merge(shards[:2])).problems == ["The report lacks 1 shard: it has only 1/3, 2/3."]
    assert assess(merge(shards)).stale == [ENTRY]


@pytest.mark.parametrize(
    ("others", "verdict"),
    [
        ([], "incomplete"),
        ([{"shards": [(1, 2)]}], "incomplete"),
        ([{"shards": [(3, 2)]}], "incomplete"),
        ([{"shards": [(2, 3)]}], "incomplete"),
        ([{"shards": [(2, 2)], "level": "standard"}], "incomplete"),
        ([{"shards": [(2, 2)], "selection": "-k fused"}], "incomplete"),
        ([{"selection": "--case Linear"}], "incomplete"),
        ([{"shards": [(2, 2)], "loaded": False}], "incomplete"),
        ([{"shards": [(2, 2)]}], "conforms"),
        ([{"shards": [(2, 2)]}, {"selection": "--case Linear"}], "conforms"),
        ([{}], "conforms"),
    ],
    ids=str,
)
def test_a_shard_is_completed_only_by_the_rest_of_the_same_cases(others, verdict):
    headers = [{"level": "quick"} | header for header in [{"shards": [(1, 2)]}, *others]]
    result = assess(merge([run(record("pass", f"c{i}"), **header) for i, header in enumerate(headers)]))
    assert (result.verdict, result.conforms) == (verdict, verdict == "conforms")


def test_excused_exceptions_alone_check_nothing():
    raised = record("known", clauses=["RUN-1"])
    result = assess(run(raised, record("unsupported", "b")))
    assert (result.verdict, result.exit_status) == ("nothing was checked", 1)
    assert "raised an exception" in result.problems[0]
    assert assess(run(raised, record("pass", "b"))).conforms


@pytest.mark.parametrize("checked", [["API-6"], ["RUN-1", "API-6", "API-8"]])
def test_excused_cases_that_ended_before_any_value_check_nothing(checked):
    assert (
        assess(run(record("known", clauses=checked[-1:], checked=checked))).verdict == "nothing was checked"
    )
    assert assess(run(record("known", clauses=checked[-1:], checked=[*checked, "VAL-1"]))).conforms


@pytest.mark.parametrize("name", ["Linear", "MG-1"])
def test_known_failures_do_not_meet_a_requirement(name):
    other = Record("RMSNorm", "cpu", "pass", layer="RMSNorm")
    result = assess(run(record("known", clauses=["MG-1"]), other, required=[name]))
    assert result.problems == [f"{name} is required, but it passes in no case."]


@pytest.mark.parametrize(
    ("digests", "kinds", "claims", "odd"),
    [
        ("aba", "HHH", ["deterministic"], [["cuda:1"]]),
        ("ab", "HH", ["deterministic"], [["cuda:0", "cuda:1"]]),
        ("aab", "HHA", ["deterministic"], []),
        ("aba", "HHH", [], []),
    ],
)
def test_only_devices_of_one_kind_owe_each_other_their_bits(digests, kinds, claims, odd):
    records = [record("pass", device=f"cuda:{i}", digest=digest) for i, digest in enumerate(digests)]
    devices = [DeviceInfo(f"cuda:{i}", kind=kind) for i, kind in enumerate(kinds)]
    result = assess(run(*records, devices=devices, each=True, claims=claims))
    assert [found.odd for found in result.disagreements] == odd
    assert result.conforms == (not odd)


def test_a_device_on_which_nothing_ran_is_not_claimed():
    devices = [DeviceInfo(name, True, name) for name in ("sim:sm_80", "sim:sm_90a")]
    sentences = assess(run(record("pass", device="sim:sm_80"), devices=devices)).not_checked
    assert "Anything on sim:sm_90a: no case ran there." in sentences
    assert sum("sm_90a" in sentence for sentence in sentences) == 1


def test_a_selection_that_matches_nothing_is_named():
    assert "No case matches -k Linaer" in assess(run(selection="-k Linaer")).problems[0]


def test_the_repeat_command_survives_a_shell():
    subject = "my dir/it's $(here).py"
    words = shlex.split(repeat_command(Header(subject=subject), record("fail", device="cuda:1#2@node7")))
    assert words[2:7] == [subject, "--case", "Linear", "--devices", "cuda:1"]


@pytest.mark.parametrize(("level", "hinted"), [("quick", True), ("standard", False)])
def test_a_quick_run_that_checked_nothing_says_where_the_wrapper_cases_are(level, hinted):
    (problem,) = assess(run(record("unsupported"), level=level)).problems
    assert ("--level standard" in problem) == hinted
