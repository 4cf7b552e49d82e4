"""Plans launches of gemm_fp32.cu."""

from pathlib import Path

from fastimpl.kernels.gemm_plan import Plan
from fastimpl.kernels.gemm_problem import Layout, Problem
from fastimpl.runtime import Kernel

KERNELS = {
    layout: Kernel(Path(__file__).with_suffix(".cu"), "gemm_fp32", {"LAYOUT": int(layout)})
    for layout in Layout
}


def plan(problem: Problem) -> Plan:
    return Plan(KERNELS[problem.layout], problem.tiles(64), threads=128, shared_mem=0)
