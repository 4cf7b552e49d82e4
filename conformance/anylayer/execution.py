"""Runs one trial on one side, on copies of everything, and records what a caller could see."""

import contextlib
import dataclasses
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformance.anylayer import isolation
from conformance.anylayer.float64_mode import Float64Mode, plain_kernels
from conformance.anylayer.isolation import same_bits, separate_copy
from conformance.anylayer.sides import Side
from conformance.anylayer.trials import Key, Trial


@dataclass
class Observation:
    values: dict[Key, Any] = field(default_factory=dict)  # outputs, gradients, and what changed in place
    outputs: dict[Key, bool] = field(default_factory=dict)  # whether each requires a gradient
    changed: set[Key] = field(default_factory=set)  # tensors whose bits did not stay as they were
    outside: int = 0  # trainable tensors that it used, and that are neither inputs nor parameters


def execute(side: Side, trial: Trial, mode: Float64Mode | None = None, leading: bool = False) -> Observation:
    """The `leading` run is the reference's own, which settles the incoming gradients for the others."""
    run = _Execution(side.fresh(), trial)
    with contextlib.ExitStack() as stack:
        stack.enter_context(isolation.buffers_restored() if not side.state() else contextlib.nullcontext())
        stack.enter_context(torch.set_grad_enabled(not trial.no_grad))
        run.prepare(mode)
        with contextlib.ExitStack() as inner:
            if mode:
                inner.enter_context(plain_kernels())
                inner.enter_context(mode)
            run.forward()
            run.backward(leading)
        return run.observe(mode, leading)


def named_results(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_results(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_results(item, f"{name}[{index}]")
    elif dataclasses.is_dataclass(value):
        for part in dataclasses.fields(value):
            yield from named_results(getattr(value, part.name), f"{name}.{part.name}")
    elif isinstance(value, types.SimpleNamespace):
        for key, item in vars(value).items():
            yield from named_results(item, f"{name}.{key}")
    else:
        yield name, value.item() if isinstance(value, np.generic) else value


def _scratch_copy(tensor: Tensor) -> Tensor:
    """Not a leaf, so autograd lets it be written. Its gradient still reaches `tensor`."""
    return tensor.clone() if 0 in tensor.stride() else separate_copy(tensor).copy_(tensor)


class _Execution:
    def __init__(self, side: Side, trial: Trial) -> None:
        self.side, self.trial = side, trial
        self.leaves: dict[Key, Tensor] = {}
        self.scratch: dict[Key, Tensor] = {}  # passed in place of the inputs that may be overwritten
        self.outputs: dict[Key, Any] = {}
        self.watched: dict[Key, tuple[Tensor, Tensor]] = {}  # each tensor, and a copy of what it held
        self.seen = Observation()

    def prepare(self, mode: Float64Mode | None) -> None:
        trial = self.trial
        for name, tensor in self.side.shared_state().items():
            if name in trial.offsets:
                tensor.data += trial.offsets[name].to(tensor.dtype)
            if name == trial.frozen:
                tensor.requires_grad_(False)
            self.leaves[name, 0] = tensor
        for microbatch, inputs in enumerate(trial.microbatches):
            for name, tensor in inputs.items():
                wanted = name in trial.differentiable and name != trial.frozen
                self.leaves[name, microbatch] = separate_copy(tensor).requires_grad_(wanted)
        for key, tensor in self.leaves.items():
            if mode is None:
                self._watch(key, tensor)
            else:
                mode.disturb(tensor)

    def _watch(self, key: Key, tensor: Tensor) -> None:
        self.watched[key] = tensor, tensor.detach().clone()

    def forward(self) -> None:
        for microbatch in range(len(self.trial.microbatches)):
            names = self.trial.microbatches[0]
            tensors = {name: self.leaves.get((name, microbatch), self.leaves[name, 0]) for name in names}
            for name in filter(self.trial.may_overwrite, names):
                tensors[name] = self.scratch[name, microbatch] = _scratch_copy(tensors[name])
                self._watch((name, microbatch), tensors[name])
            args, kwargs = self.trial.arguments.bind(tensors)
            for name, output in named_results(self.side.function(*args, **kwargs), "output"):
                key = name, microbatch
                self.outputs[key] = self.seen.values[key] = output
                self.seen.outputs[key] = isinstance(output, Tensor) and output.requires_grad
                if isinstance(output, Tensor):
                    self._watch(key, output)
                    self.seen.values[key] = self.watched[key][1]

    def backward(self, leading: bool) -> None:
        trial, own = self.trial, [*self.leaves.values(), *self.side.state().values()]
        for microbatch in range(len(trial.microbatches)):
            roots, grads = [], []
            for key, output in self.outputs.items():
                if key[1] != microbatch or not self.seen.outputs[key]:
                    continue
                if leading:
                    trial.grad_outputs[key] = trial.grad_output(output, microbatch)
                if key in trial.grad_outputs and trial.grad_outputs[key].shape == output.shape:
                    roots.append(output)
                    grads.append(trial.grad_outputs[key].to(output.device, output.dtype, copy=True))
                    self._watch((f"grad_{key[0]}", microbatch), grads[-1])
            outside = isolation.outside_leaves(roots, own)
            self.seen.outside = len(outside)
            if roots:
                with isolation.gradients_kept(outside):
                    torch.autograd.backward(roots, grads)

    def observe(self, mode: Float64Mode | None, leading: bool) -> Observation:
        def read(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            value = value.detach()
            return (mode.wide(value) if mode else value).to_dense().clone()

        seen = self.seen
        # A module may rebind a buffer instead of writing to it.
        leaves = self.leaves | {(name, 0): tensor for name, tensor in self.side.shared_state().items()}
        now = leaves | self.scratch
        if mode is None:
            for key, (tensor, before) in self.watched.items():
                if not same_bits(now.get(key, tensor), before):
                    seen.changed.add(key)
        if leading:
            self.trial.in_place |= seen.changed & now.keys()
        seen.values = {key: read(value) for key, value in seen.values.items()}
        for (name, microbatch), tensor in now.items():
            if (name, microbatch) in self.trial.in_place:
                seen.values[f"{name} afterwards", microbatch] = read(tensor)
        for (name, microbatch), tensor in leaves.items():
            if tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex()):
                main_grad = read(getattr(tensor, "main_grad", None))
                fused = isinstance(main_grad, Tensor) and bool(main_grad.any())
                grad = main_grad.view(tensor.shape) if fused else read(tensor.grad)
                seen.values[f"{name}.grad", microbatch] = grad
        return seen
