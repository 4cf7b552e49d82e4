"""What the taps on a subject's children saw of one call, and the reference's children, pinned to that."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from conformance.engine.drive.primitives import Taps
from conformance.engine.floats import rounded
from conformance.layers.kinds.composite.base import Composite

Children = dict[str, tuple[list[str], list[str]]]


def children_of(layer: Composite) -> Children:
    """As `Taps` takes them."""
    return {one.path: (list(one.layer.inputs), list(one.returns)) for one in layer.sublayers}


def inner_names(layer: Composite) -> list[str]:
    """Of all that its children are given and return."""
    return [one.name(name) for one in layer.sublayers for name in (*one.layer.inputs, *one.layer.results)]


def why_opaque(layer: Composite, taps: Taps) -> str | None:
    """Why the children are not those that Transformer Engine's layer has, called as it calls them."""
    for child in layer.sublayers:
        if (count := taps.calls[0].count(child.path)) != 1:
            return f"{child.path} is called {count} times" if count else f"{child.path} is never called"
    shapes = layer.shapes(0)
    for name in inner_names(layer):
        if name not in taps or tuple(taps[name].shape) != shapes[name]:
            return f"{name} is not a plain tensor of Transformer Engine's shape"
    return None


def widened(seen: Mapping[str, Tensor], dtype: torch.dtype, device: str | torch.device) -> dict[str, Tensor]:
    """In float64. Under autocast a child may be handed a tensor that it has yet to cast."""
    found = {name: tensor.to(device, torch.float64).contiguous() for name, tensor in seen.items()}
    uncast = [name for name, tensor in seen.items() if tensor.dtype != dtype and not name.endswith(".grad")]
    return found | {name: rounded(found[name], dtype) for name in uncast}


class Pins(Taps):
    """Keeps the reference's own values and gradients, and lets it go on with those in `seen`."""

    def __init__(self, layer: torch.nn.Module, children: Children, seen: dict[str, Tensor]) -> None:
        super().__init__(layer, children)
        self.seen = seen

    def tap(self, names: list[str], tensor: Any, dim: int | None = None) -> Any:
        if not isinstance(tensor, Tensor) or names[0] not in self.seen:
            return tensor
        self[names[0]] = tensor.detach()
        return _Pinned.apply(tensor, self, names[0])

    def gradient(self, name: str) -> Tensor | None:
        """The subject's, unless it has lost that."""
        return self.seen.get(f"{name}.grad", self.get(f"{name}.grad"))


class _Pinned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _own: Tensor, pins: Pins, name: str) -> Tensor:
        ctx.pins, ctx.name = pins, name
        ctx.set_materialize_grads(False)
        return pins.seen[name].clone()

    @staticmethod
    def backward(ctx: Any, own: Tensor | None) -> tuple[Tensor | None, None, None]:
        if own is None:
            return None, None, None
        ctx.pins[f"{ctx.name}.grad"] = own.clone()
        return ctx.pins.gradient(ctx.name).clone(), None, None
