"""Greedy covering of every pair of option values."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import Any

from conformance.cases.case import Case
from conformance.cases.generate.axes import companions
from conformance.cases.rules import why_invalid
from conformance.layers.options import takes

MOST_WORK = 20  # a small call counts about 2
Pair = tuple[tuple[str, Any], tuple[str, Any]]


def with_options(base: Case, options: dict[str, Any]) -> Case | None:
    """`base` with these options and what they need, or None if no such case exists."""
    case = replace(base, **options)
    needs = companions(case)
    if any(options.get(name, value) != value for name, value in needs.items()):
        return None
    if any(getattr(case, name) != value for name, value in needs.items()):
        case = replace(case, **needs)
    return None if why_invalid(case) else case


def _pairs_of(case: Case, axes: Iterable[str]) -> Iterator[Pair]:
    """The pairs that the case really exercises: beside a masking value, only those that it is part of."""
    masks = _masks(case)
    pairs = combinations([(name, getattr(case, name)) for name in axes], 2)
    return (pair for pair in pairs if not masks or masks <= {pair[0][0], pair[1][0]})


def _masks(case: Case) -> set[str]:
    """The options whose values leave no weight gradient to be wrong, whatever the others say."""
    empty = "splits" if takes(case.layer, "splits") else "rows"
    found = {
        empty: not sum(case.m_splits),
        "frozen": "weight" in case.frozen,
        "data": case.data == "nonfinite",
    }
    return {name for name, masking in found.items() if masking}


def missing_pairs(base: Case, axes: dict[str, list[Any]], cases: Iterable[Case]) -> list[Pair]:
    """The possible pairs that none of the cases has, in an order that is the same on every machine."""
    covered = {pair for case in cases if case.layer == base.layer for pair in _pairs_of(case, axes)}
    every = (
        ((a, first), (b, second))
        for a, b in combinations(axes, 2)
        for first, second in product(axes[a], axes[b])
    )
    return sorted((p for p in every if p not in covered and with_options(base, dict(p))), key=_shuffled)


def cover(
    base: Case,
    axes: dict[str, list[Any]],
    cases: Iterable[Case],
    most: int = 99,
    most_work: float = MOST_WORK,
) -> Iterator[Case]:
    """Cases that hold the pairs which `cases` lack, each with at most `most` options set for that.

    An option keeps its default unless another value covers more. So a subject that lacks one option is
    still checked on the others, and a failure has few suspects.
    """
    missing = dict.fromkeys(missing_pairs(base, axes, cases))
    position = {name: number for number, name in enumerate(axes)}

    def gain(name: str, value: Any, chosen: dict[str, Any]) -> int:
        pairs = (
            sorted([(name, value), other], key=lambda item: position[item[0]]) for other in chosen.items()
        )
        return sum(tuple(pair) in missing for pair in pairs)

    while missing:
        # A case with a masking value covers little else, so it gets no more of them than it starts with.
        start = next(iter(missing))
        chosen = dict(start)
        masks = _masks(replace(base, **chosen))
        for name in sorted(axes.keys() - chosen.keys(), key=lambda name: _shuffled((start, name))):
            gains = [(gain(name, value, chosen), value) for value in axes[name]]
            for count, value in sorted(gains, key=lambda item: -item[0]):
                wider = with_options(base, chosen | {name: value}) if count and len(chosen) < most else None
                if wider and _masks(wider) == masks and _work(wider) <= most_work * (1 + wider.fp8):
                    chosen[name] = value
                    break
        case = with_options(base, chosen)
        assert case
        for pair in _pairs_of(case, axes):
            missing.pop(pair, None)
        yield case


def _work(case: Case) -> float:
    """Large sizes meet many calls in some case, but not all of them in the same one."""
    calls = case.micro * case.steps * (1 + (case.graph not in ("single", "residual")))
    per_call = 1 + len(case.m_splits) / 2 + sum(case.m_splits) * case.widest / 2**13
    return calls * per_call


def _shuffled(item: object) -> bytes:
    return hashlib.sha256(repr(item).encode()).digest()
