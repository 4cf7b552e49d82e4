"""Shadow mode, captures, replay and swapping, for attention and rotary embeddings."""

import sys
import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import conformance
import refimpl
from conformance import subjects
from conformance.cases import parse
from conformance.cases.program import Call
from conformance.devices import Device
from conformance.engine.drive.construction import build
from conformance.engine.inputs.data import Data
from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.replay import run_again
from refimpl import apply_rotary_pos_emb

CPU = Device("cpu")
# A case, and a fault that shows in it.
CALLS = {
    "DotProductAttention:behind-3:heads-4:groups-2": "A01-window-one-key-short",
    "DotProductAttention:layout-thd:queries-3+0+9:gap-2:poison": "A04-padded-offsets-ignored",
    "DotProductAttention:queries-9+4:keys-6:padding-mask:mask-bottom_right": "diagonal-of-the-padded-lengths",
    "DotProductAttention:mask-arbitrary:softcap-2:score_bias-post:per_call": "cap-has-no-slope",
    "DotProductAttention:layout-bshd:softmax-learnable:score_bias-batch_slopes": "sink-is-scaled",
    "RotaryPositionEmbedding:made-converted:positions-260:offset-3": "frequencies-follow-a-cast",
    "apply_rotary_pos_emb:layout-thd:queries-6+2:starts-4+1:cp_size-2:rotated-8": "backward-turns-forward",
}


def shadowed(case, layers, folder):
    data, call, described = Data(case), Call(0, 0, None, case.m_splits), case.description
    layer = build(layers, described, data.dtype, "cpu")
    layer = layer.to(data.dtype) if case.made == "converted" else layer
    for name, parameter in described.parameters.items():
        layer.get_parameter(name).data.copy_(data.parameter(parameter, 0, 0))
    tensors = {name: data.input(call, name) for name in described.inputs} | data.constants(call)
    positional, keywords = described.arguments(
        {n: x.to(data.dtype_of(n)).requires_grad_(n in described.inputs) for n, x in tensors.items()}
    )
    with warnings.catch_warnings(action="ignore"), conformance.shadow(layer, out=folder) as report:
        output = layer(*positional, **keywords)
        if described.inputs:
            output.backward(data.grad_outputs(call)["output"].to(output))
    return report


@pytest.mark.parametrize("case", CALLS)
def test_a_sound_call_is_judged_whole(case, tmp_path):
    case = parse(case)
    report = shadowed(case, refimpl, tmp_path)
    names = [*case.description.inputs, *case.description.parameters]
    assert report.ok, report
    assert set(report.layers[""].resolution) == {"output", *(f"{name}.grad" for name in names)}


@pytest.mark.parametrize(("case", "fault"), CALLS.items())
def test_a_fault_is_captured_and_replayed(case, fault, tmp_path):
    faulty = subjects.load(f"fault:{fault}")
    divergence = shadowed(parse(case), faulty.module, tmp_path).first
    saved = capture.load(divergence.capture)
    assert [f.tensor for f in judge(saved).findings] == [f.tensor for f in divergence.findings]
    assert run_again(saved, subjects.load("refimpl"), CPU).ok
    if "converted" not in case:  # a capture holds a call, and not what the module went through before it
        assert run_again(saved, faulty, CPU).first


def test_dropout_is_said_not_to_be_judged(tmp_path):
    case = parse("DotProductAttention:dropout-0.5")
    assert "its dropout is on" in str(shadowed(case, refimpl, tmp_path))
    assert shadowed(replace(case, dropout="0"), refimpl, tmp_path).ok


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = refimpl.RotaryPositionEmbedding(8)
        self.attention = refimpl.DotProductAttention(2, 8, softmax_type="learnable", window_size=(2, 0))

    def forward(self, x):
        turned = apply_rotary_pos_emb(x, self.angles(len(x)))
        return self.attention(turned, x * 2, x * 3)


def test_a_function_that_the_model_calls_is_judged_and_put_back():
    model, x = Rotating(), torch.randn(5, 1, 2, 8, generator=torch.Generator().manual_seed(0))
    with conformance.shadow(model, out=None) as report:
        model(x.requires_grad_()).sum().backward()
    judged = {name: layer.judged for name, layer in report.layers.items()}
    assert judged == {"angles": 1, "attention": 2, "refimpl.attention.rope.apply_rotary_pos_emb": 2}
    assert report.ok
    assert sys.modules[__name__].apply_rotary_pos_emb is refimpl.attention.rope.apply_rotary_pos_emb


def test_a_faulty_attention_is_swapped_for_the_reference():
    model, x = Rotating(), torch.randn(5, 1, 2, 8, generator=torch.Generator().manual_seed(0))
    expected, faulty = model(x), subjects.load("fault:A01-window-one-key-short").module
    model.attention = faulty.DotProductAttention(2, 8, softmax_type="learnable", window_size=(2, 0))
    assert not torch.equal(model(x), expected)
    assert conformance.to_reference(model) == ["angles", "attention"]
    assert torch.equal(model(x), expected)
