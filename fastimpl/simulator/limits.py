"""The limits that a GPU's driver puts on a launch."""

import math

from fastimpl.simulator.assembler import Kernel
from fastimpl.simulator.layout import SHARED_START

Dim3 = tuple[int, int, int]

_GRID = (2**31 - 1, 65535, 65535)
_BLOCK = (1024, 1024, 64)
_THREADS = 1024
_REGISTERS = 65536
_STATIC_SHARED = 48 * 1024
_SHARED_KB = {70: 96, 75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # others have 99


def registers_per_thread(kernel: Kernel, threads: int, known: int | None) -> int:
    """What ptxas reported, or else the most that it could have used."""
    directives = kernel.routine.directives
    bound = math.prod(directives.get("maxntid") or directives.get("reqntid") or (threads,))
    blocks = math.prod(directives.get("minnctapersm", ()))
    most = min(_REGISTERS // max(_whole_warps(bound) * blocks, 1) // 8 * 8, 256)
    return -(-(known or min((most, *directives.get("maxnreg", ())))) // 8) * 8


def broken_limit(
    kernel: Kernel, arch: int, grid: Dim3, block: Dim3, shared_mem: int, registers: int
) -> str | None:
    directives, threads = kernel.routine.directives, math.prod(block)
    if not all(1 <= size <= most for size, most in zip(grid, _GRID, strict=True)):
        return f"the grid is {grid}, and each side must be from 1 to {_GRID}"
    if not all(1 <= size <= most for size, most in zip(block, _BLOCK, strict=True)) or threads > _THREADS:
        return f"the block is {block}; each side must be from 1 to {_BLOCK}, with at most {_THREADS} threads"
    if threads > (bound := math.prod(directives.get("maxntid", (_THREADS,)))):
        return f"the block has {threads} threads, and the kernel's launch bounds allow {bound}"
    if "reqntid" in directives and block != (*directives["reqntid"], 1, 1)[:3]:
        return f"the block is {block}, and the kernel requires {directives['reqntid']}"
    if math.prod(directives.get("reqnctapercluster", ())) > 1:
        return "the kernel needs a cluster of blocks, which the simulator does not have"
    if registers * _whole_warps(threads) > _REGISTERS:
        return f"{threads} threads of {registers} registers each are more than a block's {_REGISTERS}"
    if kernel.static_shared > _STATIC_SHARED:
        return (
            f"it has {kernel.static_shared} bytes of static shared memory, and the limit is {_STATIC_SHARED}"
        )
    shared, most = kernel.dynamic_start - SHARED_START + shared_mem, _SHARED_KB.get(arch, 99) * 1024
    if shared_mem < 0 or shared > most:
        return f"it asks for {shared} bytes of shared memory, and a block on sm_{arch} can have {most}"
    return None


def _whole_warps(threads: int) -> int:
    return -(-threads // 32) * 32
