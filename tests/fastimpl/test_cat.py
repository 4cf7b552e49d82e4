import pytest
import torch

from fastimpl import noop_cat
from tests.fastimpl.small_layers import assert_same, integers

ARRANGEMENTS = {
    "rows": (lambda t: [t[:2], t[2:5], t[5:]], 0, True),
    "rows at an offset": (lambda t: [t[1:3], t[3:4]], 0, True),
    "columns": (lambda t: [t[:, :1], t[:, 1:4]], -1, True),
    "columns at an offset": (lambda t: [t[2:, 1:2], t[2:, 2:]], 1, True),
    "swapped": (lambda t: [t[4:], t[:4]], 0, False),
    "swapped columns": (lambda t: [t[:, 4:], t[:, :4]], 1, False),
    "a gap": (lambda t: [t[:2], t[3:]], 0, False),
    "an empty piece": (lambda t: [t[:2], t[2:2], t[2:]], 0, False),
    "other strides": (lambda t: [t[:2], t[2:].view(6, 6).T], 0, False),
    "two dtypes": (lambda t: [t[:2].bfloat16(), t[2:].half()], 0, False),
    "neighbours in two storages": (
        lambda t: [torch.from_numpy(part) for part in (t.numpy()[:4], t.numpy()[4:])],
        0,
        False,
    ),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_values_gradients_and_copying(arrangement):
    cut, dim, is_view = ARRANGEMENTS[arrangement]
    pieces = [piece.requires_grad_() for piece in cut(integers(8, 6))]
    addresses = [piece.data_ptr() for piece in pieces]
    joined, expected = noop_cat(pieces, dim), torch.cat(pieces, dim)
    assert_same(joined, expected)
    assert (joined.data_ptr() == addresses[0]) == is_view
    assert [piece.data_ptr() for piece in pieces] == addresses
    grad = integers(*joined.shape, seed=1)
    assert_same(torch.autograd.grad(joined, pieces, grad), torch.autograd.grad(expected, pieces, grad))


def test_a_single_tensor_comes_back_unchecked():
    tensor = torch.ones(2)
    assert noop_cat([tensor], dim=5) is tensor


@pytest.mark.parametrize(
    ("shapes", "dim", "named"),
    [
        ([], 0, "tensors"),
        ([(2,), (2,)], 1, "dim"),
        ([(2,), (2, 1)], 0, "shape"),
        ([(2, 2), (2, 3)], 0, "shape"),
    ],
)
def test_errors(shapes, dim, named):
    with pytest.raises(ValueError, match=named):
        noop_cat([torch.ones(shape) for shape in shapes], dim)
