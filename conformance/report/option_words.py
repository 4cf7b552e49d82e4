"""The options of cases in words, for causes and for the page's filters.

Ids are only split here, never checked: those of another version must show too, whatever their options.
"""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from conformance.cases.case import spell
from conformance.cases.configuration import meaning_of
from conformance.layers.options import OPTIONS, OPTIONS_OF
from conformance.text import count, inert

_MOST_VALUES = 3  # of an option in which the cases of a cause differ


def given(case: str) -> dict[str, str]:
    """The options that an id spells, with their values."""
    parts = (part.partition("-") for part in case.split(":")[1:])
    return {name: value if dash else "true" for name, dash, value in parts}


def title(name: str) -> str:
    return OPTIONS[name].title if name in OPTIONS else name


def shared_settings(cases: Iterable[str]) -> list[tuple[str, str]]:
    """The title and the meaning of each option that all of several cases set: usually the bug's trigger."""
    first, *others = map(given, dict.fromkeys(cases))
    shared = [name for name in first if others and all(name in options for options in others)]
    return [(title(name), _common(name, [options[name] for options in (first, *others)])) for name in shared]


def _common(name: str, values: list[str]) -> str:
    if _has_several(name):
        words = [word for word in values[0].split("+") if all(word in value.split("+") for value in values)]
        values = ["+".join(words)] if words else values
    if len(set(values)) > 1:
        commonest = Counter(value.replace("+", " and ") for value in values).most_common()
        shown = [f"{value} ({count(number, 'case')})" for value, number in commonest[:_MOST_VALUES]]
        return ", ".join(shown) + (", and others" if commonest[_MOST_VALUES:] else "")
    is_number = name in OPTIONS and not OPTIONS[name].meanings and OPTIONS[name].default is not False
    return values[0].replace("+", ", ") if is_number else _meaning(name, values[0]) or values[0]


def _has_several(name: str) -> bool:
    return name in OPTIONS and isinstance(OPTIONS[name].default, tuple) and bool(OPTIONS[name].meanings)


def _meaning(name: str, value: str) -> str:
    """Empty where this version does not know it, and where the title has said it all."""
    with contextlib.suppress(KeyError):
        meaning = meaning_of(name, value)
        return "" if meaning in ("no", "none") else meaning
    return ""


def describe(layers: Iterable[str], cases: Iterable[str]) -> dict[str, Any]:
    """For scripts/records.js: the options of each layer, and the meaning of each value that a case has."""
    names = {layer: list(OPTIONS_OF.get(layer, ())) for layer in layers}
    values: dict[str, set[str]] = defaultdict(set)
    for name, option in OPTIONS.items():
        if any(name in OPTIONS_OF.get(layer, ()) for layer in names):
            values[name].add(spell(option.default))
    for case in cases:
        for name, value in given(inert(case)).items():
            values[name].add(value)
    return {"layers": list(names.items()), "options": [(n, _option(n, seen)) for n, seen in values.items()]}


def _option(name: str, values: set[str]) -> dict[str, Any]:
    if _has_several(name):
        values = values | {word for value in values for word in value.split("+")}
    known = OPTIONS.get(name)
    return {
        "title": title(name),
        # Of a switch or a number, the meaning of a value says this already.
        "about": known.about if known and known.meanings else "",
        "default": spell(known.default) if known else "",
        "several": _has_several(name),
        # A search finds the cases that set an option by its title, and by the arguments that it stands for.
        "keywords": " ".join([known.title, *re.findall("`(.+?)`", known.about)]) if known else "",
        "meanings": [(value, _meaning(name, value)) for value in sorted(values)],
    }
