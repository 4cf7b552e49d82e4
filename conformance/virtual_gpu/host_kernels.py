"""torch's long sums as a GPU does them: as a tree, and for 16-bit numbers in fp32, with one rounding.

Some of the CPU's kernels sum in 16 bits, which would spoil a test's reference. Its products also have no
`out_dtype`, and on most CPUs are many times slower in 16 bits.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def _product(op: Any, /, *args: Any, out: Tensor | None = None, **scalars: Any) -> Tensor:
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    out_dtype = args[-1] if isinstance(args[-1], torch.dtype) else None
    dtype = operands[-1].dtype
    alike = operands[-2:] if out_dtype else [*operands, *([] if out is None else [out])]
    if dtype in _SIXTEEN_BITS and all(operand.dtype == dtype for operand in alike):
        operands = [operand.float() for operand in operands]
    elif out_dtype is None:
        return op(*operands, **scalars) if out is None else op(*operands, **scalars, out=out)
    result = op(*operands, **scalars).to(out_dtype or dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _in_place(op: Any, total: Tensor, /, *args: Any, **scalars: Any) -> Tensor:
    return _product(op, total, *args, out=total, **scalars)


def _in_fp32(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    dtype = args[0].dtype
    if dtype not in _SIXTEEN_BITS:
        return op(*args, **kwargs)
    results = op(*(arg.float() if getattr(arg, "dtype", None) == dtype else arg for arg in args), **kwargs)
    if isinstance(results, Tensor):
        return results.to(dtype)
    if op is torch.ops.aten.native_layer_norm.default:  # whose statistics stay in fp32
        return results[0].to(dtype), *results[1:]
    return tuple(None if result is None else result.to(dtype) for result in results)


KERNELS: dict[Any, Callable[..., Any]] = {
    getattr(op, overload): functools.partial(_product, op)
    for op in (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm)
    for overload in ("default", "out", "dtype", "dtype_out")
} | {
    torch.ops.aten.addmm_.default: functools.partial(_in_place, torch.ops.aten.addmm),
    torch.ops.aten.baddbmm_.default: functools.partial(_in_place, torch.ops.aten.baddbmm),
}
KERNELS |= {
    op.default: functools.partial(_in_fp32, op.default)
    for op in (
        torch.ops.aten._log_softmax,
        torch.ops.aten.embedding_dense_backward,
        torch.ops.aten.native_group_norm_backward,
        torch.ops.aten.native_layer_norm,
        torch.ops.aten.native_layer_norm_backward,
        torch.ops.aten.nll_loss_forward,
    )
}
# The CPU's softmax sums a row from left to right, and loses small terms that `sum`, or a GPU's tree, keeps.
KERNELS |= {
    op.default: decomposition_table[op.default]
    for op in (torch.ops.aten._softmax, torch.ops.aten._softmax_backward_data)
}
