from pathlib import Path
from typing import get_args

import pytest

from conformance.cases import LEVELS, ids_added_by
from conformance.contract import CLAUSES
from conformance.runs import results
from conformance.runs.assessment import assess
from conformance.runs.features import FEATURES, features_of
from conformance.runs.outcomes import OUTCOMES, tally
from conformance.runs.reasons import feature_of, reason_of
from conformance.runs.records import Outcome, Record
from conformance.runs.results import DeviceInfo, Header, Run
from conformance.subjects.subject import CLAIMS

TITLES = {clause.id: clause.title for clause in CLAUSES.values()}
KEYWORD = "Linear rejects an option: Linear.__init__() got an unexpected keyword argument '{}'"


def passed(case, *without):
    checked = {clause for feature in features_of(case) for clause in feature.clauses} - {*without}
    return Record(case, "cpu", "pass", checked=dict.fromkeys(checked))


def left_out(case, message, outcome="unsupported", **fields):
    return Record(case, "cpu", outcome, message=message, **fields)


def features(*records, **header):
    header = {"level": "quick", "clauses": TITLES, "devices": [DeviceInfo("cpu")]} | header
    return {one.title: one for one in assess(Run(Header(**header), list(records))).features}


def said(feature):
    return feature.status, "; ".join(map(str, feature.gaps))


def test_every_outcome_has_words():
    assert OUTCOMES.keys() == {*get_args(Outcome), "unfinished"}
    assert tally({"known": 2, "timeout": 1, "pass": 1200, "fail": 0}) == (
        "1,200 passed, 1 timed out, 2 known failures"
    )


def test_every_clause_belongs_to_one_feature():
    assert sorted(clause for feature in FEATURES for clause in feature.clauses) == sorted(CLAUSES)
    assert {feature.claim for feature in FEATURES} <= {"", *CLAIMS}


def test_every_case_has_one_family_and_every_feature_names_its_first_level():
    first = {}
    for level in LEVELS:
        for case in ids_added_by(level):
            assert sum(feature.is_layer for feature in features_of(case)) == 1, case
            first = dict.fromkeys(features_of(case), level) | first
    assert {one.title: first[one] for one in FEATURES} == {one.title: one.level for one in FEATURES}


@pytest.mark.parametrize(
    ("case", "message", "feature", "text"),
    [
        ("Linear:fused:recipe-delayed", "the subject has no autocast", "FP8", "the subject has no FP8"),
        ("RMSNorm:autocast-on", "the subject has no RMSNorm", "norms", "the subject has no RMSNorm"),
        (
            "Linear:fused:delay-each",
            KEYWORD.format("delay_wgrad_compute"),
            "delayed wgrad",
            "Linear has no option delay_wgrad_compute",
        ),
        (
            "Linear:bias-returned:fused",
            KEYWORD.format("return_bias"),
            "Linear",
            "Linear has no option return_bias",
        ),
        (
            "Linear:autocast-on:fused",
            "NotImplementedError: no autocast here",
            "torch.autocast",
            "the subject refuses it: no autocast here",
        ),
        (
            "Linear:also-quantizer:recipe-delayed",
            "the case is only for subjects that claim quantizers",
            "FP8 quantizers",
            "the subject does not claim quantizers",
        ),
    ],
)
def test_a_refusal_is_put_in_words_and_counts_against_its_cause(case, message, feature, text):
    record = left_out(case, message)
    assert (feature_of(record).title, reason_of(record).text) == (feature, text)
    found = features(passed("Linear:fused"), record)
    assert said(found[feature])[1] == f"{text} (1 case)"
    assert said(found["main_grad accumulation"]) == ("checked", "")


def test_a_refusal_that_shows_no_cause_counts_against_all_that_may_be_it():
    case = "Linear:fused:recipe-delayed"
    found = features(passed(case), left_out(f"{case}:rows-16", "NotImplementedError: not yet"))
    assert {found[title].status for title in ("Linear", "FP8", "main_grad accumulation")} == {
        "partly checked"
    }


def test_what_the_machine_lacks():
    large = "needs a GPU: it has more than 2^33 multiply-adds"
    found = features(
        left_out("Linear:repeat-4096", large, "skipped", simulated=True),
        left_out("Linear:also-graphed", "needs a GPU", "skipped"),
        left_out("Linear:ranks-3:parallel-row", "needs 3 GPUs, and has 2", "skipped"),
        claims=["deterministic"],
    )
    assert said(found["model-sized tensors"])[1] == "too large to simulate; it needs a GPU (1 case)"
    assert said(found["CUDA graphs"]) == ("not checked", "needs a GPU (1 case)")
    assert said(found["tensor parallelism"]) == ("not checked", "needs 3 GPUs, and has 2 (1 case)")


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        ({}, "needs --level standard"),
        ({"selection": "-k fused"}, "not in this selection"),
        ({"level": "standard", "shards": [(1, 2)]}, "not in this shard"),
        (
            {"level": "standard", "planned": [("ShardedModule:ranks-2", "cpu")]},
            "the run ended first (1 case)",
        ),
        ({"level": "standard"}, "no case reached it"),
    ],
)
def test_a_feature_without_cases_says_why(header, reason):
    assert said(features(passed("Linear"), **header)["sharded parameters"]) == ("not checked", reason)


def test_cases_that_pass_without_checking_a_feature_do_not_count_for_it():
    alone, raised = "Linear:also-alone", Record("Linear:delay-each", "cpu", "error", ["RUN-1"])
    found = features(passed(alone, "REL-2"), passed("Linear:fused", "MG-5"), raised)
    assert said(found["batch invariance"]) == ("not checked", "the subject does not claim batch_invariant")
    assert said(found["delayed wgrad"]) == (
        "not checked",
        "its cases failed before they got that far (1 case)",
    )
    assert found["main_grad accumulation"].status == "partly checked"
    assert "MG-5 (`get_main_grad` supplies the buffer)" in found["main_grad accumulation"].sentence()


def test_what_a_pass_left_out_is_said():
    record = passed("TransformerLayer")
    record.message = "only the whole was judged"
    assert said(features(record)["transformer blocks"]) == ("partly checked", f"{record.message} (1 case)")


def test_a_clause_of_a_later_version_is_not_lost():
    found = features(passed("Linear"), clauses=TITLES | {"NEW-1": "Something new"})["other clauses"]
    assert (found.status, found.unreached) == ("not checked", ["NEW-1"])


def test_a_results_file_of_the_release():
    run = results.read(Path(__file__).parents[2] / "formats" / "version1" / "results.jsonl")
    found = {one.title: one for one in assess(run).features}
    assert said(found["norms"]) == ("not checked", "the subject has no RMSNorm (1 case)")
    assert said(found["attention"]) == ("not checked", "newer than this run")
    assert sorted(clause for one in found.values() for clause in one.clauses) == sorted(run.header.clauses)
