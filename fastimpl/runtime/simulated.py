"""The launch for CPU tensors: the PTX that the GPU would get runs in the simulator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fastimpl.environment import environment
from fastimpl.runtime.compiler import Binary
from fastimpl.runtime.packing import Layout
from fastimpl.runtime.signature import Signature
from fastimpl.tensor_map import TensorMap


class SimulatedFunction:
    def __init__(self, binary: Binary, signature: Signature) -> None:
        self.name = signature.name
        self._binary = binary
        self._signature = signature
        self._registers = binary.registers if binary.log else None
        self._layouts: dict[tuple[type, ...], Layout] = {}

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int,
        buffers: Sequence[torch.Tensor],
    ) -> Any:
        check = environment("FASTIMPL_SIM_CHECK") != "0"
        function = _load(self._binary.ptx, self._binary.entry, self.name, self._registers, check)
        types = tuple(map(type, args))
        layout = self._layouts.get(types)
        if layout is None:
            layout = self._layouts[types] = Layout(self._signature, args, function.offsets)
        tensors = {position: args[position] for position in layout.tensors}
        for position in layout.maps:
            tensors[position] = args[position].tensor
        for position, tensor in tensors.items():
            if not tensor.is_cpu:
                raise ValueError(f"args[{position}] of {self.name} is on {tensor.device}, not on cpu")
        params = bytearray(function.param_bytes)
        layout.write(params, args, -1, TensorMap.encode_for_simulator)
        return function.launch(tuple(grid), tuple(block), bytes(params), tensors, shared_mem, buffers)


@functools.lru_cache(maxsize=512)
def _load(ptx: str, entry: str, name: str, registers: int | None, check: bool) -> Any:
    from fastimpl.simulator.module import cached_function

    function = cached_function(ptx, entry, registers, check)
    function.name = name  # for its faults, in place of the mangled one
    return function
