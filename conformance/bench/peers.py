"""The peers that are not plain PyTorch. Either may raise, which costs only its column."""

import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

COMPILE, ENGINE = "torch.compile", "TE"


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    from torch._functorch import config

    # A backward pass is timed many times over one graph, so it must not overwrite what forward saved.
    config.donated_buffer = False
    torch.compiler.reset()  # else the shapes of earlier rows count towards the limit on recompiling
    return torch.compile(function, dynamic=False, fullgraph=True)


def transformer_engine() -> ModuleType:
    return importlib.import_module("transformer_engine.pytorch")
