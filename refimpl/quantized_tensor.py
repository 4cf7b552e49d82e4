"""Quantized matrices, and `QuantizedTensor`, which dresses them as a tensor that can be a parameter."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .arguments import check_dtype
from .precision import round_to, substitute, wide_dtype

aten = torch.ops.aten


class Form(NamedTuple):
    """A matrix's bytes with the inverse scales that decode them. The two never travel apart."""

    data: Tensor
    scale_inv: Tensor


class Codec(Protocol):
    """What a quantized matrix needs of the `Quantizer` that made it."""

    fp8_dtype: torch.dtype
    transposable: bool

    def quantize(self, x: Tensor, dtype: torch.dtype, rowwise: bool, columnwise: bool) -> "Quantized": ...
    def decode(self, form: Form, dtype: torch.dtype) -> Tensor: ...
    def transpose(self, form: Form) -> Form: ...
    def show(self, form: Form, columnwise: bool, shape: torch.Size) -> Form: ...
    def frozen(self) -> Self: ...


@dataclass
class Quantized:
    """A tensor of `shape` and `dtype`, seen as the matrix X of its last dimension.

    Blocks run along the rows of a form, so `rowwise` is the form of X and `columnwise` the form of Xᵀ.
    """

    quantizer: Codec
    shape: torch.Size
    dtype: torch.dtype
    rowwise: Form | None
    columnwise: Form | None

    @property
    def device(self) -> torch.device:
        return self.form(self.rowwise is None).data.device

    def form(self, columnwise: bool) -> Form:
        form = self.columnwise if columnwise else self.rowwise
        if form is None:
            raise RuntimeError(f"this tensor has no {'columnwise' if columnwise else 'rowwise'} form")
        return form

    def matrix(self, columnwise: bool, dtype: torch.dtype) -> Tensor:
        """X as that form has it, in a wide dtype."""
        values = self.quantizer.decode(self.form(columnwise), dtype)
        return values.T.contiguous() if columnwise else values

    def values(self, dtype: torch.dtype | None = None, columnwise: bool | None = None) -> Tensor:
        dtype = dtype or self.dtype
        columnwise = self.rowwise is None if columnwise is None else columnwise
        return round_to(self.matrix(columnwise, wide_dtype(dtype)), dtype).reshape(self.shape)

    def update_usage(self, rowwise: bool | None, columnwise: bool | None) -> None:
        """FP-13: None keeps a form, False frees it and True requires it."""
        rowwise = self.rowwise is not None if rowwise is None else rowwise
        columnwise = self.columnwise is not None if columnwise is None else columnwise
        if not rowwise and not columnwise:
            raise RuntimeError("update_usage cannot free both forms")
        kept = self.form(False) if rowwise else None
        if columnwise and self.columnwise is None:
            self.columnwise = self.quantizer.transpose(self.form(False))
        self.rowwise, self.columnwise = kept, self.columnwise if columnwise else None

    def build_columnwise(self) -> None:
        """FP-14: for a stored weight. Where no transpose will do, its FP8 values are all that there is."""
        if self.columnwise is None and not self.quantizer.transposable:
            self.columnwise = self.quantizer.quantize(self.values(), self.dtype, False, True).columnwise
        self.update_usage(None, True)

    def assign(self, x: Tensor) -> None:
        """Quantize new values into the forms that there are."""
        new = self.quantizer.quantize(x, self.dtype, self.rowwise is not None, self.columnwise is not None)
        self.rowwise, self.columnwise = new.rowwise, new.columnwise

    def copy(self, device: torch.device) -> "Quantized":
        def copied(form: Form | None) -> Form | None:
            return form and Form(*(tensor.to(device, copy=True) for tensor in form))

        forms = {"rowwise": copied(self.rowwise), "columnwise": copied(self.columnwise)}
        return replace(self, quantizer=self.quantizer.frozen(), **forms)  # type: ignore[arg-type]


class QuantizedTensor(Tensor):
    """FP8 bytes and scales that stand for a tensor of `dtype`.

    A torch operation sees the dequantized values, and one that works in place quantizes its result
    again. A view or a slice is a dequantized copy. The attributes that show the bytes have
    Transformer Engine's names and layouts; a stack of experts' matrices shows them stacked.
    """

    parts: list[Quantized]
    _high_precision_init_val: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, parts: Sequence[Quantized], stacked: bool = False) -> "QuantizedTensor":
        first = parts[0]
        shape = (len(parts), *first.shape) if stacked else first.shape
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        self.parts = list(parts)
        return self

    @property
    def _stacked(self) -> bool:
        return self.ndim > len(self.parts[0].shape)

    def _join(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(tensors)) if self._stacked else tensors[0]

    def dequantize(self, dtype: torch.dtype | None = None, *, columnwise: bool | None = None) -> Tensor:
        """The values, from the rowwise form if there is one. Gradients pass straight through."""
        check_dtype("dtype", dtype or self.dtype)
        return substitute(self, self._values(dtype, columnwise))

    def _values(self, dtype: torch.dtype | None = None, columnwise: bool | None = None) -> Tensor:
        return self._join([part.values(dtype, columnwise) for part in self.parts])

    def quantize_(self, tensor: Tensor) -> "QuantizedTensor":
        """Take new values, with new scales."""
        if tensor.shape != self.shape:
            raise ValueError(f"tensor has shape {list(tensor.shape)}, not {list(self.shape)}")
        values = plain(tensor).detach().to(self.device)
        for part, matrix in zip(self.parts, values.unbind() if self._stacked else [values], strict=True):
            part.assign(matrix)
        return self

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """None keeps a form, False frees it, and True requires it: RuntimeError if it cannot be built."""
        for part in self.parts:
            part.update_usage(rowwise_usage, columnwise_usage)

    def get_high_precision_init_val(self) -> Tensor | None:
        """The values before they were quantized, if `quantized_model_init` was asked to keep them."""
        return self._high_precision_init_val

    def clear_high_precision_init_val(self) -> None:
        self._high_precision_init_val = None

    def _shown(self, columnwise: bool, field: str) -> Tensor | None:
        if any((part.columnwise if columnwise else part.rowwise) is None for part in self.parts):
            return None
        forms = [part.quantizer.show(part.form(columnwise), columnwise, part.shape) for part in self.parts]
        return self._join([getattr(form, field) for form in forms]).contiguous()

    _rowwise_data = _data = property(lambda self: self._shown(False, "data"))
    _columnwise_data = _transpose = property(lambda self: self._shown(True, "data"))
    _rowwise_scale_inv = property(lambda self: self._shown(False, "scale_inv"))
    _columnwise_scale_inv = property(lambda self: self._shown(True, "scale_inv"))
    _scale_inv = property(lambda self: self._shown(self.parts[0].rowwise is None, "scale_inv"))
    _fp8_dtype = property(lambda self: self.parts[0].quantizer.fp8_dtype)

    def _rebind(self, value: Tensor) -> None:
        """`weight.data = value`, which is how `Module.to` moves a parameter."""
        if not isinstance(value, QuantizedTensor):
            parts = [part.copy(value.device) for part in self.parts]
            for part in parts:
                part.dtype = value.dtype
            value = QuantizedTensor(parts, self._stacked).quantize_(value)
        self.parts = value.parts
        torch._C.TensorBase.data.__set__(self, value)  # type: ignore[attr-defined]

    data = property(lambda self: self.detach(), _rebind)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, cls):
            if func in (aten.detach.default, aten.alias.default):
                return cls(first.parts, first._stacked)
            same_dtype = kwargs.get("dtype") in (None, first.dtype)
            if func in (aten.clone.default, aten._to_copy.default) and same_dtype:
                device = kwargs.get("device") or first.device
                return cls([part.copy(device) for part in first.parts], first._stacked)
        return _on_values(func, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        twin = QuantizedTensor(copy.deepcopy(self.parts, memo), self._stacked)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin.requires_grad_(self.requires_grad)  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self._values()}, fp8_dtype={self._fp8_dtype})"


def _on_values(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator on dequantized values, then quantize the arguments that it wrote."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    values = tree_map_only(QuantizedTensor, lambda tensor: tensor._values(), given)
    out = func(*list(values.values())[: len(args)], **{name: values[name] for name in kwargs})
    for argument in func._schema.arguments:
        if argument.alias_info is None or not argument.alias_info.is_write or argument.name not in given:
            continue
        for target, value in zip(
            tree_leaves(given[argument.name]), tree_leaves(values[argument.name]), strict=True
        ):
            if isinstance(target, QuantizedTensor):
                target.quantize_(value)
                out = target if out is value else out
    return out


def plain(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, QuantizedTensor) else x
