"""Triton's autotuner, with nothing to time.

It still prunes, calls its hooks and makes a trial run, so a kernel that lacks a `restore_value` goes as wrong
as on a GPU. The first configuration that compiles and fits is the best.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime.autotuner import Autotuner

from conformance.virtual_gpu import ledger, settings
from conformance.virtual_gpu.patches import Patches, plain_cpu
from conformance.virtual_gpu.triton_driver import kept_apart

_RAN, _NOT_RUN = [0.0] * 3, [math.inf] * 3  # in place of three quantiles of time


class _Tuning:
    """The trial runs for one key of one kernel."""

    def __init__(self, tuner: Any, keywords: dict[str, Any]) -> None:
        self.positional = tuner.nargs  # a new dict for each call, by which the next tuning is recognised
        self.name = tuner.base_fn.__name__
        self.first: Any = None
        self.tensors: dict[str, torch.Tensor] = {}
        if settings.current().every_config:
            self.tensors = dict(_tensors(tuner.nargs | keywords))
        self._inputs, self._results = self._copy(), self._copy()

    def _copy(self) -> dict[str, torch.Tensor]:
        with plain_cpu():
            return {name: tensor.detach().clone() for name, tensor in self.tensors.items()}

    def restore_inputs(self) -> None:
        with plain_cpu():
            for name, tensor in self.tensors.items():
                if 0 not in tensor.stride():
                    tensor.data.copy_(self._inputs[name])

    def ran(self, config: Any) -> None:
        if self.first is None:
            self.first, self._results = config, self._copy()
            return
        dtypes = [tensor.dtype for tensor in self.tensors.values() if tensor.is_floating_point()]
        # Configurations sum in different orders, so half of the coarsest format's digits must agree.
        tolerance = math.sqrt(max((torch.finfo(dtype).eps for dtype in dtypes), default=0))
        for name, tensor in self.tensors.items():
            with plain_cpu():
                count = _count_differences(
                    tensor.detach(), self._results[name], self._inputs[name], tolerance
                )
            if count:
                raise _fault(
                    self.name,
                    f"{count} of the {tensor.numel()} elements of {name} are not the same "
                    f"with ({config}) as with ({self.first})",
                )


def _tensors(arguments: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from _tensors({f"{name}[{position}]": item for position, item in enumerate(value)})
        elif isinstance(tensor := getattr(value, "base", value), torch.Tensor):
            yield name, tensor


def _count_differences(got: torch.Tensor, first: torch.Tensor, given: torch.Tensor, tolerance: float) -> int:
    if not got.is_floating_point() or not got.numel():
        return int((got != first).sum())
    got, first, given = got.double(), first.double(), given.double()
    sizes = first.nan_to_num(0, 0, 0).abs()
    differs = ~torch.isclose(got, first, rtol=0, atol=tolerance * float(sizes.max()), equal_nan=True)
    # One large value must not excuse the elements that only one of the two wrote.
    if len(written := sizes[(first != given) & (sizes > 0)]):
        differs |= ((got == given) != (first == given)) & (
            (got - first).abs() > tolerance * given.abs().clamp(min=float(written.median()))
        )
    return int(differs.sum())


def _fault(kernel: str, problem: str) -> Exception:
    from fastimpl.simulator import KernelFault

    fault = KernelFault(f"{kernel}: configurations differ: {problem}", "configurations differ")
    ledger.record("faults", kernel, str(fault))
    return fault


def _trial(original: Any, tuner: Any, *args: Any, config: Any, **keywords: Any) -> list[float]:
    __tracebackhide__ = True
    tuning = vars(tuner).get("_simulated_tuning")
    if tuning is None or tuning.positional is not tuner.nargs:
        tuning = tuner._simulated_tuning = _Tuning(tuner, keywords)
    if tuning.first is not None and not settings.current().every_config:
        ledger.note(ledger.ONE_CONFIGURATION)
        return _NOT_RUN

    def run_once(kernel_call: Any, **_options: Any) -> list[float]:
        tuning.restore_inputs()
        kernel_call()
        return _RAN

    def before_restoring(arguments: Any, exception: Exception | None) -> None:
        try:
            if exception is None:
                tuning.ran(config)
        finally:
            post_hook(arguments, exception=exception)

    post_hook = tuner.post_hook
    with Patches() as patches, ledger.about(f"with the configuration ({config})"):
        patches.set(tuner, "do_bench", run_once)
        patches.set(tuner, "post_hook", before_restoring)
        return original(tuner, *args, config=config, **keywords)


def _run(original: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return original(tuner, *args, **kwargs)
    finally:
        vars(tuner).pop("_simulated_tuning", None)  # it holds the tensors


def _tune_afresh(_tuner: Any, _key: Any, _configs: Any, benchmark: Any) -> bool:
    """The cache on disk is shared with real GPUs, and must not get a choice that was never timed."""
    benchmark()
    return False


def install(patches: Patches) -> None:
    patches.wrap(Autotuner, "_bench", _trial)
    patches.wrap(Autotuner, "run", _run)
    patches.replace(Autotuner, check_disk_cache=_tune_afresh)
    patches.set(Autotuner, "cache", kept_apart("cache", lambda _tuner: {}))
