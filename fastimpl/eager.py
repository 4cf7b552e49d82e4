"""Keeping `torch.compile` from tracing code that hands raw pointers to kernels."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, in the form that torch's optimizers use: it imports nothing until called."""
    return torch._disable_dynamo(function)
