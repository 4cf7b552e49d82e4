"""What is left of a case for a subject that lacks some of its options.

A refusal is any text that the subject likes, so the options to blame are found by trial: one is to blame if
the refusal changes when it returns to its default. The result depends on the case and the subject alone.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from conformance.cases.case import Case
from conformance.cases.rules import why_invalid
from conformance.layers.options import OPTIONS, OPTIONS_OF

# A default size may be larger than the case's own. Up to here, that costs no time worth counting.
_CHEAP_MULTIPLY_ADDS = 2**25
_MOST_GROWTH = 4

WhyRefused = Callable[[Case], str | None]  # tries a case on the subject; None if that takes it


@dataclass(frozen=True)
class Reduction:
    case: Case
    lacks: list[str]  # as the original's id spells them


def reduce(case: Case, refusal: str, why_refused: WhyRefused) -> Reduction | None:
    """The case without what the subject refuses. None if it refuses the layer itself, or its ranks."""
    barest = _barest(case)
    if barest == case or _alike(why_refused(barest), refusal):
        return None
    lacking: list[str] = []
    rest, objection = case, refusal
    while True:
        if not (blamed := _blame(rest, objection, why_refused)):
            return None
        lacking += blamed
        if not (smaller := without(case, lacking)):
            return None
        rest, next_objection = smaller, why_refused(smaller)
        if next_objection is None:
            break
        objection = next_objection
    # A refusal that quotes other options changes with them, so some may have been blamed wrongly.
    for name in lacking[:-1]:
        others = [other for other in lacking if other != name]
        if (larger := without(case, others)) and why_refused(larger) is None:
            rest, lacking = larger, others
    return Reduction(rest, [part for part in case.id.split(":")[1:] if part.partition("-")[0] in lacking])


def without(case: Case, names: Collection[str]) -> Case | None:
    """With those options at their defaults, and also the ones that need them.

    None if no valid case on as many ranks is left, or only a much larger one.
    """
    rest = replace(case, **{name: OPTIONS[name].default for name in names})
    if why_invalid(rest):
        rest = _valid_part(rest)
    if why_invalid(rest) or _work(rest) > max(_MOST_GROWTH * _work(case), _CHEAP_MULTIPLY_ADDS):
        return None
    return rest


def _valid_part(case: Case) -> Case:
    """Builds it up from the defaults, with each option that the rules allow beside those before it."""
    part, earlier = Case(case.layer, ranks=case.ranks), None
    while part != earlier:
        earlier = part
        for name in _set_options(case):
            larger = replace(part, **{name: getattr(case, name)})
            if larger != part and not why_invalid(larger):
                part = larger
    return part


def _work(case: Case) -> int:
    return case.description.multiply_adds(sum(case.m_splits)) * case.repeat


def _set_options(case: Case) -> list[str]:
    """Those that may be left out. Without its ranks, nothing is left of a parallel case."""
    options = OPTIONS_OF[case.layer]
    return [name for name in options if getattr(case, name) != options[name].default and name != "ranks"]


def _barest(case: Case) -> Case:
    if not case.ranks:
        return Case(case.layer)
    for name in reversed(_set_options(case)):
        case = without(case, [name]) or case
    return case


def _blame(case: Case, refusal: str, why_refused: WhyRefused) -> list[str]:
    """Leaves out one option after another, since several may meet the same refusal, until that changes."""
    gone: list[str] = []
    for name in _suspects(case, refusal):
        if rest := without(case, [*gone, name]):
            gone.append(name)
            if not _alike(why_refused(rest), refusal):
                return _narrowed(case, name, refusal, why_refused) or gone
    return []


def _narrowed(case: Case, name: str, refusal: str, why_refused: WhyRefused) -> list[str]:
    """The option, unless one of those that went with it is to blame. Nothing if it cannot go alone."""
    if not (rest := without(case, [name])):
        return []
    for other in reversed(_set_options(case)):
        went_along = other != name and getattr(rest, other) != getattr(case, other)
        if went_along and (larger := without(case, [other])) and not _alike(why_refused(larger), refusal):
            return [other]
    return [name]


def _suspects(case: Case, refusal: str) -> list[str]:
    """First those that the refusal mentions. Then the last first, as an option needs only earlier ones."""
    text = refusal.lower()
    words = {*re.findall(r"\w+", text), *re.findall(r"[a-z0-9]+", text)}

    def is_mentioned(name: str) -> bool:
        keyword = OPTIONS[name].keyword
        keywords = keyword(case) if callable(keyword) else [keyword]
        return not words.isdisjoint([name, *keywords])

    return sorted(_set_options(case), key=is_mentioned)[::-1]


def _alike(refusal: str | None, other: str) -> bool:
    """Apart from numbers, such as a size or the rank that spoke first."""
    return refusal is not None and re.sub(r"\d+", "", refusal) == re.sub(r"\d+", "", other)
