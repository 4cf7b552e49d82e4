"""`parameters_split`."""

import weakref

import pytest
import torch

import refimpl
from tests.refimpl.builders import assert_same, build, noise, step


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear"])
def test_a_split_layer_is_the_whole_layer_in_pieces(kind):
    split, whole = build(kind, parameters_split={"q_": 3, "k": 1}), build(kind)
    assert list(split.state_dict())[-5:] == ["q_weight", "k_weight", "q_bias", "k_bias", "_extra_state"]
    assert split.parameter_split_sizes == [3, 1]
    whole.weight.data = torch.cat([split.q_weight, split.k_weight])
    whole.bias.data = torch.cat([split.q_bias, split.k_bias])
    got, expected = (step(layer, noise(5, 4), noise(5, 4, seed=1)) for layer in (split, whole))
    for name in ("weight", "bias"):
        got[name] = torch.cat([got.pop(f"q_{name}"), got.pop(f"k_{name}")])
    assert_same(got, expected)


def test_pieces_stay_adjacent_and_are_not_copied():
    layer = build("Linear", parameters_split=("q", "k"))
    layer.load_state_dict(layer.state_dict())
    layer.reset_parameters()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: None):
        layer(noise(5, 4).requires_grad_())
    assert layer.q_weight.data_ptr() in saved


@pytest.mark.parametrize("name", ["q_weight", "k_weight"])
def test_backward_notices_a_piece_that_was_modified(name):
    layer = build("Linear", parameters_split=("q", "k"))
    loss = layer(noise(5, 4).requires_grad_()).sum()
    with torch.no_grad():
        getattr(layer, name).mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_rebinding_frees_the_old_storage_and_uses_the_new_values():
    layer = build("Linear", parameters_split=("q", "k"), bias=False)
    layer(noise(5, 4)).sum().backward()
    old = weakref.ref(layer.q_weight.untyped_storage())
    new = noise(4, 4, seed=7)
    layer.q_weight, layer.k_weight = torch.nn.Parameter(new[2:]), torch.nn.Parameter(new[:2])
    assert old() is None
    assert_same(layer(torch.eye(4, dtype=torch.float64)), new.roll(2, 0).T)


@pytest.mark.parametrize(
    ("split", "error"),
    [
        ((), ValueError),
        (("a", "b", "c"), ValueError),
        ({"a": 1, "b": 2}, ValueError),
        ({"a": 5, "b": -1}, ValueError),
        (("a", "a_"), ValueError),
        ((1, 2), TypeError),
        ("ab", TypeError),
        ({"a": 1, "b": 3}, RuntimeError),
    ],
)
def test_bad_splits_are_named(split, error):
    with pytest.raises(error, match="parameters_split"):
        refimpl.Linear(4, 4, parameters_split=split, parallel_mode="column", tp_size=2, device="cpu")
