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
