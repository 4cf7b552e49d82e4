"""torch's global state round a case, so that no verdict depends on the cases before it."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.deterministic
from torch import backends
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from conformance.subjects import Subject

MOST_RECOMPILATIONS = 4096  # in one case. Beyond dynamo's own limit of 8, a compiled subject runs eagerly.

# The hooks that torch calls for every module.
_MODULE_HOOKS = [
    table
    for name, table in vars(torch.nn.modules.module).items()
    if name.startswith("_global_") and isinstance(table, dict)
]


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _flushes_subnormals() -> bool:
    return sys.float_info.min / 2 == 0


# A getter and a setter for each setting. Setting a precision sets those below it, so the order matters.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (_flushes_subnormals, torch.set_flush_denormal),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda modes: torch.set_anomaly_enabled(*modes),
    ),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *(
        (partial(torch.is_autocast_enabled, d), partial(torch.set_autocast_enabled, d))
        for d in ("cpu", "cuda")
    ),
    *((partial(torch.get_autocast_dtype, d), partial(torch.set_autocast_dtype, d)) for d in ("cpu", "cuda")),
    _attribute(torch.utils.deterministic, "fill_uninitialized_memory"),
    _attribute(backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(backends.cuda.matmul, "allow_fp16_accumulation"),
    _attribute(backends.mkldnn, "enabled"),
    _attribute(backends.cudnn, "benchmark"),
    _attribute(backends, "fp32_precision"),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),  # with the legacy `allow_tf32`
    _attribute(backends.cuda.matmul, "fp32_precision"),
    _attribute(backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
]


@contextmanager
def torch_settings(subject: Subject) -> Iterator[None]:
    """Gives a case the suite's settings and a fixed random state, and then undoes what it left behind."""
    with (
        subject.context(),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.enable_grad(),
        _restored(),
        _module_hooks_restored(),
        _compiler(),
    ):
        # By default cuBLAS may add partial sums in 16 bits. That is torch's choice, not the subject's.
        backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        if not subject.tf32:
            torch.set_float32_matmul_precision("highest")
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            torch.default_generator.manual_seed(0)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(0)
            yield


def apart_from_subject() -> ExitStack:
    """Lifts what a subject or a training step has put round the reference. Gradients are enabled inside."""
    with ExitStack() as lifted:
        if torch._C._len_torch_dispatch_stack():
            lifted.enter_context(_disable_current_modes())
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            lifted.enter_context(torch.inference_mode(False))
            lifted.enter_context(torch.enable_grad())
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            lifted.enter_context(torch.autocast(kind, enabled=False))
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            lifted.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x))
        if torch.is_anomaly_enabled():
            lifted.enter_context(torch.autograd.set_detect_anomaly(False))
        if any(_MODULE_HOOKS):
            lifted.enter_context(_module_hooks_restored())
            for table in _MODULE_HOOKS:
                table.clear()
        return lifted.pop_all()


@contextmanager
def _module_hooks_restored() -> Iterator[None]:
    saved = list(map(dict, _MODULE_HOOKS))
    try:
        yield
    finally:
        for table, hooks in zip(_MODULE_HOOKS, saved, strict=True):
            table.clear()
            table.update(hooks)


def _read(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:  # the legacy precision cannot be read once it contradicts the new one
        return None


@contextmanager
def _restored() -> Iterator[None]:
    saved = [_read(getter) for getter, _ in _SETTINGS]
    device, nesting = torch.get_default_device(), _autocast_nesting()
    function_modes, dispatch_modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    try:
        yield
    finally:
        if torch.get_default_device() != device:
            torch.set_default_device(None if device.type == "cpu" else device)
        for mode in reversed(_get_current_function_mode_stack()):
            if mode not in function_modes:
                mode.__exit__(None, None, None)
        for mode in reversed(_get_current_dispatch_mode_stack()[len(dispatch_modes) :]):
            mode.__exit__(None, None, None)
        while torch._C._autograd._top_saved_tensors_default_hooks(True) not in (hooks, None):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        for _ in range(_autocast_nesting() - nesting):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        for (getter, setter), value in zip(_SETTINGS, saved, strict=True):
            if value is not None and _read(getter) != value:
                setter(value)


def _autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def _compiler() -> Iterator[None]:
    """Each case compiles afresh, since dynamo specialises by the shapes that it has seen."""
    with ExitStack() as limits:
        if dynamo := sys.modules.get("torch._dynamo"):
            for name in ("recompile_limit", "accumulated_recompile_limit"):
                limits.callback(setattr, dynamo.config, name, getattr(dynamo.config, name))
                setattr(dynamo.config, name, MOST_RECOMPILATIONS)
            # Each of these can make compiled code run eagerly.
            for owner, name in (
                (dynamo.eval_frame, "_stance"),
                (dynamo.config, "disable"),
                (dynamo.config, "suppress_errors"),
            ):
                limits.callback(setattr, owner, name, getattr(owner, name))
        try:
            yield
        finally:
            if (dynamo := sys.modules.get("torch._dynamo")) and dynamo.convert_frame.input_codes.seen:
                dynamo.reset()
