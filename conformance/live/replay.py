"""Makes a captured call again, on a subject that the user has named."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from conformance.devices import Device
from conformance.engine.drive.construction import build
from conformance.engine.drive.param_grad_state import FLAG
from conformance.engine.floats import DTYPES
from conformance.engine.inputs.memory import dirty_allocator
from conformance.engine.signals import blame_subject
from conformance.layers.recipes import SCALE_SLOTS
from conformance.live import fp8, stored
from conformance.live.observation import Observation
from conformance.live.recognition import ROUNDINGS
from conformance.live.shadow import watching
from conformance.live.shadow_report import ShadowReport
from conformance.subjects import Subject


def run_again(observation: Observation, subject: Subject, device: Device) -> ShadowReport:
    """Raises `Unsupported` if the subject lacks the layer, and `Raised` if it raises.

    Of a tensor-parallel layer it makes one rank's part, which needs no other rank.
    """
    device.activate()
    declared = [name for name in ROUNDINGS if getattr(subject, name)]
    current = torch.cuda.device(device.torch_device) if device.is_gpu else nullcontext()
    with current, subject.context(), blame_subject(), dirty_allocator():
        layer = _rebuild(observation, subject, device.torch_device)
        if "scaling_fwd" in observation.given:
            _restore_scales(layer, observation, subject, device.torch_device)
        with watching(layer, {observation.context.layer: layer}, None, None, declared) as report:
            _call(layer, observation, subject, device.torch_device)
    return report


def _rebuild(observation: Observation, subject: Subject, device: str) -> Any:
    context, spec, given = observation.context, observation.context.spec, observation.given
    names = list(spec.parameters)
    dtype = next((given[name].dtype for name in (*names, *spec.inputs)), torch.float32)
    storage: AbstractContextManager[Any] = nullcontext()
    if any(name + stored.SCALES in given for name in names):
        dtype = given["input"].dtype
        storage = fp8.storing(subject.module, context.fp8)
    with storage:
        layer = build(subject.module, spec, dtype, device).train(getattr(spec, "training", True))
    for name in names:
        parameter = layer.get_parameter(name)
        parameter.data.copy_(given[name])
        parameter.requires_grad_(name in context.trainable)
        if (grad := observation.before.get(f"{name}.grad")) is not None:
            parameter.grad = grad.to(device, parameter.dtype, copy=True).reshape(parameter.shape)
    for name, handoff in context.handoffs.items():
        weight, key = layer.get_parameter(name), f"{name}.main_grad"
        before = observation.before.get(key, torch.zeros_like(observation.found.get(key, weight.float())))
        weight.main_grad = before.detach().to(device, copy=True).reshape(weight.shape)
        weight.overwrite_main_grad, weight.zero_out_wgrad = handoff.overwrite, handoff.zero_out_wgrad
        if handoff.has_flag:
            setattr(weight, FLAG, False)
    return layer


def _restore_scales(layer: Any, observation: Observation, subject: Subject, device: str) -> None:
    with torch.no_grad():  # a layer has no scales before its first call
        _forward(layer, observation, subject, device, None)
    for key in SCALE_SLOTS.keys() & observation.given.keys():
        layer.fp8_meta[key].scale.copy_(observation.given[key])


def _forward(layer: Any, observation: Observation, subject: Subject, device: str, first: bool | None) -> Any:
    context = observation.context
    tensors = {name: observation.given[name] for name in context.spec.inputs} | observation.constants()
    inputs, options = context.spec.arguments(
        {n: x.to(device, copy=True).requires_grad_(n in context.trainable) for n, x in tensors.items()}
    )
    options |= {} if first is None else {"is_first_microbatch": first}
    narrow = context.autocast and context.dtype != "fp32"
    with (
        torch.autocast(torch.device(device).type, DTYPES[context.dtype], narrow),
        fp8.region(subject.module, context.fp8),
    ):
        return layer(*inputs, *([context.splits] if context.spec.grouped else []), **options)


def _call(layer: Any, observation: Observation, subject: Subject, device: str) -> None:
    context, given, first = observation.context, observation.given, observation.context.is_first_microbatch
    # A new layer has no FP8 weights to reuse. It makes the same ones, from the saved scales.
    result = _forward(layer, observation, subject, device, first or None if context.fp8 else first)
    roots = {f"grad_{name}": output for name, output in context.spec.named_outputs(result).items()}
    roots = {name: root for name, root in roots.items() if name in given and root.requires_grad}
    if roots:
        grads = [given[name].to(root, copy=True).reshape(root.shape) for name, root in roots.items()]
        torch.autograd.backward(list(roots.values()), grads)
    if context.phase == "backward_dw":
        layer.backward_dw()
