"""Runs each of torch's own operations on the CPU, and gives its results the device that a GPU would.

This is below autograd, so it sees backward too.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.virtual_gpu import (
    collectives,
    fakes,
    generators,
    host_kernels,
    ledger,
    placement,
    tensors,
)
from conformance.virtual_gpu.patches import never_compiled, plain_cpu, pretending
from conformance.virtual_gpu.placement import CPU, HOST, Place, place_of, thread

_COPIES = {"aten::copy_", "aten::_foreach_copy_", "aten::copy"}
_TAKES_ANY_DEVICES = {
    "aten::_ctc_loss",
    "aten::_has_compatible_shallow_copy_type",
    "aten::_pack_padded_sequence",
    "aten::is_same_size",
    "aten::is_set_to",
    "aten::set_",
}
_TAKES_HOST_INDICES = {
    "aten::_index_put_impl_",
    "aten::_unsafe_index",
    "aten::_unsafe_index_put",
    "aten::index",
    "aten::index_put",
    "aten::index_put_",
}
_COLLECTIVES = ("c10d::", "_c10d_functional::")


def is_wrapper(cls: Any) -> bool:
    """Whether a class of tensors runs its operations itself, as DTensor and torchao's FP8 tensors do."""
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


class Operations(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import dynamo, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would compile nothing under this mode

    @never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if not pretending():
            return op(*args, **kwargs)
        if fakes.tracing():
            return op(*args, **kwargs)
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and what it runs comes back here
        kwargs = fakes.undisguising(kwargs)  # a real tensor may be on its way to a fake one's device
        if not isinstance(op, OpOverload):
            return _run_higher_order(op, args, kwargs)
        if op._schema.name == "prims::device_put":  # the compiler's `to`
            with self:
                return args[0].to(args[1], copy=True)
        if op.namespace == "aten" and _is_composite(op):  # they get here whole under inference mode
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        before, thread.in_operation = thread.in_operation, True
        try:
            return _run(op, args, kwargs)
        finally:
            thread.in_operation = before


@contextlib.contextmanager
def modes() -> Iterator[None]:
    """Puts this thread under the pretence. torch keeps its modes for each thread."""
    lifted = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # makes `torch.tensor` move its result by an operation
    torch._C._push_on_torch_dispatch_stack(Operations())
    try:
        with tensors.reading_device_arguments():
            yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        torch._C._set_only_lift_cpu_tensors(lifted)


def resumed() -> contextlib.AbstractContextManager[None]:
    """For a user's code that is run after every dispatch mode was lifted."""
    return modes() if pretending() else contextlib.nullcontext()


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """For our own arithmetic on CPU tensors, which the pretence would only slow down."""
    if not pretending():
        yield
        return
    with plain_cpu(), torch._C._DisableTorchDispatch():
        yield


def run_as(op: OpOverload, args: Any, kwargs: dict[str, Any], compute: Callable[[Any, Any], Any]) -> Any:
    """For a mode that computes `op` in many steps of its own. Only the result is given a device."""
    if not pretending():
        return compute(args, kwargs)
    inputs = list(_tensors_in((*args, *kwargs.values())))
    place = _place_of_results(op, args, kwargs, inputs)
    if not place.guessed:
        thread.latest = place.gpu
    with bypassed():
        result = compute(args, _for_the_cpu(kwargs))
    _mark(_tensors_in((result,)), inputs, place, written=op._schema.is_mutable)
    return result


def _run(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    inputs = list(_tensors_in((*args, *kwargs.values())))
    place = _place_of_results(op, args, kwargs, inputs)
    if op.namespace == "c10d":
        collectives.check_reachable(args, on_host=any(place_of(tensor) == HOST for tensor in inputs))
    pinned = kwargs.get("pin_memory")
    kwargs = _for_the_cpu(kwargs)
    if not place.guessed:
        thread.latest = place.gpu

    kernel = op if place.gpu is None else _gpu_kernel(op)
    if torch.Tag.nondeterministic_seeded in op.tags:
        with generators.drawing_on(place, args, kwargs):
            result = kernel(*args, **kwargs)
    else:
        result = kernel(*args, **kwargs)

    if kernel is not _as_written_for_cuda(op) and op._schema.name != "aten::set_":
        _mark(_tensors_in((result,)), inputs, place, written=op._schema.is_mutable)
    if pinned:
        tensors.mark_pinned(result)
    return result


def _for_the_cpu(kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    return kwargs | {"device": CPU} if getattr(kwargs.get("device"), "type", None) == "cuda" else kwargs


def _mark(results: Iterable[Tensor], inputs: list[Tensor], place: Place, written: bool) -> None:
    old = [placement.storage_of(tensor) for tensor in inputs]
    for tensor in results:
        storage = placement.storage_of(tensor)
        if storage is None:
            continue
        if not any(storage is other for other in old):
            if place != HOST:
                placement.put(storage, place)
        elif written and (place_of(storage).guessed or place_of(storage) == place != HOST):
            placement.put(storage, place)  # which also counts a storage that has grown


def _place_of_results(op: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Place:
    __tracebackhide__ = True
    if thread.destination is not None:
        return thread.destination
    # Python's factories always say whether to pin. C++ does not, when it copies a tensor's options, and
    # then "cpu" is only what that tensor really is.
    device = kwargs.get("device")
    if device is not None and (device.type != "cpu" or "pin_memory" in kwargs):
        return Place(placement.gpu_named(device))
    if not inputs:
        return Place(thread.latest if placement.in_backward() else None, guessed=True)
    name = op._schema.name
    if name in _COPIES and not place_of(inputs[0]).guessed:
        return place_of(inputs[0])

    places = [place_of(tensor) for tensor in inputs]
    gpu = next((place for place in places if place.gpu is not None and not place.guessed), None)
    if gpu is None:
        on_host = any(place == HOST and tensor.dim() for tensor, place in zip(inputs, places, strict=True))
        return HOST if on_host else next((place for place in places if place.guessed), HOST)
    if name not in _TAKES_ANY_DEVICES and name not in _COPIES and not name.startswith(_COLLECTIVES):
        for tensor, place in zip(inputs, places, strict=True):
            if place != gpu and not place.guessed and not _may_be_elsewhere(op, args, tensor, place):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"cuda:{gpu.gpu} and {placement.device_of(place.gpu)}! (in {op})"
                )
    return gpu


def _may_be_elsewhere(op: OpOverload, args: Any, tensor: Tensor, place: Place) -> bool:
    if op.namespace != "aten":
        return True  # a library's own operation makes its own rules
    if place != HOST:
        return False
    if op._schema.name in _TAKES_HOST_INDICES and any(tensor is index for index in args[1]):
        return True
    is_written = op._schema.is_mutable and tensor is args[0]
    return tensor.dim() == 0 and (not is_written or placement.in_backward())


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    return _has_kernel(op, "CompositeImplicitAutograd") and not _has_kernel(op, "CPU")


def _has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _gpu_kernel(op: OpOverload) -> Callable[..., Any]:
    return host_kernels.KERNELS.get(op) or _as_written_for_cuda(op) or functools.partial(_on_the_cpu, op)


def _on_the_cpu(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return op(*args, **kwargs)
    except NotImplementedError as error:
        if "CPU" not in str(error) and "_cpu" not in str(error):
            raise
        reason = str(error).split(". ")[0]
    raise ledger.cannot_simulate(f"{op} is compiled code that runs only on a GPU ({reason})")


@functools.cache
def _as_written_for_cuda(op: OpOverload) -> Callable[..., Any] | None:
    """A library's operation whose body is Python, as from `torch.library.custom_op` or `triton_op`."""
    if op.namespace == "aten":
        return None
    stem = op.name().replace("::", "/")
    if not any(f"{stem}/{key}" in torch.library._impls for key in ("CUDA", "CompositeExplicitAutograd")):
        if _has_kernel(op, "CUDA") and not op.name().startswith(_COLLECTIVES):
            return functools.partial(_refuse_extension, op)
        return None

    def run(*args: Any, **kwargs: Any) -> Any:
        with modes():
            return op.redispatch(torch._C.DispatchKeySet(DispatchKey.CUDA), *args, **kwargs)

    return run


def _refuse_extension(op: OpOverload, /, *_args: Any, **_kwargs: Any) -> None:
    raise ledger.cannot_simulate(f"{op} is a compiled extension's kernel, and has no PTX to run")


def _run_higher_order(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`torch.cond`, flex attention and their kin, whose eager forms are Python."""
    with modes():
        if op.name() == "cond":  # its own eager form refuses to run under a mode
            condition, if_true, if_false, operands = args
            return (if_true if condition else if_false)(*operands)
        return op.dispatch(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
