import contextlib
import itertools
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance import cases
from conformance.errors import UsageError
from conformance.runs import draft as drafting
from conformance.runs import expectations
from conformance.runs.assessment import assess
from conformance.runs.draft import draft
from conformance.runs.records import Finding, Record
from conformance.runs.results import Header, Run

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)

SAMPLE = """format = 1

[[known]]
clause = "MG-1"
layer = "Linear"
options = { fused = true, dtype = ["bf16", "fp16"], rows = 32 }
reason = \"""Überschreibt
the buffer\"""

[[known]]
clause = ["RUN-1"]
cases = ["Linear:fused:rows-7"]
devices = "sim"
message = "AttributeError"
reason = "raises"
"""
ENTRY = '[[known]]\nclause = "MG-1"\nreason = "why"\n'


def parse(text):
    return expectations.parse(text, "k.toml")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expectations")

    def load(data):
        (folder / "k.toml").write_bytes(data)
        with contextlib.chdir(folder):
            return expectations.load("k.toml")

    return load


def judged(text, case, clauses, device="sim:sm_80", message=""):
    outcome = "error" if "RUN-1" in clauses else "fail" if clauses else "pass"
    record = Record(case, device, outcome, clauses, message=message)
    expectations.apply(parse(text), cases.parse(case), record)
    return record.outcome


def test_an_entry_covers_its_clause_in_its_cases_and_nothing_else():
    assert judged(SAMPLE, "Linear:fused", ["MG-1"]) == "known"
    assert judged(SAMPLE, "Linear:dtype-fp16:fused", ["MG-1"]) == "known"
    assert judged(SAMPLE, "Linear:fused", []) == "pass"
    assert judged(SAMPLE, "Linear:fused", ["MG-1", "MG-2"]) == "fail"
    for other in ("Linear", "Linear:dtype-fp32:fused", "Linear:rows-3:fused", "LayerNormLinear:fused"):
        assert judged(SAMPLE, other, ["MG-1"]) == "fail"


def test_an_exception_can_be_expected_by_its_text_and_device():
    case, text = "Linear:rows-7:fused", "AttributeError: main_grad"
    assert judged(SAMPLE, case, ["RUN-1"], "sim:sm_90a@far", text) == "known"
    assert judged(SAMPLE, case, ["RUN-1"], "cuda:0", text) == "error"
    assert judged(SAMPLE, case, ["RUN-1"], message="KeyError") == "error"
    pasted = SAMPLE.replace("AttributeError", "AttributeError:\xa0main_grad")
    assert judged(pasted, case, ["RUN-1"], message=text) == "known"
    assert judged(SAMPLE, "Linear:rows-77:fused", ["RUN-1"], message=text) == "error"


def reduced_run(version, selector, **outcomes):
    """`Linear` is of the level, and `RMSNorm` and `Linear:hook` are reduced cases."""
    entries = parse(f"format = {version}\n{ENTRY}{selector}")
    run = Run(Header(expectations=expectations.describe(entries, [])))
    for name, clauses in outcomes.items():
        case = cases.parse(name.replace("_", ":"))
        record = Record(case.id, "cpu", "fail" if clauses else "pass", clauses, checked={"MG-1": None})
        expectations.apply(entries, case, record, reduced=name != "Linear")
        run.records.append(record)
    return [record.outcome for record in run.records], bool(assess(run).stale)


@pytest.mark.parametrize("selector", ["cases = ['Linear']", "layer = 'Linear'\noptions = { hook = false }"])
def test_format_1_covers_reduced_cases_by_clause_and_layer(selector):
    broken = {"Linear": ["MG-1"], "Linear_hook": ["MG-1"], "RMSNorm": ["MG-1"]}
    assert reduced_run(1, selector, **broken) == (["known", "known", "fail"], False)
    assert reduced_run(2, selector, **broken) == (["known", "fail", "fail"], False)
    assert reduced_run(1, selector, Linear_hook=["MG-1", "MG-2"]) == (["fail"], False)
    assert reduced_run(1, selector + "\nmessage = 'other'", Linear_hook=["MG-1"]) == (["fail"], False)
    assert reduced_run(1, selector, Linear=[], Linear_hook=["MG-1"]) == (["pass", "known"], True)


@pytest.mark.parametrize(
    ("selector", "left_out", "stale"),
    [
        ('layer = "Linear"', "Linear:fused", False),
        ('layer = "Linear"', "RMSNorm", True),
        ('cases = ["Linear", "Linear:fused"]', "Linear:fused", True),
    ],
)
def test_a_broad_entry_is_not_stale_if_the_selection_left_out_cases_of_it(selector, left_out, stale):
    entries, case = parse(ENTRY + selector), cases.parse("Linear")
    header = Header(expectations=expectations.describe(entries, [case], [case, cases.parse(left_out)]))
    record = Record(case.id, "cpu", "pass", checked={"MG-1": None})
    expectations.apply(entries, case, record)
    assert bool(assess(Run(header, [record])).stale) == stale


def test_a_reduced_case_makes_only_format_2_stale():
    for version in (1, 2):
        assert reduced_run(version, "options = { hook = true }", Linear_hook=[]) == (["pass"], version == 2)


def test_an_entry_may_select_only_reduced_cases():
    (entry,) = parse(ENTRY + "layer = 'Linear'\noptions = { also = 'cat', pieces = 'one' }")
    assert not any(map(entry.selects_case, cases.plan("full")))
    assert expectations.describe([entry], [])[0].unmatchable == ""


def test_a_record_stops_being_known_when_its_entry_goes():
    record = Record("Linear", "cpu", "known", ["MG-1"], expected=["k.toml, line 1"])
    expectations.apply([], cases.parse("Linear"), record)
    assert (record.outcome, record.expected) == ("fail", [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(load, encoding, newline):
    assert load(SAMPLE.replace("\n", newline).encode(encoding)) == parse(SAMPLE)


def test_another_encoding_is_named_by_its_line(load):
    with pytest.raises(UsageError, match=r"k\.toml, line 7: not UTF-8"):
        load(SAMPLE.encode("cp1252"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + ENTRY.replace("reason", "resaon"), "line 4: unknown key 'resaon'; did you mean 'reason'"),
        (ENTRY.replace("known", "knwon"), "unknown key 'knwon'"),
        (ENTRY.replace("[[known]]", "[known]"), "double brackets"),
        (ENTRY.replace("MG-1", "mg-1"), "unknown clause 'mg-1'; did you mean 'MG-1'"),
        (ENTRY.replace('"why"', '" "'), "reason must be a string that is not empty"),
        (ENTRY.replace('reason = "why"', ""), "line 1: 'reason' is missing"),
        (ENTRY + "options = { dtpye = 'bf16' }", "unknown option 'dtpye'; did you mean 'dtype'"),
        (ENTRY + "options = { eps = 1e-5 }", "options.eps must be a string"),
        (ENTRY + "cases = []", "cases is an empty list"),
        (ENTRY + "devices = 'gpu'", "unknown device 'gpu'"),
        (ENTRY + "layer = Linear", "not valid TOML.*line 4"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        (ENTRY + "a" + ".b" * 2000 + " = 1", "line 4: a key with too many dots"),
        ("format = 3", "format 3 is newer"),
        ('format = "1"', "format: expected an integer, found '1'"),
        (ENTRY.replace("reason =", "reason\xa0="), "line 3.*; the file has no-break spaces"),
        ("#" * (expectations.MAX_BYTES + 1), "larger than the limit of 4 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text.encode())


@pytest.mark.parametrize(
    ("selector", "why"),
    [
        ("layer = 'Lineer'", "did you mean 'Linear'"),
        ("options = { dtype = 'bf17' }", "no level has a case"),
        ("layer = 'RMSNorm'\noptions = { fused = true }", "no level has a case"),
        ("cases = ['Linear:rows-x']", "bad case id"),
        ("cases = ['Linear']\nlayer = 'RMSNorm'", "exclude the case Linear"),
    ],
)
def test_an_entry_that_can_match_no_case_fails_the_run(selector, why):
    header = Header(expectations=expectations.describe(parse(ENTRY + selector), []))
    result = assess(Run(header, [Record("Linear", "cpu", "pass")]))
    assert result.exit_status == 1
    assert why in result.problems[0]


@pytest.mark.parametrize("name", expectations.shipped())
def test_shipped_files_load_by_name_and_can_match(name):
    described = expectations.describe(expectations.load(name), [])
    assert described
    assert [entry for entry in described if entry.unmatchable or "TODO" in entry.reason] == []


TOKENS = ["[", "]", "{", "}", '"', "=", "\n", ",", "1", "1.5", "true", "[]", "{}", "\0", "1979-05-27", "x"]


@seeded
@given(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 12),
    st.sampled_from(TOKENS).map(str.encode) | st.binary(max_size=3),
)
def test_a_damaged_file_is_read_or_refused_by_name(load, start, length, noise):
    data = SAMPLE.encode()
    try:
        names = [entry.name for entry in load(data[:start] + noise + data[start + length :])]
    except UsageError as error:
        names = [str(error)]
    assert all(name.startswith("k.toml") for name in names)


GRID = [
    cases.Case("Linear", dtype=dtype, rows=rows, fused=fused, bias=bias)
    for dtype, rows, fused, bias in itertools.product(("bf16", "fp32"), (1, 32), (False, True), ("on", "off"))
]


def grid_run(broken, message="wrong"):
    records = []
    for case, clauses in zip(GRID, broken, strict=True):
        outcome = "error" if "RUN-1" in clauses else "fail" if clauses else "pass"
        findings = [Finding(clause, "state", 1, "output", message) for clause in clauses]
        checked = dict.fromkeys(["MG-1", "MG-2"])
        records.append(
            Record(
                case.id, "cpu", outcome, list(clauses), checked=checked, findings=findings, message=message
            )
        )
    return Run(Header(), records)


@settings(seeded, max_examples=40)
@given(
    st.lists(st.lists(st.sampled_from(["MG-1", "MG-2", "RUN-1"]), unique=True), min_size=16, max_size=16),
    st.text(max_size=10),
)
def test_a_draft_makes_its_run_green_and_excuses_nothing_more(broken, message):
    run = grid_run(broken, message + '"\\\x7f\n[[known]]')
    entries = parse(draft(run)[0])
    run.header.expectations = expectations.describe(entries, GRID)
    for case, record in zip(GRID, run.records, strict=True):
        expectations.apply(entries, case, record)
        assert {c for entry in entries if entry.name in record.expected for c in entry.clauses} == set(
            record.clauses
        )
    assert assess(run).conforms


def test_a_draft_finds_the_options_that_matter():
    (entry,) = parse(draft(grid_run([["MG-1"] * (c.fused and c.dtype == "fp32") for c in GRID]))[0])
    assert (entry.layers, entry.options, entry.devices) == (
        ["Linear"],
        {"dtype": ["fp32"], "fused": ["true"]},
        [],
    )


@pytest.mark.parametrize(
    ("raised", "alike", "another"),
    [
        ("RuntimeError: shapes do not match: {} rows", "RuntimeError: shapes do not match: 99 rows", None),
        ("RuntimeError: {0}{0} (in forward, mine.py:7)", None, None),
        ('rank 1: RuntimeError: no such group\n  File "a.py"', "rank 0: RuntimeError: no such group", None),
        (
            "RuntimeError:  (in forward, a.py:7)",
            "RuntimeError:  (in forward, a.py:9)",
            "RuntimeError:  (in f, a.py:1)",
        ),
    ],
)
def test_a_drafted_entry_excuses_one_exception_and_not_its_type(raised, alike, another):
    run = grid_run([["RUN-1"] * case.fused for case in GRID])
    for number, record in enumerate(run.records):
        record.findings, record.message = [], raised.format(number)
    run.records[-1].message = "KeyError: 'bias'"
    text = draft(run)[0]
    for record in filter(lambda record: record.clauses, run.records):
        assert judged(text, record.case, ["RUN-1"], "cpu", record.message) == "known"
        for message in (another or "RuntimeError: illegal memory access", "KeyError: 'weight'"):
            assert judged(text, record.case, ["RUN-1"], "cpu", message) == "error"
        assert not alike or judged(text, record.case, ["RUN-1"], "cpu", alike) == "known"


def test_an_exception_that_has_only_a_type_is_excused_only_where_it_was_seen():
    (entry,) = parse(draft(grid_run([["RUN-1"] * case.fused for case in GRID], "AssertionError"))[0])
    assert sorted(entry.cases) == sorted(case.id for case in GRID if case.fused)


def test_failures_without_a_pattern_cost_a_bounded_number_of_searches(monkeypatch):
    searches, search = [], drafting._rule
    monkeypatch.setattr(drafting, "_MAX_SEARCHES", 20)
    monkeypatch.setattr(drafting, "_rule", lambda *arguments: searches.append(1) or search(*arguments))
    broken = {f"Linear:seed-{seed}": random.Random(seed).random() < 0.5 for seed in range(1, 300)}
    records = [
        Record(case, "cpu", "fail" if fails else "pass", ["MG-1"] * fails, checked={"MG-1": None})
        for case, fails in broken.items()
    ]
    (entry,) = parse(draft(Run(Header(), records))[0])
    assert (len(searches), set(entry.cases)) == (20, {case for case, fails in broken.items() if fails})


def test_the_documented_example_can_match():
    page = (Path(__file__).parents[3] / "docs/reference/formats.md").read_text()
    described = expectations.describe(parse(page.partition("```toml\n")[2].partition("```")[0]), [])
    assert [(entry.clause, entry.unmatchable) for entry in described] == [("MG-1", ""), ("RUN-1", "")]
