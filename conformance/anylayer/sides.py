"""The subject and the reference: fresh copies of each, and which parameter answers to which."""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


def _module_of(function: Any) -> nn.Module | None:
    if isinstance(function, functools.partial):
        return _module_of(function.func)
    owner = function.__self__ if inspect.ismethod(function) else function
    return owner if isinstance(owner, nn.Module) else None


@dataclass
class Side:
    function: Callable[..., Any]
    # For the parameters and buffers that both sides have: the subject's name for it, to this side's own.
    names: dict[str, str] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # casts for the copies

    def state(self) -> dict[str, Tensor]:
        module = _module_of(self.function)
        return {} if module is None else dict(module.named_parameters()) | dict(module.named_buffers())

    def shared_state(self) -> dict[str, Tensor]:
        state = self.state()
        return {name: state[own] for name, own in self.names.items() if own in state}

    def fresh(self) -> "Side":
        """A copy with no gradients. A plain function is its own copy."""
        module = _module_of(self.function)
        if module is None:
            return self
        # deepcopy refuses a tensor with a history, such as a cached activation.
        held = (value for part in module.modules() for value in vars(part).values())
        memo = {id(v): v.detach().clone() for v in held if isinstance(v, Tensor) and not v.is_leaf}
        try:
            side = Side(copy.deepcopy(self.function, memo), self.names)
        except Exception as error:
            raise TypeError(
                f"check works on copies, and cannot copy {type(module).__name__}: {error}"
            ) from error
        for original, duplicate in zip(self.state().values(), side.state().values(), strict=True):
            duplicate.grad = None
            # A Parameter's copy loses its attributes, and fused layers keep main_grad there.
            for key, value in vars(original).items():
                vars(duplicate).setdefault(key, value)
            if isinstance(main_grad := getattr(original, "main_grad", None), Tensor):
                vars(duplicate)["main_grad"] = torch.zeros_like(main_grad)
        for name, tensor in side.shared_state().items() if self.dtypes else ():
            tensor.data = tensor.data.to(self.dtypes.get(name, tensor.dtype))
        return side


def _equal(ours: Tensor, theirs: Tensor) -> bool:
    ours, theirs = ours.to_dense(), theirs.to_dense()
    return ours.shape == theirs.shape and torch.equal(ours, theirs.to(ours.device, ours.dtype))


def pair(subject: Side, reference: Side) -> tuple[list[str], list[str]]:
    """Pairs parameters and buffers: by name, then by value, then by shape, each in order.

    Gives the trainable parameters that are left over, and the pairs whose values differ.
    """
    ours, theirs = subject.state(), reference.state()
    rules: list[Callable[[str, str], bool]] = [
        lambda a, b: a == b,
        lambda a, b: _equal(ours[a], theirs[b]),
        lambda a, b: isinstance(ours[a], nn.Parameter),
    ]
    for rule in rules:
        for a in [name for name in ours if name not in reference.names]:
            taken = set(reference.names.values())
            for b in theirs:
                alike = isinstance(ours[a], nn.Parameter) == isinstance(theirs[b], nn.Parameter)
                if b not in taken and alike and ours[a].shape == theirs[b].shape and rule(a, b):
                    subject.names[a], reference.names[a] = a, b
                    break
    differing = []
    for a, b in list(reference.names.items()):
        if _equal(ours[a], theirs[b]):
            if isinstance(ours[a], nn.Parameter) and ours[a].dtype != theirs[b].dtype:
                reference.dtypes[a] = ours[a].dtype
        elif ours[a].dim() == 2 and _equal(ours[a], theirs[b].T):
            del subject.names[a], reference.names[a]  # stored transposed, like a pair of unequal shapes
        else:
            differing.append(a)
    left = [name for name, tensor in ours.items() if tensor.requires_grad and name not in subject.names]
    return left, differing
