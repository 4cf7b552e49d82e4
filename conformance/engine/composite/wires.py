"""Judges what a composite's children were given against what its other children had returned."""

from collections.abc import Callable

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Sum
from conformance.engine.bounds.call import CallBounds
from conformance.engine.bounds.setting import Setting
from conformance.engine.composite.masks import MaskJudge, read_mask
from conformance.engine.judge.expectation import Expectation
from conformance.engine.judge.values import ValueJudge, Verdict
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.wiring import Residual
from conformance.runs.records import Target


class Wires:
    """Of one call. `seen` has its inputs and outputs, and those of the children that it got to."""

    def __init__(
        self, layer: Composite, dtype: torch.dtype, seen: dict[str, Tensor], constants: dict[str, Tensor]
    ) -> None:
        self.wiring, self.dtype, self.seen = layer.plan.wiring.as_far_as(seen), dtype, seen
        joins = [stage for stage in self.wiring.stages if isinstance(stage, Residual) and stage.drops]
        self.masks = {stage: read_mask(stage, dtype, seen) for stage in joins if stage.output in seen}
        setting = Setting(dtype, {}, (), constants=constants | {s.mask: m for s, m in self.masks.items()})
        self.bounds = CallBounds(self.wiring, setting, {name: seen[name] for name in self.wiring.inputs})

    def judge(self, name: str, values: ValueJudge, masks: MaskJudge, target: Target | None = None) -> Verdict:
        part = self.bounds.outputs[name]
        verdict = values.judge(
            name, self.seen[name], Expectation("TL-2", part.mid, self.dtype, [part]), target
        )
        for stage, mask in self.masks.items():
            if stage.output == name and verdict.ok:  # a wrong sum would look like a mask that keeps all
                masks.judge(stage, mask)
        return verdict

    def gradients(self, gradient: Callable[[str], Tensor | None]) -> dict[str, Sum]:
        """Of the layer's inputs and its children's results, from those that reached the wiring's ends."""
        given = {name: grad for name in self.wiring.outputs if (grad := gradient(name)) is not None}
        return self.bounds.gradients(given)
