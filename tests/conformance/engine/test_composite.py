"""The judge of MultiheadAttention and TransformerLayer. The catalogue has the faults that it must catch."""

import random
from dataclasses import replace

import pytest

from conformance import subjects
from conformance.cases import parse, plan
from conformance.devices import Device
from conformance.engine import run_case
from conformance.explain.case_runner import CaseRunner
from conformance.explain.locating import stage_of
from conformance.layers.kinds.composite.base import Composite
from conformance.subjects import planting
from conformance.subjects.edits import Edit
from conformance.subjects.entries import faults, variants
from tests.conformance.explain.scripts import verdicts

CPU = Device("cpu")
SMALL = "TransformerLayer:dtype-fp32:width-8:ffn-16:queries-4+4:heads-2"
VARIANTS = ["more-roundings", "fewer-roundings", "split-k"]  # of the children; the block's own are in faults/


def planted(name, *edits):
    return planting.plant(replace(faults()["normed-residual-ignored"], id=name, edits=edits))


def opaque(name, *edits):
    return planted(name, *variants()["opaque-block"].edits, *edits)


def test_children_that_are_seen_get_every_verdict():
    record = run_case(parse(SMALL), subjects.load("refimpl"), CPU)
    assert (record.outcome, record.message) == ("pass", "")
    assert {"TL-2", "TL-4", "TL-7", "ATT-7", "VAL-1", "VAL-3", "VAL-5"} <= record.checked.keys()


def test_other_children_get_the_whole_and_the_state_and_are_told_so():
    case = parse(f"{SMALL}:qkv-stacked:fused:flags-zero:micro-2")
    record = run_case(case, subjects.load("variant:opaque-block"), CPU)
    assert record.outcome == "pass"
    assert "self_attention.proj is never called, so the children and their wiring were not" in record.message
    assert {"TL-7", "MG-2", "GRAD-1"} <= record.checked.keys()
    assert not {"TL-2", "TL-4", "VAL-1", "VAL-3"} & record.checked.keys()


def test_where_not_even_the_whole_can_be_judged_the_case_is_skipped():
    record = run_case(parse(f"{SMALL}:hidden_dropout-0.25"), subjects.load("variant:opaque-block"), CPU)
    assert record.outcome == "skipped"
    assert "its dropout masks are not known" in record.message


@pytest.mark.parametrize(
    ("name", "edit", "tensor"),
    [
        (
            "scale",
            Edit("residual.py:bias_dropout_add", "widen(residual)", "widen(residual) * 1.0002"),
            "output",
        ),
        (
            "wgrad",
            Edit("gemm.py:wgrad", "return matmul(dy.T, x)", "return matmul(dy.T, x) * 1.001"),
            "self_attention.layernorm_qkv.query_weight.grad",
        ),
    ],
)
def test_the_whole_shows_a_slight_error_without_the_children(name, edit, tensor):
    first = run_case(parse(SMALL), opaque(f"opaque-{name}", edit), CPU).findings[0]
    assert (first.clause, first.kind, first.tensor) == ("TL-7", "statistical", tensor)


def test_the_wiring_shows_in_bf16_what_the_whole_cannot():
    edit = Edit("residual.py:bias_dropout_add", "widen(residual)", "widen(residual) * 1.01")
    record = run_case(parse(SMALL.replace(":dtype-fp32", "")), planted("one-percent", edit), CPU)
    assert record.clauses == ["TL-2"]


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("qkv-rows-never-interleaved", "the wiring that leads to core_attention.query"),
        ("A02-cross-attention-is-causal", "the forward of inter_attention.core_attention, or the arguments"),
        ("hidden-dropout-unscaled-in-backward", "the backward of what reads layernorm_mlp.output"),
        ("keys-normalised-by-q-norm", "the layer as a whole"),
    ],
)
def test_explain_names_the_part_and_its_script_fails_only_with_the_fault(name, stage, tmp_path):
    runner = CaseRunner(f"fault:{name}")
    record = runner.run(parse(faults()[name].case), CPU, 60)
    assert stage_of(record, lambda case: runner.run(case, CPU, 60)).startswith(stage)
    script = runner.scripts(record, CPU, 60)[0]
    assert script.standalone
    assert verdicts(script, record, tmp_path, runner.subject, subjects.load("refimpl")) == ["fails", "passes"]


@pytest.mark.soak
@pytest.mark.parametrize("name", VARIANTS)
def test_a_correct_variant_raises_no_false_alarm(name):
    cases = [case for case in plan("standard") if isinstance(case.description, Composite) and not case.ranks]
    subject, drawn = subjects.load(f"variant:{name}"), random.Random(name).choices(cases, k=200)
    records = [run_case(replace(case, seed=seed), subject, CPU) for seed, case in enumerate(drawn, 1)]
    assert [(record.case, record.findings[0]) for record in records if record.findings] == []
    assert sum(record.outcome == "pass" for record in records) >= 100
