"""`noop_cat` and `parameters_split`."""

import weakref

import pytest
import torch

import refimpl
from refimpl import noop_cat
from tests.refimpl.builders import assert_same, build, noise, step


def separate_storages(whole):
    """Neighbours in memory that torch sees as two storages, the first with an offset (BUG-11)."""
    array = whole.numpy()
    return [torch.from_numpy(array[:4])[2:], torch.from_numpy(array[4:6])]


PIECES = {
    "rows": (lambda w: [w[:2], w[2:3], w[3:]], 0, True),
    "rows at an offset": (lambda w: [w[1:2], w[2:4]], 0, True),
    "columns": (lambda w: [w[:, :1], w[:, 1:3]], -1, True),
    "swapped": (lambda w: [w[2:4], w[:2]], 0, False),
    "a gap": (lambda w: [w[:2], w[3:]], 0, False),
    "mixed dtypes": (lambda w: [w[:2], w[2:].float()], 0, False),
    "other strides": (lambda w: [w[:2], w[2::2]], 0, False),
    "an empty piece": (lambda w: [w[:2], w[2:2], w[2:]], 0, False),
    "separate storages": (separate_storages, 0, False),
}


@pytest.mark.parametrize("case", PIECES)
def test_noop_cat_copies_only_when_it_must(case):
    cut, dim, is_view = PIECES[case]
    pieces = [piece.requires_grad_() for piece in cut(noise(8, 4))]
    addresses = [piece.data_ptr() for piece in pieces]
    joined, expected = noop_cat(pieces, dim), torch.cat(pieces, dim)
    assert_same(joined, expected)
    assert (joined.data_ptr() == addresses[0]) == is_view
    assert [piece.data_ptr() for piece in pieces] == addresses
    dy = noise(*joined.shape, seed=1)
    assert_same(torch.autograd.grad(joined, pieces, dy), torch.autograd.grad(expected, pieces, dy))


def test_one_tensor_comes_back_as_it_is():
    tensor = noise(2)
    assert noop_cat([tensor], dim=5) is tensor


@pytest.mark.parametrize(
    ("shapes", "dim", "message"),
    [
        ([], 0, "empty"),
        ([(2,), (2,)], 1, "dim=1"),
        ([(2, 3), (2,)], 0, "shapes"),
        ([(2, 3), (2, 4)], 0, "shapes"),
    ],
)
def test_noop_cat_refuses(shapes, dim, message):
    with pytest.raises(ValueError, match=message):
        noop_cat([torch.zeros(shape) for shape in shapes], dim)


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
