"""Bounds one child of a composite layer on the tensors that it really got."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Sum
from conformance.engine.bounds.call import CallBounds
from conformance.engine.bounds.setting import Setting
from conformance.engine.inputs.operands import stated
from conformance.layers.wiring import Sublayer
from refimpl.recording import Intermediate, Recording


@dataclass
class RecordingOf(Recording):
    """One layer's part of a recording that goes on."""

    layer: Any = None

    def __iter__(self) -> Iterator[Intermediate]:
        return (entry for entry in self.entries if entry.layer is self.layer)


def constants_of(child: Sublayer, constants: dict[str, Tensor], device: Any) -> dict[str, Tensor]:
    """From the composite's. Self-attention in a decoder has other keys than the call's `cu_seqlens_kv`."""
    return {
        name: constants[name] if one.values is None else stated(one, dtype=torch.float64, device=device)
        for name, one in child.layer.constants.items()
    }


class ChildBounds:
    """Its tensors have the composite's names, and the shapes in which they were seen."""

    def __init__(self, child: Sublayer, setting: Setting, seen: dict[str, Tensor]) -> None:
        self.child, self.seen = child, seen
        inputs = {name: self._own(seen[child.name(name)]) for name in child.layer.inputs}
        self.bounds = CallBounds(child.layer, setting, inputs)
        self.outputs = self._named(self.bounds.outputs)

    def _own(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, -2) if self.child.layer.has_rows else tensor

    def _named(self, parts: dict[str, Sum]) -> dict[str, Sum]:
        named = {self.child.name(name): part for name, part in parts.items()}
        return named | {n: _shaped(part, self.seen[n].shape) for n, part in named.items() if n in self.seen}

    def gradients(self, grad_outputs: dict[str, Tensor]) -> dict[str, Sum]:
        """Of its inputs and wholes. `grad_outputs` has the child's own names."""
        return self._named(self.bounds.gradients({name: self._own(dy) for name, dy in grad_outputs.items()}))


def _shaped(part: Sum, shape: torch.Size) -> Sum:
    return part.map(lambda tensor: tensor.expand_as(part.mid).reshape(shape))
