"""The test that most projects have, for comparison: default initialisation, one microbatch,
`out.sum().backward()` and `allclose`.

It gets the benefit of the doubt. It runs in bf16 and fp32, with and without fusion, and under each FP8
recipe; it compares the output and every gradient; and any exception counts as a catch.
"""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor

from conformance.cases import LAYERS, Case
from conformance.cases.program import Call
from conformance.cases.rules import why_invalid
from conformance.devices import Device
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.drive.lowering import Lowering
from conformance.engine.drive.phrases import variable
from conformance.engine.drive.source import SUITE
from conformance.engine.inputs.data import Data
from conformance.layers.options import takes
from conformance.layers.recipes import RECIPES
from conformance.subjects import Subject
from conformance.subjects.entries import Fault
from conformance.subjects.planting import host, plant

TOLERANCES = {"bf16": 1e-2, "fp32": 1e-4, "fp8": 1e-1}  # relative and absolute


def caught_by_allclose(fault: Fault, device: Device) -> bool | None:
    """None for a fault that needs ranks, or whose effect on a GPU the simulator does not show."""
    if fault.cases == "ranks" or fault.hazard or fault.layer not in LAYERS:
        return None
    faulty, sound = plant(fault), host(fault)
    for case in configurations(fault.layer, fault.cases == "fp8"):
        if differs(step(sound, case, device), faulty, case, device):
            return True
    return False


def differs(expected: dict[str, Tensor], subject: Subject, case: Case, device: Device) -> bool:
    try:
        found = step(subject, case, device)
    except Exception:
        return True
    tolerance = TOLERANCES["fp8" if case.fp8 else case.dtype]
    return not all(
        name in found
        and found[name].shape == tensor.shape
        and torch.allclose(found[name], tensor, tolerance, tolerance)
        for name, tensor in expected.items()
    )


def configurations(layer: str, fp8: bool) -> Iterator[Case]:
    case = Case(layer, splits=(32, 64)) if takes(layer, "splits") else Case(layer)
    if fp8:
        yield from (replace(case, recipe=recipe) for recipe in RECIPES)
        return
    for dtype in ("bf16", "fp32"):
        for fused in (False, True) if takes(layer, "fused") else (False,):
            if not why_invalid(configured := replace(case, dtype=dtype, fused=fused)):
                yield configured


def step(subject: Subject, case: Case, device: Device) -> dict[str, Tensor]:
    device.activate()
    data, call = Data(case), Call(0, 0, None, case.m_splits)
    code = Lowering(case, data, data.dtype)
    code.construction()
    code.say(
        *(f"{s.variable}.main_grad = torch.zeros_like({s.variable}).float()" for s in code.states if s.fused)
    )
    inputs = [
        code.bind(
            name,
            f"torch.randn({data.shape(call, name)}, dtype={data.dtype}, device=DEVICE, requires_grad=True)",
        )
        for name in data.layer.inputs
    ]
    for name, expression in code.constants(call).items():
        code.bind(variable(name, call), expression)
    with code.under(code.region()):
        code.call(call, inputs)
    with (
        subject.context(),
        torch.random.fork_rng([0] if device.is_gpu else []),
        warnings.catch_warnings(action="ignore"),
        closing(TrainingLoop(subject.module, code, device.torch_device, topics=[SUITE])) as loop,
    ):
        torch.manual_seed(0)
        loop.run("backward([output_1.sum()], [None])")
        found = {s.label: getattr(s.parameter, "main_grad", s.parameter.grad) for s in code.states}
        found |= {"output": loop.of("output", call)} | {name: loop.variables[name].grad for name in inputs}
    return {name: tensor.detach().float() for name, tensor in found.items() if tensor is not None}
