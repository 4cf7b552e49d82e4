"""Launches gemm_fp32.cu."""

from pathlib import Path

from fastimpl.kernels.gemm_problem import Layout, Problem
from fastimpl.runtime import Kernel

KERNELS = {
    layout: Kernel(Path(__file__).with_suffix(".cu"), "gemm_fp32", {"LAYOUT": int(layout)})
    for layout in Layout
}


def launch(problem: Problem) -> None:
    KERNELS[problem.layout](problem.tiles(64), 128, (problem.packed,), 0, problem.buffers)
