"""Checks arguments against a PTX entry's parameters, and converts them.

Neither CuPy nor the driver checks anything: a Python int passed for a `float` would be launched as garbage.
"""

import enum
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastimpl.tensor_map import TensorMap

_PARAMETER = re.compile(r"\.param\b.*?\.([busf])(8|16|32|64)\b[^\[]*(?:\[(\d+)\])?", re.DOTALL)
_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}
_TENSOR_MAP_BYTES = 128


class Role(enum.Enum):
    """How an argument of some Python type fills a parameter."""

    TENSOR = enum.auto()
    NULL = enum.auto()
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    STRUCT = enum.auto()
    TENSOR_MAP = enum.auto()


@dataclass(frozen=True)
class Parameter:
    kind: str  # "integer" (pointers too), "float", "bits" (either) or "struct"
    size: int

    def __str__(self) -> str:
        if self.kind == "struct":
            return f"a struct of {self.size} bytes"
        if self.size == 8 and self.kind != "float":
            return "a pointer or a 64-bit integer"
        return f"a {8 * self.size}-bit {'value' if self.kind == 'bits' else self.kind}"

    def role_of(self, kind: type) -> Role | None:
        if self.kind == "struct":
            if issubclass(kind, TensorMap) and self.size == _TENSOR_MAP_BYTES:
                return Role.TENSOR_MAP
            return Role.STRUCT if issubclass(kind, np.void | bytes) else None
        if issubclass(kind, int | np.integer | np.bool_):
            return Role.FLOAT if self.kind == "float" else Role.INTEGER
        if issubclass(kind, float | np.floating):
            # A `__half` is declared as bits or as a 16-bit integer, depending on the compiler.
            return Role.FLOAT if self.kind != "integer" or (kind is np.float16 and self.size == 2) else None
        if self.size == 8 and self.kind != "float":
            if issubclass(kind, torch.Tensor):
                return Role.TENSOR
            return Role.NULL if kind is type(None) else None
        return None

    def code(self, role: Role) -> str:
        """The `struct` module's name for this parameter."""
        if self.kind == "struct":
            return f"{self.size}s"
        if role is Role.FLOAT:
            return _FLOAT_CODES[self.size]
        return _INTEGER_CODES[self.size] if role is Role.INTEGER else "Q"


class Signature:
    def __init__(self, ptx: str, entry: str, name: str) -> None:
        header = re.search(rf"\.entry\s+{re.escape(entry)}\s*\(([^)]*)\)", ptx)
        if header is None:
            raise ValueError(f"{name} is not a __global__ function")
        self.name = name
        self.parameters = [_parse(text) for text in header[1].split(",") if text.strip()]

    def roles(self, args: Sequence[Any]) -> list[Role]:
        """Depends only on the arguments' types, so that a caller can remember it."""
        if isinstance(args, torch.Tensor):
            raise TypeError(f"the args of {self.name} must be a tuple, even for one tensor: (x,)")
        if len(args) != len(self.parameters):
            raise TypeError(f"{self.name} takes {len(self.parameters)} arguments, but got {len(args)}")
        roles = []
        for position, (parameter, arg) in enumerate(zip(self.parameters, args, strict=True)):
            role = parameter.role_of(type(arg))
            if role is None:
                raise TypeError(
                    f"args[{position}] of {self.name} must be {parameter}, not {type(arg).__name__}"
                )
            roles.append(role)
        return roles

    def convert(self, position: int, role: Role, arg: Any) -> Any:
        """Numbers and structs as NumPy scalars of the parameter's size; anything else as it is."""
        parameter = self.parameters[position]
        if role is Role.INTEGER:
            value, half = int(arg), 1 << (8 * parameter.size - 1)
            if not -half <= value < 2 * half:  # PTX does not say whether it is signed
                raise OverflowError(f"args[{position}] of {self.name} is {value}, which is not {parameter}")
            return np.dtype(f"i{parameter.size}").type(value - 2 * half if value >= half else value)
        if role is Role.FLOAT:
            try:
                struct.pack("<" + parameter.code(role), arg)
            except OverflowError:
                raise OverflowError(f"args[{position}] of {self.name} is {arg}, beyond {parameter}") from None
            return np.dtype(f"f{parameter.size}").type(arg)
        if role is Role.STRUCT:
            data = arg if isinstance(arg, bytes) else arg.tobytes()
            if len(data) != parameter.size:
                raise TypeError(f"args[{position}] of {self.name} must be {parameter}, not of {len(data)}")
            return np.void(data)
        return arg


def _parse(text: str) -> Parameter:
    match = _PARAMETER.search(text)
    if match is None:
        raise ValueError(f"cannot read the PTX parameter {text.strip()!r}")
    letter, bits, count = match.groups()
    if count:
        return Parameter("struct", int(count) * int(bits) // 8)
    return Parameter({"f": "float", "b": "bits"}.get(letter, "integer"), int(bits) // 8)
