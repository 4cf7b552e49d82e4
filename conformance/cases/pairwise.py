"""Greedy covering of every pair of option values."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import Any

from conformance.cases.axes import companions
from conformance.cases.case import Case
from conformance.cases.rules import objection

MOST_WORK = 20  # a small call counts about 2
Pair = tuple[tuple[str, Any], tuple[str, Any]]


def with_options(base: Case, options: dict[str, Any]) -> Case | None:
    """`base` with these options and what they need, or None if no such case exists."""
    case = replace(base, **options)
    needs = companions(case)
    if any(options.get(name, value) != value for name, value in needs.items()):
        return None
    case = replace(case, **needs)
    return None if objection(case) else case


def _pairs_of(case: Case, axes: Iterable[str]) -> Iterator[Pair]:
    return combinations([(name, getattr(case, name)) for name in axes], 2)


def missing_pairs(base: Case, axes: dict[str, list[Any]], cases: Iterable[Case]) -> list[Pair]:
    """The possible pairs that none of the cases has, in an order that is the same on every machine."""
    covered = {pair for case in cases if case.layer == base.layer for pair in _pairs_of(case, axes)}
    every = (
        ((a, first), (b, second))
        for a, b in combinations(axes, 2)
        for first, second in product(axes[a], axes[b])
    )
    return sorted((p for p in every if p not in covered and with_options(base, dict(p))), key=_shuffled)


def cover(base: Case, axes: dict[str, list[Any]], cases: Iterable[Case], most: int = 99) -> Iterator[Case]:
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
        start = next(iter(missing))
        chosen = dict(start)
        for name in sorted(axes.keys() - chosen.keys(), key=lambda name: _shuffled((start, name))):
            gains = [(gain(name, value, chosen), value) for value in axes[name]]
            for count, value in sorted(gains, key=lambda item: -item[0]):
                if count and len(chosen) < most and _affordable(with_options(base, chosen | {name: value})):
                    chosen[name] = value
                    break
        case = with_options(base, chosen)
        assert case
        for pair in _pairs_of(case, axes):
            missing.pop(pair, None)
        yield case


def _affordable(case: Case | None) -> bool:
    """Large sizes meet many calls in some case, but not all of them in the same one."""
    if case is None:
        return False
    calls = case.micro * case.steps * (1 + (case.graph not in ("single", "residual")))
    per_call = 1 + len(case.m_splits) / 2 + sum(case.m_splits) * case.widest / 2**13
    return calls * per_call <= MOST_WORK * (1 + case.fp8)


def _shuffled(item: object) -> bytes:
    return hashlib.sha256(repr(item).encode()).digest()
