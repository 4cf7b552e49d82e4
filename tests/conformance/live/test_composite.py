"""Shadow mode, replay and `to_reference` on MultiheadAttention and TransformerLayer."""

import pytest
import torch

import conformance
import fastimpl
import refimpl
from conformance import subjects
from conformance.devices import Device
from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.replay import run_again
from conformance.subjects.entries import faults
from tests.conformance.live.test_shadow_cases import shadowed

pytestmark = pytest.mark.filterwarnings("ignore:shadow mode")
SIZES = "width-8:queries-4+4:heads-2"


@pytest.mark.parametrize(
    "case",
    [
        f"MultiheadAttention:{SIZES}:decoder:keys-3:padding-mask:input_norm:ln_out-on:bias-returned",
        f"TransformerLayer:{SIZES}:ffn-16:layout-thd:gap-1:rope-pair:qk_norm-L2:softmax-learnable",
        f"TransformerLayer:{SIZES}:ffn-16:decoder:keys-3:qkv-stacked:fused:first-once:micro-2:score_bias-slopes",
        f"TransformerLayer:{SIZES}:ffn-16:autocast-on:joins-parallel:score_bias-post:recompute-checkpoint",
    ],
)
def test_a_correct_block_passes_in_its_wiring_its_attention_and_as_a_whole(case):
    report = shadowed("refimpl", case)
    assert report.ok, report
    block = report.layers["0"]
    assert not block.not_judged, report
    assert {"output", "input.grad"} <= block.resolution.keys()
    assert {"query", "output"} <= {name.partition("core_attention.")[2] for name in block.resolution}


@pytest.mark.parametrize(
    ("options", "reason"), [("hidden_dropout-0.25", "dropout masks"), ("recipe-delayed", "FP8")]
)
def test_without_a_verdict_on_the_whole_the_wiring_is_judged_and_the_rest_is_named(options, reason):
    report = shadowed("refimpl", f"TransformerLayer:width-16:ffn-16:queries-8+8:heads-1:{options}")
    block = report.layers["0"]
    assert block.verdict == "rounding", report
    assert "layernorm_mlp.input" in block.resolution
    assert reason in block.not_judged[0]


@pytest.mark.parametrize(
    ("name", "phase", "clause"),
    [
        ("A02-cross-attention-is-causal", "forward", "ATT-7"),
        ("A13-rotation-ignores-gaps", "forward", "TL-4"),
        ("bias-escapes-dropout", "forward", "TL-2"),
        ("residual-gradient-lost", "backward", "TL-7"),
    ],
)
def test_a_fault_in_the_wiring_is_captured_and_replayed(name, phase, clause, tmp_path):
    first = shadowed(f"fault:{name}", faults()[name].case, tmp_path).first
    assert (first.layer, first.phase, first.findings[0].clause) == ("0", phase, clause)
    observation = capture.load(first.capture)
    assert judge(observation).findings[0].clause == clause
    assert run_again(observation, subjects.load(f"fault:{name}"), Device("cpu")).first
    assert run_again(observation, subjects.load("refimpl"), Device("cpu")).ok


def block(package):
    torch.manual_seed(0)
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "qk_norm_type": "L2Normalization"}
    return package.TransformerLayer(16, 16, 2, parallel_attention_mlp=True, device="cpu", **options)


def step(layer):
    x = torch.linspace(-2, 2, 128).sin().view(4, 2, 16).requires_grad_()
    layer.zero_grad()
    (out := layer(x)).backward(x.detach().flip(0))
    return [out, x.grad, *(parameter.grad for parameter in layer.parameters())]


def test_shadow_mode_changes_no_bit_and_leaves_no_hook_even_after_an_error():
    layer = block(refimpl)
    expected = step(layer)
    with conformance.shadow(layer, out=None) as report:
        found = step(layer)
        with pytest.raises(ValueError, match="alibi"):
            layer(torch.ones(4, 2, 16), alibi_slopes=torch.ones(2))
    assert report.ok, report
    assert all(map(torch.equal, found, expected))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in layer.modules())


def test_to_reference_swaps_the_block_and_all_its_children_and_back():
    layer, reference = block(fastimpl), block(refimpl)
    reference.load_state_dict(layer.state_dict())
    classes, names = [type(module) for module in layer.modules()], conformance.to_reference(layer)
    assert names[:2] == ["", "self_attention"]
    assert all(type(module).__module__.startswith("refimpl") for module in layer.modules())
    assert all(map(torch.equal, step(layer), step(reference)))
    assert conformance.from_reference(layer) == names
    assert [type(module) for module in layer.modules()] == classes
