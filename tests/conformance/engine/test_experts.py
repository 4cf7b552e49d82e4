"""The experts' functions and cross-entropy in the harness: bounds, limits, `explain` and shadow mode."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import conformance
import refimpl
from conformance import subjects
from conformance.cases import parse
from conformance.cases.generate import experts
from conformance.devices import Device
from conformance.engine import run_case
from conformance.errors import UsageError
from conformance.explain.case_runner import CaseRunner
from conformance.explain.explanation import explain
from conformance.subjects.entries import faults
from conformance.subjects.planting import host
from tests.conformance.explain.scripts import verdicts

CPU = Device("cpu")


def torch_cross_entropy(inp, target, label_smoothing=0.0, ignore_idx=-100):
    options = {"label_smoothing": label_smoothing, "ignore_index": ignore_idx, "reduction": "none"}
    return F.cross_entropy(inp.float().flatten(0, 1), target.flatten(), **options).view(target.shape)


def test_torchs_own_cross_entropy_is_within_the_bounds():
    subject = subjects.from_module("torch", SimpleNamespace(parallel_cross_entropy=torch_cross_entropy))
    cases = [
        case for level in ("quick", "standard") for case in experts.cases(level, "parallel_cross_entropy", [])
    ]
    records = [run_case(case, subject, CPU) for case in cases if case.logits != "poisoned"]
    assert [record.case for record in records if record.findings] == []
    assert sum(record.outcome == "pass" for record in records) > 30


@pytest.mark.parametrize(
    "case_id", ["parallel_cross_entropy:dtype-fp32", "moe_unpermute:dtype-fp32:weighted"]
)
def test_the_bounds_see_an_error_of_one_in_ten_thousand(case_id):
    case = parse(case_id)
    function = getattr(refimpl, case.layer)
    scaled = {case.layer: lambda *args, **keywords: function(*args, **keywords) * (1 + 1e-4)}
    subject = subjects.from_module("scaled", SimpleNamespace(**vars(refimpl) | scaled))
    assert {finding.tensor for finding in run_case(case, subject, CPU).findings} >= {"output", "input.grad"}


@pytest.mark.parametrize(
    ("case_id", "reason"),
    [
        ("moe_permute:tokens-999999999999", "the limit"),
        ("Fp8Padding:chunks-999999999999", "the limit"),
        ("moe_permute:experts-1025", "the limit"),
        ("moe_permute:top-6", "top must be"),
        ("moe_permute:dropped-1", "only an index map"),
        ("moe_permute:routing_as-index:dropped-99", "drops more rows"),
        ("moe_permute_with_probs:routing_as-index", "only a mask"),
        ("parallel_cross_entropy:ranks-3", "equal shares"),
    ],
)
def test_a_case_that_cannot_exist_is_refused(case_id, reason):
    with pytest.raises(UsageError, match=reason):
        parse(case_id)


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("merged-terms-rounded", "the merge"),
        ("permuted-probabilities-by-token", "the permutation of the probabilities"),
        ("padded-splits-not-returned", "packing the result"),
        ("A19-first-rows-loss-gradient-for-all", "the cross-entropy's backward"),
        ("wrong-target-accepted", "checking the arguments"),
    ],
)
def test_explain_names_the_stage_and_writes_a_script(name, stage, tmp_path):
    fault, runner = faults()[name], CaseRunner(f"fault:{name}")
    explanation = explain(run_case(parse(fault.case), runner.subject, CPU), runner, CPU, timeout=300)
    assert explanation.stage == stage
    script = runner.scripts(explanation.record, CPU, 300)[0]
    assert script.standalone
    assert list(verdicts(script, explanation.record, tmp_path, runner.subject, host(fault))) == [
        "fails",
        "passes",
    ]


class Experts(torch.nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.pad, self.unpad = layers.Fp8Padding(3, 4), layers.Fp8Unpadding(3, 4)

    def forward(self, x):
        mask = x[:, :3] > 0
        sizes = mask.sum(0)
        rows, probs, _ = moe_permute_with_probs(x, x[:, :3].sigmoid(), mask, int(sizes.sum()))
        rows = self.unpad(self.pad(rows, sizes.tolist())[0], sizes.tolist())
        rows, probs = moe_sort_chunks_by_index_with_probs(rows, probs, sizes, torch.tensor([1, 2, 0]))
        return parallel_cross_entropy((rows * probs[:, None])[None], torch.arange(len(rows)) % 8, 0.1, True)


moe_permute_with_probs = moe_sort_chunks_by_index_with_probs = parallel_cross_entropy = None


@pytest.mark.parametrize(
    ("subject", "clauses"),
    [
        ("refimpl", set()),
        ("fault:permuted-probabilities-by-token", {"MOE-1"}),
        ("fault:padding-repeats-the-last-row", {"MOE-6"}),
        ("fault:chunks-in-the-inverse-order", {"MOE-5"}),
    ],
)
def test_shadow_mode_judges_their_calls(monkeypatch, subject, clauses):
    layers = subjects.load(subject).module
    for name in ("moe_permute_with_probs", "moe_sort_chunks_by_index_with_probs", "parallel_cross_entropy"):
        monkeypatch.setitem(globals(), name, getattr(layers, name))
    model, x = (
        Experts(layers),
        torch.randn(11, 8, generator=torch.Generator().manual_seed(0), requires_grad=True),
    )
    with warnings.catch_warnings(action="ignore"), conformance.shadow(model, out=None) as report:
        model(x).backward()
    assert {finding.clause for one in report.divergences for finding in one.findings} == clauses
    assert [layer.judged for layer in report.layers.values() if layer.verdict == "rounding"] == [2] * (
        5 - len(clauses)
    )
