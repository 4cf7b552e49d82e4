"""`QuantizedTensor`: quantized matrices dressed as a torch tensor, so that one can be a parameter."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .precision import substitute
from .quantized import Quantized

aten = torch.ops.aten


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
