"""How an option of a case is declared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from conformance.layers.description import Layer
from conformance.layers.registry import DESCRIPTIONS

Keywords = Callable[[Any], dict[str, Any]]  # of a case
Bases = type[Layer] | tuple[type[Layer], ...]


@dataclass(frozen=True)
class Option:
    default: Any
    title: str  # in words
    about: str  # of a switch, what holds if it is on
    meanings: dict[str, str]  # of each value. A switch and a number have none
    layers: tuple[str, ...]
    keyword: str | Keywords | None  # the description's field or the constructor's keyword that it sets
    recipe_keyword: Keywords | None  # those that it sets in the case's recipe
    reference: bool  # if not, it must make no difference, and the reference leaves it at its default
    ordered: bool  # its words are a sequence, and not a set
    size: bool  # a number, or several, that `explain` may make smaller

    @property
    def choices(self) -> list[str]:
        return list(self.meanings)


def option(
    default: Any,
    title: str,
    about: str,
    meanings: dict[str, str] | None = None,
    layers: Bases = Layer,
    unless: Bases = (),
    keyword: str | Keywords | None = None,
    recipe_keyword: Keywords | None = None,
    reference: bool = True,
    ordered: bool = False,
    size: bool = False,
) -> Any:
    """It applies to the descriptions that derive from `layers`, and to a wrapper only if that is named."""
    bases = layers if isinstance(layers, tuple) else (layers,)
    names = tuple(
        name
        for name, kind in DESCRIPTIONS.items()
        if (kind in bases if kind.wraps else issubclass(kind, bases) and not issubclass(kind, unless))
    )
    declared = Option(
        default, title, about, meanings or {}, names, keyword, recipe_keyword, reference, ordered, size
    )
    return field(default=default, metadata={"option": declared})
