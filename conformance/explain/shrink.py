"""Finds a smaller case that fails in the same way."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from conformance.cases import parse
from conformance.cases.case import Case
from conformance.cases.program import program
from conformance.cases.rank_rules import fixed_options
from conformance.cases.rules import why_invalid
from conformance.layers.options import OPTIONS, OPTIONS_OF
from conformance.runs.records import Finding, Record

COUNTS = ("steps", "micro", "ranks")
SIZES = ("repeat", "rows", "splits", "width", "out", "ffn", *(n for n, one in OPTIONS.items() if one.size))
# Around the edges of tiles and vectors, where a failure that depends on a size begins.
LANDMARKS = (1, 2, 3, 4, 8, 9, 16, 17, 32, 33, 64, 65, 96, 128, 129, 144, 256, 257)
# Options that cannot return to their defaults alone, and those that have to go with them.
TOGETHER = {
    "fused": ("main", "attach", "overwrite"),
    "steps": ("update", "drift", "resume"),
    "micro": ("schedule",),
    "activation": ("tuned", "no_offset", "no_limit"),
    "margin": ("overshoot",),
    "dtype": ("autocast",),
    "bias": ("unused",),
    "ln_out": ("unused",),
    "recompute": ("inside",),
    "sequence": ("unreduced",),
    "recipe": (
        "format",
        "history",
        "margin",
        "recent",
        "other_scales",
        "drift",
        "stored",
        "resume",
        "inside",
        "life",
        "override",
    ),
}


def action_at(record: Record, step: int) -> tuple[str, str]:
    """The kind of that step of the record's case, and its description."""
    case = parse(record.case)
    if case.ranks:
        return "ranks", next((line.action for line in record.steps if line.step == step), "on the ranks")
    steps = [(one.action, str(one)) for one in program(case)]
    return [("construction", "construction"), *steps, ("check", f"the check named {case.also}")][step]


def whole_of(case: Case, finding: Finding) -> str:
    """The input, the output or the whole tensor of parameters that the finding is about, if any."""
    owner = finding.target.owner.removeprefix("second.") if finding.target else ""
    parameter = case.description.parameters.get(owner)
    return parameter.whole if parameter else owner


def symptom(record: Record) -> tuple[str, ...] | None:
    """What two cases have in common if they fail in the same way. None if the case does not fail."""
    if record.outcome in ("crash", "timeout"):
        return (record.outcome,)
    if record.outcome == "error" and not record.findings:  # it surfaced late, at a step that is not known
        return record.outcome, record.message.partition(":")[0]
    if record.outcome not in ("fail", "error") or not record.findings:
        return None
    first = record.findings[0]
    # A name without what shrinking may change: the module, the piece, the expert, the call and the sizes.
    name = first.tensor.replace(first.target.owner, "") if first.target else first.tensor
    tensor = whole_of(parse(record.case), first) + re.sub(r"^second\.|\d+", "", name)
    if first.tensor == "exception":  # its type, and the function that raised it
        tensor = first.message.partition(":")[0] + "".join(re.findall(r"\(in (\w+), ", first.message)[-1:])
    return first.clause, tensor, action_at(record, first.step)[0]


def _looks(record: Record) -> str:
    return re.sub(r" of \S+$", "", record.findings[0].pattern) if record.findings else ""


@dataclass
class Shrinker:
    """Greedy: it takes every simplification that keeps the symptom, until none is left or time is up."""

    record: Record
    run: Callable[[Case], Record]
    deadline: float
    trials: int = 0
    finished: bool = True

    def __post_init__(self) -> None:
        self.case, self._symptom = parse(self.record.case), symptom(self.record)
        self._tried = {self.case}

    def shrink(self) -> Record:
        options = [name for name in OPTIONS_OF[self.case.layer] if name not in (*COUNTS, *SIZES)]
        self._reduce(["repeat", *COUNTS, *reversed(options)], keep_looks=False)
        # In a tiny tensor any error looks like a pattern, so from here on the pattern has to stay.
        self._reduce([*SIZES, *COUNTS, *options], keep_looks=True)
        return self.record

    def _reduce(self, names: list[str], keep_looks: bool) -> None:
        names = [name for name in names if name in OPTIONS_OF[self.case.layer]]
        start = None
        while start != self.case:
            start = self.case
            for name in names:
                while any(self._adopts(case, keep_looks) for case in _simpler(self.case, name)):
                    pass

    def _adopts(self, case: Case, keep_looks: bool) -> bool:
        if case in self._tried or why_invalid(case):
            return False
        if time.monotonic() > self.deadline:
            self.finished = False
            return False
        self._tried.add(case)
        self.trials += 1
        record = self.run(case)
        if symptom(record) != self._symptom or (keep_looks and _looks(record) != _looks(self.record)):
            return False
        self.case, self.record = case, record
        return True


def _simpler(case: Case, name: str) -> Iterator[Case]:
    """The case with simpler values of one option, the simplest first."""
    for value in _simpler_values(name, getattr(case, name)):
        alone = replace(case, **{name: value})
        companions: dict[str, Any] = {other: OPTIONS[other].default for other in TOGETHER.get(name, ())}
        for candidate in (alone, replace(alone, **companions)) if why_invalid(alone) else (alone,):
            yield replace(candidate, **fixed_options(candidate)) if candidate.ranks else candidate


def _simpler_values(name: str, value: Any) -> list[Any]:
    if name in SIZES and isinstance(value, tuple):
        fewer = [value[: len(value) // 2], *(value[:n] + value[n + 1 :] for n in range(min(len(value), 8)))]
        capped = [
            tuple(min(rows, most) for rows in value) for most in LANDMARKS if most < max(value, default=0)
        ]
        return [sizes for sizes in fewer if sizes or not OPTIONS[name].default] + capped
    if name in (*COUNTS, *SIZES):
        unset = [0] if value and name in SIZES and not OPTIONS[name].default else []
        return unset + [size for size in sorted({*LANDMARKS, value // 2}) if 0 < size < value]
    if name in ("frozen", "life"):
        return [value[:n] + value[n + 1 :] for n in range(len(value))]
    return [] if value == OPTIONS[name].default else [OPTIONS[name].default]
