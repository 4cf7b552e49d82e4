"""Loading PTX and launching its kernels, in the manner of CuPy's `RawModule`."""

import math
import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fastimpl.simulator import arguments, limits, native
from fastimpl.simulator.assembler import assemble, describe
from fastimpl.simulator.counters import COLUMNS, Counters
from fastimpl.simulator.errors import KernelFault, excerpt
from fastimpl.simulator.layout import ModuleMemory
from fastimpl.simulator.parser import parse

_MAX_STEPS = 2**29  # of one block: some seconds, or 8 billion multiply-adds on tensor cores


def load(ptx: str | bytes, check: bool = True, *, seed: int | None = None) -> "Module":
    """Parses `ptx`.

    `check=False` turns off the hazard checks and the counters; bounds, alignment, deadlocks and launch
    limits are always checked. With a `seed`, or FASTIMPL_SIM_SEED, warps and blocks run in a shuffled order.
    """
    return Module(ptx.decode(errors="replace") if isinstance(ptx, bytes) else ptx, check, seed)


class Module:
    def __init__(self, ptx: str, check: bool, seed: int | None) -> None:
        self._unit = parse(ptx)
        self._memory = ModuleMemory(self._unit)
        self._check, self._seed = check, seed

    def get_function(self, name: str, *, registers: int | None = None) -> "Function":
        """`registers` is ptxas's count for one thread, which the PTX does not show."""
        routine = self._unit.routines.get(name)
        if not routine or not routine.is_kernel:
            kernels = ", ".join(r.name for r in self._unit.routines.values() if r.is_kernel)
            raise LookupError(
                f"the PTX has no kernel named {name!r}; it has: {excerpt(kernels, 400) or 'none'}"
            )
        return Function(self, name, registers)


class Function:
    def __init__(self, module: Module, name: str, registers: int | None) -> None:
        self.name = name
        self._module, self._unit, self._registers = module, module._unit, registers
        self._kernel = assemble(self._unit, self._unit.routines[name], module._memory)

    @property
    def opcodes(self) -> frozenset[str]:
        """Every instruction in the kernel and the functions that it calls, with its modifiers."""
        return frozenset(statement.opcode for statement in self._kernel.statements)

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        *,
        buffers: Sequence[torch.Tensor] = (),
    ) -> Counters | None:
        """Runs the kernel to its end, and returns its counters if the checks are on.

        `args` are CPU tensors, NumPy scalars (`np.void` for a struct), `TensorMap`s, and None for a null
        pointer. The kernel may touch the elements of those tensors and of `buffers`, and nothing else.
        """
        kernel, check = self._kernel, self._module._check
        config = self._configure(_dim3(grid, "grid"), _dim3(block, "block"), operator.index(shared_mem))
        params, tensors = arguments.pack(kernel, args)
        tensors |= {f"buffers[{position}]": tensor for position, tensor in enumerate(buffers)}
        tensors |= {f"{v.name} (PTX line {v.line})": t for v, t in self._module._memory.tensors.items()}
        regions = np.array([arguments.region(*named) for named in tensors.items()], np.uint64)
        counts = np.zeros((len(kernel.statements) if check else 0, len(COLUMNS)), np.uint64)
        config.params, config.param_bytes = params, len(params)
        config.regions, config.region_count = regions.ctypes.data, len(regions)
        config.counts = counts.ctypes.data if check else 0
        if fault := kernel.program.run(config):
            raise self._fault(fault, tensors)
        return Counters(counts, self._line_and_opcode) if check else None

    def _configure(self, grid: limits.Dim3, block: limits.Dim3, shared_mem: int) -> native.Config:
        module, kernel, arch = self._module, self._kernel, self._unit.arch
        registers = limits.registers_per_thread(kernel, math.prod(block), self._registers)
        if problem := limits.broken_limit(kernel, arch, grid, block, shared_mem, registers):
            raise KernelFault(f"{self.name}: launch limit: {problem}", "launch limit")
        seed = module._seed if module._seed is not None else _setting("FASTIMPL_SIM_SEED")
        return native.Config(
            grid=grid,
            block=block,
            arch=arch,
            check=bool(module._check),
            shuffle=seed is not None,
            seed=seed or 0,
            shared_end=kernel.dynamic_start + shared_mem,
            dynamic_shared=shared_mem,
            registers=registers,
            max_steps=_setting("FASTIMPL_SIM_MAX_STEPS") or _MAX_STEPS,
        )

    def _line_and_opcode(self, instruction: int) -> tuple[str, str]:
        statement = self._kernel.statements[instruction]
        return self._unit.source_line(statement), statement.opcode

    def _fault(self, report: str, tensors: dict[str, torch.Tensor]) -> KernelFault:
        kind, instruction, block, text, *quoted = report.split("\t", 4)

        def spell_out(match: re.Match[str]) -> str:
            if match[1]:
                return describe(self._unit, self._kernel.statements[int(match[1])])
            name, tensor = list(tensors.items())[int(match[2])]
            strides = "" if tensor.is_contiguous() else f", strides {list(tensor.stride())}"
            return f"{name} ({str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides})"

        text = re.sub(r"@(\d+)@|#(\d+)#", spell_out, f"@{instruction}@, in block {block}: {text}")
        return KernelFault(f"{self.name}: {kind} at {text}{excerpt(''.join(quoted), 400)}", kind)


def _dim3(sizes: Sequence[int], what: str) -> limits.Dim3:
    if not isinstance(sizes, Sequence) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"the {what} must be a tuple of one to three integers, not {sizes!r}")
    x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
    return x, y, z


def _setting(name: str) -> int | None:
    text = os.environ.get(name)
    if text and not re.fullmatch(r"[0-9]{1,19}", text):
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None
