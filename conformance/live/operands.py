"""An observation's operands in float64, with the reference's results and the bounds on them."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import refimpl
from conformance.engine.bounds.call import CallBounds
from conformance.engine.bounds.fp8 import Fp8Ambiguity, Quantization
from conformance.engine.bounds.setting import Setting
from conformance.engine.drive.construction import build
from conformance.engine.floats import DTYPES
from conformance.layers.description import Index, Layer
from conformance.layers.recipes import SCALE_SLOTS
from conformance.live import stored
from conformance.live.fp8 import region, slot_count
from conformance.live.observation import Observation
from refimpl.quant import extra_state


class LiveOperands:
    """An observation's operands as the arithmetic sees them: in the activation dtype, and then widened.

    Without `cast_first`, a norm or a quantizer reads its operands as they are, and an FP8 GEMM adds an fp32
    bias as it is. Either reading is correct.
    """

    def __init__(self, observation: Observation, device: torch.device, cast_first: bool) -> None:
        self.context, self._given, self.device = observation.context, observation.given, device
        self.spec, self.dtype, fp8 = self.context.spec, DTYPES[self.context.dtype], self.context.fp8
        shapes = observation.shapes()
        self.inputs = {
            name: self._widened(self._given[name], cast_first and name not in self.spec.dtypes, shapes[name])
            for name in self.spec.inputs
        }
        self.constants = {name: values.to(device) for name, values in observation.constants().items()}
        self.grad_outputs = {
            name: self._widened(
                self._given.get(f"grad_{name}", torch.zeros(shapes[name])), False, shapes[name]
            )
            for name in (self.spec.outputs if self.context.phase != "forward" else ())
        }
        self.wholes = {
            name: torch.full(whole.shape, float(whole.role == "gamma"), dtype=torch.float64, device=device)
            for name, whole in self.spec.wholes.items()
        }
        for name, parameter in self.spec.parameters.items():
            part, values = self.wholes[parameter.whole][parameter.index], self._given[name]
            if parameter.role == "bias" and cast_first and fp8 and self.dtype == torch.float32:
                values = values.bfloat16()
            cast = cast_first or parameter.role == "bias" or (parameter.role == "weight" and not fp8)
            part.copy_(self._widened(values, cast, part.shape))

    def _widened(self, tensor: Tensor, cast: bool, shape: tuple[int, ...]) -> Tensor:
        tensor = tensor.to(self.dtype) if cast else tensor
        return tensor.to(self.device, torch.float64, copy=True).reshape(shape).contiguous()

    def setting(self) -> Setting:
        context = self.context
        constants = {name: values.double() for name, values in self.constants.items()}
        setting = Setting(self.dtype, self.wholes, tuple(context.splits), context.tf32, context.narrow_affine)
        return replace(
            setting,
            constants=constants,
            narrow_scores=context.narrow_scores,
            narrow_terms=context.narrow_terms,
        )

    @cached_property
    def exact(self) -> dict[str, Tensor]:
        return self.reference(torch.float64)

    def bounds(self) -> CallBounds:
        setting = self.setting()
        if self.context.fp8:
            with refimpl.record("quantized") as recording:
                self.exact = self.reference(torch.float64)
            setting.fp8 = Quantization(self.context.fp8, recording, Fp8Ambiguity())
            setting.fp8.ambiguity.scales_are_known = True
        return CallBounds(self.spec, setting, self.inputs)

    def _use_stored_weights(self, state: Any) -> None:
        """The reference then takes their bytes as they are."""
        quantizers, usual = [], state.quantizer
        for name in [name for name, one in self.spec.parameters.items() if one.role == "weight"]:
            if name + stored.SCALES not in self._given:
                return
            forms = {s: self._given[name + s] for s in ("", *stored.SUFFIXES) if name + s in self._given}
            stacks = {suffix: one.reshape(-1, *one.shape[-2:]) for suffix, one in forms.items()}
            quantizers += [
                stored.AsStored({s: one[n] for s, one in stacks.items()}) for n in range(len(stacks[""]))
            ]
        state.quantizer = lambda recipe, gemm, role: (
            quantizers[gemm] if role == "weight" else usual(recipe, gemm, role)
        )

    def _region(self, layer: Any) -> AbstractContextManager[Any]:
        setting = self.context.fp8
        if setting:
            self._use_stored_weights(layer._fp8.state)
        if not (setting and setting.kind.delayed):
            return region(refimpl, setting)
        state = {"version": torch.tensor(extra_state.VERSION)}
        for key in SCALE_SLOTS:
            scale = self._given.get(key, torch.ones(slot_count(self.spec, key)))
            direction = key.removeprefix("scaling_")
            state |= {
                f"scale_{direction}": scale,
                f"amax_history_{direction}": scale.new_zeros(1, len(scale)),
            }
        layer.set_extra_state(state)
        layer._fp8.check_recipe = lambda *_: None  # it would take a call in backward for a recomputation
        return region(refimpl, setting, reduce_amax=False, amax_history_len=1)

    def reference(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """`refimpl`'s outputs, or after forward its gradients of each input and of each whole."""
        spec, backward = self.spec.arithmetic(), bool(self.grad_outputs)
        layer = build(refimpl, spec, dtype, "meta" if spec.has_rows else str(self.device))
        inputs = {name: x.to(dtype).detach().requires_grad_(backward) for name, x in self.inputs.items()}
        leaves = dict(inputs)
        for name, parameter in spec.parameters.items():
            leaves[name] = nn.Parameter(self.wholes[parameter.whole][parameter.index].to(dtype), backward)
            setattr(layer, name, leaves[name])
        wide = torch.promote_types(dtype, torch.float32)
        constants = {n: one.to(wide) if one.is_floating_point() else one for n, one in self.constants.items()}
        positional, keywords = spec.arguments(inputs | constants)
        with torch.set_grad_enabled(backward), self._region(layer):
            outputs = spec.named_outputs(
                layer(*positional, *([self.context.splits] if spec.grouped else []), **keywords)
            )
        if not backward:
            return {name: tensor.double() for name, tensor in outputs.items()}
        dys = [self.grad_outputs[name].to(dtype) for name in outputs]
        grads = torch.autograd.grad([*outputs.values()], [*leaves.values()], dys, materialize_grads=True)
        found = {name: torch.empty_like(values) for name, values in (self.inputs | self.wholes).items()}
        for name, grad in zip(leaves, grads, strict=True):
            whole, index = place_of(spec, name)
            found[whole][index] = grad
        return found


def place_of(spec: Layer, name: str) -> tuple[str, Index]:
    """The tensor of which an input, an output or a parameter is a part."""
    parameter = spec.parameters.get(name)
    return (parameter.whole, parameter.index) if parameter else (name, ())
