"""The oracle's side of a case: `refimpl` in float64, on the same data."""

import torch
from torch import Tensor

import refimpl
from conformance.cases.program import Call
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.drive.lowering import Lowering
from conformance.engine.drive.phrases import variable
from conformance.engine.inputs.data import Data


class _ReferenceLowering(Lowering):
    def call(self, call: Call, inputs: list[str], splits: str = "") -> None:
        """The bounds need the quantized operands."""
        with self.under(
            f"layers.record('quantized') as {variable('recording', call)}" if self.case.fp8 else ""
        ):
            super().call(call, inputs, splits)

    def grad_outputs(self, call: Call) -> dict[str, Tensor]:
        """It sees each repeated row once. Their gradients add up to that of one row with a larger dY."""
        repeat, grads = self.data.case.repeat, super().grad_outputs(call)
        return grads if repeat == 1 else {name: values * repeat for name, values in grads.items()}

    def undergo(self, event: str) -> None:
        """The other events must make no difference."""
        if event in ("save", "load"):
            super().undergo(event)

    def _dirty_placeholder_cache(self) -> None:
        """The reference is checked for this when it is the subject."""


def reference_loop(data: Data, dtype: torch.dtype = torch.float64) -> TrainingLoop:
    code = _ReferenceLowering(data.case.for_reference(), data, dtype)
    return TrainingLoop(refimpl, code, data.device, topics={"old_storages"})
