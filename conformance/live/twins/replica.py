"""A live call, frozen as it began, so that its twin can repeat it without touching the model."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map

from conformance.live.observation import UnsupportedLayer
from conformance.live.twins.choice import Twin

# The arguments and results that hide no tensor and no state.
PLAIN = Tensor | None | int | float | str | slice | enum.Enum | torch.dtype | torch.device | torch.Size


@dataclass(frozen=True)
class _Slot:
    """Stands where a tensor was."""

    name: str


def replicate(module: nn.Module, convert: Callable[[Any], Any]) -> nn.Module:
    """A copy with no hooks, whose attributes have gone through `convert`.

    Other objects, such as configurations and process groups, are shared: many cannot be copied.
    """
    copies = {id(part): object.__new__(type(part)) for part in module.modules()}

    def leaf(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            return MethodType(value.__func__, copies[id(value.__self__)])
        if type(value) is partial and value.args and id(value.args[0]) in copies:  # as Accelerate binds
            return partial(value.func, copies[id(value.args[0])], *value.args[1:], **value.keywords)
        return copies[id(value)] if id(value) in copies else convert(value)

    for part in module.modules():
        hooks = {key: value for key, value in vars(nn.Module()).items() if "hook" in key}
        state = {key: value for key, value in vars(part).items() if key not in hooks}
        state.pop("_compiled_call_impl", None)
        vars(copies[id(part)]).update(tree_map(leaf, state), **hooks)
    return copies[id(module)]


class FrozenCall:
    """Call it with other values for `tensors`, and it gives the twin's result."""

    def __init__(self, module: nn.Module, twin: Twin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: dict[str, Tensor] = {}  # the live ones: inputs, parameters and the rest of the state
        self._names: dict[int, str] = {}
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            self._slot(tensor, name)
        self.inputs = self._name_inputs(module, args, kwargs)
        self._arguments = tree_map(self._slot, (args, kwargs))
        self._function = None if isinstance(twin, nn.Module | str) else twin
        self._module = (
            self._take_state(twin, module) if isinstance(twin, nn.Module) else replicate(module, self._slot)
        )
        device = next((tensor.device.type for tensor in self.tensors.values()), "cpu")
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def _slot(self, value: Any, name: str = "") -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._names:
            name = name or f"attribute {len(self.tensors)}"
            if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
                raise UnsupportedLayer(f"its {name} is a {type(value).__name__}, not a plain dense tensor")
            name = f"the argument {name}" if name in self.tensors else name
            self._names[id(value)], self.tensors[name] = name, value
        return _Slot(self._names[id(value)])

    def _name_inputs(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[str]:
        state = set(self.tensors)
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        for argument, whole in arguments.items():
            for path, value in tree_flatten_with_path(whole)[0]:
                name = argument + keystr(path)
                if not isinstance(value, PLAIN):
                    raise UnsupportedLayer(
                        f"its {name} is a {type(value).__name__}, which a twin could change"
                    )
                self._slot(value, name)
        return set(self.tensors) - state

    def _take_state(self, twin: nn.Module, module: nn.Module) -> nn.Module:
        """The twin with the module's mode, parameters and buffers, and any further tensors of its own."""
        theirs, ours = (
            dict(
                chain(one.named_parameters(remove_duplicate=False), one.named_buffers(remove_duplicate=False))
            )
            for one in (twin, module)
        )
        live = {id(tensor): ours[name] for name, tensor in theirs.items() if name in ours}
        replica = replicate(twin, lambda value: self._slot(live.get(id(value), value)))
        modes = {name: part.training for name, part in module.named_modules()}
        for name, part in replica.named_modules():
            part.training = modes.get(name, module.training)
        return replica

    def __call__(self, tensors: dict[str, Tensor]) -> Any:
        def fill(value: Any) -> Any:
            return tensors[value.name] if isinstance(value, _Slot) else value

        module = replicate(self._module, fill)
        args, kwargs = tree_map(fill, self._arguments)
        with torch.autocast(*self._autocast, cache_enabled=False):
            return self._function(module, *args, **kwargs) if self._function else module(*args, **kwargs)
