"""Looks opcodes up in the engine's instruction table. engine/table.hpp explains its notation."""

import functools
from typing import NamedTuple

from fastimpl.simulator import native


class Slot(NamedTuple):
    """One operand of an entry."""

    letter: str
    length: int
    optional: bool


class Form(NamedTuple):
    entry: int
    flags: int
    slots: tuple[Slot, ...]


class _Table:
    def __init__(self, text: str) -> None:
        self.patterns: dict[str, list[tuple[int, list[list[str]], list[str], str]]] = {}
        self.modifiers: dict[str, int] = {}
        self.specials: dict[str, int] = {}
        entries = 0
        for line in text.splitlines():
            kind, name, detail = line.split("\t")
            if kind == "modifier":
                self.modifiers[name] = int(detail)
            elif kind == "special":
                self.specials[name] = len(self.specials)
            else:
                opcode, *optional = name.split()
                required = [word.split("|") for word in opcode.split(".")]
                for first in required[0]:
                    self.patterns.setdefault(first, []).append((entries, required, optional, detail))
                entries += 1


@functools.cache
def _table() -> _Table:
    return _Table(native.engine().sim_table().decode())


def special_register(name: str) -> int | None:
    return _table().specials.get(name)


@functools.lru_cache(maxsize=4096)
def forms(opcode: str) -> tuple[Form, ...]:
    """The entries that spell `opcode`, in the table's order. They differ in their operands."""
    words = opcode.split(".")
    flags = 0
    for word in words:
        flags |= _table().modifiers.get(word, 0)
    return tuple(
        Form(entry, flags, tuple(Slot(s[0], int(s[1:].rstrip("?") or 1), "?" in s) for s in operands.split()))
        for entry, required, optional, operands in _table().patterns.get(words[0], ())
        if _spells(words, required, optional)
    )


def _spells(words: list[str], required: list[list[str]], optional: list[str]) -> bool:
    found = 0
    for word in words:
        if found < len(required) and word in required[found]:
            found += 1
        elif word not in optional and not any(o[-1] == "*" and word.startswith(o[:-1]) for o in optional):
            return False
    return found == len(required)
