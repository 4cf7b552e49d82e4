"""The order in which a fault meets a level's cases. It is the same for every fault of a layer."""

import functools
import heapq
from itertools import combinations

from conformance.cases import LEVELS, Case, plan
from conformance.cases.program import module_count

PAIR_WORTH = 0.05  # of a new pair of values, against a new value


@functools.cache
def ordered(level: str, layer: str, kind: str) -> list[Case]:
    """The layer's cases of one kind: those that the level adds, and then those of the levels below."""
    below = ordered(LEVELS[LEVELS.index(level) - 1], layer, kind) if level != LEVELS[0] else []
    known = set(below)
    own = [case for case in plan(level) if (case.layer, _kind(case)) == (layer, kind) and case not in known]
    return _most_new_first(own) + below


def _kind(case: Case) -> str:
    return "ranks" if case.ranks else "fp8" if case.fp8 else "plain"


def _most_new_first(cases: list[Case]) -> list[Case]:
    """Greedily, by how many values and pairs of values a case is the first to have, for what it costs."""
    options = [case.id.split(":")[1:] for case in cases]
    seen: set[object] = set()

    def rank(number: int) -> tuple[float, float, int]:
        values = sum(option not in seen for option in options[number])
        pairs = sum(pair not in seen for pair in combinations(options[number], 2))
        price = cost(cases[number])
        return -(values + PAIR_WORTH * pairs) / price, price, number

    # A case's worth only falls, so a stale rank needs renewing only when it comes to the top.
    waiting = sorted(map(rank, range(len(cases))))
    order = []
    while waiting:
        fresh = rank(heapq.heappop(waiting)[-1])
        if waiting and fresh > waiting[0]:
            heapq.heappush(waiting, fresh)
            continue
        number = fresh[-1]
        seen.update(options[number], combinations(options[number], 2))
        order.append(cases[number])
    return order


def cost(case: Case) -> float:
    """Roughly, in calls of a small layer."""
    elements = sum(case.m_splits) * case.repeat * case.widest + sum(
        stage.out * stage.width for stage in case.description.projections
    )
    calls = case.micro * case.steps * max(module_count(case), 1 + (case.graph == "twice"))
    return 1 + calls * (1 + len(case.m_splits) / 2 + elements / 20_000)
