"""Keeps the caller, the subject and the reference from seeing each other's traces."""

import contextlib
import random
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
from torch import Tensor, nn


def _gpus() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []


@contextlib.contextmanager
def caller_undisturbed() -> Iterator[None]:
    """Turns gradients on, and puts back the random state of torch, NumPy and Python."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(_gpus()), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def random_state() -> list[Any]:
    states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus())]
    return [random.getstate(), repr(np.random.get_state()), *(state.tolist() for state in states)]


@contextlib.contextmanager
def buffers_restored() -> Iterator[None]:
    """For modules that a function closes over, which cannot be copied: undoes changes to their buffers."""
    saved: dict[tuple[nn.Module, str], tuple[Tensor, Tensor]] = {}

    def remember(module: nn.Module, _: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for name, buffer in module.named_buffers(recurse=False):
            if (module, name) not in saved:
                saved[module, name] = buffer, buffer.detach().clone()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*global hooks on modules")
        handle = nn.modules.module.register_module_forward_pre_hook(remember)
        try:
            yield
        finally:
            handle.remove()
            for (module, name), (buffer, value) in saved.items():
                if not same_bits(buffer, value):
                    buffer.data.copy_(value)
                module._buffers[name] = buffer


@contextlib.contextmanager
def dirty_memory() -> Iterator[None]:
    """Has torch fill every `empty` tensor with NaN, so that no unwritten element is right by luck."""
    settings: Any = torch.utils.deterministic
    enabled, fill = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*deterministic")
        # The public setter would also change the settings of torch.compile.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        settings.fill_uninitialized_memory = True
        try:
            yield
        finally:
            torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)
            settings.fill_uninitialized_memory = fill


def graph_below(outputs: Sequence[Tensor], ends: Iterable[Any] = ()) -> Iterator[Any]:
    """The autograd nodes that a backward from `outputs` would run, short of `ends`."""
    seen = {None, *ends}
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            yield node


def outside_leaves(outputs: Sequence[Tensor], own: Sequence[Tensor]) -> list[Tensor]:
    """The tensors other than `own` whose .grad a backward from `outputs` would write."""
    known = {id(tensor) for tensor in own}
    leaves = (node.variable for node in graph_below(outputs) if type(node).__name__ == "AccumulateGrad")
    return [leaf for leaf in leaves if id(leaf) not in known]


@contextlib.contextmanager
def gradients_kept(leaves: Sequence[Tensor]) -> Iterator[None]:
    saved = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, grad in zip(leaves, saved, strict=True):
            leaf.grad = grad


def separate_copy(tensor: Tensor) -> Tensor:
    """Equal values, strides and offset, in storage of its own."""
    tensor = tensor.detach()
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_conj()
    if not plain or (tensor.is_contiguous() and not tensor.storage_offset()):
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def same_bits(a: Tensor, b: Tensor) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        dense = tensor.detach().to_dense().resolve_conj()
        return dense.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and (not a.numel() or torch.equal(bits(a), bits(b)))
