"""A case's configuration in words."""

from dataclasses import dataclass

from conformance.cases.case import Case
from conformance.layers.options import OPTIONS


@dataclass(frozen=True)
class Setting:
    """One option of a case. The meaning is plain text, with code between backticks."""

    name: str
    title: str
    value: str  # as `Case.options` spells it
    meaning: str
    is_default: bool


def in_words(case: Case) -> list[Setting]:
    """Every option that the case's layer has, defaults included, in the order of an id."""
    settings = []
    for name, value in case.options().items():
        is_default = getattr(case, name) == OPTIONS[name].default
        settings.append(Setting(name, OPTIONS[name].title, value, meaning_of(name, value), is_default))
    return settings


def meaning_of(name: str, value: str) -> str:
    """What one value of an option means. The value is spelled as by `Case.options`."""
    option = OPTIONS[name]
    if option.default is False:
        return option.about if value == "true" else "no"
    if not option.meanings:
        return option.about
    if value == "none" and isinstance(option.default, tuple):
        return "none"
    separator = "; then " if option.ordered else "; "
    return separator.join(option.meanings[word] for word in value.split("+"))
