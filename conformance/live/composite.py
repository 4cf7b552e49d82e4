"""Follows one live call of a composite layer. Its children are watched as layers of their own.

What is left is how it joins them, what it tells its attention, and the whole.
"""

from typing import Any

import torch
from torch import Tensor

from conformance.engine.composite import sight, whole
from conformance.engine.drive.primitives import Taps
from conformance.layers.kinds.composite.base import Composite
from conformance.live.arguments import Arguments
from conformance.live.call import LiveCall, Watcher
from conformance.live.observation import Observation


class _ForwardTaps(Taps):
    """An alias in the graph could change the order in which autograd adds, and so the bits of a gradient."""

    def tap(self, names: list[str], tensor: Any, dim: int | None = None) -> Any:
        with torch.no_grad():
            return super().tap(names, tensor, dim)


class CompositeCall(LiveCall):
    def __init__(self, watcher: Watcher, arguments: Arguments, step: int, judged: bool) -> None:
        super().__init__(watcher, arguments, step, judged)
        assert isinstance(arguments.spec, Composite)
        self.layer = arguments.spec
        self.taps = _ForwardTaps(watcher.module, sight.children_of(self.layer) if judged else {})

    def _followed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return inputs

    def _submit_forward(self, observation: Observation) -> None:
        layer, watcher = self.layer, self.watcher
        if reason := sight.why_opaque(layer, self.taps):
            watcher.not_judged(f"{reason}, so only the whole is judged, and no parameter's gradient")
        else:
            observation.found |= {name: self.taps[name] for name in sight.inner_names(layer)}
        self.taps.clear()
        quantized = any(getattr(module, "fp8", False) for module in watcher.module.modules())
        if obstacle := "it ran in FP8" if quantized else whole.why_no_verdict(layer, None):
            observation.context.parts_only = True
            self.give_up(f"{obstacle}, so only the wiring of forward is judged")
        watcher.submit(observation)
