"""Shadow mode on weights that are stored in FP8."""

import pytest
import torch

import conformance
import refimpl
from conformance import subjects
from conformance.devices import Device
from conformance.live import capture
from conformance.live.judge import judge
from conformance.live.replay import run_again
from tests.conformance.live.test_shadow_cases import shadowed

pytestmark = pytest.mark.filterwarnings("ignore:shadow mode")


@pytest.mark.parametrize(
    ("subject", "case"),
    [
        ("refimpl", "LayerNormMLP:recipe-delayed:stored-on:fused:first-once:micro-2:steps-3"),
        ("refimpl", "LayerNormMLP:recipe-mx:stored-on"),
        ("refimpl", "GroupedLinear:recipe-current:stored-on"),
        ("refimpl", "Linear:width-160:out-144:recipe-block:other_scales:stored-on"),
        ("fastimpl", "Linear:recipe-current:stored-on:steps-2"),
        ("fastimpl", "GroupedLinear:splits-32+0+32:width-32:out-32:recipe-mx:stored-on"),
        ("fastimpl", "Linear:width-160:out-144:recipe-block:stored-on"),
    ],
)
def test_stored_weights_are_judged(subject, case):
    report = shadowed(subject, case)
    assert (report.ok, report.layers["0"].not_judged) == (True, []), str(report)
    assert {"output", "input.grad"} < report.layers["0"].resolution.keys()


def stored_layer(recipe):
    torch.manual_seed(0)
    with refimpl.quantized_model_init(recipe=recipe):
        return refimpl.Linear(32, 32, params_dtype=torch.bfloat16, device="cpu")


def step(layer, recipe, out=None):
    x = torch.randn(32, 32, dtype=torch.bfloat16, requires_grad=True)
    with conformance.shadow(layer, out=out) as report:
        with refimpl.autocast(recipe is not None, recipe=recipe):
            y = layer(x)
        y.backward(torch.randn_like(y))
    return report


def test_a_stale_transpose_is_a_bug_whose_capture_replays(tmp_path):
    recipe = refimpl.Float8CurrentScaling()
    layer = stored_layer(recipe)
    (part,) = layer.weight.parts
    stale = part.columnwise
    layer.weight.quantize_(layer.weight.dequantize().detach() + 0.01 * torch.randn(32, 32))
    part.columnwise = stale
    first = step(layer, recipe, tmp_path).first
    assert [finding.tensor for finding in first.findings] == ["input.grad"]
    saved = capture.load(first.capture)
    assert judge(saved).findings == first.findings
    assert run_again(saved, subjects.load("refimpl"), Device("cpu")).ok


def test_outside_fp8_the_dequantized_weights_count():
    with pytest.warns(UserWarning, match="dequantized outside autocast"):
        assert step(stored_layer(refimpl.MXFP8BlockScaling()), None).ok


def test_blocks_that_the_reference_lacks_are_not_judged():
    recipe = refimpl.Float8BlockScaling(w_block_scaling_dim=1)
    report = step(stored_layer(recipe), recipe)
    assert report.layers[""].verdict == "not judged"
