import math
from fractions import Fraction

import pytest
import torch

import refimpl
from conformance.cases import Case
from conformance.cases.generate.axes import values
from conformance.engine.bounds.balls import STEP, Ball, Sum
from conformance.engine.bounds.call import CallBounds
from conformance.engine.bounds.stages import CURVES, Setting
from conformance.engine.drive.reference import reference_loop
from conformance.engine.floats import grid, rounded
from conformance.engine.inputs.bitstream import Stream
from conformance.engine.inputs.data import Data
from conformance.engine.judge.verdicts import Allowed

BF16 = torch.bfloat16


def double(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)


def test_rounding_happens_once():
    above_a_tie = double(1 + 2**-8 + 2**-30)
    assert above_a_tie.to(BF16).item() == 1
    assert rounded(above_a_tie, BF16).item() == 1 + 2**-7


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_rounding_agrees_with_torch_on_fp32_values_subnormals_and_overflow(dtype):
    stream = Stream("rounding")
    x = (stream.normal((20_000,)) * stream.powers((20_000,), -140, 127)).float()
    x = torch.cat([x, torch.tensor([0, 65519.99, 65520, math.inf, 3 * 2.0**-25])])
    assert torch.equal(rounded(x.double(), dtype), x.to(dtype).double())


def test_the_grid_is_the_largest_power_of_two_that_divides_all():
    assert grid(double(12, -40, 0, math.inf, math.nan)) == 4
    assert grid(double(8, 0.375)) == 0.125
    assert grid(double(0.1)) == 1 / Fraction(0.1).denominator
    assert grid(double(0)) == math.inf


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_torch_computes_the_bounds_with_numpys_bits(dtype, monkeypatch):
    """On a GPU, the functions under `by_numpy` get tensors."""

    def bounds():
        stream = Stream("libraries")
        x, y = (stream.normal((64, 3)) * stream.powers((64, 1), -150, 130) for _ in range(2))
        x[0], y[1] = double(0, math.inf, math.nan), 0
        ball = Ball.exact(x).widened(y.abs()).maybe_rounded(dtype)
        total = product(rounded(y, dtype), double(1, 2, 3).diag()).maybe_rounded(dtype)
        found = [ball.rad, total.error, double(grid(x))]
        for whole in (total, total[total.above.isfinite()], Sum.of(ball)):
            allowed = Allowed(whole.mid, whole, dtype)
            shifted = whole.mid * (1 + 2**-7)
            verdicts = double(allowed.used(shifted), allowed.admits(shifted), allowed.admits(whole.mid))
            found += [allowed.low, allowed.high, allowed.bounded, verdicts]
        return found

    by_numpy = bounds()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "numpy", None)
    torch.testing.assert_close(bounds(), by_numpy, rtol=0, atol=0, equal_nan=True)


def product(a, b):
    return Sum.product(Ball.exact(a), Ball.exact(b))


def test_a_sum_is_exact_while_fp32_holds_it():
    ones = torch.ones(4, 1, dtype=torch.float64)
    assert not product(double(2**23, 2**23 - 3, 1, 1)[None], ones).error.any()
    assert product(double(2**23, 2**23, 1, 1)[None], ones).error.all()


def test_both_permitted_roundings_pass_and_no_third_result():
    total = product(double(257.0)[None], double(1.0)[None]).maybe_rounded(BF16) + Sum.of(
        Ball.exact(double(2.0)[None])
    )
    allowed = Allowed(total.mid, total, BF16)
    passing = [n for n in range(250, 270, 2) if not allowed.wrong(double(n)[None]).any()]
    assert (allowed.kind, passing) == ("bitwise", [258, 260])


def test_the_bound_holds_a_truncating_sequential_sum_and_is_not_far_above_it():
    stream = Stream("sums")
    a, b = (rounded(stream.normal(shape).abs() + 1, torch.float32) for shape in ((8, 512), (512, 8)))
    total = torch.zeros(8, 8, dtype=torch.float64)
    for k in range(512):
        total = ((total + a[:, k, None] * b[k]).view(torch.int64) >> 29 << 29).view(torch.float64)
    bound = product(a, b)
    share = Allowed(bound.mid, bound, torch.float32).used(total)
    assert 1 / 8 < share < 1


def test_nan_fails_and_cannot_be_hidden():
    exact = double(1, math.nan, math.inf)
    allowed = Allowed(exact, Sum.of(Ball.exact(exact)), BF16)
    assert allowed.wrong(double(math.nan, 0, 5)).all()
    assert not allowed.wrong(double(1, math.inf, math.nan)).any()


def test_a_comparison_that_zeros_or_the_last_answer_would_pass_is_uninformative():
    def allowed(radius):
        return Allowed(double(1, 2), Sum.of(Ball.exact(double(1, 2)).widened(double(radius))), BF16)

    assert allowed(0.25).informative(previous=double(5, 5))
    assert not allowed(0.25).informative(previous=double(1.125, 2))
    assert not allowed(3).informative(previous=None)
    assert not allowed(math.nan).informative(previous=None)


@pytest.mark.parametrize("name", CURVES)
def test_an_activations_ball_holds_every_point_of_its_input(name):
    mid = torch.linspace(-9, 9, 721, dtype=torch.float64)
    function = refimpl.activation.PLAIN.get(name) or refimpl.activation.GATED[name]
    for radius in (0.01, 0.7, 3.0):
        value, slope = CURVES[name](Ball.exact(mid).widened(torch.full_like(mid, radius)))
        x = (mid + radius * torch.linspace(-1, 1, 41, dtype=torch.float64)[:, None]).requires_grad_()
        y = function(x)
        for ball, found in ((value, y), (slope, torch.autograd.grad(y.sum(), x)[0])):
            assert ((found - ball.mid).abs() <= ball.rad + STEP * ball.reach).all()


@pytest.mark.parametrize("activation", values("activation"))
def test_the_bounds_follow_the_same_mathematics_as_the_reference(activation):
    case = Case("LayerNormMLP", dtype="fp32", activation=activation, ln_out="on", zero_centered=True, rows=5)
    data = Data(case)
    reference = reference_loop(data)
    reference.construct()
    for number in (1, 2, 3):
        reference.perform(number)
    (call,) = reference.code.steps[-1].calls
    setting = Setting(data.dtype, data.parameters(0, 0), call.splits)
    bounds = CallBounds(data.layer, setting, {"input": data.input(call, "input")})
    gradients = bounds.gradients(data.grad_outputs(call))
    pairs = [(bounds.outputs["output"], reference.of("output", call))]
    pairs.append((gradients["input"], reference.of("input", call).grad))
    pairs += [(gradients[state.spec.whole][state.spec.index], state.grad) for state in reference.states]
    for total, exact in pairs:
        assert ((total.mid - exact).abs() <= STEP * total.error).all()
