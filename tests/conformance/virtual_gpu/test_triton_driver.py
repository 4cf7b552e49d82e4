"""Unchanged Triton code on the pretend GPU."""

import contextvars
import math
import unittest

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import conformance
from fastimpl.simulator import CannotSimulate, KernelFault


@triton.jit
def add(total, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < n) + tl.load(x + at, at < n), at < n)


@triton.jit
def fill_unmasked(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)


@triton.jit
def last_block_wins(x):
    tl.store(x, tl.program_id(0).to(tl.float32))


@triton.jit(debug=True)
def positive(x):
    tl.device_assert(tl.load(x) > 0, "must be positive")


@triton.jit
def gather(out, table):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.load(source))


@triton.jit
def double_tile(source, target, rows):
    out = tl.make_tensor_descriptor(target, [rows, 32], [32, 1], [16, 32])
    out.store([0, 0], 2 * source.load([8, 16]))


@triton.jit
def store_scalars(out, a: tl.bfloat16, b: tl.float32, pair):
    tl.store(out, a.to(tl.float32) + b + pair[0] + tl.load(pair[1]))


@triton.jit
def clamp(x, limit, NANS: tl.constexpr):
    at, most = x + tl.arange(0, 8), tl.load(limit)
    tl.store(at, tl.clamp(tl.load(at), -most, most, NANS))


def blocks(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def sizes(*values, **options):
    return [triton.Config({"BLOCK": value}, **options) for value in values]


def zeros(*shape, **options):
    return torch.zeros(*shape, device="cuda", **options)


@pytest.mark.parametrize(("arch", "capability"), [("sm_80", (8, 0)), ("sm_89", (8, 9)), ("sm_90a", (9, 0))])
def test_a_launch_is_compiled_for_the_architecture_and_counted(arch, capability):
    with conformance.simulate(arch) as summary:
        assert torch.cuda.get_device_capability() == capability
        total = zeros(100)
        for _ in range(2):
            compiled = add[blocks](total, total + 1, 100, BLOCK=128)
        assert total.eq(3).all()
        assert f".target {arch}" in compiled.asm["ptx"]
    assert summary.launches == {"add": 2}
    assert not add.device_caches


def test_a_cpu_tensor_is_refused(gpu):
    with pytest.raises(ValueError, match=r"argument \(at 1\) cannot be accessed from Triton \(cpu tensor"):
        add[blocks](zeros(100), torch.ones(100), 100, BLOCK=128)
    with pytest.raises(ValueError, match="is on cuda:1, and the kernel is launched on cuda:0"):
        add[blocks](zeros(100), zeros(100).to(1), 100, BLOCK=128)


def test_a_swallowed_fault_is_still_in_the_summary(capsys):
    with conformance.simulate(), pytest.raises(KernelFault):
        fill_unmasked[1,](zeros(100), BLOCK=128)
    printed = capsys.readouterr().err
    assert "fill_unmasked: out of bounds" in printed
    assert "only because it caught" in printed
    assert "No hazard" not in printed


def test_a_waived_hazard_is_shown_with_its_reason(capsys):
    with conformance.simulate(), pytest.raises(KernelFault) as raised:
        last_block_wins[2,](zeros(1))
    line = f"test_triton_driver.py:{last_block_wins.fn.__code__.co_firstlineno + 2}"
    for what in (raised.value.kind, line):
        with conformance.simulate(waive={what: "either will do"}) as summary:
            last_block_wins[2,](zeros(1))
        assert (len(summary.waived), len(summary.faults)) == (1, 0)
        assert "(waived: either will do)" in capsys.readouterr().err


def test_the_bounds_of_a_view_can_be_waived_and_not_those_of_its_storage():
    with conformance.simulate(waive={"view bounds": "it means to"}) as summary:
        whole = zeros(128)
        fill_unmasked[1,](whole[:100], BLOCK=128)
        assert whole.eq(1).all()
        with pytest.raises(KernelFault, match="out of bounds"):
            fill_unmasked[1,](zeros(127)[:100], BLOCK=128)
    assert "the bounds of its views (waived: it means to)" in summary.text(succeeded=True)
    with conformance.simulate(), pytest.raises(KernelFault, match="out of bounds"):
        fill_unmasked[1,](zeros(128)[:100], BLOCK=128)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("nans", [tl.PropagateNan.NONE, tl.PropagateNan.ALL], ids=str)
def test_a_symmetric_clamp_which_hopper_has_one_instruction_for(gpu, dtype, nans):
    x = torch.tensor([-math.inf, -3, -1, -0.0, 0, 1.5, 3, math.nan], dtype=dtype, device="cuda")
    due = x.clamp(-2, 2) if nans == tl.PropagateNan.ALL else x.clamp(-2, 2).nan_to_num(2)
    ptx = clamp[1,](x, x.new_full((1,), 2), nans).asm["ptx"]
    assert "xorsign" in ptx or triton.__version__.startswith("3.6.")  # which does not use it here
    torch.testing.assert_close(x, due, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(x[:7].signbit(), due[:7].signbit())


def test_what_cannot_be_simulated_is_a_skip_and_no_fault():
    with conformance.simulate() as summary:
        with pytest.raises(CannotSimulate, match="clusters") as raised:
            fill_unmasked[1,](zeros(128), BLOCK=128, num_ctas=2)
        with pytest.raises(CannotSimulate, match="CUDA graphs"):
            torch.cuda.CUDAGraph()
        with pytest.raises(CannotSimulate, match="cudnn_grid_sampler"):
            torch.cudnn_grid_sampler(zeros(1, 1, 2, 2), zeros(1, 2, 2, 2))
    assert isinstance(raised.value, unittest.SkipTest)
    assert (len(summary.not_simulated), len(summary.faults)) == (3, 0)


def test_debug_keeps_asserts(gpu):
    positive[1,](zeros(1) + 1)
    with pytest.raises(KernelFault, match="must be positive"):
        positive[1,](zeros(1))


def test_warmup_and_reinterpret(gpu):
    bits = zeros(128, dtype=torch.int32)
    compiled = fill_unmasked.warmup(torch.float32, BLOCK=128, grid=(1,))
    compiled._init_handles()
    assert 2 <= compiled.n_regs <= 32
    assert not bits.any()
    compiled[1, 1, 1](triton.reinterpret(bits, tl.float32), 128)
    assert bits.view(torch.float32).eq(1).all()


def test_scalars_and_tuples(gpu):
    out = zeros(1)
    store_scalars[1,](out, 1.5, 2, (4, out + 8))
    assert out.item() == 15.5


def test_a_table_of_pointers(gpu):
    sources, out = [zeros(1) + 1, zeros(1) + 2], zeros(2)
    gather[2,](out, torch.tensor([source.data_ptr() for source in sources], device="cuda"))
    assert out.tolist() == [1, 2]


def test_descriptors_use_the_programs_allocator(gpu):
    x, y = torch.arange(32 * 64.0, device="cuda").view(32, 64), zeros(16, 32)
    arguments = TensorDescriptor.from_tensor(x, [16, 32]), y, 16
    with pytest.raises(RuntimeError, match="no allocator was set"):
        double_tile[1,](*arguments)

    def with_allocator():
        triton.set_allocator(lambda size, alignment, stream: zeros(size, dtype=torch.int8))
        double_tile[1,](*arguments)

    contextvars.copy_context().run(with_allocator)
    assert torch.equal(y, 2 * x[8:24, 16:48])


@pytest.mark.parametrize(("option", "expected"), [("restore_value", 6), ("reset_to_zero", 1), (None, 7)])
def test_tuning_runs_the_kernel_as_on_a_gpu(gpu, option, expected):
    tuned = triton.autotune(sizes(128, 256), key=["n"], **({option: ["total"]} if option else {}))(add)
    total = zeros(100) + 5
    tuned[blocks](total, zeros(100) + 1, 100)
    assert total.eq(expected).all()


def test_pruning_hooks_and_the_best_configuration(gpu):
    hooked = []
    configs = sizes(256, 3, 128, 64, pre_hook=lambda arguments: hooked.append(arguments["BLOCK"]))
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[2:]}
    tuned = triton.autotune(configs, key=[], prune_configs_by=pruning)(fill_unmasked)
    tuned[1,](zeros(128))
    assert tuned.best_config is configs[2]
    assert hooked == [128, 128]


def test_every_config_names_one_that_faults_or_differs():
    def run(*values):
        triton.autotune(sizes(*values), key=[])(fill_unmasked)[1,](zeros(128))

    with conformance.simulate():
        run(128, 256, 64)
    with conformance.simulate(every_config=True) as summary:
        with pytest.raises(KernelFault, match=r"(?s)out of bounds.*configuration \(BLOCK: 256"):
            run(128, 256)
        with pytest.raises(KernelFault, match=r"64 of the 128 elements of x .* with \(BLOCK: 64"):
            run(128, 64)
        total = zeros(100)
        triton.autotune(sizes(128, 256), key=[], restore_value=["total"])(add)[blocks](total, total + 1, 100)
        assert total.eq(1).all()
    assert len(summary.faults) == 2


def test_one_large_value_does_not_excuse_a_configuration_that_leaves_elements_out():
    with conformance.simulate(every_config=True):
        x = zeros(128, dtype=torch.bfloat16) + 1
        x[0] = 50
        with pytest.raises(KernelFault, match="64 of the 128 elements of total"):
            triton.autotune(sizes(128, 64), key=[])(add)[1,](torch.zeros_like(x), x, 128)


def test_a_benchmark_runs_and_gives_no_time(gpu):
    total = zeros(1)
    assert math.isnan(triton.testing.do_bench(lambda: total.add_(1)))
    assert total.item() == 1
