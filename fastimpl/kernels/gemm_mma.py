"""Launches gemm_mma.cu."""

from pathlib import Path

import torch

from fastimpl.kernels.gemm_problem import Layout, Problem
from fastimpl.runtime import Kernel

KERNELS = {
    (layout, dtype): Kernel(
        Path(__file__).with_suffix(".cu"), "gemm_mma", {"LAYOUT": int(layout), "FP16": dtype is torch.float16}
    )
    for layout in Layout
    for dtype in (torch.bfloat16, torch.float16)
}


def launch(problem: Problem) -> None:
    kernel = KERNELS[problem.layout, problem.a.lowest.dtype]
    kernel(problem.tiles(128), 128, (problem.packed,), 64 * 1024, problem.buffers)
