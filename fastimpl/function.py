"""The one autograd function behind every layer."""

import abc
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fastimpl.arguments import check_has_memory
from fastimpl.cast import contiguous, shaped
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


def _strip(saved: Any, tensors: list[Tensor]) -> Callable[[Iterator[Tensor]], Any]:
    """Moves the tensors of `saved` to `tensors`, and returns the function that puts them back."""
    if isinstance(saved, tuple):
        parts = [_strip(part, tensors) for part in saved]
        make = getattr(type(saved), "_make", tuple)
        return lambda stream: make([part(stream) for part in parts])
    if isinstance(saved, list):
        tensors += saved
        count = len(saved)
        return lambda stream: list(islice(stream, count))
    if isinstance(saved, Tensor):
        tensors.append(saved)
        return next
    return lambda stream: saved


def _readable(grad: Tensor) -> Tensor:
    grad = dequantized(grad)
    check_has_memory("the output's gradient", grad)
    return grad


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
        if type(grads[0]) is not Tensor or type(grads[-1]) is not Tensor:
            grads = tuple(grad if grad is None else _readable(grad) for grad in grads)
        dx, parameter_grads = call.backward(restore(iter(ctx.saved_tensors)), *grads)
        return None, None if dx is None else shaped(contiguous(dx, dtype), shape), *parameter_grads
