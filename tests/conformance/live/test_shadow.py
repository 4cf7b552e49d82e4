"""Shadow mode on correct layers, on planted faults and on a caller's mistakes."""

import copy
import gc
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import conformance
import fastimpl
import refimpl
from conformance.engine.judge import patterns
from conformance.live import watcher
from tests.conformance.live import planted
from tests.conformance.live.planted import WIDTH, Block, give_main_grads, train

pytestmark = pytest.mark.filterwarnings("error:shadow mode")
shadow = partial(conformance.shadow, out=None)


def warns(text):
    return pytest.warns(UserWarning, match=text)


def judged_tensors(report):
    return {name: set(layer.resolution) for name, layer in report.layers.items()}


@pytest.mark.parametrize(
    ("layers", "dtype", "options", "autocast"),
    [
        (refimpl, torch.float32, {}, False),
        (refimpl, torch.bfloat16, {"fuse_wgrad_accumulation": True}, False),
        (refimpl, torch.float16, {"delay_wgrad_compute": True}, False),
        (refimpl, torch.float32, {"fuse_wgrad_accumulation": True}, True),
        (fastimpl, torch.float32, {"fuse_wgrad_accumulation": True}, True),
        (fastimpl, torch.bfloat16, {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": True}, False),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_correct_layers_pass_and_no_bit_changes(layers, dtype, options, autocast):
    runs = []
    for watched in (False, True):
        model = Block(layers, dtype, **options)
        with shadow(model) if watched else nullcontext() as report:
            runs.append(train(model, dtype, autocast))
    plain, shadowed = runs
    assert plain.keys() == shadowed.keys()
    assert [name for name in plain if not torch.equal(plain[name], shadowed[name])] == []
    assert report.ok, report
    assert not any(layer.not_judged for layer in report.layers.values()), report
    grad = "main_grad" if options.get("fuse_wgrad_accumulation") else "grad"
    tensors = judged_tensors(report)
    assert tensors["proj"] == {"output", "input.grad", f"weight.{grad}", "bias.grad"}
    assert tensors["qkv"] >= {"ln_out", f"q_weight.{grad}", "k_bias.grad", "layer_norm_weight.grad"}
    assert tensors["experts"] >= {f"weight{expert}.{grad}" for expert in range(3)}
    assert tensors["mlp"] >= {f"fc1_weight.{grad}", "fc2_bias.grad"}


@pytest.mark.parametrize("autocast", [False, True])
def test_torch_layers_with_shared_casts_and_in_place_operations(autocast):
    torch.manual_seed(0)
    twice = nn.Linear(8, 8)
    norms = [nn.LayerNorm((3, 8), bias=False), nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(8)]
    model = nn.Sequential(*norms, twice, nn.ReLU(inplace=True), twice, nn.Linear(8, 4, bias=False))
    other, x = copy.deepcopy(model), torch.randn(2, 3, 8)

    def step(module):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            loss = module(x).float().square().sum()
        loss.backward()
        return [parameter.grad for parameter in module.parameters()]

    with shadow(model) as report:
        grads = step(model)
    assert all(map(torch.equal, grads, step(other)))
    assert [layer.verdict for layer in report.layers.values()] == ["rounding"] * 5, report
    assert report.layers["3"].judged == 4


@pytest.mark.parametrize(
    ("fault", "phase", "step", "tensor", "pattern"),
    [
        (planted.Overwrites, "backward", 2, "weight.main_grad", patterns.OVERWRITTEN),
        (planted.NeverOverwrites, "backward", 1, "weight.main_grad", patterns.ADDED),
        (planted.LastRow, "forward", 1, "output", "the last rows only"),
        (planted.HalvesInputGrad, "backward", 1, "input.grad", "off by a constant factor"),
        (planted.LosesBiasGrad, "backward", 1, "bias.grad", ""),
        (planted.ForgetsFlag, "backward", 1, "weight.grad_added_to_main_grad", ""),
    ],
)
def test_a_fault_is_named_and_the_other_layers_pass(fault, phase, step, tensor, pattern):
    model = Block(refimpl, torch.bfloat16, fuse_wgrad_accumulation=True)
    model.proj.__class__ = fault
    with warns("proj diverges"), shadow(model) as report:
        train(model, torch.bfloat16)
    assert [name for name, layer in report.layers.items() if layer.verdict != "rounding"] == ["proj"]
    first = report.first
    assert (first.phase, first.step, first.findings[0].tensor) == (phase, step, tensor)
    assert first.findings[0].pattern.partition(" of 0.")[0] == pattern
    assert not report.ok


def test_a_delayed_fault_shows_before_a_wrapper_takes_the_gradient():
    layer = planted.Overwrites(8, 8, fuse_wgrad_accumulation=True, delay_wgrad_compute=True, device="cpu")
    give_main_grads(layer)
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: layer.weight.main_grad.fill_(3))
    with warns("backward_dw of step 2"), shadow(layer, steps=[2]) as report:
        for first in (True, False):
            layer(torch.randn(4, 8), is_first_microbatch=first).sum().backward()
        layer.backward_dw()
        layer.backward_dw()
    assert report.first.findings[0].pattern == patterns.OVERWRITTEN
    assert len(layer.wgrad_accumulation_and_reduce_hooks) == 1
    assert "backward_dw" not in vars(layer)


@pytest.mark.parametrize("victim", ["input", "grad_output"])
def test_a_backward_that_writes_over_what_it_was_given(victim):
    class Scribbling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.T

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            grads = dy @ weight, dy.T @ x
            (x if victim == "input" else dy).data.zero_()
            return grads

    layer = nn.Linear(4, 4, bias=False)
    layer.forward = lambda x: Scribbling.apply(x, layer.weight)
    with warns("MEM-1"), shadow(layer) as report:
        layer(torch.randn(2, 4)).backward(torch.randn(2, 4))
    assert [finding.tensor for finding in report.first.findings] == [victim]


class Tf32Linear(nn.Linear):
    def forward(self, x):
        def cut(tensor):
            short = (tensor.detach().view(torch.int32) & -(1 << 13)).view(torch.float32)
            return short + (tensor - tensor.detach())

        return F.linear(cut(x), cut(self.weight))


def test_tf32_is_a_bug_unless_the_layers_module_declares_it(monkeypatch):
    torch.manual_seed(0)
    layer, x = Tf32Linear(8, 8, bias=False), torch.randn(4, 8)
    with warns("diverges"), shadow(layer):
        layer(x)
    monkeypatch.setattr(sys.modules[__name__], "CONFORMANCE", {"tf32": True}, raising=False)
    with shadow(layer) as report:
        layer(x)
    assert report.ok


def test_statistics_see_what_the_worst_case_bound_cannot():
    torch.manual_seed(0)
    mlp = refimpl.LayerNormMLP(128, 512, params_dtype=torch.bfloat16, device="cpu")
    x = torch.randn(32, 128, dtype=torch.bfloat16)
    with shadow(mlp) as report:  # equal rows and a uniform dY make the rounding errors add up
        mlp(x[:1].repeat(64, 1).requires_grad_()).sum().backward()
    assert report.ok
    forward = mlp.forward
    mlp.forward = lambda inp: forward(inp) * (1 + 2**-5)
    with warns("statistical"), shadow(mlp):
        mlp(x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_are_judged_and_their_inputs_are_not_kept(reentrant):
    model = nn.Sequential(refimpl.Linear(8, 8, device="cpu"), nn.Tanh(), planted.HalvesInputGrad(8, 8))
    inputs = []
    model[2].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage())))
    with warns("2 diverges"), shadow(model.cpu()) as report:
        out = checkpoint(model, torch.randn(4, 8, requires_grad=True), use_reentrant=reentrant)
        gc.collect()
        assert inputs[0]() is None
        out.square().sum().backward()
    assert "weight.grad" in report.layers["0"].resolution


def test_one_layers_copies_live_at_a_time(monkeypatch):
    copies, most = [], []
    judge = watcher.judge

    def counting(observation, memory):
        most.append(sum(ref() is not None for ref in copies))
        copies.extend(weakref.ref(t) for t in (*observation.found.values(), *observation.before.values()))
        return judge(observation, memory)

    monkeypatch.setattr(watcher, "judge", counting)
    model = Block(refimpl, torch.float32, fuse_wgrad_accumulation=True)
    with shadow(model):
        train(model, torch.float32)
    assert len(most) == 20
    assert not any(most)


def test_layers_and_steps_limit_what_is_judged():
    model = nn.ModuleDict({"block": Block(refimpl, torch.float32), "head": nn.Linear(2, 2)})
    with shadow(model, layers=["block.q*", "block.norm"], steps=range(2, 3)) as report:
        train(model.block, torch.float32)
    assert {name: layer.judged for name, layer in report.layers.items()} == {"block.qkv": 2, "block.norm": 2}
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(ValueError, match="no supported layer matches 'blok'"), shadow(model, layers="blok"):
        pass
    with pytest.raises(TypeError, match="steps must be"), shadow(model, steps=3):
        pass


def test_some_gradients_only_and_a_retained_graph():
    layer = refimpl.LayerNormLinear(8, 8, return_layernorm_output=True, return_bias=True, device="cpu")
    x = torch.randn(4, 8, requires_grad=True)
    with shadow(layer) as report:
        out, _, ln_out = layer(x)
        torch.autograd.grad(out.square().sum(), x, retain_graph=True)
        ln_out.square().sum().backward(retain_graph=True)
        assert layer.weight.grad is None
        out.square().sum().backward()
    assert (report.ok, report.layers[""].judged, report.layers[""].not_judged) == (True, 4, [])


def test_a_second_derivative_is_not_taken_for_a_fault():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    with shadow(layer) as report:
        (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        grad.square().sum().backward()
    assert (report.ok, report.layers[""].not_judged) == (True, ["a second derivative passes through it"])


def test_a_copy_that_is_made_inside_the_block_is_on_its_own():
    layer, x = refimpl.Linear(4, 4, delay_wgrad_compute=True, device="cpu"), torch.randn(3, 4)
    with shadow(layer, steps=[1]) as report:
        twin = copy.deepcopy(layer)
        twin(x).sum().backward()
        twin.backward_dw()
        layer(x)
    assert (twin.weight.grad is not None, report.ok, report.layers[""].judged) == (True, True, 1)


def test_a_block_that_judges_nothing_says_so():
    layer = nn.Linear(2, 2, dtype=torch.float64)
    with warns("no layer was judged"), shadow(layer) as report:
        layer(torch.ones(2, dtype=torch.float64)).sum().backward()
    assert (report.ok, str(report.layers[""])) == (False, "not judged (it computes in torch.float64)")


def fused_linear():
    layer = refimpl.Linear(WIDTH, WIDTH, fuse_wgrad_accumulation=True, device="cpu")
    give_main_grads(layer)
    return layer


@pytest.mark.parametrize(
    ("firsts", "lost"), [((True, False), True), ((True, True), True), ((False, True), False)]
)
def test_warns_of_an_overwrite_that_erases_another_use(firsts, lost):
    layer = fused_linear()
    with warns("MG-10") if lost else nullcontext(), shadow(layer) as report:
        for _ in range(2):
            layer(layer(torch.randn(2, WIDTH), firsts[0]), firsts[1]).sum().backward()
    assert (report.first, len(report.warnings)) == (None, lost)


@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize("functional", [False, True])
def test_warns_of_a_tied_weight_without_zero_out_wgrad(functional, zeroed):
    model = nn.ModuleDict({"head": fused_linear()})
    model.head.weight.zero_out_wgrad = zeroed
    embed = partial(F.embedding, weight=model.head.weight)
    if not functional:
        embed = model["embedding"] = nn.Embedding(WIDTH, WIDTH)
        embed.weight = model.head.weight
    with nullcontext() if zeroed else warns("zero_out"), shadow(model) as report:
        model.head(embed(torch.tensor([1, 2]))).sum().backward()
    assert (report.first, len(report.warnings)) == (None, not zeroed)


@pytest.mark.parametrize("computes_in_fp32", [True, False])
def test_a_torch_linear_that_returns_fp32_is_judged_in_fp32(computes_in_fp32):
    class Head(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=not computes_in_fp32):
                return super().forward(x.float()).float()

    torch.manual_seed(0)
    head, x = Head(32, 8), torch.randn(4, 32).bfloat16().requires_grad_()
    warning = nullcontext() if computes_in_fp32 else warns("VAL-1")
    with warning, shadow(head) as report, torch.autocast("cpu"):
        head(x)
    assert report.ok == computes_in_fp32, report
