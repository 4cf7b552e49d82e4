"""Turns a model's layers into the reference's, and back.

A layer changes its class and stays the same object. So its parameters, its hooks, and every reference
that an optimizer, a wrapper or a second parent holds, are still good. A subclass keeps its methods: only
the base that implements the layer is exchanged, so its `super().forward` reaches the reference.
"""

import inspect
import logging
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import refimpl
from conformance.engine.drive.construction import build
from conformance.engine.signals import Unsupported
from conformance.layers.kinds.composite.base import Composite
from conformance.live.foreign import foreign_of
from conformance.live.observation import UnsupportedLayer
from conformance.live.recognition import TORCH_LAYERS, describe, kind_of, select
from conformance.live.stored import is_stored
from refimpl.norm import normalize
from refimpl.precision import widen
from refimpl.recording import Note

_ORIGINAL = "_before_the_reference"
_REACHED = "_reached_the_reference"
_MODULE_STATE = frozenset(vars(nn.Module()))
# A description is of one rank's shard alone. These tie the layer to the other ranks and to its owner.
_SURROUNDINGS = {
    "name",
    "tp_group",
    "tp_size",
    "parallel_mode",
    "set_parallel_mode",
    "sequence_parallel",
    "get_rng_state_tracker",
    "wgrad_accumulation_and_reduce_hooks",
}


class _Before(NamedTuple):
    cls: type
    attributes: dict[str, Any]
    replaced: frozenset[str]  # the attributes that the reference has in their place
    added: frozenset[str]  # those that the layer had not had


class _LikeTorch:
    """A state dict without `_extra_state`, as torch.nn's layers have it."""

    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state
    _reached_the_reference = False  # models often read the weight of such a layer, and never call it


class _TorchLinear(_LikeTorch, refimpl.Linear):
    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        self._reached_the_reference = True
        return super().forward(input)


class _LikeTorchNorm(_LikeTorch):
    """torch's norms may lack parameters, and neither they nor `torch.autocast` narrow the input."""

    def forward(self: Any, input: Tensor) -> Tensor:
        self._reached_the_reference = True
        original = nn.LayerNorm if isinstance(self, refimpl.LayerNorm) else nn.RMSNorm
        with torch.no_grad():
            dtype = original.forward(self, input.new_empty(0, *self.normalized_shape)).dtype
        note = Note.begin(self)
        rows = widen(note("input", input)).flatten(-len(self.normalized_shape))
        gamma = rows.new_ones(1) if self.weight is None else self.weight.flatten()
        beta = None
        if isinstance(self, refimpl.LayerNorm):
            beta = rows.new_zeros(1) if self.bias is None else self.bias.flatten()
        eps = torch.finfo(rows.dtype).eps if getattr(self, _ORIGINAL).attributes["eps"] is None else self.eps
        y = normalize(rows, gamma, beta, eps, False, note.within("norm"))
        return note("output", y.to(dtype).view(input.shape))


class _TorchLayerNorm(_LikeTorchNorm, refimpl.LayerNorm):
    pass


class _TorchRMSNorm(_LikeTorchNorm, refimpl.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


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
    _log_those_never_reached(model)
    for name, module in model.named_modules():
        if _ORIGINAL in vars(module):
            cls, attributes, replaced, added = vars(module)[_ORIGINAL]
            ours = replaced | added | {_ORIGINAL, _REACHED}
            kept = {
                key: value
                for key, value in vars(module).items()
                if key not in ours and (key in attributes or not hasattr(cls, key))
            }
            _become(module, cls, attributes | kept)
            restored += [name] if kind_of(module) else []
    return restored


def _log_those_never_reached(model: nn.Module) -> None:
    reached = {
        name: getattr(one, _REACHED) for name, one in model.named_modules() if isinstance(one, _LikeTorch)
    }
    if idle := [name or "the model" for name in reached if not reached[name]]:
        logging.getLogger("conformance").warning(
            "swapped, but no call reached the reference, so nothing was learnt about: %s", ", ".join(idle)
        )


def _become_reference(module: Any) -> None:
    spec = describe(module)
    if isinstance(spec, Composite) and getattr(module, "tp_size", 1) > 1:
        raise UnsupportedLayer("it is a tensor-parallel block")
    if any(map(is_stored, module.parameters())):
        raise UnsupportedLayer("its weights are stored in FP8")
    base = _implementation(module)
    dtype = next((parameter.dtype for parameter in module.parameters()), torch.float32)
    try:
        twin = build(refimpl, spec, dtype, "meta")
    except (TypeError, ValueError, Unsupported) as error:
        raise UnsupportedLayer(str(error)) from error
    cls = _TORCH_TWINS.get(base, type(twin))
    if base in _TORCH_TWINS:
        _require_no_clash(module, base, twin)
    before = dict(vars(module))
    # What the caller has attached stays, unless it would hide a method of the reference.
    attributes = {key: value for key, value in before.items() if not hasattr(cls, key)} | vars(twin)
    for key, value in list(attributes.items()):
        if key in module._parameters:
            del attributes[key]
        elif isinstance(value, Tensor) and value.is_meta and key in before:  # the stand-in for no bias
            attributes[key] = before[key]
    shared = _MODULE_STATE | _SURROUNDINGS
    attributes |= {key: getattr(module, key) for key in shared if hasattr(module, key)}
    replaced = frozenset(vars(twin)) - shared
    _become(
        module,
        _rebased(type(module), base, cls),
        attributes
        | {_ORIGINAL: _Before(type(module), before, replaced, frozenset(attributes.keys() - before))},
    )
    for name, part in twin.named_children():
        own = module.get_submodule(name)
        if not (kind_of(part) or _ORIGINAL in vars(own)):  # such as a QK norm that is no layer of its own
            state = {key: value for key, value in vars(own).items() if key in _MODULE_STATE}
            earlier = _Before(type(own), dict(vars(own)), frozenset(vars(part)) - _MODULE_STATE, frozenset())
            _become(own, type(part), vars(part) | state | {_ORIGINAL: earlier})


def _require_no_clash(module: nn.Module, base: type, twin: nn.Module) -> None:
    """On one of torch's layers, a name such as `return_bias` is its owner's, and has a meaning of its own."""
    torchs = {*dir(base), *base.__annotations__, *_MODULE_STATE, "weight", "bias", "name"}
    if clashes := sorted(
        name for name in set(dir(twin)) & set(dir(module)) - torchs if not name.startswith("__")
    ):
        raise UnsupportedLayer(f"the reference has another use for its attribute {clashes[0]}")


def _implementation(module: nn.Module) -> type:
    """The base that does the layer's work. Each `forward` before it must lead there through `super()`."""
    if type(module) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        raise UnsupportedLayer("torch's MultiheadAttention reads its weight, and never calls it")
    if "forward" in vars(module):
        raise UnsupportedLayer("its forward was replaced on the instance")
    classes, kind = type(module).__mro__, kind_of(module)
    named = [cls for cls in classes if cls.__name__ == kind]
    if not named or foreign_of(module):
        raise UnsupportedLayer(f"the reference has no {type(module).__name__}")
    for cls in classes[: classes.index(named[-1])]:
        if "forward" in vars(cls) and not _calls_super(vars(cls)["forward"]):
            if cls in named and not isinstance(module, TORCH_LAYERS):
                return cls
            raise UnsupportedLayer(
                f"{cls.__name__} has a forward of its own, which does not call super().forward"
            )
    return named[-1]


def _calls_super(forward: Any) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and {"super", "forward"} <= set(code.co_names)


def _rebased(cls: type, old: type, new: type) -> type:
    """`cls`, with `new` in the place of its base `old`."""
    if cls is old:
        return new
    place = cls.__mro__.index(old)
    mixins = [one for one in cls.__mro__[place:] if one not in old.__mro__]
    own = [one for one in new.__mro__ if one not in nn.Module.__mro__]
    order = [*cls.__mro__[:place], *own, *mixins, *nn.Module.__mro__]

    class Rebased(type(cls)):  # type: ignore[misc]
        def mro(self) -> list[Any]:
            return [self, *order]

    rebased: type = Rebased(cls.__name__, (cls,), {"__module__": cls.__module__})
    return rebased


def _become(module: nn.Module, cls: type, attributes: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", cls)
    vars(module).clear()
    vars(module).update(attributes)
