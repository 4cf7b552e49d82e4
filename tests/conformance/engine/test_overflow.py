"""An overflow is called an overflow, and unwritten memory is not."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import conformance
from conformance import cases, subjects
from conformance.devices import parse_device
from conformance.engine import run_case
from conformance.engine.judge import patterns
from conformance.subjects import torch_nn


def summed_in_fp16(x, weight):
    return sum(F.linear(a, b) for a, b in zip(x.split(8, -1), weight.split(8, -1), strict=True))


def scaled_too_late(x, weight):
    return F.linear(x, weight) * 1024 / 1024


def through_fp16(x, weight):
    return F.linear(x, weight).half().to(x.dtype)


def first_row_unwritten(x, weight):
    return torch.cat([x.new_empty(1, len(weight)), F.linear(x, weight)[1:]])


def linear(product):
    class Linear(torch_nn.Linear):
        def forward(self, x):
            return product(x, self.weight) + self.bias

    return Linear


def looks(subject, case):
    return run_case(cases.parse(case), subject, parse_device("cpu")).findings[0].pattern


@pytest.mark.parametrize(
    ("product", "options", "pattern"),
    [
        (summed_in_fp16, "dtype-fp16:data-overflow", patterns.FP16_OVERFLOW),  # NaN, from inf - inf
        (scaled_too_late, "dtype-fp16:data-large", patterns.FP16_OVERFLOW),
        (through_fp16, "data-large", patterns.OVERFLOW),
        (first_row_unwritten, "dtype-fp16", patterns.UNWRITTEN),
        (first_row_unwritten, "dtype-fp16:data-overflow", patterns.UNWRITTEN),
        (first_row_unwritten, "data-large", patterns.UNWRITTEN),
    ],
)
def test_a_case_tells_an_overflow_from_unwritten_memory(product, options, pattern):
    subject = subjects.from_module("theirs", SimpleNamespace(Linear=linear(product)))
    assert looks(subject, f"Linear:{options}") == pattern


@pytest.mark.parametrize(
    ("fault", "case", "pattern"),
    [
        ("output-saturates", "Linear:dtype-fp16:data-overflow", patterns.SATURATED),
        ("squares-in-fp16", "RMSNorm:dtype-fp16:data-large", patterns.ZERO_BY_OVERFLOW),
    ],
)
def test_an_overflow_that_leaves_no_infinity_is_named(fault, case, pattern):
    assert looks(subjects.load(f"fault:{fault}"), case) == pattern


def test_the_gradients_behind_an_overflow_are_not_called_unwritten():
    class RMSNorm(torch_nn.RMSNorm):
        def forward(self, x):
            return x * 60000 * x / x / 60000 * self.weight

    subject = subjects.from_module("theirs", SimpleNamespace(RMSNorm=RMSNorm))
    findings = run_case(cases.parse("RMSNorm:dtype-fp16"), subject, parse_device("cpu")).findings
    assert [finding.pattern for finding in findings] == [patterns.FP16_OVERFLOW] * 3


@pytest.fixture
def cancelling():
    """Each half of the sum is beyond fp16, and the whole is 0."""
    x = torch.full((4, 16), 128.0, dtype=torch.float16)
    return x, torch.cat([x[:, :8], -x[:, 8:]], 1)


def test_shadow_mode_names_an_overflow(cancelling):
    x, weight = cancelling
    layer = linear(summed_in_fp16)(16, 4, params_dtype=torch.float16)
    layer.weight.data.copy_(weight)
    with pytest.warns(match="overflow"), conformance.shadow(torch.nn.Sequential(layer), out=None) as report:
        layer(x)
    assert report.first.findings[0].pattern == patterns.FP16_OVERFLOW


def test_check_names_an_overflow():
    x = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).half()
    assert "overflow" in str(conformance.check(scaled_too_late, F.linear, x * 64, x))
    assert "overflow" not in str(conformance.check(first_row_unwritten, F.linear, x * 64, x))
