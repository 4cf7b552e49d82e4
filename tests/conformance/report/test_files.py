"""The grouping, the figures and JUnit, without a browser."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from conformance.layers.options import OPTIONS
from conformance.report import scope, write_reports
from conformance.report.causes import group
from conformance.report.figures import bound_uses, map_figure
from conformance.runs.assessment import assess, repeat_command
from conformance.runs.records import Record, WrongMap
from conformance.runs.results import Expected
from tests.conformance.report.sample_runs import (
    DEVICES,
    EVERY_CLAUSE,
    failing,
    make_run,
    mixed_run,
    passing,
    troubled_run,
)


def junit(run, folder):
    write_reports(run, folder)
    return ElementTree.parse(folder / "junit.xml").getroot()


def test_the_page_says_when_a_declaration_would_cure_a_failure(tmp_path):
    run = make_run([failing("RMSNorm", cured_by="narrow_affine")])
    write_reports(run, tmp_path)
    assert "1 case would not fail if the subject declared" in (tmp_path / "index.html").read_text()


def test_one_bug_is_one_cause_across_layers_and_devices():
    causes = group(mixed_run())
    assert [(c.clause, len(c.records), c.known) for c in causes] == [
        ("GRAD-1", 24, False),
        ("VAL-1", 8, False),
        ("", 1, False),
        ("MG-1", 1, True),
    ]
    assert causes[0].smallest.size == min(record.size for record in causes[0].records)
    assert ("Frozen tensors", "every weight is frozen") in causes[0].shared_settings
    assert causes[-1].reasons == ["Delayed gradients overwrite"]


def test_exceptions_group_by_their_words_and_not_their_numbers():
    messages = ["ValueError: shape [3, 4] at 0x7f00", "ValueError: shape [15] at 0x7fa8", "KeyError: 'bias'"]
    run = make_run([Record(f"Linear:rows-{n}", "cpu", "error", message=m) for n, m in enumerate(messages)])
    assert [len(cause.records) for cause in group(run)] == [2, 1]


def test_a_new_failure_is_not_hidden_under_a_known_one():
    record = failing("Linear", expected=["entry"])
    record.clauses.append("MG-1")
    record.findings += failing("Linear", "MG-1", "weight.main_grad").findings
    (cause,) = group(make_run([record], expectations=[Expected("entry", "GRAD-1", "upstream")]))
    assert (cause.clause, cause.known) == ("MG-1", False)


@pytest.mark.parametrize(
    ("wrong", "caption"),
    [
        (WrongMap([5, 4], [2, 1], ["0000", "0000", "9999"]), "row 4, every column"),
        (WrongMap([2, 130], [1, 64], ["009", "001"]), "every row, columns 128 to 129"),
        (WrongMap([3, 1], [1, 1], ["9", "0", "9"]), "rows 0 and 2, every column"),
    ],
)
def test_a_map_is_also_told_in_words(wrong, caption):
    assert map_figure(wrong).caption == caption


@pytest.mark.parametrize(
    "wrong", [WrongMap([], [], []), WrongMap([1], [0, 0], ["9"]), WrongMap([1], [1, 1], ["<"])]
)
def test_a_damaged_map_is_left_out(wrong):
    assert map_figure(wrong) is None


def test_bounds_count_passes_only():
    run = make_run([passing("A", used=0.1), passing("B", used=1.0), failing("C", used=7.0)])
    assert [(use.clause, use.passes, use.largest, use.case) for use in bound_uses(run)] == [
        ("VAL-1", 2, 1.0, "B"),
        ("MG-1", 2, 0.5, "B"),
    ]


def test_junit_counts_every_outcome(tmp_path):
    root = junit(mixed_run(), tmp_path)
    assert [root.get(name) for name in ("tests", "failures", "errors")] == ["123", "32", "1"]
    assert [suite.get("name") for suite in root] == ["cuda:0", "sim:sm_80 (simulated)"]
    assert {skipped.get("type") for skipped in root.iter("skipped")} == {"known", "unsupported"}


@pytest.mark.parametrize(
    "run",
    [
        make_run([]),
        make_run([Record("Linear", "cpu", "skipped")]),
        make_run([passing("Linear")], planned=[("Linear", "sim:sm_80"), ("RMSNorm", "sim:sm_80")]),
    ],
)
def test_junit_is_red_whenever_the_verdict_is(run, tmp_path):
    assert junit(run, tmp_path).get("failures") == "1"


def test_text_stays_text_in_junit(tmp_path):
    text = "]]></failure><x a='\"&amp;"
    run = make_run([failing("Linear", message=f"{text}\x00\x1b[31m\udc80")], subject="a b'$(c).py")
    (failure,) = junit(run, tmp_path).iter("failure")
    assert failure.get("message").endswith(text + r"\x00\x1b[31m\udc80")
    assert shlex.split(failure.text.splitlines()[-1])[2] == "a b'$(c).py"


def test_attachments_appear_when_they_lie_beside_the_run(tmp_path):
    def page():
        write_reports(make_run([passing("Linear")]), tmp_path)
        return (tmp_path / "index.html").read_text(encoding="utf-8")

    assert "Benchmarks" not in page()
    rows = [{"cells": ["4096^3", 0.8512345, None], "met": False}]
    bench = {"format": 1, "tables": [{"title": "GEMM", "columns": ["a", "b", "c"], "rows": rows}]}
    faults = [{"id": "P1", "title": "t", "outcome": outcome} for outcome in ("caught", "missed", "not run")]
    (tmp_path / "bench.json").write_text(json.dumps(bench))
    (tmp_path / "faults.json").write_text(json.dumps({"format": 1, "faults": faults}))
    text = page()
    for words in ("0 of 1 target met", "0.8512<", "1 of 2 planted faults caught", "1 not run"):
        assert words in text

    (tmp_path / "bench.json").write_text('{"format": 2}')
    (tmp_path / "faults.json").write_text('{"format": 1, "faults": [{"id": 3}]}')
    text = page()
    assert "bench.json: format 2 is newer" in text
    assert "faults.json: faults.0" in text


def test_tensors_that_go_wrong_alike_are_one_cause():
    records = [
        failing(f"Linear:delay-{when}:fused", "MG-1", tensor)
        for when, tensor in (("each", "weight.grad"), ("end", "bias.grad"))
    ]
    assert len(group(make_run(records))) == 2
    for record in records:
        record.findings[0].pattern = "overwritten instead of added"
    (cause,) = group(make_run(records))
    assert cause.shared_settings == [
        (OPTIONS["delay"].title, "end (1 case), each (1 case)"),
        (OPTIONS["fused"].title, OPTIONS["fused"].about),
    ]


def test_a_long_command_is_not_shortened(tmp_path):
    case = "GroupedLinear:splits-" + "+".join(["16"] * 2048)
    run = make_run([failing(case)])
    command = repeat_command(run.header, run.records[0])
    (failure,) = junit(run, tmp_path).iter("failure")
    assert failure.text.endswith(command)
    assert command in re.sub("</?span>", "", (tmp_path / "index.html").read_text(encoding="utf-8"))


def test_junit_gives_reasons_and_clauses_in_words(tmp_path):
    messages = [
        element.get("message") for element in junit(troubled_run(), tmp_path).iterfind(".//testcase/*")
    ]
    assert "the subject has no FP8" in messages
    assert any(text.startswith("GRAD-1 (What was used gets a gradient), step 2") for text in messages)


def test_the_features_that_a_selection_leaves_out_share_an_entry():
    features = assess(make_run([passing("Linear")], selection="-k Linear", clauses=EVERY_CLAUSE)).features
    *single, shared = scope.entries(features, "not checked")
    assert {feature.main_reason.kind for feature in shared} == {"selection"}
    assert len(single) < 8 < len(shared)
    assert len(single) + len(shared) == sum(feature.status == "not checked" for feature in features)


@pytest.mark.parametrize(
    ("devices", "words"),
    [
        (["sim:sm_80"], "1 case in the GPU simulator."),
        (DEVICES, "partly in the GPU"),
        (["cuda:0"], "1 case."),
    ],
)
def test_the_verdict_says_what_was_simulated(tmp_path, devices, words):
    write_reports(make_run([passing("Linear", device) for device in devices]), tmp_path)
    assert words in re.search(r'(?s)class="lede">.*?</p>', (tmp_path / "index.html").read_text("utf-8"))[0]
