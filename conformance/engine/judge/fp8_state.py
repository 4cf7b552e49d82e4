"""Judges the FP8 state that a subject shows: delayed scales, amax histories and quantized weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from conformance.engine.bounds.fp8 import Fp8Ambiguity
from conformance.engine.drive.phrases import MODULES
from conformance.engine.finding_log import FindingLog
from conformance.layers.recipes import SCALE_SLOTS
from conformance.runs.records import Finding, Target

FORMS = {
    "_rowwise_data": "FP-2",
    "_rowwise_scale_inv": "FP-4",
    "_columnwise_data": "FP-13",
    "_columnwise_scale_inv": "FP-13",
}


@dataclass
class Fp8StateJudge:
    log: FindingLog
    variable: str  # the module's, in the case's program
    module: Any
    oracle: Any

    @property
    def prefix(self) -> str:
        return f"{self.variable}.".removeprefix(f"{MODULES[0]}.")

    def _shown(self, key: str) -> Any:
        """The subject's `fp8_meta[key]`, if it has one in Transformer Engine's layout."""
        meta, like = getattr(self.module, "fp8_meta", None), self.oracle.fp8_meta[key]
        slots = meta.get(key) if isinstance(meta, dict) else None
        for name in ("scale", "amax_history"):
            tensor = getattr(slots, name, None)
            if not isinstance(tensor, Tensor) or tensor.shape != getattr(like, name).shape:
                return None
        return slots

    def judge_scales(self, ambiguity: Fp8Ambiguity, clause: str = "") -> None:
        """Bit for bit, but for a slot whose tensor lies between two stages. The reference adopts them."""
        for key, expected in self.oracle.fp8_meta.items():
            found, roles = self._shown(key), SCALE_SLOTS[key]
            ambiguity.scales_are_known = found is not None
            if found is None:
                return
            slots = [divmod(slot, len(roles)) for slot in range(len(expected.scale))]
            shares = [ambiguity.of_amax.get((gemm, roles[role]), 0.0) for gemm, role in slots]
            for name, own_clause in (("amax_history", "FP-5"), ("scale", "FP-6")):
                exact = getattr(expected, name)
                observed = getattr(found, name).detach().to(exact.device)
                close = (observed - exact).abs() <= exact * exact.new_tensor(shares)
                wrong = ~(close | (observed == exact))
                self.log.absorb(observed.double())
                tensor = f"{self.prefix}{key}.{name}"
                self.log.mark(clause or own_clause, on=tensor)
                if wrong.any():
                    slot = int(wrong.nonzero()[0, -1])
                    due, seen = (side[..., slot].flatten()[-4:].tolist() for side in (exact, observed))
                    gemm, role = slots[slot]
                    message = f"the {roles[role]} slot of GEMM {gemm}: expected {due}, found {seen}"
                    target = Target(
                        f'{self.variable}.fp8_meta["{key}"].{name}', "bits", slack=2 * max(shares)
                    )
                    self.log.show(tensor, due, seen, False)
                    self.log.add(
                        Finding(
                            clause or own_clause, "bitwise", self.log.step, tensor, message, target=target
                        )
                    )
                exact.copy_(observed)

    def judge_input_amax(self, name: str, variable: str, values: Tensor) -> None:
        """Where the first GEMM's input is returned, its amax can be checked against those very values."""
        slots = self._shown("scaling_fwd")
        if slots is not None and values.numel() and values.isfinite().all() and values.any():
            stored, recorded = float(values.detach().abs().max()), float(slots.amax_history[-1, 0])
            history = f'{self.variable}.fp8_meta["scaling_fwd"].amax_history'
            target = Target(f"float({history}[-1, 0]) == float({variable}.detach().abs().max())")
            self.log.require("FP-5", f"the amax of {name}", stored, recorded, target)

    def judge_weights(self, stored: bool) -> None:
        for name, expected in self.oracle._fp8_workspaces.items():
            if (found := getattr(self.module, "_fp8_workspaces", {}).get(name)) is not None:
                target = Target(f'{self.variable}._fp8_workspaces["{name}"]')
                judge_bytes(self.log, f"the cached {self.prefix}{name}", found, expected, target, "FP-15")
        for name, expected in self.oracle.named_parameters() if stored else ():
            if hasattr(expected, "update_usage"):
                found, target = self.module.get_parameter(name), Target(f"{self.variable}.{name}")
                with torch.no_grad():
                    judge_bytes(self.log, self.prefix + name, found, expected, target, "FP-14")


def judge_bytes(
    log: FindingLog, name: str, found: Any, expected: Any, whole: Target, clause: str = ""
) -> None:
    """Every form that the reference's quantized tensor has. A subject may keep more."""
    for field, own_clause in FORMS.items():
        exact, observed = getattr(expected, field), getattr(found, field, None)
        if exact is None:
            continue
        tensor, target = (
            f"{name}.{field}",
            replace(whole, expression=f"{whole.expression}.{field}", demand="bits"),
        )
        if observed is None or observed.shape != exact.shape:
            state = "None" if observed is None else f"shape {list(observed.shape)}"
            log.require(clause or "FP-13", tensor, f"shape {list(exact.shape)}", state, target)
            continue
        observed = observed.to(exact.device)
        log.absorb(observed.double())
        log.mark(clause or own_clause, on=tensor)
        if differing := int((observed != exact).sum()):
            message = f"{differing:,} of {exact.numel():,} elements differ"
            log.show(tensor, "the reference's bits", message, False)
            log.add(Finding(clause or own_clause, "bitwise", log.step, tensor, message, target=target))
