"""Turns a model's layers into the reference's, and back.

A layer changes its class and stays the same object. So its parameters, its hooks, and every reference
that an optimizer, a wrapper or a second parent holds, are still good.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

import refimpl
from conformance.engine.drive.construction import build
from conformance.engine.signals import Unsupported
from conformance.live.observation import UnsupportedLayer
from conformance.live.recognition import TORCH_LAYERS, describe, kind_of, select
from refimpl.norm import normalize
from refimpl.precision import widen
from refimpl.recording import Note

_ORIGINAL = "_before_the_reference"
_MODULE_STATE = frozenset(vars(nn.Module()))


class _LikeTorch:
    """A state dict without `_extra_state`, as torch.nn's layers have it."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state


class _TorchLinear(_LikeTorch, refimpl.Linear):
    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(input)


class _LikeTorchNorm(_LikeTorch):
    """torch's norms may lack parameters, and neither they nor `torch.autocast` narrow the input."""

    def forward(self: Any, input: Tensor) -> Tensor:
        original, attributes = getattr(self, _ORIGINAL)
        with torch.no_grad():
            dtype = original.forward(self, input.new_empty(0, *self.normalized_shape)).dtype
        note = Note.begin(self)
        rows = widen(note("input", input)).flatten(-len(self.normalized_shape))
        gamma = rows.new_ones(1) if self.weight is None else self.weight.flatten()
        beta = None
        if isinstance(self, refimpl.LayerNorm):
            beta = rows.new_zeros(1) if self.bias is None else self.bias.flatten()
        eps = torch.finfo(rows.dtype).eps if attributes["eps"] is None else self.eps
        y = normalize(rows, gamma, beta, eps, False, note.within("norm"))
        return note("output", y.to(dtype).view(input.shape))


class _TorchLayerNorm(_LikeTorchNorm, refimpl.LayerNorm):
    pass


class _TorchRMSNorm(_LikeTorchNorm, refimpl.RMSNorm):
    pass


_TORCH_TWINS = {nn.Linear: _TorchLinear, nn.LayerNorm: _TorchLayerNorm, nn.RMSNorm: _TorchRMSNorm}


def to_reference(model: nn.Module, layers: str | list[str] | None = None) -> list[str]:
    """Makes the layers of `model` compute with `refimpl`, in place, and returns their names.

    `layers` are shell-style patterns for those names. A layer that the reference cannot stand in for is
    left as it is, with a warning.
    """
    swapped, left = [], []
    for name, module in select(model, layers).items():
        if _ORIGINAL in vars(module):
            continue
        try:
            _become_reference(module)
            swapped.append(name)
        except UnsupportedLayer as reason:
            left.append(f"{name or 'the model'} ({reason})")
    if left:
        warnings.warn(f"not swapped for the reference: {', '.join(left)}", stacklevel=2)
    return swapped


def from_reference(model: nn.Module) -> list[str]:
    """Undoes `to_reference`, and returns the names of the layers that changed back."""
    restored = []
    for name, module in model.named_modules():
        if _ORIGINAL in vars(module):
            cls, attributes = vars(module)[_ORIGINAL]
            kept = {key: value for key, value in vars(module).items() if key in _MODULE_STATE}
            _become(module, cls, attributes | kept)
            restored += [name] if kind_of(module) else []
    return restored


def _become_reference(module: Any) -> None:
    spec = describe(module)
    base = next((cls for cls in TORCH_LAYERS if isinstance(module, cls)), None)
    if base and type(module).forward is not base.forward:
        raise UnsupportedLayer(f"{type(module).__name__} has a forward of its own")
    if type(module).__name__.startswith("FSDP"):
        raise UnsupportedLayer("FSDP has changed its class")
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    try:
        twin = build(refimpl, spec, dtype, "meta")
    except (TypeError, ValueError, Unsupported) as error:
        raise UnsupportedLayer(str(error)) from error
    cls = _TORCH_TWINS[base] if base else type(twin)
    before = dict(vars(module))
    # What the caller has attached stays, unless it would hide a method of the reference.
    attributes = {key: value for key, value in before.items() if not hasattr(cls, key)} | vars(twin)
    for key, value in list(attributes.items()):
        if key in module._parameters:
            del attributes[key]
        elif isinstance(value, Tensor) and value.is_meta and key in before:  # the stand-in for no bias
            attributes[key] = before[key]
    shared = _MODULE_STATE | {"wgrad_accumulation_and_reduce_hooks"}
    attributes |= {key: value for key, value in before.items() if key in shared}
    _become(module, cls, attributes | {_ORIGINAL: (type(module), before)})
    for name, part in twin.named_children():
        own = module.get_submodule(name)
        if not (kind_of(part) or _ORIGINAL in vars(own)):  # such as a QK norm that is no layer of its own
            state = {key: value for key, value in vars(own).items() if key in _MODULE_STATE}
            _become(own, type(part), vars(part) | state | {_ORIGINAL: (type(own), dict(vars(own)))})


def _become(module: nn.Module, cls: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", cls)
    vars(module).clear()
    vars(module).update(attributes)
