"""What a lowered case calls, beside torch and the subject.

A reproducer gets a copy of those that it uses, so they may use only each other and what `explain.script`
knows how to import.
"""

import gc
import importlib
from collections import deque
from functools import partial
from math import nan
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode


def construct(kind: Any, *sizes: Any, device: Any, **options: Any) -> Any:
    """A layer that takes no `device` is moved there."""
    try:
        return kind(*sizes, **options, device=device)
    except TypeError as error:
        if device == "meta" or "unexpected keyword argument 'device'" not in str(error):
            raise
    return kind(*sizes, **options).to(device)


class AsModule(torch.nn.Module):
    """A plain function, as a layer without parameters."""

    def __init__(self, function: Any, kind: str = "") -> None:
        super().__init__()
        self.forward = self.__wrapped__ = function
        self.kind = kind


def recipes_of(layers: Any) -> Any:
    """Transformer Engine keeps its recipes in a module of their own."""
    if getattr(layers, "__name__", "") == "transformer_engine.pytorch":
        return importlib.import_module("transformer_engine.common.recipe")
    return layers


def lay_out(
    values: torch.Tensor, strides: tuple, offset: int = 0, around: float | None = nan, first: bool = False
) -> torch.Tensor:
    """`values` with these strides, inside a larger buffer, or `first` in it.

    With None around, its pages stay untouched.
    """
    guard = 128  # elements on each side; enough to keep any alignment that a library asks for
    span = sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    length = 2 * guard + 1 + (span + 1 if values.numel() else 0)
    if around is None:
        storage = torch.UntypedStorage(length * values.element_size(), device=values.device)
        memory = values.new_empty(0).set_(storage)
    else:
        memory = values.new_full((length,), around)
    view = memory.as_strided(values.shape, strides, 0 if first else guard + offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    view[distinct] = values[distinct]
    return view.detach()


def packed(tensors: list, dim: int) -> list:
    """The same values, as views of one tensor."""
    return [view.detach() for view in torch.cat(tensors, dim).split([t.shape[dim] for t in tensors], dim)]


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """The whole buffer in which a tensor lies."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def backward(outputs: list, grads: list, retain_graph: bool = False) -> None:
    """Leaves out the results that need no gradient."""
    if pairs := [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]:
        torch.autograd.backward([pair[0] for pair in pairs], [pair[1] for pair in pairs], retain_graph)


def take(parameter: torch.Tensor, taken: dict) -> None:
    """Takes `.grad` and clears it, as a data-parallel wrapper does."""
    grad, parameter.grad = parameter.grad, None
    if grad is not None:
        grad = grad.detach().to(torch.float64, copy=True)
        taken[parameter] = taken[parameter] + grad if parameter in taken else grad


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def poison(placeholders: list, owned: list) -> list:
    """A placeholder's values are arbitrary, so they may as well be NaN, unless the caller owns them."""
    found = [placeholder for placeholder in placeholders if placeholder is not None]
    plain = [tensor for tensor in owned if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
    for placeholder in found:
        if not any(shares_storage(placeholder, tensor) for tensor in plain):
            placeholder.data.fill_(nan)
    return found


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def differing(a: torch.Tensor, b: torch.Tensor) -> int:
    """How many elements differ. NaNs are all alike, and so are the two zeros."""
    return int(((a != b) & ~(a.isnan() & b.isnan())).sum())


def copy_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().clone()


def keep_delivered(parameter: torch.Tensor) -> list:
    """A list that gets what autograd is given for the parameter."""
    delivered: list = []
    # An alias: holding the tensor itself would stop autograd from adopting it as `.grad`.
    parameter.register_hook(lambda grad: None if grad is None else delivered.append(grad.detach()))
    return delivered


def note_hook_call(parameter: torch.Tensor, main_grad: torch.Tensor | None, calls: list) -> None:
    """The flag and `main_grad`, as a wrapper's hook finds them."""
    if parameter.grad is not None:
        calls.append((getattr(parameter, "grad_added_to_main_grad", "absent"), copy_of(main_grad)))


def listen_to_wgrad(layer: Any, gradient: Any) -> list | None:
    """A list that gets a copy of `gradient()` whenever `backward_dw` calls its hooks. None without such."""
    if not hasattr(layer, "register_wgrad_accumulation_and_reduce_hooks"):
        return None
    calls: list = []
    # A wrapper registers one for each parameter, so the one that counts is neither first nor last.
    for hook in (lambda: None, lambda: calls.append(copy_of(gradient())), lambda: None):
        layer.register_wgrad_accumulation_and_reduce_hooks(hook)
    return calls


def all_freed(storages: list) -> bool:
    if not all(storage.expired() for storage in storages):
        gc.collect()
    return all(storage.expired() for storage in storages)


class Getter:
    """A `get_main_grad` that counts its calls."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer, self.calls = buffer, 0

    def __call__(self) -> torch.Tensor:
        self.calls += 1
        return self.buffer


class Watch:
    """Copies of tensors that must not change. With a `limit`, only the latest are kept."""

    def __init__(self, limit: int | None = None) -> None:
        self.items: deque = deque(maxlen=limit)

    def add(self, label: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and 0 < tensor.numel() <= 2**28:
            self.items.append((label, tensor.detach(), tensor.detach().clone()))

    def changed(self) -> list[str]:
        return [label for label, tensor, before in self.items if not same_bits(tensor, before)]


class NeighbourWatch(Watch):
    """Watches the memory on both sides of a contiguous tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        memory, start = memory_of(tensor), tensor.storage_offset()
        self.add("before", memory[:start])
        self.add("after", memory[start + tensor.numel() :])


class ParameterWatch(Watch):
    """Watches the values and the addresses of parameters, but for those that are stored quantized."""

    def __init__(self, parameters: dict) -> None:
        super().__init__()
        self.plain = {label: p for label, p in parameters.items() if type(p) is torch.nn.Parameter}
        self.addresses = {label: parameter.data_ptr() for label, parameter in self.plain.items()}
        for label, parameter in self.plain.items():
            self.add(label, parameter)

    def moved(self) -> list[str]:
        return [label for label, p in self.plain.items() if p.data_ptr() != self.addresses[label]]


class Taps(dict):
    """Copies of what a layer's children are given and return inside `with`, and later of their gradients.

    `children` has each child's path, with the names of its inputs and of its results. A key is such as
    "proj.input" or "proj.output.grad". A recomputation adds the gradients, and changes nothing else.
    """

    def __init__(self, layer: torch.nn.Module, children: dict) -> None:
        super().__init__()
        self.layer, self.children = layer, children
        self.calls: list = []  # the paths, for each time inside `with`
        self.random_states: dict = {}  # of torch's generator, as each child was first called

    def __enter__(self) -> None:
        self.calls.append([])
        self.hooks = []
        for path, child in self.layer.named_modules():
            if path in self.children:
                before, after = partial(self.before, path), partial(self.after, path)
                self.hooks.append(child.register_forward_pre_hook(before, with_kwargs=True))
                self.hooks.append(child.register_forward_hook(after))

    def __exit__(self, *_: Any) -> None:
        for hook in self.hooks:
            hook.remove()

    def before(self, path: str, _child: Any, args: tuple, kwargs: dict) -> tuple:
        self.calls[-1].append(path)
        own, given, kwargs = self.children[path][0], list(args), dict(kwargs)
        for place, name in enumerate(own):
            keyword = {"input": "inp", "bias": "core_attention_bias"}.get(name, f"{name}_layer")
            if keyword in kwargs:
                kwargs[keyword] = self.tap([f"{path}.{name}"], kwargs[keyword])
            elif place < len(given):
                given[place] = self.tap([f"{path}.{name}"], given[place])
        for keyword, names in (("qkv_layer", own[:3]), ("kv_layer", own[1:3])):
            if keyword in kwargs:
                names, dim = [f"{path}.{name}" for name in names], kwargs.get("qkv_interleave_dim", -3)
                kwargs[keyword] = self.tap(names, kwargs[keyword], dim)
        if (key := self.get(f"{path}.key")) is not None:
            state = torch.cuda.get_rng_state(key.device) if key.is_cuda else torch.get_rng_state()
            self.random_states.setdefault(path, state)
        return tuple(given), kwargs

    def after(self, path: str, _child: Any, _args: tuple, result: Any) -> Any:
        parts = list(result) if isinstance(result, tuple | list) else [result]
        for place, name in enumerate(self.children[path][1][: len(parts)]):
            parts[place] = self.tap([f"{path}.{name}"], parts[place])
        return type(result)(parts) if isinstance(result, tuple | list) else parts[0]

    def tap(self, names: list, tensor: Any, dim: int | None = None) -> Any:
        """With `dim`, the named tensors are stacked along it."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return tensor

        def keep(suffix: str, values: torch.Tensor | None) -> None:
            parts = [] if values is None else [values] if dim is None else values.unbind(dim)
            self.update({name + suffix: copy_of(part) for name, part in zip(names, parts, strict=False)})

        if len(self.calls) == 1:
            keep("", tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = tensor[...]  # the hook on an alias does not see the tensor's other uses
            tensor.register_hook(partial(keep, ".grad"))
        return tensor


class Allocations(TorchDispatchMode):
    """Remembers, without keeping them alive, the storages that operations create."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: list = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import the whole compiler, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled subject would run eagerly, from then on

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in func._schema.returns):
            given = {arg.untyped_storage()._cdata for arg in args if isinstance(arg, torch.Tensor)}
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if type(tensor) is torch.Tensor and tensor.untyped_storage()._cdata not in given:
                    self.storages.append((StorageWeakRef(tensor.untyped_storage()), tensor.numel()))
        return result

    def held(self, smallest: int, outputs: list) -> int:
        """The elements of the tensors that are still alive, but for small ones and the outputs."""
        kept = {StorageWeakRef(output.untyped_storage()) for output in outputs}
        large = {storage: size for storage, size in self.storages if size >= smallest and storage not in kept}
        return (
            0 if all_freed(list(large)) else sum(n for storage, n in large.items() if not storage.expired())
        )
