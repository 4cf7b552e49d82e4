"""What a tensor is due to hold, and the clause under which it is judged."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from conformance.engine.bounds.balls import Ball, Sum
from conformance.engine.judge import patterns

VALUE_CLAUSES = {
    "input": "VAL-2",
    "weight": "VAL-3",
    "bias": "VAL-4",
    "gamma": "VAL-5",
    "beta": "VAL-5",
    "sink": "ATT-15",
}


@dataclass
class Expectation:
    """`exact` is the reference's value for `before` plus `parts`, stored in `dtype`.

    Each part may be rounded to `part_dtype`, and so may sums of parts.
    """

    clause: str
    exact: Tensor
    dtype: torch.dtype
    parts: list[Sum]
    part_dtype: torch.dtype = torch.float32
    before: Tensor | None = None
    splits: tuple[int, ...] = ()
    also: list[str] = field(default_factory=list)  # clauses that this comparison checks as well
    by_pattern: dict[str, str] = field(default_factory=dict)  # clauses that name one way of being wrong

    def total(self) -> Sum:
        terms = [part.maybe_rounded(self.part_dtype) for part in self.parts]
        if self.before is not None or not terms:
            before = torch.zeros_like(self.exact) if self.before is None else self.before
            terms.append(Sum.of(Ball.exact(before.nan_to_num(0, 0, 0))))
        return sum(terms[1:], terms[0]).with_partial_roundings(len(self.parts) - 1, self.part_dtype)


@dataclass
class Accumulation:
    """What a gradient held, and what has become due to it since."""

    before: Tensor | None
    parts: list[Sum]
    has_rows: bool  # whether any row stands behind the parts
    delayed: bool
    activation_dtype: torch.dtype

    def in_main_grad(self, exact: Tensor, dtype: torch.dtype) -> Expectation:
        due = Expectation("MG-1" if self.has_rows else "MG-12", exact, dtype, self.parts, dtype, self.before)
        if self.before is not None and not self.before.isfinite().all():
            due.by_pattern[patterns.OLD_NAN] = "MG-3"
        if dtype != self.activation_dtype:
            due.by_pattern[patterns.ROUNDED_EARLY] = "MG-6"
        if len(self.parts) > 1:
            due.by_pattern[patterns.USE_LOST] = "MG-10"
        if self.delayed:
            due.also = ["DW-3"]
        return due

    def in_grad(self, role: str, exact: Tensor, dtype: torch.dtype) -> Expectation:
        due = Expectation(VALUE_CLAUSES[role], exact, dtype, self.parts, self.activation_dtype, self.before)
        if not self.has_rows and role != "input":
            due.clause = "MG-12"
        elif self.delayed and (self.before is not None or len(self.parts) > 1):
            due.clause, due.also = "DW-3", [due.clause]
        return due
