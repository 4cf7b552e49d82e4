"""A pytest plugin that runs those of another project's tests that fit a small machine.

A test fits if it runs in one process and makes no tensor of more than `MOST_ELEMENTS`. One that tries
otherwise is skipped there and then.
`--sample N` stops each file after N tests that fit, in an order that is shuffled with a fixed seed.
"""

import collections
import math
import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

MOST_ELEMENTS = 2**23
TOO_LARGE = "does not fit"
NOT_SAMPLED = "not in the sample"
_finished = collections.Counter()


class SizeLimit(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would compile nothing

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if isinstance(op, torch._ops.OpOverload) and not op.is_view:
            named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
            _check(math.prod(named.get("size") or ()))  # before the memory is taken
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            _check(result.numel())
        return result


def _check(elements):
    if elements > MOST_ELEMENTS:
        pytest.skip(TOO_LARGE)


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, default=math.inf)


def pytest_collection_modifyitems(items):
    random.Random(0).shuffle(items)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _finished[item.location[0]] >= item.config.getoption("sample"):
        pytest.skip(NOT_SAMPLED)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with SizeLimit(), mock.patch("torch.multiprocessing.spawn", side_effect=pytest.skip.Exception(TOO_LARGE)):
        return (yield)


def pytest_runtest_logreport(report):
    _finished[report.location[0]] += report.when == "call" and not report.skipped
