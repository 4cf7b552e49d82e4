import pytest
import torch

from fastimpl.residual import bias_dropout_add
from fastimpl.runtime import observe_launches

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def whole_numbers(shape, dtype):
    """From 1 to 4, so that every sum is exact, and only a dropped one is 0."""
    return torch.randint(1, 5, shape).to(dtype).requires_grad_()


@pytest.mark.parametrize("whole_samples", [False, True])
@pytest.mark.parametrize("width", [1, 13, 24])
@pytest.mark.parametrize("dtypes", [(BF16, BF16, BF16), (FP16, FP32, FP32), (FP32, BF16, FP16)], ids=str)
def test_both_passes_use_one_mask(dtypes, width, whole_samples):
    torch.manual_seed(0)
    shapes = ((10, 3, width), (width,), (10, 3, width))
    x, bias, residual = map(whole_numbers, shapes, dtypes)
    with observe_launches() as launches:
        y = bias_dropout_add(x, bias, residual, 0.5, True, whole_samples)
    dy = whole_numbers(y.shape, y.dtype).detach()
    y.backward(dy)
    kept = y != residual
    assert len(launches) == 1
    assert 0 < kept.sum() < kept.numel()
    assert bool((kept == kept[:, :1, :1]).all()) == whole_samples
    assert y.dtype == torch.promote_types(x.dtype, residual.dtype)
    assert torch.equal(y.float(), residual.float() + 2 * kept * (x.float() + bias))
    assert torch.equal(x.grad, (2 * kept * dy).to(x.dtype))
    assert torch.equal(bias.grad, (2 * kept * dy).sum(dim=(0, 1)).to(bias.dtype))
    assert torch.equal(residual.grad, dy.to(residual.dtype))


@pytest.mark.parametrize("p", [0.1, 0.9])
def test_the_rate_is_within_five_sigma_and_alignment_changes_no_draw(p):
    ones, results = torch.ones(40001), []
    for x in (ones[:-1], ones[1:]):
        torch.manual_seed(0)
        results.append(bias_dropout_add(x, None, None, p, True))
    assert torch.equal(*results)
    assert results[0].unique().tolist() == [0, torch.tensor(1 / (1 - p)).item()]
    assert abs((results[0] == 0).sum() - 40000 * p) < 5 * (40000 * p * (1 - p)) ** 0.5


def test_evaluation_draws_nothing_and_a_rate_of_one_drops_even_nan():
    x, state = torch.full((2, 8), torch.nan), torch.get_rng_state()
    assert bias_dropout_add(x, None, None, 0.5, False).isnan().all()
    assert torch.equal(state, torch.get_rng_state())
    assert not bias_dropout_add(x, None, None, 1.0, True).any()


@pytest.mark.parametrize(
    ("name", "value"), [("bias", torch.ones(3)), ("residual", torch.ones(8)), ("p", -0.1)]
)
def test_a_bad_argument_is_named(name, value):
    good = {"x": torch.ones(2, 8), "bias": None, "residual": None, "p": 0.0, "training": True}
    with pytest.raises(ValueError, match=f"^{name} "):
        bias_dropout_add(**{**good, name: value})
