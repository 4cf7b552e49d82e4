"""The host's side of pack.cuh: the dtypes that the memory-bound kernels take, and one kernel for each."""

from collections.abc import Iterable
from pathlib import Path

import torch

from fastimpl.runtime import Kernel
from fastimpl.runtime.targets import ARCHS

Variants = list[tuple[Kernel, tuple[str, ...]]]

PACK_BYTES = 16
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
BYTE_CODE = 3

ELEMENTS = {torch.float32: "float", torch.bfloat16: "Bf16", torch.float16: "Fp16"}


def kernel(source: str, name: str) -> Kernel:
    """Only a spelt-out `fmaf` is fused, so that the PTX fixes every rounding.

    A kernel that needs no template parameter has `template <int = 0>` and is named `kernel<>`, so that it is
    not compiled again with each of the others in its file.
    """
    options = ["--fmad=false", "--device-as-default-execution-space"]
    return Kernel(Path(__file__).with_name(source), name, options=options)


def kernel_per_dtype(source: str, template: str) -> dict[torch.dtype, Kernel]:
    """`template` has `{}` where the element type goes."""
    return {dtype: kernel(source, template.format(element)) for dtype, element in ELEMENTS.items()}


def portable(kernels: Iterable[Kernel]) -> Variants:
    return [(each, ARCHS) for each in kernels]


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
