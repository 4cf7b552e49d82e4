"""The parameters behind one operand of a kernel: one tensor, row pieces of one, or one for each expert."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fastimpl.arguments import Setting, check_has_memory, kernel_dtype
from fastimpl.cast import contiguous, differentiable_cast
from fastimpl.cat import adjacent_view, concatenate, noop_cat
from fastimpl.kernels import elementwise
from fastimpl.quantized_tensor import QuantizedTensor


class Layout(enum.Enum):
    PIECES = "one or more runs of rows of a dense operand"
    EXPERTS = "one parameter for each expert"
    STACKED = "one parameter whose first dimension counts the experts"


@dataclass
class Declaration:
    """What a layer knows of such a set of parameters. It holds no tensor, so callers may rebind them."""

    names: list[str]
    shapes: list[tuple[int, ...]]
    init: Callable[[Tensor], Any]
    layout: Layout = Layout.PIECES
    random: bool = False  # `init` draws random numbers, so it runs under the layer's RNG tracker.
    tags: dict[str, Any] = field(default_factory=dict)  # Attributes that Megatron reads from each parameter.
    rows: int = field(init=False)  # The output features that the parameters cover, for each expert.

    def __post_init__(self) -> None:
        if self.layout is Layout.PIECES:
            self.rows = sum(shape[0] for shape in self.shapes)
        else:
            self.rows = self.shapes[0][self.layout is Layout.STACKED]

    @property
    def experts(self) -> int:
        """0 for a dense operand."""
        if self.layout is Layout.PIECES:
            return 0
        return self.shapes[0][0] if self.layout is Layout.STACKED else len(self.shapes)

    def allocate(self, dtype: torch.dtype, device: torch.device) -> Sequence[Tensor]:
        if self.layout is Layout.PIECES and len(self.shapes) > 1:
            whole = torch.empty((self.rows, *self.shapes[0][1:]), dtype=dtype, device=device)
            return whole.split([shape[0] for shape in self.shapes])
        return [torch.empty(shape, dtype=dtype, device=device) for shape in self.shapes]

    def fetch(self, layer: torch.nn.Module) -> list[Tensor]:
        registered: dict[str, Any] = layer._parameters
        try:
            return [registered[name] for name in self.names]
        except KeyError:  # FSDP and parametrizations put plain attributes in their place.
            return [getattr(layer, name) for name in self.names]


def _is_direct(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_contiguous() and not isinstance(tensor, QuantizedTensor)


class Bound:
    """The declared parameters as one forward call finds them, checked against that call's input."""

    __slots__ = ("declaration", "device", "direct", "dtype", "tensors", "trainable")

    def __init__(self, layer: torch.nn.Module, declaration: Declaration, setting: Setting) -> None:
        self.declaration = declaration
        self.device = device = setting.device
        self.dtype = dtype = setting.dtype
        self.tensors = tensors = declaration.fetch(layer)
        self.direct = True  # Kernels can read every parameter as it is.
        for i, (tensor, shape) in enumerate(zip(tensors, declaration.shapes, strict=True)):
            if not (
                type(tensor) is Parameter
                and tensor.dtype is dtype
                and tensor.shape == shape
                and tensor.device == device
                and tensor.is_contiguous()
            ):
                self._check(declaration.names[i], tensor, shape, setting.may_cast)
                self.direct &= _is_direct(tensor, dtype)
        if torch.is_grad_enabled():
            self.trainable = [tensor.requires_grad for tensor in tensors]
        else:
            self.trainable = [False] * len(tensors)

    def _check(self, name: str, tensor: Tensor, shape: tuple[int, ...], may_cast: bool) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if not isinstance(tensor, QuantizedTensor):
            check_has_memory(name, tensor)
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device: call reset_parameters() or to_empty() first")
        if tensor.device != self.device:
            raise ValueError(f"inp is on device {self.device}, but {name} is on {tensor.device}")
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        kernel_dtype(f"the dtype of {name}", tensor.dtype)
        if tensor.dtype is not self.dtype and not may_cast:
            raise TypeError(
                f"inp has dtype {self.dtype}, but {name} has {tensor.dtype}: "
                "cast one of them, or use torch.autocast"
            )

    def require_leaves(self) -> None:
        for name, tensor in compress(zip(self.declaration.names, self.tensors, strict=True), self.trainable):
            if not tensor.is_leaf:
                raise ValueError(
                    f"delay_wgrad_compute=True writes {name}.grad after backward, which would be lost: "
                    f"{name} is computed from other tensors"
                )

    def operand(self, dtype: torch.dtype | None = None) -> Tensor | list[Tensor]:
        """The values as a kernel takes them, in `dtype` or else the call's, and copied only if need be."""
        tensors = self.tensors
        if dtype is None or dtype is self.dtype:
            dtype, direct = self.dtype, self.direct
        else:
            direct = all(_is_direct(tensor, dtype) for tensor in tensors)
        if not direct:
            tensors = [t.plain(dtype) if isinstance(t, QuantizedTensor) else t for t in tensors]
        if self.declaration.layout is Layout.EXPERTS:
            if direct:
                return tensors
            stacked = torch.empty((len(tensors), *tensors[0].shape), dtype=dtype, device=self.device)
            elementwise.copy_many(stacked.unbind(), [contiguous(tensor, tensor.dtype) for tensor in tensors])
            return stacked
        if len(tensors) == 1:
            return tensors[0] if direct else contiguous(tensors[0], dtype)
        view = adjacent_view(tensors, 0) if direct else None
        return concatenate(tensors, 0, dtype) if view is None else view

    def tensor(self) -> Tensor:
        """`operand`, for parameters that are not one for each expert."""
        operand = self.operand()
        assert isinstance(operand, Tensor)
        return operand

    def differentiable(self) -> Tensor | list[Tensor]:
        """The values for a caller, in the call's dtype: a tensor, or a list with one for each expert."""
        tensors = self.tensors if self.direct else differentiable_cast(self.tensors, self.dtype)
        # Never a parameter itself, which a reentrant checkpoint would adopt as its own output (BUG-18).
        tensors = [tensor.view_as(tensor) for tensor in tensors]
        if self.declaration.layout is Layout.PIECES:
            return noop_cat(tensors)
        return list(tensors if self.declaration.layout is Layout.EXPERTS else tensors[0].unbind())

    def new_gradient(self) -> Tensor:
        """Uninitialised room, in the call's dtype, for the gradients of the trainable parameters only."""
        shapes = self.declaration.shapes
        if self.declaration.layout is Layout.EXPERTS:
            shape = (sum(self.trainable), *shapes[0])
        elif len(shapes) == 1:
            shape = shapes[0]
        else:
            shape = (sum(shape[0] for shape in compress(shapes, self.trainable)), *shapes[0][1:])
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def cut(self, whole: Tensor, held: Sequence[bool] | None = None) -> list[Tensor | None]:
        """Each trainable parameter's part of `whole`, which holds every parameter or only the `held` ones."""
        shapes = self.declaration.shapes
        parts: Sequence[Tensor]
        if self.declaration.layout is Layout.EXPERTS:
            parts = whole.unbind()
        elif len(shapes) == 1:
            return [whole if self.trainable[0] else None]
        else:
            parts = whole.split([shape[0] for shape in (shapes if held is None else compress(shapes, held))])
        if held is None:
            return [part if wanted else None for part, wanted in zip(parts, self.trainable, strict=True)]
        remaining = iter(parts)
        return [next(remaining) if present else None for present in held]

    def gradients(self, whole: Tensor | None, held: Sequence[bool] | None = None) -> list[Tensor | None]:
        """`cut`, in the parameters' own dtypes. `whole` is None where no gradient was computed."""
        if whole is None:
            return [None] * len(self.tensors)
        if self.direct:
            return self.cut(whole, held)
        dtypes = {tensor.dtype for tensor in self.tensors}
        if len(dtypes) == 1:
            return self.cut(contiguous(whole, dtypes.pop()), held)
        parts = zip(self.cut(whole, held), self.tensors, strict=True)
        return [None if part is None else contiguous(part, tensor.dtype) for part, tensor in parts]
