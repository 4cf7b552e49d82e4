"""What all six layers share as modules: declared parameters, and their initialisation."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.parameters import Declaration, Layout


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._declarations: list[Declaration] = []

    def _declare(
        self,
        dtype: torch.dtype,
        device: torch.device,
        *declarations: Declaration | None,
        interleave: bool = False,
    ) -> None:
        """Registers uninitialised parameters, in the order of `state_dict`."""
        present = [declaration for declaration in declarations if declaration is not None]
        self._declarations += present
        runs = [list(zip(d.names, d.allocate(dtype, device), strict=True)) for d in present]
        for run in zip(*runs, strict=True) if interleave else runs:
            for name, tensor in run:
                self.register_parameter(name, torch.nn.Parameter(tensor))
        self._tag()

    def _tag(self) -> None:
        for declaration in self._declarations:
            for name in declaration.names:
                if (parameter := self._parameters.get(name)) is not None:
                    for tag, value in declaration.tags.items():
                        vars(parameter).setdefault(tag, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._tag()  # A deep copy of a parameter has none of its attributes.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._tag()  # Leaving the meta device makes new parameters.
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._tag()  # `assign=True` makes new parameters.

    def reset_parameters(self, defer_init: bool | None = False) -> None:
        """Initialises the parameters in place. Those on the meta device first move to the default device."""
        if defer_init:
            return
        for declaration in self._declarations:
            self._materialize(declaration)
            for index, parameter in enumerate(declaration.fetch(self)):
                if not parameter.is_meta:  # The default device may be the meta device too.
                    self._initialize(declaration, index, parameter)
        self._tag()

    def _materialize(self, declaration: Declaration) -> None:
        old = declaration.fetch(self)
        if any(parameter.is_meta for parameter in old):
            new = declaration.allocate(old[0].dtype, arguments.parameter_device(None))
            for name, before, tensor in zip(declaration.names, old, new, strict=True):
                if before.is_meta:
                    setattr(self, name, torch.nn.Parameter(tensor, before.requires_grad))

    def _initialize(self, declaration: Declaration, index: int, parameter: Tensor) -> None:
        with torch.no_grad(), self._rng() if declaration.random else contextlib.nullcontext():
            for tensor in parameter.unbind() if declaration.layout is Layout.STACKED else (parameter,):
                declaration.init(tensor)

    def _rng(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def get_extra_state(self) -> Any:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """Only the GEMM layers have state besides their parameters."""
