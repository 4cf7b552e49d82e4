"""The fake tensors that torch traces with.

For a fake CUDA tensor autograd asks the driver for streams, and a CPU build aborts. So torch's C++ is told
that it is on a CPU with a number of its own, and only Python sees "cuda". Where C++ passes that device on to
an operation, it is turned back.
"""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import proxy_tensor

from conformance.virtual_gpu.patches import Patches, pretending
from conformance.virtual_gpu.placement import CPU, disguised, undisguised


def install(patches: Patches) -> None:
    patches.wrap(FakeTensorMode, "__torch_dispatch__", _dispatch)
    patches.wrap(proxy_tensor.ProxyTorchDispatchMode, "__torch_dispatch__", _record)
    without_a_mode = FakeTensor.__torch_dispatch__.__func__  # type: ignore[attr-defined]

    def dispatch(kind: type, *call: Any) -> Any:
        return _dispatch(without_a_mode, kind, *call) if pretending() else without_a_mode(kind, *call)

    patches.set(FakeTensor, "__torch_dispatch__", classmethod(dispatch))
    patches.answer(FakeTensorMode, "avoid_device_init", lambda _mode, _true: True)
    patches.replace(torch._subclasses.fake_tensor, init_gpu_context=lambda _device: None)


def tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def undisguising(kwargs: dict[str, Any]) -> dict[str, Any]:
    device = kwargs.get("device")
    return kwargs | {"device": undisguised(device)} if isinstance(device, torch.device) else kwargs


def _record(original: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    device = (kwargs or {}).get("device")
    with Patches() as patches:
        if device is not None and undisguised(device).type == "cuda":
            # The tracer would compute a tensor of one element for real, beneath the pretence.
            patches.set(proxy_tensor, "CONSTANT_NUMEL_LIMIT", -1)
        elif device == CPU and tracing() and op is torch.ops.aten._to_copy.default:
            kwargs = {"pin_memory": False} | kwargs  # by which `operations` will know that the CPU is meant
        return _dispatch(original, mode, op, types, args, kwargs)


def _dispatch(original: Any, owner: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    result = original(owner, op, types, args, undisguising(kwargs or {}))
    return disguised(result) if op is torch.ops.prim.device.default else result
