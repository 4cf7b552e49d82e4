"""What Python sees of a tensor's device, and the ways in which it asks for one."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function_unary

from conformance.virtual_gpu import fakes, placement
from conformance.virtual_gpu.patches import Patches, never_compiled, nothing, pretending
from conformance.virtual_gpu.placement import CPU, Place, as_device, device_of, gpu_named, gpu_of

# These read Python data, and torch's C++ asks the device's driver before any operation runs.
_FROM_DATA = {
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
    torch.sparse_coo_tensor,
    torch.sparse_csr_tensor,
    torch.sparse_csc_tensor,
    torch.sparse_bsr_tensor,
    torch.sparse_bsc_tensor,
    torch.sparse_compressed_tensor,
    torch._C.TensorBase.new_tensor,
    torch._C.TensorBase.new,
}
_WRAPPER_PARAMETERS = (  # of `Tensor._make_wrapper_subclass`, after the size
    *("strides", "storage_offset", "memory_format", "dtype", "layout", "device", "pin_memory"),
    *("requires_grad", "dispatch_sizes_strides_policy", "dispatch_device", "dispatch_layout"),
    *("_extra_dispatch_keys", "storage_size"),
)
_LEGACY_DTYPES = {
    "BFloat16": torch.bfloat16,
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Short": torch.int16,
}


class DeviceArguments(TorchFunctionMode):
    """Reads the `device` arguments that torch would refuse before they reach an operation."""

    @never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or not pretending():
            return function(*args, **kwargs)
        placement.settle_guesses((*args, *kwargs.values()))
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = as_device(kwargs["device"])
        if function is torch.device or function is torch._C._nn._parse_to:
            return _parse_device(function, args, kwargs)
        if function in _FROM_DATA:
            return _from_data(function, args, kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention:
            return _attention(*args, **kwargs)
        return function(*args, **kwargs)


@contextlib.contextmanager
def reading_device_arguments() -> Iterator[None]:
    stack = torch.overrides._get_current_function_mode_stack()
    if any(isinstance(mode, DeviceArguments) for mode in stack):
        yield
    else:
        with DeviceArguments():
            yield


def mark_pinned(tensor: Tensor) -> Tensor:
    tensor.untyped_storage()._simulated_pinned = True  # type: ignore[attr-defined]
    return tensor


def install(patches: Patches) -> None:
    patches.answer(Tensor, "device", _device)
    patches.answer(Tensor, "is_cuda", lambda tensor, true: true or tensor.device.type == "cuda")
    patches.answer(Tensor, "is_cpu", lambda tensor, true: true and tensor.device.type == "cpu")
    for name, wrapper in _METHODS.items():
        patches.wrap(Tensor, name, _overridable(name, wrapper))
    patches.replace(
        Tensor,
        cuda=_cuda,
        cpu=lambda tensor, **options: tensor.to(CPU, **options),
        type_as=lambda tensor, other: tensor.to(other),
        pin_memory=_pin_memory,
        is_pinned=lambda tensor, device=None: hasattr(placement.storage_of(tensor), "_simulated_pinned"),
        record_stream=nothing,
    )
    lazy = torch.nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]
    allowed = [getattr(Tensor, name) for name in ("to", "copy_", "type", "get_device")]
    patches.set(lazy, "_allowed_methods", lazy._allowed_methods + allowed)
    patches.wrap(Tensor, "_make_wrapper_subclass", _make_wrapper_subclass, static=True)
    for name, dtype in _LEGACY_DTYPES.items():
        patches.set(torch.cuda, f"{name}Tensor", _LegacyType(f"{name}Tensor", (), {"dtype": dtype}))
    # `backward` is one call to torch, which would otherwise run all of it outside the mode.
    patches.wrap(torch.autograd, "_engine_run_backward", _run_backward)


def _device(tensor: Tensor, true: torch.device) -> torch.device:
    return placement.undisguised(true) if (gpu := gpu_of(tensor)) is None else device_of(gpu)


def _overridable(name: str, wrapper: Any) -> Any:
    """Modes and subclasses see the call first, as it was written. Later they would see its CPU form."""

    def call(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_dynamo_compiling():
            return getattr(tensor, name)(*args, **kwargs)  # which Dynamo puts into its graph
        if has_torch_function_unary(tensor):
            return handle_torch_function(getattr(Tensor, name), (tensor,), tensor, *args, **kwargs)
        return wrapper(original, tensor, *args, **kwargs)

    return call


def _parse_device(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and type(args[0]) is int:
        args = (as_device(args[0]), *args[1:])
    parsed = function(*args, **kwargs)
    return (args[0].device, *parsed[1:]) if args and isinstance(args[0], Tensor) else parsed


def _from_data(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    source = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)), None)
    is_method = function in (torch._C.TensorBase.new, torch._C.TensorBase.new_tensor)
    default = None if is_method else torch.utils._device.CURRENT_DEVICE
    device = as_device(kwargs.get("device") or default or (CPU if source is None else source.device))
    if device.type not in ("cpu", "cuda"):
        return function(*args, **kwargs)
    gpu, pinned = gpu_named(device), kwargs.pop("pin_memory", False)
    if function is not torch._C.TensorBase.new or "device" in kwargs:
        kwargs["device"] = placement.disguised(device) if fakes.tracing() and source is not None else CPU
    with placement.making_on(gpu):
        tensor = function(*args, **kwargs)
    if tensor.device != device_of(gpu):  # It may share the memory of an array or of another tensor.
        is_new_leaf = tensor.requires_grad and tensor.is_leaf and tensor is not source
        tensor = tensor.detach().to(device).requires_grad_() if is_new_leaf else tensor.to(device)
    return mark_pinned(tensor) if pinned else tensor


def _attention(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A program may allow only backends that the CPU lacks."""
    allowed = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(allowed or query.is_cuda)
    try:
        return torch.nn.functional.scaled_dot_product_attention(query, *args, **kwargs)
    finally:
        torch.backends.cuda.enable_math_sdp(allowed)


def _to(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    asked: Any
    first = args[0] if args else None
    if isinstance(first, Tensor):
        asked, cpu_args, cpu_kwargs = first.device, (CPU, first.dtype, *args[1:]), kwargs
    elif isinstance(first, str | int | torch.device):
        asked, cpu_args, cpu_kwargs = first, (CPU, *args[1:]), kwargs
    else:
        asked, cpu_args, cpu_kwargs = kwargs.get("device"), args, kwargs | {"device": CPU}
    if asked is None or (device := as_device(asked)).type not in ("cpu", "cuda"):
        return original(tensor, *args, **kwargs)
    if fakes.tracing():
        device = placement.disguised(device)
        if "device" in cpu_kwargs:
            return original(tensor, *cpu_args, **cpu_kwargs | {"device": device})
        return original(tensor, device, *cpu_args[1:], **cpu_kwargs)
    source, destination = gpu_of(tensor), gpu_named(device)
    if source == destination:
        return original(tensor, *cpu_args, **cpu_kwargs)
    with placement.making_on(destination):
        moved = original(tensor, *cpu_args, **cpu_kwargs)
        if moved is tensor:
            moved = original(tensor, copy=True)
    if moved.grad_fn is not None:
        moved.grad_fn.register_hook(functools.partial(_move_gradient_back, device_of(source)))
    return moved


def _move_gradient_back(device: torch.device, gradients: Any, _incoming: Any) -> Any:
    return tuple(None if gradient is None else gradient.to(device) for gradient in gradients)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
    device = as_device("cuda" if device is None else device)
    if device.type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return tensor.to(device, non_blocking=non_blocking, **options)


def _copy(original: Any, tensor: Tensor, other: Any, *args: Any, **kwargs: Any) -> Tensor:
    if isinstance(other, Tensor) and other.requires_grad and gpu_of(other) != gpu_of(tensor):
        other = other.to(tensor.device)  # so that its gradient is moved back
    return original(tensor, other, *args, **kwargs)


def _type(original: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        name = original(tensor)
        return name if gpu_of(tensor) is None else name.replace("torch.", "torch.cuda.")
    if isinstance(dtype, torch.dtype):
        return original(tensor, dtype, *args, **kwargs)
    if isinstance(dtype, _LegacyType):
        dtype = f"torch.cuda.{dtype.__name__}"
    if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
        converted = original(tensor, dtype.replace(".cuda", ""), *args, **kwargs)
        return converted if converted.is_cuda else converted.cuda()
    return original(tensor, dtype, *args, **kwargs).cpu()


def _get_device(original: Any, tensor: Tensor) -> int:
    return tensor.device.index if tensor.is_cuda else original(tensor)


def _numpy(original: Any, tensor: Tensor, *, force: bool = False) -> Any:
    if gpu_of(tensor) is not None and not force:
        raise TypeError(
            f"can't convert {tensor.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return original(tensor.cpu(), force=force)


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    if gpu_of(tensor) is not None:
        raise RuntimeError(f"cannot pin '{tensor.type()}' only dense CPU tensors can be pinned")
    return tensor if tensor.is_pinned() else mark_pinned(tensor.clone())


def _make_wrapper_subclass(original: Any, kind: type, size: Any, *args: Any, **kwargs: Any) -> Tensor:
    kwargs |= zip(_WRAPPER_PARAMETERS, args, strict=False)
    device = as_device(kwargs.get("device") or CPU)
    if device.type != "cuda":
        return original(kind, size, **kwargs)
    if fakes.tracing() or kind is FunctionalTensor:
        return original(kind, size, **kwargs | {"device": placement.disguised(device)})
    wrapper = original(kind, size, **kwargs | {"device": CPU})
    placement.put(wrapper, Place(gpu_named(device)))
    return wrapper


def _run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    with reading_device_arguments():
        return original(*args, **kwargs)


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.is_cuda and instance.dtype == cls.dtype


_METHODS: dict[str, Any] = {
    "to": _to,
    "copy_": _copy,
    "type": _type,
    "numpy": _numpy,
    "get_device": _get_device,
}
