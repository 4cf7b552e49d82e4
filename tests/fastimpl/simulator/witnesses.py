"""Witnesses: kernels from another compiler that must give exactly the right answer in the simulator.

Our kernels and the simulator could share a misreading of the PTX ISA. Triton and CUB cannot.
Each witness checks its result, and returns the counters of its launch. Inputs are small integers, so every
order of summation gives the same bits.
"""

import functools
import itertools
import os
from unittest import mock

import torch
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastimpl import runtime, simulator
from fastimpl.runtime import Kernel
from fastimpl.tensor_map import TensorMap
from tests.fastimpl.simulator import gluon_kernels
from tests.fastimpl.simulator import triton_kernels as kernels
from tests.fastimpl.simulator.compilers import KERNELS, Descriptor, TritonLaunch, cuda_kernel

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2, INT8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8

WITNESSES = {}


def witness(*cases):
    def register(function):
        for case in cases:
            name = "-".join([function.__name__, *(str(part).removeprefix("torch.") for part in case)])
            WITNESSES[name] = functools.cache(functools.partial(function, *case))
        return function

    return register


def integers(*shape, dtype=F32, most=3):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-most, most + 1, shape, generator=generator).to(dtype)


def _operands(m, n, k, a_type, b_type, layout):
    a, b = integers(m, k), integers(k, n, most=2)
    stored = [x.T if letter == "t" else x for x, letter in zip((a, b), layout, strict=True)]
    return stored[0].contiguous().to(a_type), stored[1].contiguous().to(b_type), a @ b


def _cover(m, n, tile_m, tile_n):
    return -(-m // tile_m), -(-n // tile_n)


@witness(
    (80, F16, "nn", 32),
    (80, BF16, "nt", 64),
    (80, BF16, "tn", 32),
    (80, F32, "nt", 16),
    (90, F16, "nt", 64),
    (90, BF16, "tn", 32),
    (90, BF16, "tt", 16),
    (90, F32, "nt", 16),
    (89, BF16, "nt", 32),
)
def pipelined_matmul(arch, dtype, layout, tile_k):
    m, n, k = 80, 112, 176
    a, b, expected = _operands(m, n, k, dtype, dtype, layout)
    c = torch.empty(m, n, dtype=F16 if dtype == F16 else F32)
    constants = {"BM": 64, "BN": 64, "BK": tile_k, "TA": layout[0] == "t", "TB": layout[1] == "t"}
    counters = TritonLaunch(kernels.matmul, arch, (a, b, c, m, n, k), constants).run(_cover(m, n, 64, 64))
    assert torch.equal(c, expected.to(c.dtype))
    return counters


@witness(
    (80, INT8, INT8, "mma.sync.aligned.m16n8k32"),
    (90, INT8, INT8, "wgmma"),
    *((89, a, b, "mma.sync.aligned.m16n8k32") for a, b in itertools.product((E4M3, E5M2), repeat=2)),
)
def matmul_of_bytes(arch, a_type, b_type, opcode):
    m, n, k = 80, 112, 176
    most = 127 if a_type == INT8 else 3
    a, b = integers(m, k, most=most), integers(n, k, most=most)
    c = torch.empty(m, n, dtype=torch.int32 if a_type == INT8 else F32)
    constants = {"BM": 64, "BN": 64, "BK": 64, "TA": False, "TB": True}
    launch = TritonLaunch(kernels.matmul, arch, (a.to(a_type), b.to(b_type), c, m, n, k), constants)
    counters = launch.run(_cover(m, n, 64, 64))
    assert torch.equal(c.float(), a @ b.T)
    assert any(ran.startswith(opcode) for ran in counters.by_opcode())
    return counters


@witness((80,))
def unaligned_matmul(arch):
    m, n, k = 33, 21, 45
    a, b, expected = _operands(m, n, k, F32, F32, "nn")
    c = torch.empty(m, n)
    constants = {"BM": 32, "BN": 32, "BK": 16, "TA": False, "TB": False}
    counters = TritonLaunch(kernels.matmul, arch, (a, b, c, m, n, k), constants).run(_cover(m, n, 32, 32))
    assert torch.equal(c, expected)
    return counters


@witness((80,), (90,))
def chained_matmul(arch):
    a, b, c = (integers(64 + i, 64, dtype=BF16, most=1)[:64] for i in range(3))
    out = torch.empty(64, 64)
    counters = TritonLaunch(kernels.chained_matmul, arch, (a, b, c, out), {"N": 64}).run((1,))
    assert torch.equal(out, a.float() @ b.float() @ c.float())
    return counters


@witness(
    (BF16, BF16, "nt", 256),
    (BF16, BF16, "tn", 128),
    (F16, F16, "nn", 256),
    (F16, F16, "tt", 128),
    *((a, E4M3, "nt", width) for a in (E4M3, E5M2) for width in (64, 256)),
    *((a, b, "nt", 128) for a, b in itertools.product((E4M3, E5M2), repeat=2)),
)
def tma_matmul(a_type, b_type, layout, tile_n):
    """No dimension is a multiple of its tile, so boxes hang over every edge."""
    m, n, k = 136, 264, 400
    tile_m, tile_k = 64, 128 // a_type.itemsize
    a, b, expected = _operands(m, n, k, a_type, b_type, layout)
    c = torch.empty(m, n, dtype=F16)
    ta, tb = (letter == "t" for letter in layout)
    args = (
        Descriptor(a, (tile_k, tile_m) if ta else (tile_m, tile_k)),
        Descriptor(b, (tile_n, tile_k) if tb else (tile_k, tile_n)),
        Descriptor(c, (tile_m, tile_n)),
        k,
    )
    launch = TritonLaunch(kernels.tma_matmul, 90, args, {"TA": ta, "TB": tb})
    counters = launch.run(_cover(m, n, tile_m, tile_n))
    assert torch.equal(c, expected.to(F16))
    return counters


@witness((BF16,))
def warp_specialised_matmul(dtype):
    a, b, expected = _operands(64, 64, 320, dtype, dtype, "nn")
    layout = gluon_kernels.gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    out = torch.empty(64, 64)
    args = (Descriptor(a, (64, 64), layout), Descriptor(b, (64, 64), layout), out, 5)
    counters = TritonLaunch(gluon_kernels.specialised_matmul, 90, args, {}, maxnreg=128).run((1,))
    assert torch.equal(out, expected)
    return counters


@witness((3, 8), (3, 16), (4, 64))
def box_at_negative_coordinates(rank, width):
    """The widths give no swizzle, 32 bytes and 128 bytes."""
    x = integers(*(2, 3, 5, 40)[-rank:], dtype=BF16, most=100)
    box, start = (2, 2, 8, width)[-rank:], (1, 2, -2, -8 if width > 8 else 8)[-rank:]
    out = torch.empty(box, dtype=BF16)
    kernel = kernels.copy_box_3d if rank == 3 else kernels.copy_box_4d
    counters = TritonLaunch(kernel, 90, (Descriptor(x, box), Descriptor(out, box), *start), {}).run((1,))
    padded = torch.nn.functional.pad(x, (8, 32, *(8, 8) * (rank - 1)))
    assert torch.equal(
        out, padded[tuple(slice(8 + at, 8 + at + side) for at, side in zip(start, box, strict=True))]
    )
    return counters


@witness((BF16,))
def map_with_overlapping_strides(dtype):
    """Triton's ragged descriptor has two more dimensions over the same memory, as our GEMMs' maps do."""
    x, out = integers(20, 64, dtype=dtype, most=100), torch.empty(8, 64, dtype=dtype)
    maps = create_ragged_descriptor(x, out.shape), TensorDescriptor.from_tensor(out, list(out.shape))
    with mock.patch.dict(os.environ, FASTIMPL_SIM_ARCH="sm_90a"), runtime.observe_launches() as launches:
        runtime.TritonKernel(kernels.copy_rows_of_group)[1,](*maps, 3, 5)
    assert torch.equal(out, torch.cat([x[3:8], x.new_zeros(3, 64)]))
    assert any(opcode.startswith("cp.async.bulk.tensor.4d") for opcode in launches[0].counters.by_opcode())
    return launches[0].counters


@witness((F32,))
def tma_reduction(dtype):
    x, out = integers(24, 16, dtype=dtype), torch.ones(8, 16, dtype=dtype)
    counters = TritonLaunch(kernels.add_box, 90, (Descriptor(x, (8, 16)), Descriptor(out, (8, 16))), {}).run(
        (3,)
    )
    assert torch.equal(out, 1 + x.view(3, 8, 16).sum(0))
    return counters


@witness(
    *(("add", dtype) for dtype in (F32, torch.float64, F16, BF16)),
    *(("min", F16), ("max", BF16), ("min", torch.int32), ("xor", torch.int32)),
)
def bulk_reduction(name, dtype):
    rows = integers(6, 32, dtype=dtype, most=20)
    combine = {"add": torch.add, "min": torch.minimum, "max": torch.maximum, "xor": torch.bitwise_xor}[name]
    kernel, out = (
        cuda_kernel("bulk.cu", f"{name}_{str(dtype).removeprefix('torch.')}", "sm_90a"),
        rows[0].clone(),
    )
    counters = kernel((5,), (32,), (rows[1:], out))
    assert torch.equal(out, functools.reduce(combine, rows))
    return counters


@witness((90,))
def bulk_prefetch(arch):
    """No compiler emits this by itself, so all that Triton vouches for is that ptxas accepts its form."""
    x, out = integers(128), torch.empty(128)
    counters = TritonLaunch(kernels.prefetch_and_copy, arch, (x, out, 4, 256), {"N": 128}).run((1,))
    assert torch.equal(out, x)
    return counters


@witness((F32,))
def tma_reduction_over_the_edges(dtype):
    """A swizzled box of one matrix of a stack, of which only a corner lies inside, as in a main_grad."""
    box = (1, 1, 16, 32)
    x, out = integers(*box, dtype=dtype), torch.ones(2, 3, 21, 44, dtype=dtype)
    args = (Descriptor(x, box), Descriptor(out, box), 1, 1, 16, 32)
    counters = TritonLaunch(kernels.add_box_4d, 90, args, {}).run((1,))
    expected = torch.ones_like(out)
    expected[1, 1, 16:, 32:] += x[0, 0, :5, :12]
    assert torch.equal(out, expected)
    return counters


@witness((F16,))
def maps_in_global_memory(dtype):
    x = integers(50, 48, dtype=dtype, most=100)
    out = torch.empty_like(x)
    counters = TritonLaunch(kernels.double_through_device_maps, 90, (x, out, 50, 48), {"B": 32}).run((2, 2))
    assert torch.equal(out, 2 * x)
    return counters


@witness((80, F32), (80, torch.int32), (90, torch.float64))
def reductions_and_scans(arch, dtype):
    x = integers(3, 1000, dtype=dtype, most=500)
    sums, maxima, places, running = x.new_empty(3), x.new_empty(3), torch.empty(3).int(), torch.empty_like(x)
    args = (x, sums, maxima, places, running, 1000)
    counters = TritonLaunch(kernels.row_statistics, arch, args, {"BLOCK": 1024}).run((3,))
    assert torch.equal(sums, x.sum(1, dtype=dtype))
    assert torch.equal(maxima, x.amax(1))
    assert torch.equal(places, x.argmax(1).int())
    assert torch.equal(running, x.cumsum(1, dtype=dtype))
    return counters


@witness((80,))
def sort_and_histogram(arch):
    x = integers(128, dtype=torch.int32, most=31).abs()
    ordered, counts = torch.empty_like(x), x.new_empty(32)
    counters = TritonLaunch(kernels.sort_and_count, arch, (x, ordered, counts), {"N": 128, "BINS": 32}).run(
        (1,)
    )
    assert torch.equal(ordered, x.sort().values)
    assert torch.equal(counts, x.bincount(minlength=32).int())
    return counters


@witness((80, torch.int8, 1), (90, F16, 4))
def transpose(arch, dtype, warps):
    x, out = integers(32, 64, dtype=dtype, most=100), torch.empty(64, 32, dtype=dtype)
    counters = TritonLaunch(kernels.transpose, arch, (x, out), {"M": 32, "N": 64}, num_warps=warps).run((1,))
    assert torch.equal(out, x.T)
    return counters


@witness((80, F16), (90, F32))
def atomics(arch, dtype):
    x = integers(7, 512, dtype=dtype, most=20)
    sums, maxima = torch.zeros(512, dtype=dtype), torch.full((512,), -99.0)
    sizes = torch.zeros(512, dtype=torch.uint32)
    counters = TritonLaunch(kernels.column_totals, arch, (x, sums, maxima, sizes), {"N": 512}).run((7,))
    assert torch.equal(sums, x.sum(0))
    assert torch.equal(maxima, x.amax(0).float())
    assert torch.equal(sizes.long(), x.abs().amax(0).long())
    return counters


@witness((80,))
def lock_between_blocks(arch):
    x, total, lock = integers(5, 256), torch.zeros(256), torch.zeros(1, dtype=torch.int32)
    counters = TritonLaunch(kernels.add_under_lock, arch, (x, total, lock), {"N": 256}).run((5,))
    assert torch.equal(total, x.sum(0))
    return counters


@witness((F32, E4M3), (F32, E5M2), (E4M3, F16), (E5M2, F16), (F32, BF16), (F32, F16))
def cast(source, target):
    x = (torch.randn(2048, generator=torch.Generator().manual_seed(0)) ** 5).clamp(-400, 400).to(source)
    out = torch.empty(2048, dtype=target)
    counters = TritonLaunch(kernels.cast, 90, (x, out), {"N": 512}).run((4,))
    assert torch.equal(out.float(), x.to(target).float())
    return counters


@witness((80,))
def function_call(arch):
    out = torch.empty(9, dtype=torch.int32)
    counters = TritonLaunch(kernels.collatz, arch, (out,), {}).run((9,))
    assert out.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19]
    return counters


@witness(("sm_80",))
def cub_segmented_sums(arch):
    values, heads = integers(32, dtype=torch.int32, most=99), torch.zeros(32, dtype=torch.int32)
    starts, sums = [0, 1, 7, 20, 31], torch.empty_like(values)
    heads[starts] = 1
    counters = cuda_kernel("cub.cu", "segmented_sums", arch)((1,), (32,), (values, heads, sums))
    assert sums[starts].tolist() == [part.sum() for part in values.tensor_split(starts[1:])]
    return counters


@witness(("sm_80",))
def votes_of_warps_and_blocks(arch):
    for raised in (0, 1, 37, 96):
        flags, answers = 7 * (torch.arange(96) < raised).int(), torch.empty(3, 32, 5, dtype=torch.int32)
        counters = cuda_kernel("votes.cu", "votes", arch)((1,), (96,), (flags, answers))
        for warp, of_warp in zip(flags.bool().view(3, 32), answers, strict=True):
            assert of_warp.tolist() == [[raised, raised > 0, raised == 96, warp.any(), warp.all()]] * 32
    return counters


@witness(("sm_80",))
def atomics_and_a_warps_maximum(arch):
    values = 3 * torch.arange(64, dtype=torch.int32).roll(9) % 29
    total, answers = torch.zeros(1, dtype=torch.int32), torch.empty(2, 32, 2, dtype=torch.int32)
    counters = cuda_kernel("votes.cu", "tallies", arch)((1,), (64,), (values, total, answers))
    assert total == values.sum()
    flags = sum(1 << value for value in set(values.tolist()))
    assert answers.tolist() == [[[flags, max(warp)]] * 32 for warp in values.view(2, 32).tolist()]
    return counters


@witness(("sm_90a",))
def handover_at_a_named_barrier(arch):
    values, out = torch.arange(32, dtype=torch.int32), torch.empty(32, dtype=torch.int32)
    box = TensorMap.of(torch.zeros(1, 1, 1, 4), (1, 1, 1, 4))
    counters = cuda_kernel("handover.cu", "handover", arch)((1,), (64,), (box, values, out))
    assert torch.equal(out, values.flip(0))
    return counters


@witness(*((width, name) for width in (32, 48, 96, 192) for name in ("bf16", "f16")))
def product_of_another_width(width, name):
    dtype, sums = torch.bfloat16 if name == "bf16" else torch.float16, range(width // 2)
    a, b, d = integers(64, 16, dtype=dtype), integers(width, 16, dtype=dtype), torch.empty(64, width)
    macros = (
        f"#define N {width}\n#define FORM m64n{width}k16.f32.{name}.{name}\n"
        f"#define SUMS {', '.join(f'sum{i}' for i in sums)}\n"
        f"#define STORES {' '.join(f'STORE({i})' for i in sums)}\n"
    )
    source = Kernel(f'{macros}#include "wide_product.cu"\n', "wide_product", include_dirs=[KERNELS])
    counters = simulator.load(source.compile("sm_90a").ptx).get_function("wide_product")(
        (1,), (128,), (a, b, d)
    )
    assert torch.equal(d, a.float() @ b.float().T)
    return counters
