"""Plans launches of gemm_mma.cu."""

from pathlib import Path

import torch

from fastimpl.kernels.gemm_plan import Plan
from fastimpl.kernels.gemm_problem import Layout, Problem
from fastimpl.runtime import Kernel

KERNELS = {
    (layout, dtype): Kernel(
        Path(__file__).with_suffix(".cu"), "gemm_mma", {"LAYOUT": int(layout), "FP16": dtype is torch.float16}
    )
    for layout in Layout
    for dtype in (torch.bfloat16, torch.float16)
}


def plan(problem: Problem) -> Plan:
    return Plan(
        KERNELS[problem.layout, problem.a.lowest.dtype], problem.tiles(128), threads=128, shared_mem=64 * 1024
    )
