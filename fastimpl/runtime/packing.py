"""Lays a launch's arguments out in memory, for the driver or for the simulator. Needs no GPU."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from fastimpl.runtime.signature import Role, Signature
from fastimpl.tensor_map import TensorMap

_SLOT_ALIGNMENT = 16


class Layout:
    """For one tuple of argument types, which are checked once. Each argument goes to its offset."""

    def __init__(self, signature: Signature, args: Sequence[Any], offsets: Sequence[int]) -> None:
        self._signature = signature
        self._roles = signature.roles(args)
        self.tensors, self._nulls, self._structs, self.maps = (
            [position for position, role in enumerate(self._roles) if role is wanted]
            for wanted in (Role.TENSOR, Role.NULL, Role.STRUCT, Role.TENSOR_MAP)
        )
        self._sizes = [parameter.size for parameter in signature.parameters]
        layout = "<"
        for parameter, role, offset in zip(signature.parameters, self._roles, offsets, strict=True):
            layout += f"{offset - struct.calcsize(layout)}x{parameter.code(role)}"
        self._pack_into = struct.Struct(layout).pack_into

    def write(
        self, buffer: Any, args: Sequence[Any], device: int, encode: Callable[[TensorMap], bytes]
    ) -> None:
        """`device` is a GPU's index, or -1 for the CPU."""
        values = list(args)
        for position in self.tensors:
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
        for position in self.maps:
            if values[position].tensor.get_device() != device:
                raise self._wrong_device(position, values[position].tensor.device, device)
            values[position] = encode(values[position])
        try:
            self._pack_into(buffer, 0, *values)
        except (struct.error, OverflowError, TypeError):
            # An unsigned value with its top bit set, or a mistake, which `convert` words.
            for position, role in enumerate(self._roles):
                if role in (Role.INTEGER, Role.FLOAT):
                    values[position] = self._signature.convert(position, role, values[position])
            self._pack_into(buffer, 0, *values)

    def _wrong_device(self, position: int, found: object, device: int) -> ValueError:
        wanted = "cpu" if device < 0 else f"cuda:{device}"
        return ValueError(f"args[{position}] of {self._signature.name} is on {found}, not on {wanted}")


class Packer(Layout):
    """As `cuLaunchKernel` reads arguments. It serves one thread, since the buffer is reused.

    The driver copies the arguments before a launch returns, also while a graph is being captured.
    """

    def __init__(self, signature: Signature, args: Sequence[Any]) -> None:
        slots = (parameter.size + -parameter.size % _SLOT_ALIGNMENT for parameter in signature.parameters)
        *offsets, size = accumulate(slots, initial=0)
        super().__init__(signature, args, offsets)
        self._values = ctypes.create_string_buffer(size)
        start = ctypes.addressof(self._values)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self._address = ctypes.addressof(self._pointers)

    def pack(self, args: Sequence[Any], device: int, encode: Callable[[TensorMap], bytes]) -> int:
        """The address of an array that points at each argument, valid until the next call."""
        self.write(self._values, args, device, encode)
        return self._address
