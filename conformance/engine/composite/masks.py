"""Reads the masks of hidden dropout and of drop path from a subject's own results, and judges them."""

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Ball
from conformance.engine.bounds.setting import Setting
from conformance.engine.bounds.wiring import UNKNOWN, Residual
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import rounded
from conformance.engine.judge.dropout import THRESHOLD_STEP, require_share
from conformance.layers import wiring

CLAUSE = "TL-3"


def read_mask(stage: wiring.Residual, dtype: torch.dtype, seen: dict[str, Tensor]) -> Tensor:
    """An element was dropped if the result is the residual, unless keeping it could have given that too."""
    residual, result = seen[stage.inputs[0]], seen[stage.output]
    kept = Residual(stage, Setting(dtype, {}, ()), *(Ball.exact(seen[name]) for name in stage.inputs)).output
    unknown = (rounded(kept.mid - kept.rad, dtype) <= residual) & (
        residual <= rounded(kept.mid + kept.rad, dtype)
    )
    return torch.where(result == residual, UNKNOWN * unknown.double(), 1.0)


class MaskJudge:
    """Holds each mask against its rate, and against the masks before it."""

    def __init__(self, log: FindingLog) -> None:
        self.log = log
        self._earlier: dict[str, Tensor] = {}

    def judge(self, stage: wiring.Residual, mask: Tensor) -> None:
        if not stage.gain:
            return  # nothing can be kept, and the values show whether anything was
        keep = mask.where(mask != UNKNOWN, torch.nan)
        if stage.path_rate:
            slices = keep.flatten(1)
            survives = (slices == 1).any(1)
            # With few elements in a slice, hidden dropout may take them all.
            emptied = (1 - stage.path_rate) * stage.rate ** max(slices.shape[1] // 2, 1)
            self._share(stage, "of the slices are dropped", (~survives).double(), stage.path_rate, emptied)
            keep = keep.where(survives.view(-1, *[1] * (keep.ndim - 1)), torch.nan)
        self._share(stage, "of the elements are dropped", 1 - keep, stage.rate)
        if not stage.rate:
            return
        alike, half = stage.rate**2 + (1 - stage.rate) ** 2, len(keep) // 2
        pairs = {"its two halves": (keep[:half], keep[half : 2 * half])}
        for dim, things in ((0, "slices"), (-1, "columns")):
            even = keep.shape[dim] // 2 * 2
            pairs[f"neighbouring {things}"] = (
                keep.narrow(dim, 0, even).unflatten(dim, (-1, 2)).unbind(dim or 1)
            )
        for child, other in self._earlier.items():
            if other.shape == keep.shape:
                pairs[f"this one and the last after {child}"] = keep, other
        for words, (one, other) in pairs.items():
            self._share(stage, f"of it is alike in {words}", 1 - (one - other).abs(), alike, THRESHOLD_STEP)
        self._earlier[stage.child] = keep

    def _share(
        self, stage: wiring.Residual, words: str, samples: Tensor, expected: float, slack: float = 0.0
    ) -> None:
        slack += THRESHOLD_STEP * bool(expected)
        require_share(self.log, CLAUSE, stage.mask, words, samples, expected, slack)
