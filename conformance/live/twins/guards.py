"""Stops a twin that would disturb the step, or whose values float64 cannot follow."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from conformance.anylayer.float64_mode import Float64Mode
from conformance.live.observation import UnsupportedLayer


class NoSideEffects(TorchDispatchMode):
    """Stops a twin before it draws a random number or talks to another rank, which would change the step."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if set(types) - {Tensor, torch.nn.Parameter}:
            return NotImplemented  # a subclass goes first, so that what it does inside is seen too
        if "c10d" in func.namespace:
            raise UnsupportedLayer("its twin communicates with other ranks")
        if torch.Tag.nondeterministic_seeded in func.tags:
            names = (argument.name for argument in func._schema.arguments)
            named = {argument.name: argument.default_value for argument in func._schema.arguments}
            named |= dict(zip(names, args, strict=False)) | (kwargs or {})
            if named.get("dropout_p", named.get("dropout", 1)):
                raise UnsupportedLayer("it draws random numbers (is its dropout on?)")
        return func(*args, **kwargs or {})


class OnlyTorchWrites(Float64Mode):
    """Stops at a tensor that a foreign kernel, such as Triton's, has written: its float64 copy is stale."""

    _computing = False  # an operator that works in place writes the copy first

    def _compute(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                self.wide(leaf)
        self._computing = True
        try:
            return super()._compute(func, name, args, kwargs)
        finally:
            self._computing = False

    def wide(self, tensor: Tensor) -> Tensor:
        wide = super().wide(tensor)
        if self._computing or wide is tensor:
            return wide
        if not torch.allclose(wide.cpu().to(tensor.dtype), tensor.cpu(), rtol=0, atol=0, equal_nan=True):
            raise UnsupportedLayer("it runs a kernel outside torch, so it needs a twin in plain PyTorch")
        return wide
