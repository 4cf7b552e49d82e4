import itertools
import math
from types import SimpleNamespace

import pytest
import torch

import refimpl
from conformance import cases, subjects
from conformance.cli import explain
from conformance.devices import parse_device
from conformance.engine import run_case
from conformance.explain.case_runner import CaseRunner
from conformance.runner import backend
from conformance.runner.declarations import cure
from conformance.subjects import torch_nn
from conformance.subjects.adapter import attention_layer

CPU = parse_device("cpu")


class LlamaNorm(torch_nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Tf32Linear(torch_nn.Linear):
    def forward(self, x):
        cut = (x.detach().view(torch.int32) & -(1 << 13)).view(torch.float32)
        return super().forward(x + (cut - x.detach()))


def attend(q, k, v, scale):
    return ((q @ k.mT * scale).float().softmax(-1) @ v.float()).to(q.dtype)


def cure_of(case_id, **layers):
    case, subject = cases.parse(case_id), subjects.from_module("theirs", SimpleNamespace(**layers))
    record = run_case(case, subject, CPU)
    assert record.outcome == "fail"
    return cure(case, record, subject, CPU)


@pytest.mark.parametrize(
    ("case", "layer", "declaration"),
    [
        ("RMSNorm", LlamaNorm, "narrow_affine"),
        ("Linear:dtype-fp32", Tf32Linear, "tf32"),
        ("DotProductAttention:mask-none:scores-peaked", attention_layer(attend), "narrow_scores"),
    ],
)
def test_the_declaration_that_cures_a_failure_is_found(case, layer, declaration):
    assert cure_of(case, **{case.partition(":")[0]: layer}) == declaration


@pytest.mark.parametrize("factors", [[1.5], [1.5, 1]], ids=["a real fault", "an erratic subject"])
def test_no_declaration_is_offered_for(factors):
    factor = itertools.cycle(factors)

    class RMSNorm(refimpl.RMSNorm):
        def forward(self, x):
            return super().forward(x) * next(factor)

    assert cure_of("RMSNorm", RMSNorm=RMSNorm) == ""


@pytest.fixture
def llama(tmp_path):
    path = tmp_path / "llama.py"
    path.write_text(f"from {__name__} import LlamaNorm as RMSNorm")
    return str(path)


def test_a_worker_records_the_cure(llama, monkeypatch):
    monkeypatch.setattr(backend, "_CURE_SECONDS", math.inf)  # however busy the machine is
    record, _ = backend.LoadedSubject(llama, "cpu", False).run("RMSNorm", "cpu")
    assert (record.outcome, record.cured_by) == ("fail", "narrow_affine")


def test_explain_names_the_declaration(llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("conformance.explain.explanation._fails", lambda script, record: True)
    runner = CaseRunner(llama)
    explain._explain(runner.run(cases.parse("RMSNorm:rows-1"), CPU, 60), runner, CPU, tmp_path, 60)
    assert '"narrow_affine": True' in " ".join(capsys.readouterr().out.split())
