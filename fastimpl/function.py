"""The one autograd function behind every layer."""

import abc
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastimpl.arguments import check_has_memory
from fastimpl.cast import contiguous, shaped, zeros
from fastimpl.eager import eager
from fastimpl.quantized_tensor import dequantized

Grads = list[Tensor | None]


class Call(abc.ABC):
    """One call of a layer, written as stages. It lives as long as the graph, so it holds no activation.

    What backward needs is returned by `forward` and goes through `save_for_backward`, where autograd can free
    it, hooks can offload it, and checkpointing can replace it.
    """

    def run(self, inp: Tensor, parameters: Sequence[Tensor | None]) -> Any:
        return _Function.apply(self, inp, *parameters)

    @abc.abstractmethod
    def forward(self, inp: Tensor) -> tuple[Tensor | tuple[Tensor, ...], tuple[Any, ...]]:
        """Returns the outputs, and what to save: tuples of tensors, lists of tensors and constants."""

    @abc.abstractmethod
    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        """Returns the input's gradient, as rows in the call's dtype, and the parameters' gradients.

        The gradient of an output that was not used is None, but at least one is a tensor.
        """


class _Slot(NamedTuple):
    """Stands for a saved tensor, or for a list of `length` tensors."""

    length: int | None
    dense: bool


_DENSE, _STRIDED = _Slot(None, True), _Slot(None, False)


def _strip(saved: tuple[Any, ...], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Moves the tensors of `saved` to `tensors`, and leaves slots in their places."""
    parts = []
    for part in saved:
        if part is None:  # Asking whether it is a tensor is slow when it is not.
            pass
        elif isinstance(part, tuple):
            part = _strip(part, tensors)
        elif isinstance(part, Tensor):
            tensors.append(part)
            part = _DENSE if part.is_contiguous() else _STRIDED
        elif isinstance(part, list):
            tensors += part
            part = _Slot(len(part), part[0].is_contiguous())
        parts.append(part)
    return tuple.__new__(type(saved), parts)


def _restore(stripped: tuple[Any, ...], tensors: Iterator[Tensor]) -> tuple[Any, ...]:
    """Undoes `_strip`. Kernels count on the saved layout, which a saved-tensor hook need not keep."""
    parts = []
    for part in stripped:
        if type(part) is _Slot:
            length, dense = part
            if length is None:
                part = next(tensors)
                part = contiguous(part, part.dtype) if dense and not part.is_contiguous() else part
            else:
                run = islice(tensors, length)
                part = [t if not dense or t.is_contiguous() else contiguous(t, t.dtype) for t in run]
        elif isinstance(part, tuple):
            part = _restore(part, tensors)
        parts.append(part)
    return tuple.__new__(type(stripped), parts)


def _readable(grad: Tensor | None) -> Tensor | None:
    """A gradient whose values are in memory."""
    if grad is None:
        return None
    if type(grad) is not Tensor:
        grad = dequantized(grad)
        check_has_memory("the output's gradient", grad)
    # The backward of `sgn`, for one, gives zeros that have no storage.
    return zeros(grad.shape, grad.dtype, grad.device) if grad._is_zerotensor() else grad


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, inp: Tensor, *parameters: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs, saved = call.forward(inp)
        tensors: list[Tensor] = []
        ctx.state = call, _strip(saved, tensors), inp.shape, inp.dtype
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("fastimpl's layers have no second derivative, so create_graph must be False")
        if grads[0] is None and grads[-1] is None:
            return (None,) * len(ctx.needs_input_grad)
        call, stripped, shape, dtype = ctx.state
        dx, parameter_grads = call.backward(
            _restore(stripped, iter(ctx.saved_tensors)), *map(_readable, grads)
        )
        if dx is not None and (dx.dtype is not dtype or dx.shape != shape):
            dx = shaped(contiguous(dx, dtype), shape)
        return None, dx, *parameter_grads
