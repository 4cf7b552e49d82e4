import copy
import dataclasses
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import conformance
from conformance import assert_conforms, check
from tests.conformance.anylayer.ops import found, randn


def seeded(make):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return make()


def product(forward=lambda ctx, x, w: x * w, backward=lambda ctx, dy, x, w: (dy * w, (dy * x).sum(0))):
    """x * w with a backward of its own, either half of which a test can replace."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return forward(ctx, x, w)

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx, dy, *ctx.saved_tensors)

    return Product.apply


def check_product(**halves):
    return check(product(**halves), torch.mul, randn(6, 5), randn(5))


def test_the_verdict_says_that_it_is_statistical():
    verdict = check_product()
    assert verdict
    assert "statistical" in str(verdict)
    assert set(verdict.used) == {"output", "inputs[0].grad", "inputs[1].grad"}


def test_a_failure_names_the_tensor_and_the_place():
    def forward(ctx, x, w):
        return torch.cat([x[:-1] * w, x[-1:]])

    with pytest.raises(AssertionError, match=r"output is wrong in 5 of 30 elements, in row 5"):
        assert_conforms(product(forward), torch.mul, randn(6, 5), randn(5))


def test_none_and_zero_are_told_apart():
    assert found(check_product(backward=lambda ctx, dy, x, w: (dy * w, None))) == {
        ("None-ness", "inputs[1].grad")
    }
    zero_for_unused = check(lambda x, unused: x + 0 * unused, lambda x, unused: x * 1, randn(4), randn(4))
    assert found(zero_for_unused) == {("None-ness", "inputs[1].grad")}


def test_a_gradient_lost_beside_a_frozen_input():
    def backward(ctx, dy, x, w):
        return (dy * w, (dy * x).sum(0)) if ctx.needs_input_grad[0] else (None, None)

    (problem,) = check_product(backward=backward).problems
    assert (problem.tensor, problem.trial) == ("inputs[1].grad", "with inputs[0] frozen")


def test_overwriting_instead_of_accumulating():
    def backward(ctx, dy, x, w):
        w.grad = (dy * x).sum(0) if w.requires_grad else None
        return dy * w, None

    assert found(check_product(backward=backward)) == {("accumulation", "inputs[1].grad")}


def test_state_shared_between_microbatches():
    saved = {}

    def forward(ctx, x, w):
        saved["x"] = x
        return x * w

    verdict = check_product(
        forward=forward, backward=lambda ctx, dy, x, w: (dy * w, (dy * saved["x"]).sum(0))
    )
    assert found(verdict) == {("accumulation", "inputs[1].grad")}


def test_an_output_buffer_that_is_reused():
    buffer = torch.empty(6, 5)
    verdict = check_product(forward=lambda ctx, x, w: torch.mul(x, w, out=buffer).data)
    assert ("mutation", "output") in found(verdict)


def test_a_kernel_that_takes_grad_output_for_contiguous():
    def backward(ctx, dy, x, w):
        dy = dy.as_strided(dy.shape, (dy.shape[1], 1))
        return dy * w, (dy * x).sum(0)

    assert ("value", "inputs[0].grad") in found(check_product(backward=backward))


def test_refusing_a_layout_loudly_is_a_warning():
    subject = product(backward=lambda ctx, dy, x, w: (dy.view(-1).view_as(x) * w, (dy * x).sum(0)))
    with pytest.warns(UserWarning, match="grad_output that is not contiguous"):
        assert_conforms(subject, torch.mul, randn(6, 5), randn(5))


class TestTheChecker:
    def test_zeros_fail_however_small_the_answer(self):
        assert "all zeros" in str(
            check(lambda x: x * 0, lambda x: x.softmax(-1), randn(1, 5000, dtype=torch.bfloat16))
        )

    def test_unwritten_memory_fails_even_where_zero_is_due(self):
        def positive_only(x):
            out = torch.empty_like(x)
            if not out.isnan().all():
                out.zero_()  # as fresh pages are
            out[x > 0] = x[x > 0]
            return out

        assert "it is nan, where 0 is due" in str(check(positive_only, F.relu, randn(8, 8)))

    def test_a_subject_that_zeroes_its_input(self):
        x = randn(4, 4)
        before = x.detach().clone()
        assert ("mutation", "inputs[0]") in found(check(lambda x: x.data.zero_() + x, torch.sin, x))
        assert torch.equal(x, before)

    def test_a_constant_does_not_pass_for_a_long_mean(self):
        verdict = check(
            lambda x: x.new_zeros(()), torch.mean, randn(30_000, dtype=torch.bfloat16, grad=False)
        )
        assert found(verdict) == {("value", "output")}

    def test_a_reference_that_ignores_its_input(self):
        with pytest.raises(AssertionError, match=r"(?s)Inconclusive.*uninformative"):
            assert_conforms(lambda x: x * 0, lambda x: x - x.mean(-1, keepdim=True), randn(5, 1))

    def test_a_backward_that_overwrites_grad_output(self):
        verdict = check_product(backward=lambda ctx, dy, x, w: ((dy * x).sum(0), dy.mul_(w))[::-1])
        assert found(verdict) == {("mutation", "grad_output")}

    def test_a_random_reference(self):
        verdict = check(F.dropout, F.dropout, randn(8, 8))
        assert verdict.outcome == "inconclusive"
        assert "random" in verdict.not_concluded[0]
        assert found(check(lambda x: F.dropout(x)[1:], F.dropout, randn(8, 8))) == {("structure", "output")}

    def test_a_reference_that_narrows_float64_is_noticed_and_still_judges(self):
        def reference(x):
            return x.float().exp().to(x.dtype)

        assert "narrows float64 inputs to torch.float32" in str(
            assert_conforms(torch.exp, reference, randn(9, 9))
        )
        assert not check(lambda x: x.exp() * (1 + 2**-16), reference, randn(9, 9))

    def test_a_reference_coarser_than_its_inputs(self):
        with pytest.warns(UserWarning, match="below the rounding of torch.bfloat16"):
            assert_conforms(torch.exp, lambda x: x.bfloat16().exp().float(), randn(9, 9))

    def test_a_reference_outside_torch(self):
        verdict = check(torch.exp, lambda x: torch.from_numpy(np.exp(x.numpy())), randn(9, grad=False))
        assert verdict.outcome == "inconclusive"
        assert "NumPy" in str(verdict)


class TestArgumentsAndResults:
    def test_nested_outputs_and_keywords(self):
        @dataclasses.dataclass
        class Stats:
            top: torch.Tensor
            total: float

        def op(x, *, scale, bias, wrong=0):
            stats = Stats(x.argmax(-1) + wrong, x.sum().item())
            return {"y": (x * scale + bias, None), "stats": stats}

        kwargs = {"scale": 0.3, "bias": randn(5)}
        assert "inputs['bias'].grad" in assert_conforms(op, op, randn(4, 5), **kwargs).used
        verdict = check(lambda x, **kw: op(x, wrong=1, **kw), op, randn(4, 5), **kwargs)
        assert found(verdict) == {("value", "output['stats'].top")}

    def test_dtypes(self):
        x = randn(4, 4, dtype=torch.bfloat16)
        assert check(torch.sin, lambda x: x.double().sin(), x)
        assert found(check(lambda x: x.float().sin(), torch.sin, x)) == {("structure", "output")}

    def test_gradients_are_checked_unasked_where_both_sides_have_them(self):
        x = randn(4, 4, grad=False)
        assert found(check(lambda x: x * x.detach(), torch.square, x)) == {("value", "inputs[0].grad")}
        assert check(lambda x: x.detach().square(), torch.square, x)

    def test_an_op_that_works_in_place(self):
        x, y = randn(5, grad=False), randn(1, 5, grad=False)[0]
        assert check(lambda x, y: torch.add(x, y, out=x), torch.Tensor.add_, x, y)
        assert found(check(torch.add, torch.Tensor.add_, x, y)) == {("value", "inputs[0] afterwards")}

    def test_strides_are_kept(self):
        x = randn(6, 8, grad=False)[:, 1::2]
        assert not check(lambda x: x.as_strided(x.shape, (4, 1)).sin(), torch.sin, x)

    def test_no_rows(self):
        assert check(product(), torch.mul, randn(0, 5), randn(5))
        assert not check(product(backward=lambda ctx, dy, x, w: (dy, w)), torch.mul, randn(0, 5), randn(5))

    def test_overflow_is_due_only_where_the_result_does_not_fit(self):
        x = (randn(8, 64, grad=False) * 300).half()
        assert check(lambda x: x.float().square().half(), torch.square, x)
        assert not check(lambda x: x.square().sum(-1).sqrt(), lambda x: x.float().norm(dim=-1).half(), x)

    def test_nan_is_due_in_an_output_but_not_in_a_gradient(self):
        x = torch.tensor([[3.0, 4.0], [0.0, 0.0], [1.0, 2.0]], requires_grad=True)
        assert check(lambda x: x.norm(dim=-1), lambda x: x.square().sum(-1).sqrt(), x)
        assert "where nan is due" in str(check(lambda x: (x / x).nan_to_num(), lambda x: x / x, x))

    def test_either_side_of_a_tie_or_a_corner(self):
        x = (randn(40, 6, grad=False).round() + 0.5).mul(2).requires_grad_()
        assert check(lambda x: x.max(-1).values, lambda x: x.amax(-1), x)
        assert check(F.hardtanh, lambda x: x.clamp(-1, 1), x)

    def test_a_row_whose_values_are_far_below_the_noise(self):
        def subject(x):
            return x.exp() + 1e-38 * (x < -300)

        x = torch.tensor([[1.0, 2.0], [-470.0, -471.0]])
        assert check(subject, torch.exp, x)

    def test_declared_precision(self):
        def tf32_matmul(a, b):
            cut = [t + ((t.view(torch.int32) & -(1 << 13)).view(t.dtype) - t).detach() for t in (a, b)]
            return cut[0] @ cut[1]

        a, b = randn(32, 64), randn(64, 32)
        assert not check(tf32_matmul, torch.matmul, a, b)
        assert check(tf32_matmul, torch.matmul, a, b, precision="tf32")

    def test_autocast(self):
        module = seeded(lambda: nn.Linear(16, 8))
        with torch.autocast("cpu", torch.bfloat16):
            assert not assert_conforms(module, module, randn(6, 16)).not_concluded

    def test_an_exception_of_the_subject_is_a_problem(self):
        assert "ZeroDivisionError" in check(lambda x: 1 / 0, torch.sin, randn(3)).problems[0].message

    @pytest.mark.parametrize(
        ("arguments", "options", "error", "words"),
        [
            ((nn.ReLU, F.relu), {}, TypeError, "not the class ReLU"),
            ((F.relu, torch.ones(1)), {}, TypeError, "the reference must be"),
            ((F.relu, torch.matmul), {}, ValueError, "the reference does not run"),
            ((F.relu, F.relu), {"precision": 0.01}, ValueError, "precision must be"),
            ((F.relu, F.relu), {"precision": "bf16"}, ValueError, "not the string 'bf16'.*torch.bfloat16"),
            (
                (torch.mv, torch.mv, torch.eye(3).to_sparse()),
                {},
                TypeError,
                r"inputs\[0\] is a sparse tensor",
            ),
        ],
    )
    def test_misuse(self, arguments, options, error, words):
        with pytest.raises(error, match=words):
            check(*arguments, randn(3), **options)


class Scale(nn.Module):
    def __init__(self, function=torch.mul):
        super().__init__()
        self.function, self.gamma = function, nn.Parameter(torch.ones(5))

    def forward(self, x):
        return self.function(x, self.gamma)


class TestModules:
    def test_a_sparse_buffer_is_no_obstacle(self):
        subject, reference = Scale(), Scale()
        for module in (subject, reference):
            module.register_buffer("pattern", torch.eye(5).to_sparse())
        assert check(subject, reference, randn(3, 5))

    def test_default_initialisation_hides_nothing(self):
        forgets_gamma = Scale(product(backward=lambda ctx, dy, x, w: (dy, (dy * x).sum(0))))
        assert found(check(forgets_gamma, Scale(), randn(6, 5))) == {("value", "inputs[0].grad")}

    def test_buffers_are_judged(self):
        verdict = check(nn.BatchNorm1d(5, momentum=0.11), nn.BatchNorm1d(5), randn(8, 5))
        assert found(verdict) == {("value", "running_mean afterwards"), ("value", "running_var afterwards")}

    def test_parameters_pair_across_names_and_dtypes(self):
        reference = seeded(lambda: nn.Sequential(nn.Linear(5, 3)))
        subject = copy.deepcopy(reference[0]).bfloat16()
        assert "weight.grad" in assert_conforms(subject, reference, randn(6, 5, dtype=torch.bfloat16)).used

    def test_unequal_parameters_are_pointed_out(self):
        verdict = check(*seeded(lambda: (nn.Linear(5, 3), nn.Linear(5, 3))), randn(6, 5))
        assert "different values in weight, bias" in str(verdict)

    @pytest.mark.parametrize(("write", "conforms"), [(torch.Tensor.add_, True), (torch.Tensor.copy_, False)])
    def test_main_grad(self, write, conforms):
        def backward(ctx, dy, x, w):
            if w.requires_grad:
                write(w.main_grad, (dy * x).sum(0))
            return dy * w, None

        subject = Scale(product(backward=backward))
        subject.gamma.main_grad = torch.full((5,), 7.0)
        assert check(subject, Scale(), randn(6, 5)).conforms == conforms
        assert subject.gamma.main_grad.tolist() == [7.0] * 5

    @pytest.mark.parametrize("closed_over", [False, True])
    def test_the_caller_is_left_as_it_was(self, closed_over):
        module, x = nn.BatchNorm1d(5), randn(8, 5)
        module.weight.grad = grad = torch.ones(5)

        def state():
            tensors = [*module.state_dict().values(), grad, torch.get_rng_state()]
            flags = torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
            return [t.tolist() for t in tensors], random.getstate(), np.random.get_state()[1].tolist(), flags

        def function(x):
            torch.rand(1), random.random(), np.random.rand()
            return module(x)

        with torch.no_grad():
            before = state()
            verdict = check(*[function if closed_over else module] * 2, x)
            assert state() == before
        assert verdict.conforms
        assert bool(verdict.not_concluded) == closed_over
        assert module.weight.grad is grad
        assert module.bias.grad is x.grad is None


def test_importing_the_package_does_not_import_torch():
    code = "import sys, conformance, conformance.report, conformance.cli.diff; print('torch' in sys.modules)"
    root = conformance.__path__[0] + "/.."
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "False\n"
