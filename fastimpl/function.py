"""The one autograd function behind every layer."""

import abc
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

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

    def run(self, inp: Tensor, parameters: list[Tensor]) -> Any:
        return _Function.apply(self, inp, *parameters)

    @abc.abstractmethod
    def forward(self, inp: Tensor) -> tuple[Tensor | tuple[Tensor, ...], Any]:
        """Returns the outputs, and what to save: tuples that hold tensors, lists of tensors and constants."""

    @abc.abstractmethod
    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        """Returns the input's gradient, as rows in the call's dtype, and the parameters' gradients.

        The gradient of an output that was not used is None, but at least one is a tensor.
        """


def _dense(tensor: Tensor) -> Tensor:
    """Kernels count on the layout that was saved, and a saved-tensor hook only has to keep the values."""
    return tensor if tensor.is_contiguous() else contiguous(tensor, tensor.dtype)


def _strip(saved: Any, tensors: list[Tensor]) -> Callable[[Iterator[Tensor]], Any]:
    """Moves the tensors of `saved` to `tensors`, and returns the function that puts them back."""
    if isinstance(saved, tuple):
        parts = [_strip(part, tensors) for part in saved]
        make = getattr(type(saved), "_make", tuple)
        return lambda stream: make([part(stream) for part in parts])
    if isinstance(saved, list):
        tensors += saved
        count, dense = len(saved), saved[0].is_contiguous()
        return lambda stream: [_dense(t) if dense else t for t in islice(stream, count)]
    if isinstance(saved, Tensor):
        tensors.append(saved)
        return (lambda stream: _dense(next(stream))) if saved.is_contiguous() else next
    return lambda stream: saved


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
        call, restore, shape, dtype = ctx.state
        dx, parameter_grads = call.backward(restore(iter(ctx.saved_tensors)), *map(_readable, grads))
        return None, None if dx is None else shaped(contiguous(dx, dtype), shape), *parameter_grads
