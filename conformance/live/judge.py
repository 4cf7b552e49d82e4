"""Judges an observation. The reference gives the exact results, and the bounds say what is rounding."""

import contextvars
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import psutil
import torch
from torch import Tensor, nn

import refimpl
from conformance.engine.bounds.balls import Sum
from conformance.engine.bounds.call import CallBounds
from conformance.engine.bounds.fp8 import Fp8Ambiguity, Quantization
from conformance.engine.bounds.setting import Setting
from conformance.engine.drive.construction import build
from conformance.engine.drive.settings import apart_from_subject
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import DTYPES
from conformance.engine.judge.expectation import Accumulation, Expectation
from conformance.engine.judge.values import ValueJudge
from conformance.layers.description import Index, Layer
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.recipes import SCALE_SLOTS
from conformance.live.composite_judge import CompositeComparison
from conformance.live.fp8 import region, slot_count
from conformance.live.observation import Judgement, Observation, UnsupportedLayer
from conformance.runs.records import Finding
from refimpl.quant import extra_state

COPIES = 40  # of each activation and weight, in float64, that the bounds keep at most
ALWAYS_FITS = 2**28  # bytes


def judge(observation: Observation) -> Judgement:
    """Raises `UnsupportedLayer` if there is no room for the reference."""
    context = observation.context
    with apart_from_subject(), torch.no_grad():
        # An empty context hides the step's own FP8 region and checkpoint from the reference.
        judgement = contextvars.Context().run(_judge_values, observation)
    judgement.findings += [
        Finding(b.clause, "state", context.step, b.tensor, f"expected {b.expected}, found {b.observed}")
        for b in context.breaches
    ]
    return judgement


def _judge_values(observation: Observation) -> Judgement:
    context, device = observation.context, _roomy_device(observation)
    if isinstance(context.spec, Composite):
        return CompositeComparison(observation, device, _judge_values).run()
    judgement = _Comparison(observation, LiveOperands(observation, device, cast_first=True)).run()
    narrowed = any(tensor.dtype != DTYPES[context.dtype] for tensor in observation.given.values())
    if judgement.findings and (context.fp8 or (narrowed and context.spec.norm)):
        second = _Comparison(observation, LiveOperands(observation, device, cast_first=False)).run()
        return min(judgement, second, key=lambda one: len(one.findings))
    return judgement


def _roomy_device(observation: Observation) -> torch.device:
    spec = observation.context.spec
    # At least one row, since a norm's parameters are as large as that.
    rows = {name: max(shape[0], 1) for name, shape in observation.shapes().items()}
    needed = 8 * COPIES * sum(spec.elements(rows))
    device = next((observation.given[name].device for name in spec.inputs), torch.device("cpu"))
    if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0]:
        return device
    if needed > ALWAYS_FITS and needed > psutil.virtual_memory().available:
        raise UnsupportedLayer(f"the reference would need about {needed / 2**30:.1f} GiB of memory")
    return torch.device("cpu")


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

    def _region(self, layer: Any) -> AbstractContextManager[Any]:
        setting = self.context.fp8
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
            whole, index = _place(spec, name)
            found[whole][index] = grad
        return found


def _place(spec: Layer, name: str) -> tuple[str, Index]:
    """The tensor of which an input, an output or a parameter is a part."""
    parameter = spec.parameters.get(name)
    return (parameter.whole, parameter.index) if parameter else (name, ())


class _Comparison:
    def __init__(self, observation: Observation, operands: LiveOperands) -> None:
        self.observation, self.operands, self.context = observation, operands, observation.context
        self.spec, self.log = self.context.spec, FindingLog(digest=False)
        self.log.step = self.context.step
        fp8 = self.context.fp8 is not None
        self.values = ValueJudge(
            self.log, self.spec, operands.dtype, operands.device, fp8, ordinary_data=True
        )

    @cached_property
    def rounded_reference(self) -> dict[str, Tensor]:
        return self.operands.reference(self.operands.dtype)

    def run(self) -> Judgement:
        with self.values.tracking_variance():
            return self._run()

    def _run(self) -> Judgement:
        context, operands, judgement = self.context, self.operands, Judgement()
        if not self.observation.found:
            return judgement
        setting = Setting(
            operands.dtype, operands.wholes, tuple(context.splits), context.tf32, context.narrow_affine
        )
        setting.constants = {name: values.double() for name, values in operands.constants.items()}
        setting.narrow_scores = context.narrow_scores
        with refimpl.record("quantized") if context.fp8 else nullcontext() as recording:
            exact = operands.reference(torch.float64)
        if context.fp8:
            setting.fp8 = Quantization(context.fp8, recording, Fp8Ambiguity())
            setting.fp8.ambiguity.scales_are_known = True
        bounds = CallBounds(self.spec, setting, operands.inputs)
        self.values.inputs = operands.inputs.values()
        parts = bounds.gradients(operands.grad_outputs) if operands.grad_outputs else bounds.outputs
        for name in self.observation.found:
            whole, index = _place(self.spec, name.rpartition(".")[0] or name)
            if whole in parts:  # and not a returned bias, whose gradient is the caller's own
                due = self._expectation(name, exact[whole][index], parts[whole][index])
                judgement.resolution |= self._judge(name, due, whole, index)
        judgement.findings = list(self.log.findings.values())
        return judgement

    def _expectation(self, name: str, exact: Tensor, part: Sum) -> Expectation:
        context, dtype = self.context, self.observation.found[name].dtype
        owner, _, attribute = name.rpartition(".")
        parameter, splits = self.spec.parameters.get(owner), tuple(context.splits)
        if not owner:
            return Expectation("VAL-1", exact, dtype, [part], splits=splits)
        before = self.observation.before.get(name)
        before = None if before is None else self.values.widen(before).reshape(exact.shape).contiguous()
        overwrites = attribute == "main_grad" and (
            context.is_first_microbatch or context.handoffs[owner].overwrite
        )
        exact = exact if before is None or overwrites else exact + before
        has_rows = bool(parameter.rows_of(splits) if parameter else True)
        accumulation = Accumulation(
            before, [part], has_rows, context.phase == "backward_dw", self.operands.dtype
        )
        if attribute == "main_grad":
            return accumulation.in_main_grad(exact, dtype)
        due = accumulation.in_grad(parameter.role if parameter else "input", exact, dtype)
        return due if parameter else replace(due, splits=splits)

    def _judge(self, name: str, due: Expectation, whole: str, index: Index) -> dict[str, float]:
        """Returns the tensor's resolution, if it passes."""
        own = due.parts[0].mid.nan_to_num(0, 0, 0)
        observed = self.values.widen(self.observation.found[name]).reshape(due.exact.shape).contiguous()

        def rounded_reference() -> Tensor:
            return due.exact + (self.rounded_reference[whole][index] - own)

        verdict = self.values.judge(name, observed, due, rounded_reference=rounded_reference)
        if not verdict.ok:
            return {}
        allowed, size = verdict.allowed, own.norm()
        slack = (allowed.high - allowed.low)[allowed.bounded].norm() / 2
        if verdict.noise:
            slack = slack.minimum(verdict.noise.rms_limit * allowed.total.var[allowed.bounded].sum().sqrt())
        return {name: float(slack / size) if size else 0.0}
