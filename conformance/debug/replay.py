"""Makes a captured call again, on a subject that the user has named."""

from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import GROUPED
from conformance.debug.observation import Observation
from conformance.debug.shadow import watching
from conformance.debug.shadow_report import ShadowReport
from conformance.devices import Device
from conformance.engine.books import FLAG
from conformance.engine.floats import DTYPES
from conformance.engine.memory import dirty_allocator
from conformance.engine.signals import Unsupported, blame_subject
from conformance.subjects import Subject


def run_again(observation: Observation, subject: Subject, device: Device) -> ShadowReport:
    """Raises `Unsupported` if the subject lacks the layer, and `Raised` if it raises."""
    device.activate()
    with subject.context(), blame_subject(), dirty_allocator():
        layer = _rebuild(observation, subject, device.torch_device)
        with watching(layer, {observation.context.layer: layer}, None, None) as report:
            _call(layer, observation, device.torch_device)
    return report


def _rebuild(observation: Observation, subject: Subject, device: str) -> Any:
    context, spec, given = observation.context, observation.context.spec, observation.given
    if not hasattr(subject.module, spec.kind):
        raise Unsupported(f"it has no {spec.kind}")
    names = list(spec.parameter_shapes())
    try:
        layer = spec.build(subject.module, given[names[0] if names else "input"].dtype, device)
    except TypeError as error:
        raise Unsupported(f"its {spec.kind} rejects an option: {error}") from error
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


def _call(layer: Any, observation: Observation, device: str) -> None:
    context, given = observation.context, observation.given
    x = given["input"].to(device, copy=True).requires_grad_("input" in context.trainable)
    first = context.is_first_microbatch
    options = {} if first is None else {"is_first_microbatch": first}
    with torch.autocast(x.device.type, DTYPES[context.dtype], context.autocast and context.dtype != "fp32"):
        result = layer(x, *[context.splits] * (context.spec.kind in GROUPED), **options)
    parts: tuple[Tensor, ...] = result if isinstance(result, tuple) else (result,)
    roots = {"grad_output": parts[0], "grad_ln_out": parts[-1]}
    roots = {name: root for name, root in roots.items() if name in given and root.requires_grad}
    if roots:
        grads = [given[name].to(root, copy=True).reshape(root.shape) for name, root in roots.items()]
        torch.autograd.backward(list(roots.values()), grads)
    if context.phase == "backward_dw":
        layer.backward_dw()
