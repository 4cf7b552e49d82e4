"""Shadow mode on what published models do: cut graphs, inner checkpoints, foreign kernels, subclasses."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import conformance
from conformance.live import judge
from tests.conformance.live.test_twins import shadow, step, warns

pytestmark = pytest.mark.filterwarnings("error:shadow mode")
JUDGES = pytest.mark.parametrize("twins", [None, {"inner": nn.Linear.forward}], ids=["reference", "twin"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.first, self.inner = nn.Linear(32, 32), inner

    def forward(self, x):
        hidden = self.first(x)
        return hidden + self.inner(hidden)


def linear_with(forward):
    return Residual(type("Custom", (nn.Linear,), {"forward": forward})(32, 32))


@JUDGES
@pytest.mark.parametrize("new_leaf", [False, True])
def test_an_output_that_passes_no_gradient_back_is_a_bug(twins, new_leaf):
    model = linear_with(lambda self, x: nn.Linear.forward(self, x).detach().requires_grad_(new_leaf))
    with warns("layer inner diverges in forward"), shadow(model, twins=twins) as report:
        step(model)
    assert [finding.clause for finding in report.first.findings] == ["GRAD-1"]
    with shadow(model, twins=twins) as report, torch.no_grad():
        model(torch.randn(4, 32))
    assert report.ok


def test_one_detached_output_of_several_is_said():
    class WithLoss(nn.PReLU):
        def forward(self, x):
            return super().forward(x), x.square().mean().detach()

    model = WithLoss()
    with shadow(model, twins={"": lambda one, x: (F.prelu(x, one.weight), x.square().mean())}) as report:
        model(torch.randn(16, 32, requires_grad=True))[0].sum().backward()
    assert report.layers[""].not_judged == ["output[1] passes no gradient back, though the twin's does"]


@JUDGES
@pytest.mark.parametrize("wrong", [False, True])
def test_gradients_from_a_reentrant_checkpoint_inside_a_module_are_judged(twins, wrong):
    def project(self, x):
        weight = self.weight + 0.1 * (self.weight - self.weight.detach()) if wrong else self.weight
        return F.linear(x, weight, self.bias)

    model = linear_with(lambda self, x: checkpoint(partial(project, self), x, use_reentrant=True))
    due = step(copy.deepcopy(model))
    with warns("weight.grad") if wrong else torch.enable_grad(), shadow(model, twins=twins) as report:
        found = step(model)
    assert all(map(torch.equal, found, due))
    assert [one.tensor for bug in report.divergences for one in bug.findings] == (
        ["weight.grad"] if wrong else []
    )
    assert "bias.grad" in report.layers["inner"].resolution
    assert not model.inner.weight._backward_hooks


class DoubledOutsideTorch(torch.autograd.Function):
    """Writes through a pointer, as a Triton kernel does."""

    @staticmethod
    def forward(ctx, x, phase):
        if phase == "backward":
            return 2 * x
        y = x.clone()
        y.numpy()[...] *= 2
        return y

    @staticmethod
    def backward(ctx, dy):
        dx = dy.clone()
        dx.numpy()[...] *= 2
        return dx, None


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_foreign_kernel_in_a_modules_own_code_is_no_bug(phase):
    model = linear_with(lambda self, x: DoubledOutsideTorch.apply(nn.Linear.forward(self, x), phase))
    with shadow(model, twins={"inner": "float64"}) as report:
        step(model)
    assert "it runs a kernel outside torch" in str(report.layers["inner"])


@pytest.mark.parametrize("inner", [nn.BatchNorm1d, partial(nn.GRUCell, 32)])
def test_torchs_own_writes_in_place_are_followed(inner):
    model = Residual(inner(32))
    with shadow(model, twins={"inner": "float64"}) as report:
        step(model)
    assert (report.layers["inner"].verdict, report.layers["inner"].not_judged) == ("rounding", [])


def test_a_twin_may_compute_on_a_tensor_subclass_without_storage():
    class Wrapping(nn.Module):
        def forward(self, x):
            return TwoTensor(x, x).sin().a

    model = Wrapping()
    with shadow(model, twins={"": "float64"}) as report:
        model(torch.randn(16, 32))
    assert report.ok


def test_a_spectral_norm_is_not_advanced():
    model = Residual(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)))
    due = step(copy.deepcopy(model))
    with shadow(model) as report:
        found = step(model)
    assert all(map(torch.equal, found, due))
    assert report.layers["inner"].not_judged == ["a parametrization computes its weight"]


def test_a_forward_that_is_bound_by_partial_runs_on_the_copy():
    model = Residual(nn.BatchNorm1d(32))
    model.inner.forward = partial(nn.BatchNorm1d.forward, model.inner)
    with shadow(model, twins={"inner": "float64"}) as report:
        step(model)
    assert (model.inner.num_batches_tracked, report.layers["inner"].not_judged) == (1, [])


def test_a_finding_says_when_the_input_was_changed_in_place():
    model = Residual(nn.ReLU(inplace=True))
    with warns("it changed input in place"), shadow(model, twins={"inner": "float64"}):
        step(model)


def test_torchs_narrow_layer_norm_is_explained_and_the_advice_works():
    model = Residual(nn.LayerNorm(32)).bfloat16()
    with warns("torch's own LayerNorm"), shadow(model):
        step(model, torch.bfloat16)
    with shadow(model, twins={nn.LayerNorm: "float64"}) as report:
        step(model, torch.bfloat16)
    assert report.layers["inner"].verdict == "rounding"


def test_torchs_attention_is_named_as_not_judged_and_is_not_swapped():
    model = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0)
    with shadow(model) as report:
        step(model)
    assert report.skipped == {"self_attn": "MultiheadAttention"}
    with warns("self_attn.out_proj .* never calls it"):
        assert conformance.to_reference(model) == ["linear1", "linear2", "norm1", "norm2"]


def test_by_default_what_cannot_be_cut_may_take_the_free_memory(monkeypatch):
    monkeypatch.setattr(judge, "MEMORY", 1000)
    model = Residual(nn.PReLU())
    with shadow(model, twins={"inner": "float64"}) as report:
        step(model)
    assert [layer.verdict for layer in report.layers.values()] == ["rounding"] * 2
    with warns("no layer was judged"), shadow(model, twins={"inner": "float64"}, memory=1000):
        step(model)
