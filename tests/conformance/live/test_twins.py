"""Shadow mode on modules that have no description: it names them, or judges them against a twin."""

import copy
from collections import OrderedDict
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import conformance
import refimpl
from tests.conformance.live import planted

pytestmark = pytest.mark.filterwarnings("error:shadow mode")
shadow = partial(conformance.shadow, out=None)


def warns(text):
    return pytest.warns(UserWarning, match=text)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha, fault):
        ctx.save_for_backward(x, alpha)
        ctx.fault = fault
        y = x.float() + torch.sin(alpha.float() * x.float()).square()
        return (y * (1.03 if fault == "output" else 1)).to(x.dtype)

    @staticmethod
    def backward(ctx, dy):
        x, alpha, dy = (tensor.float() for tensor in (*ctx.saved_tensors, dy))
        slope = dy * torch.sin(2 * alpha * x)
        dalpha = (slope * x)[: -1 if ctx.fault == "alpha.grad" else None].sum(0)
        dx = dy + slope * alpha * (0.9 if ctx.fault == "x.grad" else 1)
        return dx, None if ctx.fault == "None" else dalpha, None


class Fused(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.alpha, self.fault = nn.Parameter(torch.rand(32) + 0.5), fault

    def forward(self, x):
        return Snake.apply(x, self.alpha, self.fault)


class Plain(Fused):
    def forward(self, x):
        return plain(self, x)


def plain(module, x):
    return x + torch.sin(module.alpha * x).square()


def step(model, dtype=torch.float32, autocast=False):
    x = torch.randn(16, 32, generator=torch.Generator().manual_seed(1)).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        y = model(x)
    y.float().square().sum().backward()
    return [y, torch.get_rng_state(), *model.buffers(), *(one.grad for one in model.parameters())]


def test_modules_that_nothing_judged_are_named_and_logged(caplog):
    model = nn.Sequential(nn.Linear(32, 32), nn.PReLU(), nn.ReLU(), nn.PReLU(), Fused())
    with shadow(model) as report:
        step(model)
    assert caplog.messages == ["shadow mode: not judged: 1 and 1 more (PReLU); 4 (Fused)"]
    assert (report.ok, list(report.layers)) == (True, ["0"])
    assert report.skipped == {"1": "PReLU", "3": "PReLU", "4": "Fused"}
    assert "PReLU: 1, 3\n  Fused: 4" in str(report)


def test_what_the_caller_left_out_is_named_but_not_logged(caplog):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    with shadow(model, layers="0") as report:
        step(model)
    assert (report.skipped, caplog.messages) == ({"1": "Linear"}, [])


def test_a_module_of_every_block_is_listed_once():
    model = nn.Sequential(nn.Linear(32, 32), *(nn.Sequential(OrderedDict(act=nn.PReLU())) for _ in range(12)))
    with shadow(model) as report:
        step(model)
    assert (len(report.skipped), str(report).splitlines()[-1]) == (12, "  PReLU: *.act (12)")


def test_a_supported_layer_without_a_verdict_is_logged(caplog):
    model = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32).double()])
    with shadow(model):
        model[1](model[0](torch.randn(4, 32)).double())
    assert "not judged: 1 (it computes in torch.float64)" in caplog.text


@pytest.mark.parametrize("twin", [plain, Plain.forward, Plain()], ids=["function", "method", "module"])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_a_correct_module_passes_and_no_bit_changes(twin, dtype, autocast):
    model = nn.Sequential(nn.Linear(32, 32), Fused(), nn.ReLU(inplace=True)).to(dtype)
    due = step(copy.deepcopy(model), dtype, autocast)
    with shadow(model, twins={Fused: twin}) as report:
        found = step(model, dtype, autocast)
    assert all(map(torch.equal, found, due))
    layer = report.layers["1"]
    assert (report.ok, report.skipped, layer.not_judged) == (True, {}, []), report
    assert layer.resolution.keys() == {"output", "x.grad", "alpha.grad"}
    assert max(layer.resolution.values()) < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "clause"),
    [("output", "VAL-1"), ("x.grad", "VAL-2"), ("alpha.grad", "VAL-3"), ("None", "GRAD-1")],
)
def test_a_fault_is_put_down_to_its_module_and_tensor(fault, clause, dtype):
    model = nn.Sequential(nn.Linear(32, 32), Fused(fault), Fused()).to(dtype)
    with warns("layer 1 diverges"), shadow(model, twins={"[12]": plain}) as report:
        step(model, dtype)
    assert [layer.verdict for layer in report.layers.values()] == ["rounding", "bug", "rounding"]
    [finding] = report.first.findings
    assert (finding.tensor, finding.clause) == (fault.replace("None", "alpha.grad"), clause)


def test_hugging_faces_experts_and_router_are_judged_sharply():
    from transformers import MixtralConfig, MixtralModel

    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    model = MixtralModel(MixtralConfig(**sizes, num_attention_heads=8, num_local_experts=3))
    with shadow(model, layers=[], twins={"*.mlp": "float64", "embed_tokens": "float64"}) as report:
        model(torch.randint(16, (2, 8))).last_hidden_state.sin().sum().backward()
    resolution = report.layers["layers.0.mlp"].resolution
    assert report.ok, report
    assert {"gate.weight.grad", "experts.down_proj.grad"} <= resolution.keys()
    assert max(resolution.values()) < 1e-4


def test_a_twin_runs_on_the_simulated_gpu():
    def twin(module, x):
        return plain(module, x) + torch.zeros(32, device=x.device)

    with conformance.simulate():
        model = nn.Sequential(Fused(), Fused("x.grad")).cuda()
        with warns("layer 1 diverges"), shadow(model, twins={Fused: twin}) as report:
            model(torch.randn(16, 32, device="cuda")).square().sum().backward()
    assert [layer.verdict for layer in report.layers.values()] == ["rounding", "bug"], report
    assert "alpha.grad" in report.layers["0"].resolution


def test_a_twin_of_another_shape_is_a_divergence():
    model = Fused()
    with warns(r"shape \[16, 32\], where the twin"), shadow(model, twins={"": lambda m, x: plain(m, x).T}):
        step(model)


def test_own_code_shows_an_overflow_and_says_what_it_cannot_show():
    class Careless(Fused):
        def forward(self, x):
            return self.alpha * x * x.square().mean(-1, keepdim=True).rsqrt()

    model = Careless().half()
    with shadow(model, twins={"": "float64"}) as report:
        step(model, torch.float16)
    assert report.ok
    assert "its own code in float64, which shows no wrong formula" in str(report)
    with warns("diverges in forward"), shadow(model, twins={"": "float64"}):
        model(torch.randn(16, 32).half() * 200)


def test_own_code_does_not_vouch_for_a_hand_written_backward():
    model = nn.Sequential(nn.Linear(32, 32), Fused("x.grad"))
    with shadow(model, twins={"1": "float64"}) as report:
        step(model)
    assert "its backward is hand-written" in str(report)


def test_state_hooks_and_watched_children_are_not_disturbed():
    class Logging(nn.Sequential):
        def forward(self, x):
            self.log.append(1)
            self.count += 1
            return super().forward(x)

    model = Logging(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU())
    model.log, model.count, calls = [], torch.zeros(()), []
    due = step(copy.deepcopy(model))
    model[2].register_forward_hook(lambda *_: calls.append(1))
    with shadow(model, twins={"": "float64"}) as report:
        found = step(model)
    assert all(map(torch.equal, found, due))
    assert (model.log, model.count, calls, report.layers["0"].judged) == ([1], 1, [1], 2)
    assert (report.ok, report.skipped) == (True, {}), report
    assert "1.weight.grad" in report.layers[""].resolution


def test_a_difference_names_the_hooks_that_the_twin_lacked():
    model = nn.Sequential(Plain())
    model[0].register_forward_hook(lambda _module, _args, y: 2 * y)
    with warns("without the hooks on 0"), shadow(model, twins={"": "float64"}):
        step(model)


def test_several_inputs_and_outputs_of_which_one_is_passed_on():
    class Several(Plain):
        def forward(self, x, pair, *, scale):
            y = plain(self, x.mul_(scale))
            return {"y": y, "rest": (y * pair[0], pair[1], None)}

    model, x = Several(), torch.randn(16, 32, requires_grad=True)
    with shadow(model, twins={"": "float64"}) as report:
        result = model(x * 1, (x.cos(), x.sin()), scale=2.0)
        (result["y"] * result["rest"][0] * result["rest"][1]).sum().backward()
    assert report.ok, report
    assert report.layers[""].resolution.keys() >= {"output['rest'][0]", "x.grad", "pair[0].grad"}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fault", [None, "x.grad"])
def test_under_a_checkpoint(reentrant, fault):
    model, x = Fused(fault), torch.randn(16, 32, requires_grad=True)
    with warns("diverges") if fault else nullcontext(), shadow(model, twins={"": plain}) as report:
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert report.ok is not bool(fault)
    assert fault or "alpha.grad" in report.layers[""].resolution


@pytest.mark.parametrize("kind", [refimpl.Linear, planted.Overwrites])
def test_a_twin_takes_the_place_of_a_description_and_follows_main_grad(kind):
    layer = kind(32, 32, fuse_wgrad_accumulation=True, device="cpu")
    planted.give_main_grads(layer)
    twins = {"": lambda module, x, is_first_microbatch: F.linear(x, module.weight, module.bias)}
    wrong = kind is planted.Overwrites
    with warns("weight.main_grad") if wrong else nullcontext(), shadow(layer, twins=twins) as report:
        for first in (True, False):
            layer(torch.randn(16, 32), is_first_microbatch=first).square().sum().backward()
    assert "weight.main_grad" in report.layers[""].resolution
    assert report.ok is not wrong


class Takes(Plain):
    def forward(self, x, other=None):
        return F.dropout(plain(self, x), other if isinstance(other, float) else 0.0)


@pytest.mark.parametrize(
    ("other", "options", "reason"),
    [
        (0.5, {}, "random numbers"),
        (object(), {}, "its other is a object"),
        (None, {"memory": 1000}, "over `memory`"),
        (None, {"twins": {"": lambda module: None}}, "its twin raised TypeError"),
        (None, {"twins": {"": lambda m, x, other: (x, x)}}, r"it returns \['output'\], and its twin"),
    ],
)
def test_what_a_twin_cannot_judge_is_said(other, options, reason):
    model, x = Takes(), torch.randn(16, 32)
    with torch.random.fork_rng():
        due = model(x, other), torch.get_rng_state()
    with warns(reason), shadow(model, **{"twins": {"": "float64"}} | options) as report:
        found = model(x, other), torch.get_rng_state()
    assert all(map(torch.equal, found, due))
    assert report.layers[""].verdict == "not judged"


def test_a_twin_that_closes_over_the_live_parameters_leaves_their_gradients_alone():
    model = Fused()
    due = step(copy.deepcopy(model))
    with shadow(model, twins={"": lambda _, x: plain(model, x)}) as report:
        found = step(model)
    assert all(map(torch.equal, found, due))
    assert "neither inputs nor the module's" in str(report)


@pytest.mark.parametrize(
    ("twins", "message"),
    [
        ([plain], "must be a dict"),
        ({"nowhere": plain}, "no module of the model"),
        ({Fused(): plain}, "a pattern or a class"),
        ({"": Plain}, "a module instance"),
        ({"": "float32"}, '"float64"'),
        ({"": nn.PReLU()}, r"it alone has alpha \[32\], and the twin alone weight \[1\]"),
    ],
)
def test_bad_twins_are_refused_at_once(twins, message):
    with pytest.raises((TypeError, ValueError), match=message), shadow(Fused(), twins=twins):
        pass
