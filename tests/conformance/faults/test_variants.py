"""Holds the rate of false alarms at zero."""

import functools
import random
from dataclasses import replace

import pytest

from conformance.cases import parse, plan
from conformance.cases.program import program
from conformance.devices import Device
from conformance.engine import run_case
from conformance.subjects import load
from conformance.subjects.entries import variants

CPU = Device("cpu")
SHORT, SOAK = (
    60,
    1800,
)  # passes for each variant, and a third of that for a block or one that differs only under FP8
LARGEST = 2**21  # multiply-adds in a case's forward GEMMs, since some variants multiply slowly
ONLY_FP8 = ("hopper-fp8", "opaque-fp8")
BLOCKS = ("opaque-block", "block-rounds-each-step")
SAME_RESULTS = ("fresh-placeholders", "opaque-block")


def is_changed(name, case):
    layers = variants()[name].layers
    return case.layer in layers if layers else case.description.has_rows


@functools.cache
def cheap_cases(name):
    def work(case):
        if not case.description.has_rows:
            return case.description.multiply_adds(0) * case.micro * case.steps
        per_row = sum(stage.out * stage.width for stage in case.description.projections) or 8 * case.width
        return sum(case.m_splits) * per_row * case.micro * case.steps

    cases = [
        case for case in plan("standard") if not case.ranks and case.micro <= 4 and work(case) <= LARGEST
    ]
    return [case for case in cases if is_changed(name, case) and (case.fp8 or name not in ONLY_FP8)]


def false_alarms(name, passes, first_seed):
    """Draws cases, each with a seed of its own, until that many have passed."""
    subject, chooser, alarms = load(f"variant:{name}"), random.Random(f"{name}/{first_seed}"), []
    cases, passes = cheap_cases(name), passes // 3 if name in (*ONLY_FP8, *BLOCKS) else passes
    weights = [len(program(case)) ** -2 for case in cases]  # short programs come up more often
    for seed, case in enumerate(chooser.choices(cases, weights, k=10 * passes), first_seed):
        record = run_case(replace(case, seed=seed), subject, CPU)
        alarms += [f"{record.case}: {finding}" for finding in record.findings[:1]]
        passes -= record.outcome == "pass"
        if not passes:
            return alarms
    return [*alarms, "too few cases were supported"]


@pytest.mark.parametrize("name", variants())
def test_variant_passes(name):
    assert false_alarms(name, SHORT, 1) == []


@pytest.mark.soak
@pytest.mark.parametrize("name", variants())
def test_variant_passes_over_many_seeds(name):
    assert false_alarms(name, SOAK, 1000) == []


@pytest.mark.parametrize("name", [name for name in variants() if name not in SAME_RESULTS])
def test_variant_really_computes_otherwise(name):
    subject, reference = load(f"variant:{name}"), load("refimpl")
    layer = next(iter(variants()[name].layers), "LayerNormMLP")
    cases = [case for case in cheap_cases(name) if case.layer == layer]
    records = ((run_case(case, subject, CPU), run_case(case, reference, CPU)) for case in cases[:20])
    assert any(ours.outcome == "pass" and ours.digest != theirs.digest for ours, theirs in records)


@pytest.mark.soak
@pytest.mark.parametrize("name", [name for name, variant in variants().items() if not variant.module])
def test_variant_passes_on_several_ranks(name):
    subject = load(f"variant:{name}")
    cases = [case for case in plan("standard") if case.ranks and is_changed(name, case)]
    cases = random.Random(name).sample(cases, min(len(cases), 20))
    records = [run_case(case, subject, CPU) for case in cases]
    assert [
        (record.case, record.findings, record.message) for record in records if record.outcome != "pass"
    ] == []


def test_gradient_may_underflow_to_zero_on_its_way_to_fp32():
    case = parse(
        "LayerNormLinear:dtype-fp16:autocast-on:width-160:data-ragged:seed-26:x-transposed:bias-off"
        ":pieces-equal:first-never:delay-end:micro-2:steps-3:schedule-fifo:graph-twice:recompute-checkpoint"
        ":recipe-delayed:format-E4M3:margin-2:recent:drift-nan"
    )
    assert run_case(case, load("variant:more-roundings"), CPU).findings == []
