"""Swapping a model's layers for the reference's, and back."""

import copy

import pytest
import torch
from torch import nn

import conformance
import fastimpl
import refimpl
from tests.conformance.live.planted import Block, train


def test_swapped_layers_are_the_reference_and_come_back():
    options = {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": True}
    model, expected = Block(fastimpl, torch.bfloat16, **options), Block(refimpl, torch.bfloat16, **options)
    parameters, classes = list(model.parameters()), [type(module) for module in model.modules()]
    calls, state = [], torch.get_rng_state()
    model.proj.register_forward_hook(lambda *_: calls.append("forward"))
    model.proj.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append("wgrad"))

    assert conformance.to_reference(model) == ["qkv", "proj", "mlp", "experts", "norm"]
    assert conformance.to_reference(model) == []
    assert torch.equal(state, torch.get_rng_state())
    assert list(map(type, model.children())) == list(map(type, expected.children()))
    found, due = train(model, torch.bfloat16), train(expected, torch.bfloat16)
    assert all(torch.equal(found[name], due[name]) for name in due)
    assert calls == ["forward", "forward", "wgrad", "wgrad"]

    model.eval()
    assert len(conformance.from_reference(model)) == 5
    assert [type(module) for module in model.modules()] == classes
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert not model.proj.training
    with conformance.shadow(model, layers="proj", out=None) as report:
        train(model, torch.bfloat16)
    assert report.ok


@pytest.mark.parametrize("autocast", [False, True])
def test_torch_layers_keep_their_keys_dtypes_and_meaning(autocast):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.LayerNorm((3, 8), bias=False),
        nn.RMSNorm(8),
        nn.Linear(8, 8, bias=False),
        nn.LayerNorm(8, eps=0.5, elementwise_affine=False),
        nn.Linear(8, 8),
    )
    x, state = torch.randn(2, 3, 8), model.state_dict()
    dtypes = []
    for layer in model:
        layer.register_forward_hook(lambda _module, _args, out: dtypes.append(out.dtype))
    with torch.autocast("cpu", torch.bfloat16, autocast):
        before = model(x)
        conformance.to_reference(model)
        with refimpl.record() as recording:
            model(x)
        assert (recording.calls, dtypes[:5]) == (5, dtypes[5:])
        assert (isinstance(model[2], refimpl.Linear), model[2].bias) == (True, None)
        assert model.state_dict().keys() == state.keys()
        model.load_state_dict(state)
        with conformance.shadow(model, out=None) as report:
            model(x).float().square().sum().backward()
        assert [layer.verdict for layer in report.layers.values()] == ["rounding"] * 5
        conformance.from_reference(model)
        assert torch.equal(model(x), before)


def test_experts_whose_biases_are_none_can_be_swapped():
    layer, x = fastimpl.GroupedLinear(2, 4, 4, bias=False, device="cpu"), torch.zeros(3, 4)
    layer.bias0 = layer.bias1 = None
    conformance.to_reference(layer)
    assert torch.equal(layer(x, [1, 2]), x)


def test_a_swap_removes_a_fault_even_from_the_model_itself():
    class Linear(refimpl.Linear):
        def forward(self, x):
            return x + 1

    layer, x = Linear(4, 4, device="cpu"), torch.zeros(6, 4)
    assert layer(x).any()
    assert conformance.to_reference(layer) == [""]
    assert not layer(x).any()


@pytest.mark.parametrize("base", [fastimpl.Linear, nn.Linear])
def test_a_subclass_keeps_its_forward_its_mixins_and_its_state(base):
    class Counts:
        def count(self):
            self.calls += 1

    class Doubled(base, Counts):
        def __init__(self):
            super().__init__(8, 8, device="cpu")
            self.calls = 0

        def forward(self, x):
            self.count()
            return 2 * super().forward(x), None

    layer, x = Doubled(), torch.randn(4, 8)
    before, state = layer(x)[0], layer.state_dict()
    assert conformance.to_reference(layer) == [""]
    assert (isinstance(layer, Doubled), isinstance(layer, refimpl.Linear)) == (True, True)
    with refimpl.record() as recording:
        torch.testing.assert_close(layer(x)[0], before)
        torch.testing.assert_close(copy.deepcopy(layer)(x)[0], before)
    assert recording.calls == 2
    assert layer.state_dict().keys() == state.keys()
    layer.load_state_dict(state)
    conformance.from_reference(layer)
    assert (type(layer), layer.calls) == (Doubled, 2)
    assert torch.equal(layer(x)[0], before)


def test_a_subclass_of_a_torch_norm_keeps_its_forward():
    class ChannelsFirst(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.T).T

    layer, x = ChannelsFirst(8), torch.randn(8, 3)
    before = layer(x)
    conformance.to_reference(layer)
    with refimpl.record() as recording:
        torch.testing.assert_close(layer(x), before)
    assert recording.calls == 1


def test_a_layer_that_would_not_reach_the_reference_is_left_alone():
    class Rectified(refimpl.Linear):
        def forward(self, x):
            return (x @ self.weight.T).relu()

    model = nn.Sequential(Rectified(2, 2, device="cpu"), *(nn.Linear(2, 2) for _ in range(4)))
    model[1].gain = nn.Parameter(torch.ones(1))
    model[2].forward = torch.relu
    reasons = r"0 \(Rectified has a forward.*1 \(.* no parameter gain.*2 \(its forward was replaced"
    with pytest.warns(UserWarning, match=reasons):
        assert conformance.to_reference(model, layers="[0123]") == ["3"]


def test_a_subclasss_own_attribute_is_not_taken_for_an_option():
    class Shifted(nn.Linear):
        return_bias = True

        def forward(self, x):
            return super().forward(x) + self.return_bias

    with pytest.warns(UserWarning, match="another use for its attribute return_bias"):
        assert conformance.to_reference(Shifted(2, 2)) == []


def test_keywords_names_and_new_attributes_survive_a_swap():
    layer, x = nn.Sequential(nn.RMSNorm(8), nn.Linear(8, 8)), torch.randn(3, 8)
    layer[1].name, before = "head", layer[0](x=x)
    names = set(vars(layer[1]))
    conformance.to_reference(layer)
    torch.testing.assert_close(layer[0](x=x), before)
    assert layer[1].name == "head"
    layer[1].last = layer(x)
    conformance.from_reference(layer)
    assert set(vars(layer[1])) == names | {"last"}


def test_a_swapped_layer_that_no_call_reached_is_named_at_the_end(caplog):
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8))
    conformance.to_reference(model)
    model[:2](torch.randn(3, 8)) @ model[2].weight.T
    conformance.from_reference(model)
    assert [message.rpartition(": ")[2] for message in caplog.messages] == ["2"]
