"""Cross-entropy on one rank, in both packages, against torch's in float64. Cases of the suite use more."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastimpl
import refimpl

each_package = pytest.mark.parametrize("te", [refimpl, fastimpl], ids=lambda package: package.__name__)
TARGET = torch.tensor([[0, 36, -100], [5, 5, 20]])


def logits(dtype=torch.float32):
    return (4 * torch.randn(2, 3, 37, generator=torch.Generator().manual_seed(0))).to(dtype).requires_grad_()


@each_package
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("smoothing", "reduce"), [(0, False), (0.25, False), (0.25, True), (1, True)])
def test_loss_and_gradient_are_torchs(te, dtype, smoothing, reduce):
    x = logits(dtype)
    exact = x.detach().double().requires_grad_()
    loss = te.parallel_cross_entropy(x, TARGET, smoothing, reduce)
    reduction = "mean" if reduce else "none"
    expected = F.cross_entropy(exact.transpose(1, 2), TARGET, label_smoothing=smoothing, reduction=reduction)
    expected = expected.reshape(1) if reduce else expected
    weights = torch.linspace(-1, 2, loss.numel()).view(loss.shape)
    loss.backward(weights)
    expected.backward(weights.double())
    torch.testing.assert_close((loss, x.grad), (expected.float(), exact.grad.to(dtype)))


@each_package
def test_ignored_rows_are_never_looked_at_and_minus_infinity_is_a_logit(te):
    x = torch.tensor([[[math.nan] * 3, [-math.inf, 7, 7]]], requires_grad=True)
    loss = te.parallel_cross_entropy(x, torch.tensor([0, 2]), ignore_idx=0)
    loss.sum().backward()
    torch.testing.assert_close(loss, torch.tensor([[0, math.log(2)]]))
    assert x.grad.tolist() == [[[0, 0, 0], [0, 0.5, -0.5]]]


@each_package
@pytest.mark.parametrize("rows", [0, 2])
def test_the_mean_of_no_rows_is_zero(te, rows):
    x = torch.ones(rows, 1, 8, requires_grad=True)
    loss = te.parallel_cross_entropy(x, torch.full((rows,), -100), reduce_loss=True)
    loss.backward()
    assert loss.tolist() == [0]
    assert torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("wrong", [37, -1, 2**32])
def test_a_target_that_is_no_class_cannot_be_missed(wrong):
    x, target = logits(), TARGET.where(TARGET != 20, wrong)
    with pytest.raises(ValueError, match=f"target holds {wrong}"):
        refimpl.parallel_cross_entropy(x, target)
    loss = fastimpl.parallel_cross_entropy(x, target)
    loss.sum().backward()
    assert torch.equal(loss.isinf(), target == wrong)
    assert torch.equal(x.grad.isnan().all(2), target == wrong)


def test_only_overwrite_input_spends_the_logits():
    kept, spent = logits(), logits()
    fastimpl.parallel_cross_entropy(kept, TARGET).sum().backward()
    assert torch.equal(kept, logits())
    copy = spent.clone()
    loss = fastimpl.parallel_cross_entropy(copy, TARGET, overwrite_input=True).sum()
    loss.backward(retain_graph=True)
    assert torch.equal(spent.grad, kept.grad)
    assert torch.equal(copy, kept.grad)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_package
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("inp", {"inp": torch.ones(6, 37)}),
        ("inp", {"inp": torch.ones(2, 3, 0)}),
        ("target", {"target": TARGET.int()}),
        ("target", {"target": TARGET[0]}),
        ("target", {"target": TARGET.to("meta")}),
        ("label_smoothing", {"label_smoothing": 1.5}),
        ("label_smoothing", {"label_smoothing": math.nan}),
        ("reduce_loss", {"reduce_loss": "mean"}),
        ("ignore_idx", {"ignore_idx": None}),
        ("overwrite_input", {"inp": torch.ones(3, 2, 37).transpose(0, 1), "overwrite_input": True}),
    ],
)
def test_an_error_names_the_argument(te, name, changes):
    with pytest.raises((TypeError, ValueError), match=name):
        te.parallel_cross_entropy(**{"inp": logits(), "target": TARGET} | changes)


@each_package
def test_the_older_name_of_the_input_warns(te):
    with pytest.warns(FutureWarning, match="_input"):
        loss = te.parallel_cross_entropy(None, TARGET, _input=logits())
    assert torch.equal(loss, te.parallel_cross_entropy(logits(), TARGET))
