"""What can be known of the kernels' speed without a GPU."""

import pytest
import torch

from conformance.bench import compiled
from fastimpl import runtime
from fastimpl.kernels import gemm, tuning
from fastimpl.kernels.gemm import Store, pipeline
from fastimpl.kernels.gemm import fp8 as gemm_fp8
from fastimpl.kernels.gemm.fp8 import Operand
from fastimpl.kernels.groups import Splits
from tests.fastimpl.kernels.gemm.operands import BF16, FP32

VARIANTS = [(kernel, arch) for kernel, archs in gemm.variants() + gemm_fp8.variants() for arch in archs]
HOPPER = [kernel for kernel, _ in VARIANTS if kernel.name.endswith("wgmma")]


@pytest.mark.parametrize(("kernel", "arch"), VARIANTS, ids=str)
def test_no_spills_and_no_stack(kernel, arch):
    binary = kernel.compile(arch)
    assert (binary.spills, binary.stack) == (0, 0)


@pytest.mark.parametrize("kernel", HOPPER, ids=str)
def test_ptxas_keeps_the_warps_specialised(kernel):
    binary = kernel.compile("sm_90a")
    assert "Performance Loss" not in binary.log  # How ptxas reports serialised wgmma, and ignored setmaxnreg.
    if kernel.defines["TILE_M"] == 128:
        assert binary.registers == 168  # With fewer, the consumers would wait for ever for theirs.


@pytest.fixture(scope="module")
def listings(missing):
    nvdisasm = compiled.find_tool("nvdisasm") or missing("nvdisasm, from Triton's wheel")
    return dict(zip(HOPPER, compiled.listings([k.compile("sm_90a") for k in HOPPER], nvdisasm), strict=True))


@pytest.mark.parametrize("kernel", HOPPER, ids=str)
def test_wgmma_is_pipelined(kernel, listings):
    listing, two_consumers = listings[kernel], kernel.defines["TILE_M"] == 128
    products = [
        line for line in listing.splitlines() if ("QGMMA" if "fp8" in kernel.name else "HGMMA") in line
    ]
    # Only the last of each step's four is waited for.
    assert products
    assert ["gsb0" in line for line in products] == [False, False, False, True] * (len(products) // 4)
    assert "UTMALDG" in listing
    assert ("UTMASTG" in listing) == ("STSM" in listing) == (not kernel.defines["ANY_C"])
    assert listing.count("USETMAXREG") == 2 * two_consumers


def conflicts(launch):
    """But for those that TMA's swizzle forces on the Hopper epilogue: two more passes for each fp32 store."""
    epilogue = [counts for line, counts in launch.counters.by_line().items() if "tma_epilogue.cuh" in line]
    stores = filter(None, (counts.by_opcode().get("st.shared.v2.f32") for counts in epilogue))
    return launch.counters.bank_conflicts - 2 * sum(counts.instructions for counts in stores)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_no_bank_conflicts_and_whole_sectors_of_c(monkeypatch, launches, arch, dtype):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", arch)
    square = torch.zeros(128, 128, dtype=dtype)
    gemm.fprop(square, square, square[0])
    gemm.dgrad(square, square)
    gemm.wgrad(square, square, torch.zeros(128, 128), Store.ADD)
    for launch, size in zip(launches, (dtype.itemsize, dtype.itemsize, 4), strict=True):
        assert conflicts(launch) == 0
        assert launch.counters.global_sectors_written * 32 == square.numel() * size


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_no_bank_conflicts_in_fp8(monkeypatch, launches, arch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", arch)
    x = Operand(torch.zeros(128, 128, dtype=torch.float8_e4m3fn), torch.ones(128, 1), (1, 128))
    gemm_fp8.fprop(x, x, out=torch.empty(128, 128))
    assert conflicts(launches[0]) == 0


@pytest.mark.parametrize("b_block", [None, (128, 128)], ids=str)
@pytest.mark.parametrize("variant", ["128x256, 4 stages", "128x256, 3 stages", "128x128", "64x128", "64x64"])
def test_no_bank_conflicts_in_any_tile(monkeypatch, launches, variant, b_block):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    codes, y = torch.zeros(256, 128, dtype=torch.float8_e4m3fn), torch.empty(120, 256, dtype=BF16)
    x = Operand(codes[:120], torch.ones((120, 1) if b_block else 2), b_block and (1, 128))
    weight = Operand([codes] * 2, [torch.ones((2, 1) if b_block else 1)] * 2, b_block)
    with tuning.forced(variant):
        gemm_fp8.fprop(x, weight, [y[0].clone()] * 2, Splits([115, 5], 120, y.device), out=y)
    assert launches[0].counters.bank_conflicts == 0


def test_short_gemms_run_at_most_three_fifths_of_the_first_releases_instructions(monkeypatch, launches):
    """PTX instructions in the simulator. The two figures were counted in the same way at 3cd2c8a."""
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    rows, columns = torch.zeros(1024, 64, dtype=BF16), torch.zeros(64, 1024, dtype=BF16)
    gemm.fprop(rows, rows)
    gemm.wgrad(columns, columns, torch.zeros(1024, 1024), Store.ADD)
    for launch, before in zip(launches, (214_020, 368_180), strict=True):
        assert launch.counters.instructions <= 0.6 * before
    assert launches[1].counters.global_bytes_read == launches[0].counters.global_bytes_read  # No old values.


@pytest.mark.parametrize(
    ("sizes", "n", "variant"),
    [
        ([4096], 4096, "128x256, 4 stages"),
        ([2048], 14336, "128x256, 4 stages"),
        ([2048], 1024, "128x128"),
        ([16], 14336, "64x128"),
        ([16], 4096, "64x64"),
        ([16] * 64, 1408, "64x128"),
    ],
)
def test_the_estimated_tile_on_an_h100(monkeypatch, sizes, n, variant):
    monkeypatch.setattr(pipeline, "target", lambda device: runtime.Target("sm_90a", 132, simulated=False))
    x, weight = torch.empty(sum(sizes), 8, dtype=BF16), torch.empty(len(sizes), n, 8, dtype=BF16)
    with runtime.observe_launches(skip=True), tuning.observe_choices() as choices:
        gemm.fprop(x, weight, None, Splits(sizes, len(x), x.device))
    assert [choice.estimated for choice in choices] == [variant]
