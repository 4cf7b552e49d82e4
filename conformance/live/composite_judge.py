"""Judges an observation of a composite layer: its wiring and its attentions in forward, and the whole."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.engine.composite import sight, whole
from conformance.engine.composite.masks import MaskJudge
from conformance.engine.composite.wires import Wires
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import DTYPES
from conformance.engine.judge.values import ValueJudge
from conformance.layers.wiring import Sublayer
from conformance.live.observation import Judgement, Observation


class CompositeComparison:
    """`judge_alone` judges an observation of one child."""

    def __init__(
        self, observation: Observation, device: torch.device, judge_alone: Callable[[Observation], Judgement]
    ) -> None:
        self.observation, self.context, self.judge_alone = observation, observation.context, judge_alone
        self.layer: Any = self.context.spec
        self.device, self.dtype = device, DTYPES[self.context.dtype]
        self.log, self.resolution = FindingLog(digest=False), dict[str, float]()
        self.log.step = self.context.step
        self.inputs = self._widened({name: observation.given[name] for name in self.layer.inputs})
        self.constants = {name: values.to(device) for name, values in observation.constants().items()}

    def _widened(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return sight.widened(tensors, self.dtype, self.device)

    def run(self) -> Judgement:
        found = self.observation.found
        if self.context.phase == "forward" and found.keys() >= set(sight.inner_names(self.layer)):
            self._judge_parts()
        if found and not (
            self.log.findings or self.context.parts_only or whole.why_no_verdict(self.layer, None)
        ):
            self._judge_whole()
        return Judgement(list(self.log.findings.values()), self.resolution)

    def _judge_parts(self) -> None:
        seen = self._widened(self.observation.found) | self.inputs
        wires = Wires(self.layer, self.dtype, seen, {name: x.double() for name, x in self.constants.items()})
        values, masks = ValueJudge(self.log, self.layer, self.dtype, self.device), MaskJudge(self.log)
        for name in wires.wiring.outputs:
            verdict = wires.judge(name, values, masks)
            if verdict.ok and (size := float(seen[name].norm())):
                self.resolution[name] = float((verdict.allowed.high - verdict.allowed.low).norm()) / 2 / size
        for child in self.layer.sublayers:
            if not (child.layer.has_rows or child.layer.drops):
                self._judge_attention(child)

    def _judge_attention(self, child: Sublayer) -> None:
        """Alone it is judged on the arguments that it gets, and here on those that it should have got."""
        observation, layer = self.observation, child.layer
        given = {name: observation.found[child.name(name)] for name in layer.inputs}
        given |= {name: observation.given[child.name(name)] for name in layer.parameters}
        given |= {
            name: observation.given[name] for name, one in layer.constants.items() if one.values is None
        }
        context = replace(self.context, spec=layer, splits=[layer.own_rows], trainable=[], breaches=[])
        judgement = self.judge_alone(
            Observation(context, given, {"output": observation.found[child.name("output")]})
        )
        self.resolution |= {child.name(name): share for name, share in judgement.resolution.items()}
        for finding in judgement.findings:
            self.log.add(replace(finding, tensor=child.name(finding.tensor)))

    def _judge_whole(self) -> None:
        layer, given, found = self.layer, self.observation.given, self.observation.found
        operands = {n: x.double() if x.is_floating_point() else x for n, x in self.constants.items()}
        parameters = {name: given[name].to(self.device, torch.float64) for name in layer.parameters}
        unit = whole.noise_unit(layer, self.dtype, self.context.tf32, None)
        estimate = whole.Estimate(layer, unit, operands | self.inputs, parameters)
        parts = estimate.outputs()
        if self.context.phase != "forward":
            dys = {
                n: given[f"grad_{n}"].to(self.device, torch.float64) for n in parts if f"grad_{n}" in given
            }
            parts = {f"{name}.grad": part for name, part in estimate.gradients(dys, parameters=False).items()}
        for name in [name for name in parts if name in found]:
            verdict = whole.Verdict(parts[name].mid, float(parts[name].var.mean()))
            if finding := verdict.judge(self.log, name, found[name].to(self.device, torch.float64)):
                self.log.add(finding)
            else:
                self.resolution[name] = min(verdict.resolution, self.resolution.get(name, verdict.resolution))
