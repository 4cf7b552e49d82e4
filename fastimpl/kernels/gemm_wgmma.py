"""Plans launches of gemm_wgmma.cu."""

from pathlib import Path

import torch

from fastimpl.kernels import gemm_pipeline
from fastimpl.kernels.gemm_plan import MapShape, Plan
from fastimpl.kernels.gemm_problem import Layout, Matrices, Problem
from fastimpl.runtime import Kernel, Target

KERNELS = {
    (layout, dtype): Kernel(
        Path(__file__).with_suffix(".cu"),
        "gemm_wgmma",
        {"LAYOUT": int(layout), "FP16": dtype is torch.float16, "SHARED_BYTES": gemm_pipeline.SHARED_BYTES},
    )
    for layout in Layout
    for dtype in (torch.bfloat16, torch.float16)
}


def plan(problem: Problem, gpu: Target) -> Plan:
    describe = _window_map if problem.layout is Layout.WGRAD else gemm_pipeline.matrix_map
    kernel = KERNELS[problem.layout, problem.a.lowest.dtype]
    return gemm_pipeline.plan(kernel, gpu, problem, (describe(problem.a), describe(problem.b)))


def _window_map(operand: Matrices) -> MapShape:
    """Coordinates (column, row of a 64-row window, the window's first row, 0): see `in_rows_of`."""
    pitch = operand.ld * 2
    return (operand.cols, 64, operand.rows, 1), (pitch, pitch, pitch), (64, 64, 1, 1)
