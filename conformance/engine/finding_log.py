"""Gathers a case's verdicts into its record."""

import hashlib
from typing import Any

import numpy as np
from torch import Tensor

from conformance.contract import CLAUSES
from conformance.engine.signals import Malformed
from conformance.runs.records import Comparison, Finding, Record, Target

MOST_FINDINGS = 24
MOST_COMPARISONS = 120


class FindingLog:
    def __init__(self, digest: bool = True) -> None:
        self.step, self.action = 0, "construction"
        self.checked: dict[str, float | None] = {}
        self.findings: dict[tuple[str, str], Finding] = {}  # the first for each clause and tensor
        self._judged: set[tuple[str, str]] = set()  # clauses and tensors
        self.comparisons: list[Comparison] = []
        self.informative = False  # whether any value was checked that a lazy answer would have failed
        self.left_out = ""  # in words, what this subject was not checked for, though the case asks
        self._digest = hashlib.blake2b(digest_size=8) if digest else None

    def mark(self, *clauses: str, used: float | None = None, on: str = "") -> None:
        """Notes that these clauses were checked, on the tensor of that name."""
        for clause in clauses:
            self._judged.add((clause, on))
            shares = [share for share in (self.checked.get(clause), used) if share is not None]
            self.checked[CLAUSES[clause].id] = round(min(max(shares), 1e9), 4) if shares else None

    def show(self, tensor: str, expected: object, observed: object, ok: bool) -> None:
        """Adds a line to the table of expected against observed."""
        self.comparisons.append(Comparison(self.step, self.action, tensor, str(expected), str(observed), ok))

    def require(
        self,
        clause: str,
        tensor: str,
        expected: object,
        observed: object,
        target: Target | None = None,
        show: bool = False,
    ) -> bool:
        """A state verdict. One that holds appears in the table only if `show`."""
        ok = expected == observed
        self.mark(clause, on=tensor)
        if show or not ok:
            self.show(tensor, expected, observed, ok)
        if not ok:
            kind = CLAUSES[clause].kinds[0] if clause.startswith("REL") else "state"
            message = f"expected {expected}, found {observed}"
            self.add(Finding(clause, kind, self.step, tensor, message, target=target))
        return ok

    def malformed(self, error: Malformed) -> None:
        self.require(error.clause, error.tensor, error.expected, error.observed, error.target)

    def add(self, finding: Finding) -> None:
        self.mark(finding.clause)
        self.findings.setdefault((finding.clause, finding.tensor), finding)

    def compared(self, name: str, observed: Tensor, allowed: Any, accumulates: bool) -> None:
        """Hears of each comparison of values before its verdict, for a subclass to keep."""

    def absorb(self, observed: Tensor) -> None:
        """Adds a result to the digest. NaNs are all alike, and so are the two zeros."""
        if self._digest is None:
            return
        canonical = np.add(observed.cpu().numpy(), 0.0, order="C").ravel()
        np.putmask(canonical, np.isnan(canonical), np.nan)
        self._digest.update(canonical.data)

    def fill(self, record: Record) -> None:
        findings = list(self.findings.values())
        record.clauses = list(dict.fromkeys(finding.clause for finding in findings))
        firsts = {finding.clause: finding for finding in reversed(findings)}
        record.findings = [f for n, f in enumerate(findings) if n < MOST_FINDINGS or firsts[f.clause] is f]
        # A clause is not kept by a tensor that is wrong, even if the error was charged to another clause.
        wrong = {finding.tensor for finding in findings}
        doubtful = {clause for clause, tensor in self._judged if tensor in wrong} - set(record.clauses)
        record.checked = {clause: used for clause, used in self.checked.items() if clause not in doubtful}
        record.digest = self._digest.hexdigest() if self._digest else ""
        record.message = record.message or self.left_out
        if findings:
            first_wrong = next((n for n, line in enumerate(self.comparisons) if not line.ok), 0)
            record.steps = self.comparisons[max(0, first_wrong - MOST_COMPARISONS // 2) :][:MOST_COMPARISONS]
