import itertools
import re

import pytest
import torch

from fastimpl.kernels import norm
from fastimpl.runtime import targets
from tests.fastimpl.kernels.matrices import (
    FLOATS,
    ROUNDOFF,
    assert_rounds_from,
    assert_same_bits,
    misaligned,
    normal,
)

pytestmark = pytest.mark.usefixtures("dirty_memory")

EPS = 2.0**-17
# No sum over a row is deeper than 64 additions, and its terms carry a few roundings each.
ROW_ERROR = 72 * ROUNDOFF


def inputs(rows, width, dtype, rms):
    x = (normal(rows, width) * 2 + 0.5).to(dtype)
    gamma, beta = normal(width, dtype=dtype, seed=1), normal(width, dtype=dtype, seed=2)
    return x, gamma, None if rms else beta, normal(rows, width, dtype=dtype, seed=3)


def run(x, gamma, beta, dy, zero_centered=False, dy2=None):
    y, stats = norm.forward(x, gamma, beta, EPS, zero_centered)
    return y, *norm.backward(dy, x, stats, gamma, beta is None, zero_centered, dy2, True, torch.float32)


def check(device, x, gamma, beta, dy, zero_centered=False, dy2=None):
    there = [None if t is None else t.to(device) for t in (x, gamma, beta, dy, dy2)]
    y, dx, dgamma, dbeta = run(*there[:4], zero_centered, there[4])

    rms, mean = beta is None, lambda t: t.mean(1, keepdim=True)
    centred = x.double() if rms else x.double() - mean(x.double())
    rstd = (mean(centred**2) + EPS).rsqrt()
    xhat, scale = centred * rstd, gamma.double() + zero_centered
    grad = dy.double() if dy2 is None else dy.double() + dy2.double()
    g, shift = grad * scale, 0 * scale if rms else beta.double()
    reach = xhat.abs() + 1  # an error in the mean moves xhat by a share of the spread, which is 1

    assert_rounds_from(y, xhat * scale + shift, ROW_ERROR * (reach * scale.abs() + shift.abs()))
    exact = rstd * (g - (0 if rms else mean(g)) - xhat * mean(g * xhat))
    assert_rounds_from(dx, exact, 3 * ROW_ERROR * rstd * (g.abs() + reach * mean(g.abs() * reach)))
    column_error = ROW_ERROR + len(x) * ROUNDOFF
    assert_rounds_from(dgamma, (grad * xhat).sum(0), column_error * (grad.abs() * reach).sum(0))
    if rms:
        assert dbeta is None
    else:
        assert_rounds_from(dbeta, grad.sum(0), column_error * grad.abs().sum(0))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize(
    "shape", [(0, 8), (3, 1), (5, 7), (70, 24), (9, 130), (5, 1025), (3, 2056), (2, 5120)]
)
def test_both_passes_are_within_their_bounds(device, dtype, rms, shape):
    check(device, *inputs(*shape, dtype, rms), zero_centered=shape[0] % 2 == 1)


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (16384, torch.bfloat16),
        (16391, torch.float16),
        (65536, torch.bfloat16),
        (65535, torch.float32),
        (65536, torch.float32),
    ],
)
def test_wide_rows(each_device, width, dtype, rms):
    check(each_device, *inputs(2, width, dtype, rms))


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("shape", [(1100, 16), (90, 2304), (23, 8200), (6, 40000)])
def test_blocks_that_take_several_rounds_of_rows(device, shape, rms):
    x, gamma, beta, dy = inputs(*shape, torch.bfloat16, rms)
    check(device, x, gamma, beta, dy, dy2=normal(*shape, dtype=torch.bfloat16, seed=4))


@pytest.mark.parametrize("width", [4096, 16384])
def test_a_gpu_with_little_shared_memory(monkeypatch, width):
    monkeypatch.setattr(targets.Target, "max_shared", 99 * 1024)
    norm.tuning.plans.clear()
    x, gamma, beta, dy = inputs(5, width, torch.float32, rms=False)
    with norm.runtime.observe_launches() as launches:
        check("cpu", x, gamma, beta, dy, dy2=dy.flip(0))
    norm.tuning.plans.clear()
    assert (
        max(launch.shared_mem + launch.kernel.compile("sm_80").static_shared for launch in launches)
        <= 99 * 1024
    )


@pytest.mark.parametrize("width", [5, 1000])
def test_a_large_mean_costs_no_accuracy(device, width):
    x, gamma, beta, dy = inputs(4, width, torch.float32, rms=False)
    check(device, x * 1e-3 + torch.tensor([[100.0], [-3000.0], [1e4], [7.0]]), gamma, beta, dy)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 3, 1000])
def test_a_constant_row_gives_exactly_beta(device, dtype, width):
    _, gamma, beta, dy = (t.to(device) for t in inputs(3, width, dtype, rms=False))
    x = torch.tensor([[6e4], [0.1], [-777.7]], dtype=dtype, device=device).repeat(1, width)
    y, dx, dgamma, _ = run(x, gamma, beta, dy)
    assert_same_bits(y, beta.expand(3, width))
    assert not dgamma.any()
    assert width > 1 or not dx.any()


@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("width", [24, 2400])
def test_a_row_does_not_depend_on_its_batch_or_its_alignment(device, width, rms):
    x, gamma, beta, dy = inputs(37, width, torch.float32, rms)
    x[3] = torch.nan
    y, dx, *_ = run(*(t if t is None else t.to(device) for t in (x, gamma, beta, dy)))
    alone = run(*(t if t is None else misaligned(t, device) for t in (x[20:21], gamma, beta, dy[20:21])))
    assert_same_bits(alone[0], y[20:21])
    assert_same_bits(alone[1], dx[20:21])
    assert y.isnan().any(1).tolist() == [row == 3 for row in range(37)]


@pytest.mark.parametrize("how", ["address", "stride"])
@pytest.mark.parametrize("name", ["x", "gamma", "beta", "dy", "dy2"])
def test_one_unaligned_operand_changes_no_bit(device, name, how):
    operands = dict(zip(("x", "gamma", "beta", "dy"), inputs(9, 64, torch.bfloat16, rms=False), strict=True))
    operands = {key: t.to(device) for key, t in (operands | {"dy2": operands["dy"].flip(0)}).items()}
    expected = run(**operands)
    padding, start = (8, 1) if how == "address" else (1, 0)
    moved = operands[name].new_zeros(*operands[name].shape[:-1], 64 + padding)[..., start : start + 64]
    for got, wanted in zip(run(**operands | {name: moved.copy_(operands[name])}), expected, strict=True):
        assert_same_bits(got, wanted)


def test_rmsnorm_on_aligned_rows_does_only_its_own_work(monkeypatch):
    monkeypatch.setenv("FASTIMPL_SIM_ARCH", "sm_90a")
    monkeypatch.setenv("FASTIMPL_SIM_CHECK", "1")
    x, gamma, _, dy = inputs(7, 4096, torch.bfloat16, rms=True)
    with norm.runtime.observe_launches() as launches:
        stats = norm.forward(x, gamma, None, EPS, False)[1]
        norm.backward(dy, x, stats, gamma, True, False)
    # For each element. Forward: a square, gamma + 1 and two products. Backward: gamma + 1, g, xhat twice,
    # two sums and two steps of dx. Sums across threads add less than one more.
    for launch, needed in zip(launches, (4, 8), strict=True):
        counts = launch.counters.by_opcode()
        arithmetic = sum(
            counts[op].instructions for op in counts if re.match(r"(add|sub|mul|fma)\..*f32", op)
        )
        assert arithmetic * 32 / x.numel() < needed + 1
        assert not re.search(r"(ld|st)\.global\.[ub]16", launch.kernel.compile("sm_90a").ptx)


def test_backward_fills_an_h100_from_1024_rows_on():
    for rows in (1024, 1025, 3000, 10**6):
        for width, itemsize, sums in itertools.product((1, 768, 4096, 16384, 32768), (2, 4), (1, 2)):
            plan = norm._plan_backward.__wrapped__(rows, width, itemsize, 2, sums, 227 * 1024)
            assert plan.strips * plan.chunks in (132, 264, 396, 528)


@pytest.mark.parametrize("width", [40, 8200])
def test_each_gradient_can_be_asked_for_alone(device, width):
    x, gamma, beta, dy = (t.to(device) for t in inputs(3, width, torch.float32, rms=False))
    _, dx, dgamma, dbeta = run(x, gamma, beta, dy)
    stats = norm.forward(x, gamma, beta, EPS, False)[1]
    only_dx = norm.backward(dy, x, stats, gamma, False, False)
    only_sums = norm.backward(dy, x, stats, gamma, False, False, need_dx=False, params_dtype=torch.bfloat16)
    assert (only_dx[1:], only_sums[0]) == ((None, None), None)
    assert_same_bits(only_dx[0], dx)
    assert_same_bits(torch.stack(only_sums[1:]), torch.stack([dgamma, dbeta]).bfloat16())


def test_every_width_has_a_plan_that_fits_every_gpu():
    for arch in ("sm_80", "sm_90a", "sm_120"):
        target = targets.Target(arch, 132, simulated=False)
        for packs in [*range(1, 300), *range(300, 16385, 61), 16384]:
            forward = norm._plan_forward(10**6, packs, 2, packs % 2 == 0, target)
            backward = norm._plan_backward.__wrapped__(10**6, packs * 4, 4, 3, 2, target.max_shared)
            for plan, most in ((forward, 1024), (backward, 512)):
                threads = plan.block[0] * plan.block[1]
                assert (threads % 32, threads <= most) == (0, True)
                assert plan.shared + norm._STATIC_SHARED <= target.max_shared
            assert forward.grid > 0


@pytest.mark.parametrize("rms", [False, True])
def test_every_variant_of_forward_gives_the_same_bits(device, rms):
    x, gamma, beta, _ = (t if t is None else t.to(device) for t in inputs(700, 256, torch.bfloat16, rms=rms))
    results, launched = [], set()
    for variant in norm._FORWARD_VARIANTS:
        with norm.tuning.forced(variant), norm.runtime.observe_launches() as launches:
            results.append(norm.forward(x, gamma, beta, 1e-5, False))
        launched.add((launches[0].kernel, launches[0].grid))
    assert len(launched) == 3
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
