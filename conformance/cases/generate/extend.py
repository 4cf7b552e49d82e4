"""Appends to the level files whatever `directed` and `axes` ask for and the files lack.

Run `python -m conformance.cases.generate.extend` after changing either. It never removes a case.
"""

import math
from collections.abc import Iterator
from pathlib import Path

from conformance.cases import LAYERS, LEVELS, plan
from conformance.cases.case import Case
from conformance.cases.generate import arguments, dense, directed, lives, operations, rank_cases, thresholds
from conformance.cases.generate.axes import HAND_OFF, NUMERICS, axes, branch_axes, fp8_axes
from conformance.cases.generate.pairwise import cover
from conformance.layers.options import takes
from conformance.layers.registry import DESCRIPTIONS

# Of one call. Sizes that suit one layer can be vast for one whose cost is quadratic in its rows.
MOST_MULTIPLY_ADDS = {"quick": 2**25, "standard": 2**29}


def wanted(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    """`have` grows while this runs, so that each covering adds only what is still missing."""
    most = MOST_MULTIPLY_ADDS.get(level, math.inf)
    candidates = _candidates(level, layer, have)
    return (case for case in candidates if case.description.multiply_adds(sum(case.m_splits)) <= most)


def _candidates(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    most_cases = DESCRIPTIONS[layer].most_cases
    if not DESCRIPTIONS[layer].has_rows:
        yield from operations.cases(level, layer, have)
    elif level == "quick":
        for group in (
            directed.one_at_a_time,
            directed.hand_off,
            directed.numerics,
            directed.corners,
            directed.scenarios,
            directed.fp8,
            directed.own_cases,
            directed.sequences,
            thresholds.quick,
        ):
            yield from group(layer)
        # Every value is paired only on one layer. `dense` pairs the main ones on every layer.
        if most_cases:
            yield from cover(Case(layer), axes(layer, NUMERICS), have)
            yield from cover(Case(layer, data="integers"), axes(layer, HAND_OFF), have, most=7)
        else:
            sizes = ["dtype", "width"] if not takes(layer, "fused") else ["splits", "splits_as", "fused"]
            yield from cover(Case(layer, data="outlier"), axes(layer, sizes), have)
        if takes(layer, "fused") and not most_cases:
            (small,) = directed.valid(layer, directed.grid(**directed.SMALL, data="integers", fused=True))
            yield from cover(small, branch_axes(layer), [c for c in have if c.fused and not c.fp8])
        yield from dense.cases(layer, have)
        yield from arguments.quick(layer)
        yield from lives.quick(layer)
    elif level == "standard":
        yield from directed.thorough(layer)
        yield from thresholds.standard(layer)
        yield from cover(Case(layer), axes(layer, NUMERICS), have)
        yield from cover(Case(layer, data="integers"), axes(layer, HAND_OFF), have, most=9)
        yield from cover(Case(layer), axes(layer, NUMERICS + HAND_OFF), have)
        if takes(layer, "fused"):
            base = Case(
                layer,
                recipe="delayed",
                steps=3,
                splits=(32, 0, 64) if takes(layer, "splits") else Case.splits,
            )
            yield from cover(base, fp8_axes(layer), [case for case in have if case.fp8])
        yield from arguments.standard(layer)
        yield from lives.standard(layer)
        yield from thresholds.whole_tiles(layer)
    else:
        yield from directed.huge(layer)


def additions(level: str) -> list[Case]:
    have = plan(level)
    known, count = set(plan("full")), len(have)
    for layer in LAYERS:
        for case in wanted(level, layer, have):
            if case not in known:
                known.add(case)
                have.append(case)
    if level == "standard":
        have += [case for case in rank_cases.cases() if case not in known]
    return have[count:]


def main() -> None:
    for level in LEVELS:
        new = additions(level)
        with (Path(__file__).parents[1] / "levels" / f"{level}.txt").open("a") as file:
            file.writelines(f"{case.id}\n" for case in new)
        print(f"{level}: {len(new)} cases added, {len(plan(level))} in all")


if __name__ == "__main__":
    main()
