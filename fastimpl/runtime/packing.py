"""Lays a launch's arguments out in memory as `cuLaunchKernel` reads them. Needs no GPU."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from fastimpl.runtime.signature import Role, Signature
from fastimpl.tensor_map import TensorMap

_SLOT_ALIGNMENT = 16


class Packer:
    """For one tuple of argument types, on one thread: the types are checked once and the buffer is reused.

    The driver copies the arguments before a launch returns, also while a graph is being captured.
    """

    def __init__(self, signature: Signature, args: Sequence[Any]) -> None:
        self._signature = signature
        self._roles = signature.roles(args)
        self._tensors, self._nulls, self._structs, self._maps = (
            [position for position, role in enumerate(self._roles) if role is wanted]
            for wanted in (Role.TENSOR, Role.NULL, Role.STRUCT, Role.TENSOR_MAP)
        )
        self._sizes = [parameter.size for parameter in signature.parameters]
        layout, offsets = "<", []
        for parameter, role in zip(signature.parameters, self._roles, strict=True):
            offsets.append(struct.calcsize(layout))
            layout += f"{parameter.code(role)}{-parameter.size % _SLOT_ALIGNMENT}x"
        self._pack_into = struct.Struct(layout).pack_into
        self._values = ctypes.create_string_buffer(struct.calcsize(layout))
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self._address = ctypes.addressof(self._pointers)

    def pack(self, args: Sequence[Any], device: int, encode: Callable[[TensorMap], bytes]) -> int:
        """The address of an array that points at each argument, valid until the next call."""
        values = list(args)
        for position in self._tensors:
            tensor = values[position]
            if tensor.get_device() != device:
                raise self._wrong_device(position, tensor.device, device)
            values[position] = tensor.data_ptr()
        for position in self._nulls:
            values[position] = 0
        for position in self._structs:
            data = values[position]
            values[position] = data = data if isinstance(data, bytes) else data.tobytes()
            if len(data) != self._sizes[position]:
                self._signature.convert(position, Role.STRUCT, data)  # words the error
        for position in self._maps:
            if values[position].tensor.get_device() != device:
                raise self._wrong_device(position, values[position].tensor.device, device)
            values[position] = encode(values[position])
        try:
            self._pack_into(self._values, 0, *values)
        except (struct.error, OverflowError, TypeError):
            # An unsigned value with its top bit set, or a mistake, which `convert` words.
            for position, role in enumerate(self._roles):
                if role in (Role.INTEGER, Role.FLOAT):
                    values[position] = self._signature.convert(position, role, values[position])
            self._pack_into(self._values, 0, *values)
        return self._address

    def _wrong_device(self, position: int, found: object, device: int) -> ValueError:
        return ValueError(f"args[{position}] of {self._signature.name} is on {found}, not on cuda:{device}")
