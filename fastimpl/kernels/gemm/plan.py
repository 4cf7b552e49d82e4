"""All that is decided about a launch, and the reuse of it by later dense calls.

Checking a dense GEMM and choosing its kernel costs the host several times as much as launching it, and
depends only on the `form` of its tensors. So a call whose form has been seen just fills in new addresses.
"""

import struct
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastimpl.environment import environment
from fastimpl.kernels.gemm.problem import Problem
from fastimpl.runtime import Kernel
from fastimpl.tensor_map import TensorMap

MapShape = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The dims, strides and box of a tensor map."""

Extra = tuple[tuple[Any, ...], tuple[Tensor, ...]]
"""New arguments in place of a plan's `more`, and the tensors that they point to."""

SWIZZLE = 128
# The start of a `Problem`: the `PerGroup` structs of a, b, c and bias. None has a table; only c has a stride.
_ADDRESSES = struct.Struct("8xQ8x 8xQ8x 8xQQ 8xQ8x")


def kernel(stem: str, defines: Mapping[str, object], name: str | None = None) -> Kernel:
    """The kernel of this folder's `stem`.cu, which may also include the headers that all kernels share."""
    folder = Path(__file__).parent
    return Kernel(folder / f"{stem}.cu", name or f"gemm_{stem}", defines, include_dirs=[folder.parent])


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_mem: int
    # Of A, B and C, for a kernel that takes maps. One that has no use for C's is given A's again.
    maps: tuple[MapShape, MapShape, MapShape | None] | None = None
    more: tuple[Any, ...] = ()  # The arguments after the problem.

    def launch(self, problem: Problem) -> "Launched":
        args = (problem.packed, *self.more)
        if self.maps is not None:
            a_shape, b_shape, c_shape = self.maps
            a = TensorMap(problem.a.lowest, *a_shape, SWIZZLE)
            b = TensorMap(problem.b.lowest, *b_shape, SWIZZLE)
            c = TensorMap(problem.c.lowest, *c_shape, SWIZZLE) if problem.c and c_shape else a
            args = (a, b, c, *args)
        self.kernel(self.blocks, self.threads, args, self.shared_mem, problem.buffers)
        return Launched(self, problem.packed[_ADDRESSES.size :])


class Launched(NamedTuple):
    """A launch without its addresses."""

    plan: Plan
    rest: bytes

    def again(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        bias: Tensor | None = None,
        c_step: int = 0,
        extra: Extra | None = None,
    ) -> None:
        """For a dense problem, on other tensors of the same form. `c_step` bytes lie between slices of K."""
        bias_address = 0 if bias is None else bias.data_ptr()
        addresses = _ADDRESSES.pack(a.data_ptr(), b.data_ptr(), c.data_ptr(), c_step, bias_address)
        kernel, blocks, threads, shared_mem, maps, more = self.plan
        buffers: tuple[Tensor, ...] = (a, b, c) if bias is None else (a, b, c, bias)
        if extra is not None:
            more, buffers = extra[0], buffers + extra[1]
        args = (addresses + self.rest, *more)
        if maps is not None:
            a_map, b_map = TensorMap._repeat(a, maps[0], SWIZZLE), TensorMap._repeat(b, maps[1], SWIZZLE)
            args = (a_map, b_map, TensorMap._repeat(c, maps[2], SWIZZLE) if maps[2] else a_map, *args)
        kernel(blocks, threads, args, shared_mem, buffers)


Multiply = Callable[[Problem], Launched]
Again = Callable[..., None]


def forced_path() -> str | None:
    return environment("FASTIMPL_GEMM")


def form(operation: Hashable, a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None) -> Hashable:
    """Everything that the checks and the plan of a dense call depend on."""
    return (
        (operation, environment("FASTIMPL_GEMM"), a.is_cpu and environment("FASTIMPL_SIM_ARCH")),
        (a.shape, a.stride(), a.dtype, a.device, a.data_ptr() % 16),
        (b.shape, b.stride(), b.dtype, b.device, b.data_ptr() % 16),
        (c.shape, c.stride(), c.dtype, c.device, c.data_ptr() % 16),
        None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device),
    )
