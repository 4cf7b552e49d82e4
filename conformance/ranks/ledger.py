"""Turns the comparisons of a multi-rank case into its record."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformance.engine.floats import rounded, ulp
from conformance.engine.patterns import wrong_map
from conformance.records import Comparison, Finding, Kind, Record

NONE_AS_ZEROS = "zeros where there is no gradient"
UNEQUAL_RANKS = "right on some ranks only"


@dataclass
class Ledger:
    record: Record
    step: int = 0
    action: str = "construction"
    _comparisons: list[Comparison] = field(default_factory=list)
    _hash: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    @property
    def broken(self) -> bool:
        return bool(self.record.findings)

    def state(self, clause: str, name: str, expected: str, observed: str, pattern: str = "") -> bool:
        ok = expected == observed
        message = f"expected {expected}, observed {observed}"
        self._enter(
            clause,
            name,
            expected,
            observed,
            None if ok else self._finding(clause, "state", name, message, pattern),
        )
        return ok

    def tensors(
        self,
        clause: str,
        name: str,
        expected: list[Tensor | None],
        observed: list[Tensor | None],
        bound: float = 0.0,
    ) -> None:
        """One tensor of each rank, against its exact float64 value. Only the first wrong rank is reported."""
        pairs = list(zip(expected, observed, strict=True))
        findings = [self._compare(clause, name, *pair, bound) for pair in pairs]
        rank = next((rank for rank, finding in enumerate(findings) if finding), 0)
        if (finding := findings[rank]) and len(pairs) > 1:
            finding.message = f"on rank {rank}, {finding.message}"
            finding.pattern = finding.pattern or ("" if all(findings) else UNEQUAL_RANKS)
        self._enter(clause, name, _word(expected[rank]), _word(observed[rank]), finding)

    def close(self) -> Record:
        record = self.record
        record.clauses = sorted({finding.clause for finding in record.findings})
        record.digest = self._hash.hexdigest()[:16]
        if self.broken:
            record.outcome, record.steps = "fail", self._comparisons
        return record

    def _compare(
        self, clause: str, name: str, exact: Tensor | None, observed: Tensor | None, bound: float
    ) -> Finding | None:
        if exact is None or observed is None:
            if exact is observed:
                return None
            pattern = NONE_AS_ZEROS if _word(observed) == "zero" else ""
            return self._finding(
                clause, "state", name, f"expected {_word(exact)}, observed {_word(observed)}", pattern
            )
        if observed.shape != exact.shape:
            message = f"expected the shape {list(exact.shape)}, observed {list(observed.shape)}"
            return self._finding(clause, "state", name, message)
        dtype, observed = observed.dtype, observed.double()
        self._hash.update((observed + 0.0).numpy().tobytes())
        low, high = exact - bound, exact + bound
        if bound:
            low, high = low.minimum(rounded(low, dtype)), high.maximum(rounded(high, dtype))
        wrong = ~((observed >= low) & (observed <= high))
        if not wrong.any():
            if bound:
                used = float(((observed - exact).abs() - ulp(observed, dtype) / 2).max()) / bound
                self.record.checked[clause] = max(used, self.record.checked.get(clause) or 0.0)
            return None
        first = tuple(wrong.nonzero()[0].tolist())
        message = (
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; "
            f"at {list(first)}, expected {float(exact[first]):g}, observed {float(observed[first]):g}"
        )
        finding = self._finding(
            clause, "bounded" if bound else "bitwise", name, message, _pattern(exact, observed)
        )
        finding.wrong = wrong_map(wrong)
        return finding

    def _finding(self, clause: str, kind: Kind, name: str, message: str, pattern: str = "") -> Finding:
        return Finding(clause, kind, self.step, name, message, pattern)

    def _enter(self, clause: str, name: str, expected: str, observed: str, finding: Finding | None) -> None:
        self.record.checked.setdefault(clause, None)
        self._comparisons.append(Comparison(self.step, self.action, name, expected, observed, not finding))
        if finding:
            self.record.findings.append(finding)


def _word(tensor: Tensor | None) -> str:
    return "None" if tensor is None else "value" if tensor.any() else "zero"


def _pattern(exact: Tensor, observed: Tensor) -> str:
    if not observed.any():
        return "all zeros"
    factor = float((observed * exact).sum() / exact.square().sum())
    # This only names an error that has been found, so the closeness decides no verdict.
    return f"off by a constant factor of {factor:.4g}" if torch.allclose(observed, factor * exact) else ""
