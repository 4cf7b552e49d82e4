"""`torch.autocast("cuda")`. Its lists of operations are not the CPU's: `softmax` and `sum` go to fp32, say.

torch keeps the state, and carries it into backward. Its own casts pass over tensors that are really on the
CPU, so these take their place in the dispatcher.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from conformance.virtual_gpu.patches import Patches, never_compiled

_KEY = DispatchKey.AutocastCUDA
_Policy = Callable[[Any, Any, dict[str, Any]], Any]


def install(patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is being overridden
        for op, policy in _policies():
            library.impl(op, functools.partial(_call, policy, op), _KEY.name)


@contextlib.contextmanager
def reaching_cpu_tensors() -> Iterator[None]:
    """The key is on real CUDA tensors; here it is on the thread. torch masks it while autocast is off."""
    with torch._C._IncludeDispatchKeyGuard(_KEY):
        yield


def _policies() -> Iterator[tuple[Any, _Policy]]:
    """The lists change between releases, and torch publishes them only in this header."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for macro, policy in _POLICIES.items():
        entries = header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", entries):
            yield getattr(getattr(torch.ops.aten, name), overload or "default"), policy
    yield torch.ops.aten.norm.Scalar, _in_fp32
    yield torch.ops.aten.norm.ScalarOpt_dim, _in_fp32
    yield torch.ops.aten.binary_cross_entropy.default, _refused


@never_compiled
def _call(policy: _Policy, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
        return policy(op, args, kwargs)


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype != torch.float64
        and value.is_cuda
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if _is_eligible(value) else value


def _in(dtype: torch.dtype, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return op(*_cast(args, dtype), **{name: _cast(value, dtype) for name, value in kwargs.items()})


def _in_lower_precision(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _in(torch.get_autocast_dtype("cuda"), op, args, kwargs)


_in_fp32 = functools.partial(_in, torch.float32)


def _in_fp32_unless_told(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    told = any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values()))
    return op(*args, **kwargs if told or not _is_eligible(args[0]) else kwargs | {"dtype": torch.float32})


def _in_the_widest(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    any_fp32 = any(_is_eligible(arg) and arg.dtype == torch.float32 for arg in args)
    return (_in_fp32 if any_fp32 else _in_lower_precision)(op, args, kwargs)


def _refused(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].is_cuda:
        raise RuntimeError(
            "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
        )
    return op(*args, **kwargs)


_POLICIES: dict[str, _Policy] = {
    "LOWER_PRECISION_FP": _in_lower_precision,
    "FP32": _in_fp32,
    "FP32_SET_OPT_DTYPE": _in_fp32_unless_told,
    "PROMOTE": _in_the_widest,
}
