"""Loading PTX and launching its kernels, in the manner of CuPy's `RawModule`."""

import contextlib
import functools
import gc
import hashlib
import math
import operator
import os
import pickle
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastimpl import cache
from fastimpl.environment import environment
from fastimpl.simulator import arguments, limits, native, waivers
from fastimpl.simulator.assembler import Kernel, assemble
from fastimpl.simulator.counters import COLUMNS, Counters
from fastimpl.simulator.errors import CannotSimulate, KernelFault, excerpt
from fastimpl.simulator.layout import ModuleMemory
from fastimpl.simulator.listing import Listing
from fastimpl.simulator.parser import parse
from fastimpl.simulator.syntax import Unit

_MOST_CONFIGS = 32


def load(ptx: str | bytes, check: bool = True, *, seed: int | None = None) -> "Module":
    """Parses `ptx`.

    `check=False` turns off the hazard checks and the counters; bounds, alignment, deadlocks and launch
    limits are always checked. With a `seed`, or FASTIMPL_SIM_SEED, warps and blocks run in a shuffled order.
    """
    return Module(ptx.decode(errors="replace") if isinstance(ptx, bytes) else ptx, check, seed)


def cached_function(ptx: str, name: str, registers: int | None, check: bool) -> "Function":
    """`load(ptx, check).get_function(name)`, through the disk cache.

    Assembling takes as long as dozens of small launches. With a cached kernel, the PTX is read only if a
    report or a counter needs its lines.
    """

    @functools.cache
    def assembled() -> Function:
        return load(ptx, check).get_function(name, registers=registers)

    def store(folder: Path) -> None:
        function = assembled()  # the addresses of a module's variables hold in this process only
        (folder / "kernel").write_bytes(pickle.dumps(None if function._memory.tensors else function._kernel))

    kernel = pickle.loads(
        (cache.entry("assembled", [_own_digest(), name, ptx], store) / "kernel").read_bytes()
    )
    if kernel is None:
        return assembled()
    assembled.cache_clear()  # a listing is many times the size of its kernel
    return Function(kernel, lambda: assembled()._listing(), ModuleMemory(Unit()), registers, check, None)


@functools.cache
def _own_digest() -> bytes:
    folder = Path(__file__).parent
    sources = sorted([*folder.glob("*.py"), *folder.glob("engine/*.?pp")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + np.__version__.encode()).digest()


def _require_text(ptx: object) -> None:
    if isinstance(ptx, os.PathLike) or (isinstance(ptx, str) and re.fullmatch(r"[^\n]{1,4096}\.ptx", ptx)):
        raise TypeError(f"ptx must be the PTX itself, not the path {str(ptx)!r}: pass Path(...).read_text()")
    if not isinstance(ptx, str):
        raise TypeError(f"ptx must be the PTX as str or bytes, not {type(ptx).__name__}")


class Module:
    def __init__(self, ptx: str, check: bool, seed: int | None) -> None:
        _require_text(ptx)
        with _no_garbage_collection():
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
        with _no_garbage_collection():
            kernel, statements = assemble(self._unit, routine, self._memory)
        listing = Listing(self._unit, statements)
        return Function(kernel, lambda: listing, self._memory, registers, self._check, self._seed)


class Function:
    def __init__(
        self,
        kernel: Kernel,
        listing: Callable[[], Listing],
        memory: ModuleMemory,
        registers: int | None,
        check: bool,
        seed: int | None,
    ) -> None:
        self.name = kernel.name
        self._kernel, self._listing, self._memory = kernel, listing, memory
        self._registers, self._check, self._seed = registers, check, seed
        self._program = native.Program(kernel.code)
        self._configs: dict[tuple[Any, ...], native.Config] = {}  # of recent launches that kept the limits
        self.offsets, self.param_bytes = [param.offset for param in kernel.params], kernel.param_bytes

    @property
    def opcodes(self) -> frozenset[str]:
        """Every instruction in the kernel and the functions that it calls, with its modifiers."""
        return frozenset(statement.opcode for statement in self._listing().statements)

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
        return self.launch(grid, block, *arguments.pack(self._kernel, args), shared_mem, buffers)

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        params: bytes,
        args: dict[int, torch.Tensor],
        shared_mem: int,
        buffers: Sequence[torch.Tensor],
    ) -> Counters | None:
        """The same, with the arguments at their `offsets` in `params`, and their tensors by position."""
        kernel, check = self._kernel, self._check
        config = self._config(_dim3(grid, "grid"), _dim3(block, "block"), operator.index(shared_mem))
        tensors = {f"args[{position}]": args[position] for position in sorted(args)}
        for position, tensor in enumerate(buffers):
            tensors[f"buffers[{position}]"] = tensor
        for variable, tensor in self._memory.tensors.items():
            tensors[f"{variable.name} (PTX line {variable.line})"] = tensor
        regions, elements = array("Q"), 0
        for name, tensor in tensors.items():
            regions.extend(arguments.region(name, tensor))
            elements += tensor.numel()
        config.params, config.param_bytes = params, len(params)
        config.regions, config.region_count = regions.buffer_info()[0], len(tensors)
        config.max_steps = _setting("FASTIMPL_SIM_MAX_STEPS") or limits.max_steps(elements, math.prod(grid))
        if not check:
            self._run(config, tensors, ())
            return None
        counts = np.zeros((len(kernel.code.instructions), len(COLUMNS)), np.uint64)
        config.counts = counts.ctypes.data
        config.free_memory = limits.memory_for_checks(sum(regions[1::4]) - sum(regions[::4]))
        self._run(config, tensors, waivers.in_force())
        return Counters(counts, lambda instruction: self._listing().line_and_opcode(instruction))

    def _config(self, grid: limits.Dim3, block: limits.Dim3, shared_mem: int) -> native.Config:
        seed = self._seed if self._seed is not None else _setting("FASTIMPL_SIM_SEED")
        key = grid, block, shared_mem, seed
        if (config := self._configs.get(key)) is None:
            if len(self._configs) >= _MOST_CONFIGS:
                self._configs.clear()
            config = self._configs[key] = self._configure(*key)
        return native.Config.from_buffer_copy(config)

    def _configure(
        self, grid: limits.Dim3, block: limits.Dim3, shared_mem: int, seed: int | None
    ) -> native.Config:
        kernel = self._kernel
        if (cluster := math.prod(kernel.directives.get("reqnctapercluster", ()))) > 1:
            raise CannotSimulate(
                f"{self.name}: unsupported: it runs in clusters of {cluster} blocks, and the simulator "
                "leaves out clusters"
            )
        registers = limits.registers_per_thread(kernel, math.prod(block), self._registers)
        if problem := limits.broken_limit(kernel, grid, block, shared_mem, registers):
            raise KernelFault(f"{self.name}: launch limit: {problem}", "launch limit")
        return native.Config(
            grid=grid,
            block=block,
            arch=kernel.arch,
            check=bool(self._check),
            shuffle=seed is not None,
            seed=seed or 0,
            shared_end=kernel.dynamic_start + shared_mem,
            dynamic_shared=shared_mem,
            registers=registers,
        )

    def _run(
        self, config: native.Config, tensors: dict[str, torch.Tensor], in_force: tuple[waivers.Waiver, ...]
    ) -> None:
        if in_force:
            waived_kinds = self._listing().waived_kinds(in_force)
            config.waived = waived_kinds.ctypes.data
        fault = self._program.run(config)
        for line in native.last_waived() if in_force else ():
            self._listing().record_waived(self.name, line, tensors, in_force)
        if fault:
            raise self._listing().fault(self.name, fault, tensors)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Loading makes many small objects. Looking for cycles among them and torch's would add half again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _dim3(sizes: Sequence[int], what: str) -> limits.Dim3:
    if not isinstance(sizes, (tuple, Sequence)) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"the {what} must be a tuple of one to three integers, not {sizes!r}")
    x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
    return x, y, z


def _setting(name: str) -> int | None:
    text = environment(name)
    if text and not re.fullmatch(r"[0-9]{1,19}", text):
        raise ValueError(f"{name} must be a whole number, not {text!r}")
    return int(text) if text else None
