"""Tensors keep their pretend device as they would keep a real one."""

import copy
import io
import math
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("gpu")
CUDA = torch.device("cuda:0")
SCRIPT = "def plus_zeros(x):\n    return x + torch.zeros(2, device=x.device)\n"


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def saved_and_loaded(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def under(context, function):
    with context:
        return function()


ON_THE_GPU = {
    "a factory": lambda: torch.arange(3, device="cuda"),
    "a device's number": lambda: torch.zeros(3, device=torch.cuda.current_device()),
    "torch.device of a number": lambda: torch.zeros(3, device=torch.device(0)),
    "torch.tensor": lambda: torch.tensor([1.0], device="cuda", requires_grad=True),
    "as_tensor of an array": lambda: torch.as_tensor(np.ones(3), device="cuda"),
    "as_tensor of a GPU tensor": lambda: torch.as_tensor(ones(3)),
    "cuda": lambda: torch.ones(3).cuda(),
    "to": lambda: torch.ones(3).to("cuda", torch.half),
    "to a number": lambda: torch.ones(3).to(0),
    "to a tensor": lambda: torch.ones(3).to(ones(1)),
    "type_as": lambda: torch.ones(3).type_as(ones(1)),
    "type": lambda: torch.ones(3).type("torch.cuda.HalfTensor"),
    "a legacy constructor": lambda: torch.cuda.FloatTensor([1.0]),
    "a cast": lambda: ones(3).half(),
    "a view": lambda: ones(2, 3).t()[1:].data.detach(),
    "an empty view": lambda: ones(0, 3).view(-1),
    "like": lambda: torch.empty_like(ones(3)),
    "new": lambda: ones(3).new(2),
    "new_tensor": lambda: ones(3).new_tensor([2]),
    "new_zeros": lambda: ones(3).new_zeros(2),
    "a CPU scalar": lambda: torch.tensor(2.0) * ones(3),
    "CPU indices": lambda: ones(3)[torch.tensor([0, 1])][[0]],
    "a copy from the CPU": lambda: ones(3).copy_(torch.zeros(3)),
    "out": lambda: torch.add(ones(3), 1, out=ones(0)),
    "a list of results": lambda: torch._foreach_add([ones(2)], 1)[0],
    "one_hot, whose C++ calls a factory": lambda: functional.one_hot(ones(2).long(), 3),
    "where with numbers": lambda: torch.where(ones(2) > 0, 1.0, 0.0),
    "attention": lambda: functional.scaled_dot_product_attention(*ones(3, 1, 2, 4), is_causal=True),
    "sparse": lambda: ones(3).to_sparse(),
    "vmap": lambda: torch.vmap(lambda row: row + torch.ones(2, device=row.device))(ones(3, 2)),
    "func.grad": lambda: torch.func.grad(lambda x: x.sin().sum())(ones(3)),
    "inference mode": lambda: under(torch.inference_mode(), lambda: torch.ones(2).cuda().float() @ ones(2)),
    "the default device": lambda: under(torch.device("cuda"), lambda: torch.tensor([1]) + torch.ones(1)),
    "a parameter": lambda: nn.Parameter(ones(3)),
    "Module.to": lambda: nn.BatchNorm1d(2).to(0).state_dict()["running_mean"],
    "a lazy module": lambda: nn.LazyLinear(2).cuda()(ones(1, 3)),
    "TorchScript's factory": lambda: torch.jit.CompilationUnit(SCRIPT).plus_zeros(ones(2)),
    "to_empty": lambda: nn.Linear(2, 2, device="meta").to_empty(device="cuda").weight,
    "deepcopy": lambda: copy.deepcopy(ones(3)),
    "deepcopy of a module": lambda: copy.deepcopy(nn.Linear(2, 2).cuda()).weight,
    "pickle": lambda: pickle.loads(pickle.dumps(ones(3))),
    "torch.save": lambda: saved_and_loaded(ones(3)),
    "map_location": lambda: saved_and_loaded(torch.ones(3), map_location="cuda"),
}
ON_THE_CPU = {
    "a factory": lambda: (ones(3), torch.ones(3))[1],
    "the legacy constructor": lambda: (ones(3), torch.Tensor(3).zero_())[1],
    "cpu": lambda: ones(3).cpu(),
    "like": lambda: torch.zeros_like(ones(3), device="cpu"),
    "new_zeros": lambda: ones(3).new_zeros(2, device="cpu"),
    "as_tensor": lambda: torch.as_tensor(ones(3), device="cpu"),
    "a copy from the GPU": lambda: torch.zeros(3).copy_(ones(3)),
    "pinned": lambda: torch.tensor([1], pin_memory=True) + torch.ones(1).pin_memory(),
    "load_state_dict": lambda: (
        (m := nn.Linear(2, 2), m.load_state_dict(nn.Linear(2, 2).cuda().state_dict()))[0].bias
    ),
    "map_location": lambda: saved_and_loaded(ones(3), map_location="cpu"),
}
MIXED = {
    "add": lambda: ones(3) + torch.ones(3),
    "a GPU scalar": lambda: ones(()) * torch.ones(3),
    "into a CPU scalar": lambda: torch.zeros(()).add_(ones(())),
    "cat": lambda: torch.cat([ones(3), torch.ones(3)]),
    "a forgotten module": lambda: nn.Linear(3, 3)(ones(2, 3)),
    "a forgotten target": lambda: functional.cross_entropy(ones(2, 3), torch.tensor([0, 1])),
    "GPU indices": lambda: torch.ones(3)[ones(2).long()],
    "a legacy constructor": lambda: ones(3) + torch.FloatTensor([1, 2, 3]),
    "a legacy constructor of a size": lambda: torch.cat([ones(3), torch.Tensor(3)]),
    "a legacy parameter": lambda: functional.linear(ones(3), nn.Parameter(torch.Tensor(3, 3))),
    "two GPUs": lambda: ones(3) + torch.ones(3, device="cuda:1"),
}


@pytest.mark.parametrize("way", ON_THE_GPU)
def test_on_the_gpu(way):
    tensor = ON_THE_GPU[way]()
    assert (tensor.device, tensor.is_cuda, tensor.is_cpu, tensor.get_device()) == (CUDA, True, False, 0)


@pytest.mark.parametrize("way", ON_THE_CPU)
def test_on_the_cpu(way):
    tensor = ON_THE_CPU[way]()
    assert (tensor.device.type, tensor.is_cuda, tensor.is_cpu) == ("cpu", False, True)


@pytest.mark.parametrize("way", MIXED)
def test_mixing_devices_is_an_error(way):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        MIXED[way]()


def test_a_move_copies_and_staying_does_not():
    array = np.ones(3)
    host = torch.from_numpy(array)
    moved = host.cuda()
    for on_gpu in (moved, torch.as_tensor(array, device="cuda"), torch.as_tensor(host, device="cuda")):
        on_gpu.zero_()
    assert array.sum() == 3
    assert not host.is_cuda
    assert moved.cuda() is moved
    assert moved.to(CUDA) is moved


def test_what_a_gpu_tensor_prints_and_refuses():
    assert repr(ones(1)) == "tensor([1.], device='cuda:0')"
    assert ones(1).type() == "torch.cuda.FloatTensor"
    with pytest.raises(TypeError, match="can't convert cuda:0 device type tensor to numpy"):
        np.asarray(ones(1))
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")


def test_gradients_return_to_where_their_tensors_are():
    host, copied, device = (torch.ones(3, requires_grad=True, device=d) for d in ("cpu", "cpu", "cuda"))
    (host.exp().cuda() * device * ones(3).copy_(copied.exp()))[1:].cpu().sum().backward()
    assert [tensor.grad.device.type for tensor in (host, copied, device)] == ["cpu", "cpu", "cuda"]


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:1"])
def test_backward_sees_the_device(device):
    seen = []

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1, x + 2

        @staticmethod
        def backward(ctx, used, zeros):
            seen.extend([used.device, zeros.device])
            return used + zeros + torch.tensor([0.0], device=used.device.index if used.is_cuda else "cpu")

    x = torch.ones(3, device=device, requires_grad=True)
    Twice.apply(x)[0].sum().backward()
    assert seen == [x.grad.device] * 2 == [torch.device(device)] * 2


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_model_trains_as_on_the_cpu(options):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        tokens = torch.arange(6, device=device).view(3, 2)
        for _ in range(2):
            functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model[0].weight

    torch.testing.assert_close(train("cuda"), train("cpu").cuda())


def test_a_new_thread_has_the_gpu():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.tensor([1], device=0) + 1))
    thread.start()
    thread.join()
    assert made[0].is_cuda


def test_autocast_has_the_gpus_lists_and_leaves_the_cpu_alone():
    x = ones(2, 2, requires_grad=True)
    with torch.autocast("cuda"):
        half = functional.linear(x, x)
        assert [t.dtype for t in (half, half.softmax(0), half.sum(), half.exp(), half.relu())] == [
            torch.half,
            *[torch.float] * 3,
            torch.half,
        ]
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).dtype == torch.float
    half.sum().backward()
    assert torch.equal(x.grad, 4 * ones(2, 2))


def test_autocast_in_a_custom_backward():
    dtypes = []

    class Square(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(ctx, x):
            return x * x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            dtypes.append((grad @ grad).dtype)
            return grad

    with torch.autocast("cuda", torch.bfloat16):
        y = Square.apply(ones(2, 2, requires_grad=True))
    y.sum().backward()
    assert dtypes == [torch.bfloat16]


def test_a_product_with_an_out_dtype():
    a = torch.full((1, 257), 1.0, device="cuda", dtype=torch.bfloat16)
    assert torch.mm(a, a.t(), out_dtype=torch.float32).item() == 257
    assert torch.mm(a, a.t()).item() == 256
    with pytest.raises(RuntimeError, match="dtype"):
        a @ a.t().float()


def test_the_gpu_has_random_numbers_of_its_own():
    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.randn(4, device="cuda"), torch.randn(4, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(first, second)
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.randn(4, device="cuda"), first)

    generator = torch.Generator("cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert torch.equal(torch.randn(4, device="cuda", generator=generator), first)
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator but found 'cpu'"):
        torch.randn(4, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_mask(reentrant):
    x = ones(64, requires_grad=True)
    y = checkpoint(functional.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


def test_streams_and_events_give_no_time():
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
        start.record()
        ones(1).record_stream(side)
    side.record_event(end).synchronize()
    torch.cuda.synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert np.isnan(start.elapsed_time(end))


def test_memory_counts_the_living_tensors():
    with torch.cuda.device(1):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        tensor = ones(1024)
        assert tensor.device.index == torch.accelerator.current_device_index() == 1
        assert torch.cuda.memory_allocated() == before + 4096
        del tensor
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4096)
        free, total = torch.cuda.mem_get_info()
        assert total - free == before


def test_a_custom_op_runs_its_cuda_body():
    @torch.library.custom_op("pretend::place", mutates_args=(), device_types="cuda")
    def place(x: torch.Tensor) -> torch.Tensor:
        return x + torch.tensor([float(x.is_cuda)], device="cuda")

    assert torch.equal(place(ones(2)), 2 * ones(2))
    with pytest.raises(NotImplementedError):
        place(torch.ones(2))


def test_attention_with_only_a_gpus_backend_allowed():
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert functional.scaled_dot_product_attention(*ones(3, 1, 1, 2, 4)).eq(1).all()
        assert not torch.backends.cuda.math_sdp_enabled()


def test_tracing_with_fake_tensors_does_not_abort():
    @torch.library.custom_op("pretend::plus_one", mutates_args=())
    def plus_one(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    plus_one.register_fake(lambda x: torch.empty(x.shape, device="cuda"))
    plus_one.register_autograd(lambda ctx, grad: grad)
    assert set(torch.library.opcheck(plus_one, (ones(2, requires_grad=True),)).values()) == {"SUCCESS"}


def test_cond():
    assert torch.equal(torch.cond(ones(()) < 0, torch.exp, torch.neg, (ones(2),)), -ones(2))


def test_sums_of_sixteen_bit_numbers_are_rounded_once():
    """In bf16, 256 + 1 is 256."""
    options = {"device": "cuda", "dtype": torch.bfloat16}
    norm, embedding = nn.LayerNorm(2, **options), nn.Embedding(1, 2, **options)
    norm(torch.randn(512, 2, **options)).sum().backward()
    embedding(ones(512).long() - 1).sum().backward()
    assert norm.bias.grad.tolist() == embedding.weight.grad[0].tolist() == [512, 512]


def test_log_softmax_rounds_once():
    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    assert torch.equal(x.log_softmax(1), x.float().log_softmax(1).bfloat16())


def test_softmax_keeps_many_small_terms():
    """The CPU's own kernel loses a quarter of them."""
    x = torch.full((2**16,), -38.0, device="cuda", dtype=torch.float64)
    x[0] = 0
    rest = (2**16 - 1) * math.exp(-38)
    assert 1 - x.softmax(0)[0].item() == pytest.approx(rest, rel=0.01, abs=0)
