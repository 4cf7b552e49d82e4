"""What shadow mode found, layer by layer."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from conformance.runs.records import Finding

Verdict = Literal["bug", "rounding", "inconclusive", "not judged"]


@dataclass
class Divergence:
    """The first call of one layer whose results rounding cannot explain."""

    layer: str
    step: int
    phase: str  # "forward", "backward" or "backward_dw"
    findings: list[Finding]
    capture: Path | None = None

    def __str__(self) -> str:
        where = f"layer {self.layer}" if self.layer else "the model"
        lines = [f"{where} diverges in {self.phase} of step {self.step}"]
        for finding in self.findings:
            lines.append(f"  {finding.tensor} ({finding.clause}): {finding.message}")
            lines += [f"    looks like: {finding.pattern}"] * bool(finding.pattern)
        return "\n".join(lines + [f"  saved as {self.capture}"] * bool(self.capture))


@dataclass
class LayerReport:
    name: str
    judged: int = 0  # forward, backward and backward_dw calls
    divergence: Divergence | None = None
    # For each tensor: the largest error that would have passed, as a share of the tensor's norm.
    resolution: dict[str, float] = field(default_factory=dict)
    not_judged: list[str] = field(default_factory=list)  # the reasons why calls or tensors were left out
    against: Literal["the reference", "its twin", "its own code"] = "the reference"

    @property
    def verdict(self) -> Verdict:
        if self.divergence:
            return "bug"
        if not self.resolution:
            return "not judged"
        return "rounding" if min(self.resolution.values()) < 1 else "inconclusive"

    @property
    def too_wide(self) -> list[str]:
        """The tensors for which even zeros might have passed."""
        return [name for name, share in self.resolution.items() if not share < 1]

    def __str__(self) -> str:
        details = []
        if self.divergence:
            details.append(", ".join(finding.tensor for finding in self.divergence.findings))
        elif sharp := {name: share for name, share in self.resolution.items() if share < 1}:
            widest = max(sharp, key=sharp.__getitem__)
            details.append(f"an error of {100 * sharp[widest]:.3g}% in {widest} is the most that could pass")
        if self.too_wide:
            details.append(f"the bound on {', '.join(self.too_wide)} is too wide to tell")
        if self.not_judged:
            details.append(("left out where " if self.judged else "") + " or ".join(self.not_judged))
        if self.judged and self.against != "the reference":
            details.append(f"judged against {self.against} in float64")
        if self.verdict == "rounding" and self.against == "its own code":
            details[-1] += ", which shows no wrong formula"
        return f"{self.verdict} ({'; '.join(details) or 'it was not called in a chosen step'})"


@dataclass
class ShadowReport:
    """It fills as the step runs."""

    layers: dict[str, LayerReport] = field(default_factory=dict)
    divergences: list[Divergence] = field(default_factory=list)  # in the order in which they happened
    warnings: list[str] = field(default_factory=list)
    # The class of each module that has parameters and is neither among `layers` nor part of one with a twin.
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def first(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None

    @property
    def ok(self) -> bool:
        """Something was judged, nothing diverged, and there is no warning."""
        judged = any(layer.verdict == "rounding" for layer in self.layers.values())
        return judged and not self.divergences and not self.warnings

    def gaps(self, with_skipped: bool) -> str:
        """What has no verdict, in one line."""
        reasons = dict(self.skipped) if with_skipped else {}
        for name, layer in self.layers.items():
            if layer.verdict in ("not judged", "inconclusive"):
                reasons[name] = layer.not_judged[0] if layer.not_judged else layer.verdict
            elif layer.not_judged:
                reasons[name] = f"in part: {layer.not_judged[0]}"
            elif layer.too_wide:
                reasons[name] = f"in part: the bound on {layer.too_wide[0]} is too wide to tell"
        return "; ".join(
            f"{first} and {len(others)} more ({why})" if others else f"{first} ({why})"
            for why, (first, *others) in _by_value(reasons).items()
        )

    def __str__(self) -> str:
        names = {name: name or "the model" for name in self.layers}
        width = max(map(len, names.values()), default=0)
        lines = [f"{names[name]:{width}}  {layer}" for name, layer in self.layers.items()]
        lines = lines or ["The model has no supported layer."]
        if self.skipped:
            lines.append("Not judged, though they have parameters (`twins` can judge any module):")
            lines += [f"  {kind}: {_listed(some)}" for kind, some in _by_value(self.skipped).items()]
        if self.first:
            lines.append(f"First: {self.first}")
        return "\n".join(lines + [f"Warning: {message}" for message in self.warnings])


def _listed(names: list[str]) -> str:
    """Many names that differ only in a block's number become one pattern."""
    groups = _by_value({name: re.sub(r"\b\d+\b", "*", name) for name in names})
    return ", ".join(
        f"{pattern} ({len(some)})" if len(some) > 3 else ", ".join(some) for pattern, some in groups.items()
    )


def _by_value(described: dict[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, value in described.items():
        groups.setdefault(value, []).append(name or "the model")
    return groups
