"""PTX for the simulator's tests, from NVRTC and from Triton. Neither needs a GPU."""

import functools
import importlib.util
import re
from pathlib import Path

import numpy as np
import torch

from fastimpl import simulator
from fastimpl.runtime.compiler import compile_kernel
from fastimpl.tensor_map import TensorMap

KERNELS = Path(__file__).parent / "kernels"

_TRITON_TYPES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint32: "u32",
    torch.int8: "i8",
    torch.uint8: "u8",
}


@functools.cache
def cuda_ptx(file, arch="sm_80"):
    """All the kernels of a file in kernels/, which are `extern "C"`."""
    texts = {path.name: path.read_text() for path in (KERNELS / file, *sorted(KERNELS.glob("*.cuh")))}
    first = re.search(r"^KERNEL (?:__\w+\(.*?\) )?(\w+)", texts[file], re.M)[1]
    cccl = Path(importlib.util.find_spec("cupy").origin).parent / "_core/include/cupy/_cccl"
    folders = ("cub", "libcudacxx", "thrust") if re.search("#include <cu(b|da)/", texts[file]) else ()
    return compile_kernel(texts, first, arch, [f"--include-path={cccl / folder}" for folder in folders]).ptx


def cuda_kernel(file, name, arch="sm_80", **options):
    return simulator.load(cuda_ptx(file, arch), **options).get_function(name)


def marked_lines(file, marker):
    """Such as {"hazards.cu:12"}: the lines whose comment has the word `marker`."""
    lines = enumerate((KERNELS / file).read_text().splitlines(), 1)
    found = {f"{file}:{number}" for number, line in lines if marker in line.partition("//")[2].split()}
    assert found
    return found


class Descriptor:
    """A host-side tensor descriptor for a Triton kernel."""

    def __init__(self, tensor, block, layout=None):
        self.tensor, self.block, self.layout = tensor, block, layout


class TritonLaunch:
    """A Triton kernel compiled for a GPU that is not there, with its arguments as Triton would pass them."""

    def __init__(self, function, arch, args, constants, **options):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource

        source = ASTSource
        if getattr(function, "is_gluon", bool)():
            from triton.experimental.gluon._runtime import GluonASTSource as source

        signature = dict(zip(function.arg_names, map(_triton_type, args), strict=False))
        signature |= dict.fromkeys(constants, "constexpr")
        aligned = {(i,): [["tt.divisibility", 16]] for i, arg in enumerate(args) if _is_multiple_of_16(arg)}
        compiled = triton.compile(
            source(function, signature, constants, aligned),
            target=GPUTarget("cuda", arch, 32),
            options=options,
        )
        self.compiled, self.args, self.constants = compiled, args, constants
        self.ptx, self.metadata = compiled.asm["ptx"], compiled.metadata

    def function(self, **options):
        return simulator.load(self.ptx, **options).get_function(self.metadata.name)

    def run(self, grid, function=None, buffers=()):
        layouts = iter(getattr(self.metadata, "tensordesc_meta", None) or ())
        args = [value for arg in self.args for value in _lowered(arg, layouts)]
        scratch = torch.empty(int(np.prod(grid)) * self.metadata.global_scratch_size + 128, dtype=torch.uint8)
        args += [scratch[-scratch.data_ptr() % 128 :], None]
        block = (32 * self.metadata.num_warps,)
        return (function or self.function())(grid, block, args, self.metadata.shared, buffers=buffers)


def _triton_type(arg):
    if isinstance(arg, Descriptor):
        layout = f",{arg.layout!r}" if arg.layout else ""
        return f"tensordesc<{_TRITON_TYPES[arg.tensor.dtype]}{list(arg.block)}{layout}>"
    if isinstance(arg, torch.Tensor):
        return "*" + _TRITON_TYPES[arg.dtype]
    return "fp32" if isinstance(arg, float) else "i32"


def _is_multiple_of_16(arg):
    return isinstance(arg, torch.Tensor) or (isinstance(arg, int) and arg % 16 == 0)


def _lowered(arg, layouts):
    if isinstance(arg, Descriptor):
        layout, tensor = next(layouts), arg.tensor
        tensor_map = TensorMap.of(tensor, layout["block_size"], (0, 32, 64, 128)[layout["swizzle"]])
        return [tensor_map, *map(np.int32, tensor.shape), *map(np.int64, tensor.stride())]
    return [
        arg if isinstance(arg, torch.Tensor) else np.float32(arg) if isinstance(arg, float) else np.int32(arg)
    ]
