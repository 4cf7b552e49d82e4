"""What Megatron-Core's own linear layers need to accumulate into `main_grad`. GPT's output layer is one.

The product comes from an extension of Apex's, which cannot be built or run without a GPU.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """The placeholder that autograd gets in place of a gradient that is in `main_grad`."""
    return (torch.zeros if zero else torch.empty)(shape, dtype=dtype, device="cuda")


def functions(package: ModuleType) -> dict[str, Any]:

    def wgrad_gemm_accum(inp: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
        dy, x = grad_output.flatten(0, -2), inp.flatten(0, -2)
        if package.__name__ == "fastimpl":
            gemm = package.kernels.gemm
            gemm.wgrad(dy.contiguous(), x.contiguous(), main_grad, gemm.Store.ADD)
        else:
            with torch.autocast(x.device.type, enabled=False):
                main_grad.add_(dy.float().T @ x.float())

    return dict.fromkeys(("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16"), wgrad_gemm_accum)
