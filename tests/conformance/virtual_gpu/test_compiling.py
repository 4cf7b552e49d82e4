"""`torch.compile` on the pretend GPU."""

import contextlib

import pytest
import torch
import torch._dynamo  # before any simulation, which is the harder order
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

import conformance
from fastimpl.simulator import KernelFault

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def triton_undisturbed(monkeypatch):
    """Inductor moves Triton's cache and sets its allocator, for every later test of this process."""
    monkeypatch.setenv("TRITON_CACHE_DIR", triton.knobs.cache.dir)
    allocator = triton.runtime._allocation._allocator.get()
    yield
    triton.set_allocator(allocator)


@triton.jit
def double(x, y, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at))


def around_a_kernel(x):
    y = torch.empty_like(x)
    double[1,](x + 1, y, BLOCK=8)
    return y - 1


def randn(*shape, **options):
    return torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(0), **options)


def assert_as_uncompiled(function, *inputs, **options):
    def results(function):
        output, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
        return [output, *(torch.autograd.grad(output.sum(), leaves) if leaves else ())]

    torch.testing.assert_close(results(torch.compile(function, fullgraph=True, **options)), results(function))


def generated(summary):
    return [kernel for kernel in summary.launches if kernel.startswith("triton_")]


def test_inductors_kernels_run_in_the_simulator_forward_and_backward():
    def weighted(x):
        weights = torch.arange(7, device=x.device) + torch.tensor(1.0, device="cuda")
        return (x.sin()[1:] * weights).sum() * (2 if x.is_cuda else 3)

    with conformance.simulate("sm_80") as summary:
        assert_as_uncompiled(weighted, randn(8, requires_grad=True), mode="reduce-overhead")
    assert {"sin", "cos"} <= {op for kernel in generated(summary) for op in kernel.split("_")}
    assert "without its option triton.cudagraphs" in summary.text(succeeded=True)


def test_a_users_kernel_in_a_compiled_function_is_checked():
    with conformance.simulate() as summary:
        assert_as_uncompiled(around_a_kernel, randn(8))
        with pytest.raises(KernelFault, match="out of bounds"):
            torch.compile(around_a_kernel, fullgraph=True, dynamic=False)(randn(6))
    assert generated(summary)
    assert [kernel for kernel, _ in summary.faults] == ["double"]


def test_a_graph_break_is_an_error_only_under_fullgraph(gpu):
    def broken(x):
        torch._dynamo.graph_break()
        return x.cpu().numpy().sum() + torch.tensor([1.0], device="cuda")

    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        torch.compile(broken, fullgraph=True)(randn(3))
    assert torch.compile(broken, backend="eager")(randn(3)).is_cuda


@pytest.mark.parametrize("has_a_mode", [False, True])
def test_the_pretence_breaks_no_graph(gpu, has_a_mode):
    def asks_and_moves(x, host):
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count
        moved = x.to("cuda").cpu().cuda().type_as(x) * host.to(x)
        return moved + torch.ones(2, device=torch.cuda.current_device()) * sms * torch.cuda.is_available()

    inputs = randn(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with torch.device("cuda") if has_a_mode else contextlib.nullcontext():
        assert_as_uncompiled(asks_and_moves, *inputs, backend="aot_eager")


def test_each_device_gets_code_of_its_own(gpu):
    compiled = torch.compile(lambda x: x + x.get_device(), backend="eager", fullgraph=True)
    assert [compiled(torch.zeros(1, device=d)).item() for d in ("cuda:0", "cpu", "cuda:1")] == [0, -1, 1]


def test_mixing_devices_is_an_error(gpu):
    with pytest.raises(RuntimeError, match=r"cuda:0.* cpu"):
        torch.compile(lambda x: x + torch.ones(2), backend="eager", fullgraph=True)(randn(2))


def test_no_compiled_code_outlives_its_simulation():
    compiled = torch.compile(lambda x: x + torch.cuda.get_device_capability()[0], fullgraph=True)
    for arch, major in {"sm_80": 8, "sm_90a": 9}.items():
        with conformance.simulate(arch) as summary:
            assert compiled(torch.zeros(2, device="cuda")).tolist() == [major, major]
        assert generated(summary)


def test_uncompiled_flex_attention_traces_real_tensors_beside_fake_ones(gpu):
    query = randn(1, 1, 8, 16, requires_grad=True)
    ways = flex_attention, functional.scaled_dot_product_attention
    torch.testing.assert_close(*(torch.autograd.grad(way(query, query, query).sum(), query) for way in ways))


@pytest.mark.soak
@pytest.mark.parametrize("every_config", [False, True])
def test_a_compiled_model_and_optimizer_train_as_uncompiled_ones(every_config):
    def train(compile):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        loss = compile(lambda x: functional.cross_entropy(model(x), torch.arange(4, device="cuda")))
        loss(randn(4, 16)).backward()
        compile(optimizer.step)()
        return loss(randn(4, 16))

    with conformance.simulate(every_config=every_config) as summary:
        torch.testing.assert_close(train(torch.compile), train(lambda function: function))
    assert generated(summary)


@pytest.mark.soak
def test_flex_attention_runs_its_template():
    with conformance.simulate() as summary:
        query = randn(1, 1, 64, 16)
        assert_as_uncompiled(lambda q: flex_attention(q, q, q), query)
    assert any(kernel.startswith("triton_tem") for kernel in summary.launches)
