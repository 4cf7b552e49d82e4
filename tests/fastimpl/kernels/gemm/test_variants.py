"""Every tile of the Hopper kernels, which a tuning table may choose for any problem."""

import pytest
import torch

from conformance.gpu_check.sample import few_sms
from fastimpl import runtime
from fastimpl.kernels import gemm, tuning
from fastimpl.kernels.gemm import Store, fp8, pipeline
from fastimpl.kernels.groups import Splits
from tests.fastimpl.kernels.gemm import test_fp8
from tests.fastimpl.kernels.gemm.operands import BF16, FP16, FP32, assert_equals, integers, placed, unwritten
from tests.fastimpl.kernels.gemm.test_fp8 import E4M3, E5M2, ROWS, TILES
from tests.fastimpl.kernels.gemm.test_grouped import check_step

TILES_OF = {
    variant.name: variant
    for variant in (pipeline.WIDE, pipeline.WIDE_BUFFERED, pipeline.SQUARE, pipeline.SHORT, pipeline.SMALL)
}
# Whole tiles, both kinds of edge tile and a corner, and experts that end inside a warp's 16 rows.
SIZES, N = [137, 0, 75], 328


@pytest.fixture(params=["cpu", *(["cuda:0"] if torch.cuda.is_available() else [])])
def hopper(request, monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    if runtime.target(request.param).arch != "sm_90a":
        pytest.skip("only the Hopper kernels have variants")
    with few_sms():
        yield torch.device(request.param)


def in_every_variant(run):
    """Checks that `run` gives the same bits in each variant that it is offered, and returns their names."""
    with tuning.observe_choices() as choices:
        first = run()
    for variant in {name for choice in choices for name in choice.variants}:
        with tuning.forced(variant):
            for found, expected in zip(run(), first, strict=True):
                assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8)), variant
    return {name for choice in choices for name in choice.variants}


@pytest.mark.parametrize("variant", TILES_OF)
@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=pytest.mark.soak)], ids=str)
def test_ragged_experts_in_every_tile(hopper, variant, dtype, launches):
    with tuning.forced(variant):
        check_step(SIZES, torch.int32, False, dtype, hopper, n=N, k=136)
    tile = [launches[0].kernel.defines[name] for name in ("TILE_M", "TILE_N", "STAGES")]
    assert tile == list(TILES_OF[variant][:3])


@pytest.mark.parametrize("out_dtype", [BF16, FP32], ids=str)
def test_no_variant_changes_a_bit(hopper, out_dtype):
    x, dy, w, bias, old = (
        torch.randn(shape).to(hopper, BF16) for shape in ((212, 136), (212, N), (3, N, 136), (3, N), (N, 136))
    )

    def run():
        y, main_grad = x.new_empty((212, N), dtype=out_dtype), old.to(out_dtype, copy=True)
        gemm.wgrad(dy, x, main_grad, Store.ADD)
        return gemm.fprop(x, w, bias, Splits(SIZES, 212, hopper), out=y), main_grad

    assert in_every_variant(run) == set(TILES_OF)


@pytest.mark.parametrize(
    ("a_block", "b_block", "dtype", "fast"),
    [(None, None, E5M2, False), (None, None, E4M3, True), (ROWS, TILES, E4M3, False)],
    ids=str,
)
def test_ragged_fp8_experts_in_every_tile(hopper, a_block, b_block, dtype, fast):
    xs, ws = (
        [test_fp8.random(rows, 272, block) for rows in sizes]
        for sizes, block in ((SIZES, a_block), ([N] * 3, b_block))
    )
    x, bias = test_fp8.joined(xs, a_block, dtype, hopper, 0), integers(3, N)
    data, scale_inv, _ = zip(*(test_fp8.operand(*w[:2], b_block, E4M3, hopper) for w in ws), strict=True)
    exact = torch.cat([each[2] @ w[2].T + b for each, w, b in zip(xs, ws, bias, strict=True)])

    def run():
        y, weight = unwritten((212, N), BF16, hopper), fp8.Operand(data, scale_inv, b_block)
        fp8.fprop(
            x, weight, placed(bias, BF16, hopper), Splits(SIZES, 212, hopper), out=y, fast_accumulation=fast
        )
        assert_equals(y, exact)
        return [y]

    assert in_every_variant(run) == set(TILES_OF)


@pytest.mark.parametrize("variant", TILES_OF)
def test_the_ring_wraps_inside_a_tile_and_between_tiles(hopper, variant):
    _, cols, stages, _ = TILES_OF[variant]
    x, w = integers(8, 64 * stages + 8, limit=1), integers(4 * cols + 8, 64 * stages + 8, limit=1)
    y = unwritten((8, len(w)), FP32, hopper)
    with tuning.forced(variant):
        gemm.fprop(placed(x, BF16, hopper), placed(w, BF16, hopper), out=y)
    assert_equals(y, x @ w.T)


@pytest.mark.parametrize("aligned", [True, False])
def test_no_addition_flushes_subnormals(hopper, aligned):
    zeros = torch.zeros(8, 8, dtype=BF16, device=hopper)
    main_grad = placed(torch.full((8, 8), 2.0**-140), FP32, hopper, aligned)
    gemm.wgrad(zeros, zeros, main_grad, Store.ADD)
    assert main_grad.unique().tolist() == [2.0**-140]


@pytest.mark.parametrize(("fast", "expected"), [(False, 2**16 + 128), (True, 2**16)])
def test_fast_accumulation_keeps_only_13_bits(hopper, fast, expected):
    codes = torch.ones(1, 256)
    codes[0, :128], codes[0, 0] = 0, 256
    x = test_fp8.operand(codes, torch.zeros(1), None, E4M3, hopper)
    assert fp8.fprop(x, x, out=torch.empty(1, 1, device=hopper), fast_accumulation=fast).item() == expected
