"""Our own promises about the hand-off. The rules that every subject follows are checked by the suite."""

import pytest
import torch

import fastimpl
from tests.fastimpl.small_layers import (
    GEMM_LAYERS,
    OUT,
    ROWS,
    WIDTH,
    assert_same,
    build,
    call,
    gemm_weights,
    gradients,
    integers,
    step,
)

FUSED = {"fuse_wgrad_accumulation": True}


def placeholders(name):
    layer = build(name, **FUSED)
    step(layer)
    return [weight.grad for weight in gemm_weights(layer) if weight.shape == (OUT, WIDTH)]


def test_all_layers_share_one_placeholder_until_it_is_cleared():
    before = [grad for name in GEMM_LAYERS for grad in placeholders(name)]
    assert len(before) == 6
    assert len({grad.data_ptr() for grad in before}) == 1
    fastimpl.clear_placeholders()
    assert placeholders("Linear")[0].data_ptr() != before[0].data_ptr()


@pytest.mark.parametrize("width", [1, WIDTH])
def test_requested_zeros_are_each_parameters_own(width):
    layer = build("GroupedLinear", sizes=(3, width, width), **FUSED)
    layer.weight0.zero_out_wgrad = layer.weight1.zero_out_wgrad = True
    call(layer, integers(ROWS, width)).sum().backward()
    layer.weight2.grad.fill_(float("nan"))
    layer.weight1.grad.add_(1)
    assert_same(layer.weight0.grad, torch.zeros(width, width))
    assert_same(layer.weight1.grad, torch.ones(width, width))


@pytest.mark.parametrize(
    ("spoil", "error", "remedy"),
    [
        (lambda good: None, AttributeError, "torch.zeros"),
        (lambda good: 0.0, TypeError, "tensor"),
        (lambda good: good.double(), TypeError, "dtype"),
        (lambda good: good.flatten(), ValueError, "shape"),
        (lambda good: good.to("meta"), ValueError, "device"),
        (lambda good: good.T.contiguous().T, ValueError, "contiguous"),
    ],
)
@pytest.mark.parametrize(("name", "key"), [("LayerNormMLP", "fc1_weight"), ("GroupedLinear", "weight2")])
def test_one_bad_main_grad_stops_backward_before_any_write(name, key, spoil, error, remedy):
    layer = build(name, **FUSED)
    buffers = [weight.main_grad for weight in gemm_weights(layer)]
    weight = getattr(layer, key)
    weight.main_grad = spoil(weight.main_grad)
    with pytest.raises(error, match=f"{key}.*{remedy}"):
        step(layer)
    assert all(buffer.eq(1).all() for buffer in buffers)
    assert not any(weight.grad_added_to_main_grad for weight in gemm_weights(layer))


@pytest.mark.parametrize(
    ("name", "options", "first", "second"),
    [
        ("Linear", {"parameters_split": ("q", "k")}, "q_weight", "k_weight"),
        ("GroupedLinear", {}, "weight0", "weight2"),
    ],
)
@pytest.mark.parametrize("mode", [FUSED, {"delay_wgrad_compute": True}])
def test_a_weight_tied_inside_one_gemm_gets_both_parts(name, options, first, second, mode):
    plain, layer = build(name, **options), build(name, **options, **mode)
    for each in (plain, layer):
        setattr(each, second, getattr(each, first))
        step(each, is_first_microbatch=True)
        each.backward_dw()
    assert_same(gradients(layer), gradients(plain))


def test_backward_dw_notices_an_input_that_was_reused():
    layer = build("Linear", delay_wgrad_compute=True)
    x = integers(ROWS, WIDTH)
    layer(x).sum().backward()
    x.zero_()
    with pytest.raises(RuntimeError, match="modified in place"):
        layer.backward_dw()
    assert layer.weight.grad is None


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_backward_dw_adds_to_a_grad_of_any_layout():
    plain, layer = build("Linear"), build("Linear", delay_wgrad_compute=True)
    for each in (plain, layer):
        each.weight.grad = integers(WIDTH, OUT).T
        step(each)
        each.backward_dw()
    assert_same(gradients(layer), gradients(plain))


def test_hooks_run_for_a_bias_beside_a_frozen_weight():
    layer = build("Linear", delay_wgrad_compute=True)
    layer.weight.requires_grad_(False)
    seen = []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: seen.append(layer.bias.grad.clone()))
    layer(integers(ROWS, WIDTH)).sum().backward()
    layer.backward_dw()
    layer.backward_dw()
    assert_same(seen, [torch.full((OUT,), float(ROWS))])
