"""A case as plain data, and the id that spells it.

An id is the layer, then each option that differs from its default: `Linear:dtype-fp32:rows-33:fused`.
"""

import difflib
import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from conformance.errors import UsageError
from conformance.layers.description import Layer, Parameter
from conformance.layers.option import Option
from conformance.layers.options import OPTIONS, OPTIONS_OF, Options
from conformance.layers.recipes import RECIPES, Fp8Setting
from conformance.layers.registry import CLASSES, DESCRIPTIONS

MAX_ID_LENGTH = 20_000


@dataclass(frozen=True)
class Case(Options):
    @cached_property
    def id(self) -> str:
        parts = [self.layer]
        for name, option in OPTIONS.items():
            value = getattr(self, name)
            if value != option.default:
                parts.append(name if value is True else f"{name}-{spell(value)}")
        return ":".join(parts)

    def options(self) -> dict[str, str]:
        """Every option of this layer, defaults included, as an id would spell it."""
        return {name: spell(getattr(self, name)) for name in OPTIONS_OF[self.layer]}

    @cached_property
    def description(self) -> Layer:
        kind = DESCRIPTIONS[self.layer]
        return kind(
            **{key: value for key, value in self.settings().items() if key in kind.__dataclass_fields__}
        )

    def keywords(self) -> dict[str, Any]:
        """Only those of the constructor that the case needs, apart from the dtype and the device."""
        described = self.description.__dataclass_fields__
        others = {key: value for key, value in self.settings().items() if value and key not in described}
        return self.description.keywords() | others

    def for_reference(self) -> "Case":
        """Without the options that must make no difference."""
        return replace(self, **{name: one.default for name, one in OPTIONS.items() if not one.reference})

    @cached_property
    def trainable(self) -> dict[str, Parameter]:
        parameters = self.description.parameters
        weights = [name for name, parameter in parameters.items() if parameter.role == "weight"]
        places = {"first": 0, "middle": len(weights) // 2, "last": -1}
        singled_out = {weights[at] for word, at in places.items() if word in self.frozen}
        return {n: p for n, p in parameters.items() if p.role not in self.frozen and n not in singled_out}

    @property
    def m_splits(self) -> tuple[int, ...]:
        """Rows of each group before `repeat`. A dense layer is one group."""
        kind = DESCRIPTIONS[self.layer]
        if kind.grouped:
            return self.splits
        return (self.rows if kind.has_rows else self.description.own_rows,)

    @property
    def world_size(self) -> int:
        return self.ranks + self.subgroup

    @property
    def fp8(self) -> bool:
        return self.recipe != "none"

    @property
    def draws(self) -> bool:
        """Whether it has dropout of any kind."""
        return {self.dropout, self.hidden_dropout, self.drop_path} != {"0"}

    @property
    def fp8_setting(self) -> Fp8Setting:
        return self.setting_under(self.recipe)

    def setting_under(self, recipe: str) -> Fp8Setting:
        return Fp8Setting(recipe, self.format, self.other_scales)  # type: ignore[arg-type]

    @property
    def recipes(self) -> list[str]:
        """The first, and each that its life changes to."""
        return [recipe for recipe in (self.recipe, *self.life) if recipe in RECIPES]

    @cached_property
    def widths(self) -> list[int]:
        """Of every input and every stage's result."""
        return [shape[-1] for shape in self.description.shapes(sum(self.m_splits)).values()]

    @property
    def widest(self) -> int:
        """The most elements that a tensor has for each row."""
        if self.description.has_rows:
            return max(self.widths)
        return max(map(math.prod, self.description.shapes(0).values())) // max(sum(self.m_splits), 1) + 1

    @property
    def size(self) -> int:
        """Orders cases from simple to complex: by the options set, and then by the amount of data."""
        elements = sum(self.m_splits) * self.repeat * self.widest * self.micro * self.steps
        return 100 * self.id.count(":") + elements.bit_length()


def spell(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        return "+".join(map(str, value)) or "none"
    return str(value)


def read_id(case_id: str) -> Case:
    """The case that an id spells. Whether its options go together is for `rules` to say."""
    if len(case_id) > MAX_ID_LENGTH:
        raise UsageError(f"a case id has at most {MAX_ID_LENGTH:,} characters; this has {len(case_id):,}")
    layer, *parts = case_id.split(":")
    try:
        if layer not in CLASSES:
            raise ValueError(_unknown("layer", layer, list(CLASSES)))
        known = list(OPTIONS_OF[layer])
        values: dict[str, Any] = {}
        for part in parts:
            name, dash, text = part.partition("-")
            if name not in known:
                if meant := [f"{one}-{part}" for one in known if part in OPTIONS[one].choices]:
                    raise ValueError(f"{part!r} is no option of {layer}; did you mean {' or '.join(meant)}?")
                raise ValueError(_unknown(f"option of {layer}", name, known))
            if name in values:
                raise ValueError(f"{name} is given twice")
            values[name] = _read_value(name, OPTIONS[name], text if dash else None)
    except ValueError as error:
        raise UsageError(f"bad case id {case_id!r}: {error}") from None
    return Case(layer, **values)


def _read_value(name: str, option: Option, text: str | None) -> Any:
    if option.default is False:
        if text is not None:
            raise ValueError(f"{name} takes no value")
        return True
    if text is None:
        raise ValueError(f"{name} needs a value, as in {name}-{spell(option.default)}")
    many = isinstance(option.default, tuple)
    words = text.split("+") if many else [text]
    choices = option.choices
    for word in words:
        if choices and word not in choices:
            raise ValueError(_unknown(f"value of {name}", word, choices))
        if not choices and not re.fullmatch(r"[0-9]{1,12}", word):
            raise ValueError(f"{name} needs a whole number of at most 12 digits, not {word!r}")
    if option.ordered:
        return tuple(words)
    values = [choice for choice in choices if choice in words] if choices else [int(word) for word in words]
    return tuple(values) if many else values[0]


def _unknown(what: str, word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
    return f"{word!r} is no {what}; {hint}"
