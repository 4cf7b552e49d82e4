"""Literals, and the addresses of variables in each state space."""

import re
import struct
from dataclasses import dataclass

import torch

from fastimpl.simulator.parser import MAX_VARIABLE_BYTES, TYPE_BYTES
from fastimpl.simulator.syntax import Unit, Variable

# Mirrored in engine/machine.hpp.
LOCAL_WINDOW = 0x52 << 56
PARAM_WINDOW = 0x53 << 56
SHARED_START = 1024

_INTEGER = re.compile(
    r"([-+]?)(?:0[xX]([0-9a-fA-F]{1,16})|0[bB]([01]{1,64})|0([0-7]{1,22})|(\d{1,20}))U?", re.A
)
_HEX_FLOAT = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?", re.A)
_POINTER = re.compile(r"(?:generic\()?([A-Za-z_$%][\w$]*+)\)?(?:\+(\d{1,12}))?", re.A)


def literal(text: str, letter: str) -> int | None:
    """The bits of a number, as an operand of the kind that `letter` names; None if it is not a number."""
    if letter not in "fd" and (match := _INTEGER.fullmatch(text)):
        value = int(match[match.lastindex or 0], {2: 16, 3: 2, 4: 8, 5: 10}[match.lastindex or 0])
        return (-value if match[1] == "-" else value) % 2**64
    if match := _HEX_FLOAT.fullmatch(text):
        digits = match[2] or match[3]
        bits = int(digits, 16) ^ (bool(match[1]) << (4 * len(digits) - 1))
        if letter != ("d" if match[2] else "f"):
            return bits
        (number,) = struct.unpack(">f" if match[2] else ">d", bits.to_bytes(len(digits) // 2))
    elif _DECIMAL.fullmatch(text) and letter in "fd":
        number = float(text)
    else:
        return None
    try:
        return int.from_bytes(struct.pack(">f" if letter == "f" else ">d", number))
    except OverflowError:
        return None


@dataclass
class Space:
    """Hands out the addresses of one state space."""

    end: int = 0

    def place(self, size: int, align: int) -> int:
        start = self.end + -self.end % align
        self.end = start + size
        return start


class ModuleMemory:
    """The .global and .const variables. As on a GPU, they keep their values from launch to launch."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self.tensors: dict[Variable, torch.Tensor] = {}

    def address(self, variable: Variable) -> int:
        """Allocates the variable, and those that it points at, on first use. Raises ValueError."""
        unfilled = [] if variable in self.tensors else [self._allocate(variable)]
        while unfilled:
            next_one = unfilled.pop()
            data = bytearray(b"".join(self._value(text, next_one.type, unfilled) for text in next_one.values))
            if data:
                self.tensors[next_one][: len(data)] = torch.frombuffer(data, dtype=torch.uint8)
        return self.tensors[variable].data_ptr()

    def _allocate(self, variable: Variable) -> Variable:
        if variable.extern:
            raise ValueError(f"{variable.name} is defined in another module")
        if variable.size + sum(map(len, self.tensors.values())) > MAX_VARIABLE_BYTES:
            raise ValueError(f"a module's variables are limited to {MAX_VARIABLE_BYTES:,} bytes")
        room = torch.zeros(variable.size + variable.align, dtype=torch.uint8, device="cpu")
        self.tensors[variable] = room[-room.data_ptr() % variable.align :][: variable.size]
        return variable

    def _value(self, text: str, type_: str, unfilled: list[Variable]) -> bytes:
        bits = literal(text, {"f32": "f", "f64": "d"}.get(type_, "l"))
        if bits is None:
            pointer = _POINTER.fullmatch(text)
            target = self._unit.scope.variables.get(pointer[1]) if pointer else None
            if not pointer or not target or target.space not in ("global", "const"):
                raise ValueError("a variable's initial value is neither a number nor another's address")
            if target not in self.tensors:
                unfilled.append(self._allocate(target))
            bits = self.tensors[target].data_ptr() + int(pointer[2] or 0)
        return bits.to_bytes(8, "little")[: TYPE_BYTES[type_]]
