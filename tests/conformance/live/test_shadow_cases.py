"""Shadow mode and replay, with the suite's own training loop."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import conformance
from conformance import subjects
from conformance.cases import parse
from conformance.devices import Device
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.drive.lowering import Lowering
from conformance.engine.inputs.data import Data
from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.replay import run_again
from tests.conformance.runner.harness import environment
from tests.peers import peer_folder

pytestmark = pytest.mark.filterwarnings("ignore:shadow mode")


def shadowed(name, case_id, out=None, **options):
    case, subject = parse(case_id), subjects.load(name)
    data = Data(case)
    loop = TrainingLoop(subject.module, Lowering(case, data, data.dtype), "cpu")
    loop.construct()
    with conformance.shadow(nn.ModuleList(loop.modules), out=out, **options) as report:
        for number in range(1, len(loop.code.steps) + 1):
            loop.perform(number)
    return report


@pytest.mark.parametrize(
    ("subject", "case"),
    [
        ("refimpl", "LayerNormMLP:recipe-delayed:fused:first-once:micro-2:steps-2"),
        ("refimpl", "LayerNormLinear:recipe-current:graph-twice:recompute-checkpoint"),
        ("refimpl", "GroupedLinear:dtype-fp32:recipe-block:delay-end:micro-2"),
        ("fastimpl", "Linear:recipe-delayed:first-once:micro-2:steps-2"),
        ("fastimpl", "LayerNormLinear:recipe-mx"),
        ("refimpl", "GroupedLinear:splits-0+0+0:splits_as-tensor:single-both:fused:flags-zero:hook"),
        ("refimpl", "LayerNormMLP:data-nonfinite:bias-returned:activation-clamped_swiglu:tuned"),
        ("refimpl", "Linear:fused:attach-getter:overwrite-true:frozen-input:evaluate-inference"),
    ],
)
def test_correct_layers_pass(subject, case):
    report = shadowed(subject, case)
    assert report.ok, report
    assert all(len(layer.resolution) > 2 and not layer.not_judged for layer in report.layers.values()), report


@pytest.mark.parametrize(
    ("fault", "case", "phase", "clause"),
    [
        ("fp8-skipped", "Linear:recipe-current", "forward", "FP-12"),
        ("P50-experts-decoded-with-live-scale", "GroupedLinear:recipe-delayed", "backward", "FP-12"),
        ("P05-delayed-wgrad-assigned", "Linear:delay-end:micro-2", "backward_dw", "DW-3"),
        ("zero-out-inverted", "Linear:fused:flags-zero", "backward", "MG-2"),
    ],
)
def test_a_planted_fault_is_found_saved_and_repeated(fault, case, phase, clause, tmp_path):
    first = shadowed(f"fault:{fault}", case, tmp_path).first
    assert (first.phase, first.findings[0].clause) == (phase, clause)
    saved = capture.load(first.capture)
    assert judge(saved).findings == first.findings
    again = run_again(saved, subjects.load(f"fault:{fault}"), Device("cpu")).first
    assert (again.phase, again.findings[0].message) == (phase, first.findings[0].message)
    assert run_again(saved, subjects.load("refimpl"), Device("cpu")).ok


def test_what_is_not_judged_says_why():
    report = shadowed("refimpl", "Linear:recipe-current:first-never")
    assert not report.ok
    assert str(report.layers["0"]).startswith("not judged (its FP8 weights were cached before the block")


def test_a_selective_checkpoint_does_not_see_the_reference():
    def policy(_context, op, *_args, **_kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    contexts = partial(create_selective_checkpoint_contexts, policy)

    def grads():
        out = checkpoint(model, x, use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(out.sum(), list(model.parameters()))

    with conformance.shadow(model, out=None) as report:
        found = grads()
    assert all(map(torch.equal, found, grads()))
    assert [layer.judged for layer in report.layers.values()] == [2, 2]
    assert report.ok


def test_transformer_engines_layers_are_shadowed_and_swapped(missing):
    program_text = """
import torch, conformance, refimpl
from conformance.subjects import transformer_engine_cpu as te
from tests.conformance.live.planted import Block, train
from tests.conformance.live.test_shadow_cases import shadowed

for case in ("LayerNormMLP:fused:flags-zero:delay-end", "GroupedLinear:fused", "LayerNorm:zero_centered"):
    assert shadowed("transformer_engine_cpu", case).ok, case
first = shadowed("transformer_engine_cpu", "Linear:bias-off:delay-end:micro-2").first
print(first.findings[0].pattern)

model, expected = Block(te, torch.float32), train(Block(refimpl, torch.float32), torch.float32)
model.load_state_dict(Block(refimpl, torch.float32).state_dict())
assert len(conformance.to_reference(model)) == 5
assert all(torch.equal(found, expected[name]) for name, found in train(model, torch.float32).items())
conformance.from_reference(model)
assert type(model.proj) is te.Linear and model.proj(torch.ones(2, 16)).shape == (2, 16)
"""
    peers = peer_folder("transformer-engine", missing).parent
    variables = environment() | {"LAYER_CONFORMANCE_PEERS": str(peers)}
    ended = subprocess.run(
        [sys.executable, "-c", program_text], env=variables, capture_output=True, text=True
    )
    assert (ended.returncode, ended.stdout) == (0, "overwritten instead of added\n"), ended.stderr
