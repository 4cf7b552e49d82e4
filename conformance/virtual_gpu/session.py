"""Starts and ends a simulation: in this process, and in those that it starts."""

import contextlib
import dataclasses
import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from conformance.virtual_gpu import settings
from conformance.virtual_gpu.ledger import Summary
from conformance.virtual_gpu.settings import DEFAULT_ARCH, Settings

_STARTUP = Path(__file__).with_name("startup")
_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def simulate(
    arch: str = DEFAULT_ARCH,
    *,
    gpus: int | None = None,
    every_config: bool = False,
    waive: Mapping[str, str] | None = None,
) -> Iterator[Summary]:
    """Inside the block there is a GPU of architecture `arch`, whose kernels run in the simulator.

    `every_config` runs each configuration that Triton's autotuner could choose. `waive` maps a kind of
    hazard, or a source line as "file.py:12", to the reason why it is harmless. On leaving, everything is
    restored, and the summary is filled in and printed to standard error.
    """
    import torch  # noqa: F401  Under the command, this joins its simulation, which must be the outer one.

    summary, succeeded = Summary(arch), False
    with with_ledger(Settings(arch, gpus, every_config)) as chosen, waiving(waive or {}):
        try:
            with _environment(environment(chosen)), _entered(chosen):
                yield summary
            succeeded = True
        finally:
            summary.read(chosen.ledger)
            print(summary.text(succeeded), file=sys.stderr)


@contextlib.contextmanager
def with_ledger(chosen: Settings) -> Iterator[Settings]:
    with tempfile.NamedTemporaryFile(prefix="conformance-simulate-") as file:
        yield dataclasses.replace(chosen, ledger=file.name)


def waiving(reasons: Mapping[str, str]) -> contextlib.ExitStack:
    """The waivers are in force from now until the result is closed, in child processes too."""
    with contextlib.ExitStack() as waivers:
        for what, reason in reasons.items():
            from fastimpl.simulator import waive

            if what == settings.VIEW_BOUNDS:
                if not reason.strip():
                    raise ValueError("a waiver needs a reason")
                waivers.enter_context(_environment({settings.VIEW_BOUNDS_VARIABLE: reason}))
                continue
            is_line = what[-1:].isdigit()
            waivers.enter_context(
                waive(line=what, reason=reason) if is_line else waive(kind=what, reason=reason)
            )
        return waivers.pop_all()


def environment(chosen: Settings) -> dict[str, str]:
    """The variables that put a new Python process into the simulation."""
    others = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    return {
        settings.VARIABLE: chosen.encode(),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(_STARTUP), *others])),
        "FASTIMPL_SIM_ARCH": chosen.arch,
        "TRITON_INTERPRET": "0",  # the interpreter would run the kernels unchecked
    }


def join() -> None:
    """Enters, for the rest of this process's life, the simulation that its parent is in."""
    if encoded := os.environ.get(settings.VARIABLE):
        _for_good.enter_context(_entered(Settings(**json.loads(encoded))))


def leave() -> None:
    """Undoes `join` at exit. Left to the garbage collector, that would run when the modules are half gone."""
    _for_good.close()


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _entered(chosen: Settings) -> Iterator[None]:
    from conformance.virtual_gpu import compiling, launches
    from conformance.virtual_gpu.patches import Patches

    with Patches() as patches:
        if not settings.in_force:
            _install(patches)
        for forget in (launches.forget_devices, compiling.forget_devices):
            forget()
            patches.callback(forget)
        settings.in_force.append(chosen)
        patches.callback(settings.in_force.pop)
        yield


def _install(patches: Any) -> None:
    """Each part of the pretence. One that needs a library waits until the program imports it."""
    from conformance.virtual_gpu import (
        autocast,
        collectives,
        compiling,
        devices,
        fakes,
        generators,
        launches,
        storages,
        streams,
        tensors,
    )

    parts = tensors, storages, devices, streams, generators, autocast, collectives, fakes, compiling, launches
    for part in parts:
        part.install(patches)
    patches.after_import("triton", _install_triton)
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    patches.enter_context(_on_this_thread())


def _install_triton(patches: Any, _triton: Any) -> None:
    from conformance.virtual_gpu import autotuning, triton_driver

    triton_driver.install(patches)
    autotuning.install(patches)


@contextlib.contextmanager
def _on_this_thread() -> Iterator[None]:
    from conformance.virtual_gpu import autocast, operations

    with operations.modes(), autocast.reaching_cpu_tensors():
        yield


def _run_thread(original: Any, thread: threading.Thread) -> None:
    with _on_this_thread():
        original(thread)
