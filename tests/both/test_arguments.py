"""Mistakes that both implementations must refuse, and spellings that both must take."""

import numpy as np
import pytest
import torch

import fastimpl
import refimpl

pytestmark = pytest.mark.parametrize("te", [refimpl, fastimpl], ids=["refimpl", "fastimpl"])


@pytest.mark.parametrize("context", ["autocast", "quantized_model_init"])
def test_a_recipe_in_the_place_of_enabled_does_not_select_the_default_recipe(te, context):
    with pytest.raises(TypeError, match="enabled"), getattr(te, context)(te.MXFP8BlockScaling()):
        pass


def test_a_recipe_in_the_place_of_calibrating_is_refused(te):
    with pytest.raises(TypeError, match="calibrating"), te.autocast(True, te.MXFP8BlockScaling()):
        pass


@pytest.mark.parametrize("first", ["no", torch.ones(4, 8)])
def test_only_a_bool_can_ask_for_an_overwrite(te, first):
    with pytest.raises(TypeError, match="is_first_microbatch"):
        te.Linear(8, 8, device="cpu")(torch.ones(4, 8), first)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("Linear", {"init_method": "xavier"}),
        ("Linear", {"parameters_split": {"a.b": 8}}),
        ("LayerNormLinear", {"eps": "1e-5"}),
        ("LayerNormLinear", {"eps": float("inf")}),
        ("LayerNormMLP", {"activation_params": {"limit": None}, "activation": "clamped_swiglu"}),
        ("LayerNormMLP", {"activation_params": {"limit": -1}, "activation": "clamped_swiglu"}),
    ],
)
def test_a_bad_value_is_named(te, layer, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        getattr(te, layer)(8, 8, device="cpu", **options)


def test_a_sparse_input_is_named(te):
    with pytest.raises(TypeError, match="inp must be a dense tensor"):
        te.Linear(8, 8, device="cpu")(torch.ones(4, 8).to_sparse())


@pytest.mark.parametrize("splits", [np.array([1, 3]), list(torch.tensor([1, 3]))])
def test_splits_may_be_an_array_or_a_list_of_tensors(te, splits):
    layer = te.GroupedLinear(2, 8, 8, device="cpu")
    assert torch.equal(layer(torch.ones(4, 8), splits), layer(torch.ones(4, 8), [1, 3]))


@pytest.mark.parametrize(
    "options", [{"margin": 0.5}, {"margin": float("nan")}, {"margin": -2000}, {"amax_history_len": True}]
)
def test_a_bad_option_of_delayed_scaling_is_named(te, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        te.DelayedScaling(**options)


def test_a_bool_is_not_a_size(te):
    with pytest.raises(TypeError, match="out_features"):
        te.GroupedLinear(2, 8, True, device="cpu")


def test_delay_refuses_a_weight_whose_grad_would_be_lost(te):
    layer = te.Linear(8, 8, delay_wgrad_compute=True, device="cpu")
    with pytest.raises(ValueError, match="delay_wgrad_compute"):
        torch.func.functional_call(layer, {"weight": layer.weight * 2}, torch.ones(4, 8))


def test_an_expert_of_the_wrong_shape_is_reported_by_its_key(te):
    state = te.GroupedLinear(2, 8, 8, device="cpu").state_dict() | {"weight1": torch.ones(4, 8)}
    with pytest.raises(RuntimeError, match="weight1"):
        te.GroupedLinear(2, 8, 8, single_grouped_weight=True, device="cpu").load_state_dict(state)


@pytest.mark.parametrize("keyword", ["debug", "context_fn", "preserve_rng_state"])
def test_checkpoint_gives_every_keyword_to_the_function(te, keyword):
    x = torch.ones(2, requires_grad=True)
    te.checkpoint(lambda x, **keywords: x * x * keywords[keyword], x, **{keyword: 3}).sum().backward()
    assert x.grad.tolist() == [6, 6]


@pytest.mark.parametrize(
    "call",
    [
        lambda te: te.Linear(8, 8, params_dtype="bfloat16", device="cpu"),
        lambda te: te.LayerNorm(8, dtype="bfloat16", device="cpu"),
        lambda te: te.TransformerLayer(16, 16, 2, params_dtype="bfloat16", device="cpu"),
        lambda te: te.ShardedModule(torch.nn.Linear(2, 2), compute_dtype="bfloat16"),
        lambda te: te.MXFP8Quantizer(torch.float8_e4m3fn)(torch.ones(32, 32)).dequantize("bfloat16"),
    ],
)
def test_a_dtype_given_as_a_string_is_called_one(te, call):
    with pytest.raises(TypeError, match=r"torch\.bfloat16.* the string 'bfloat16'"):
        call(te)
