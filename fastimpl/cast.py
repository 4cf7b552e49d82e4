"""Bringing tensors to the dtype and the layout that a kernel takes."""

from typing import Any

import torch
from torch import Tensor

from fastimpl.eager import eager
from fastimpl.kernels import elementwise


def contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` itself if it is contiguous and of `dtype`, else a copy that is. Autograd does not see it."""
    if tensor.dtype is dtype and tensor.is_contiguous():
        return tensor
    # `z.conj().imag` is a strided view whose sign is only a flag.
    return elementwise.converted(tensor.resolve_neg(), dtype)


def with_dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` itself if its last stride is 1, whatever the others are, else a contiguous copy."""
    return tensor if tensor.stride(-1) == 1 else contiguous(tensor, tensor.dtype)


def rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` itself if it is of `dtype`, else a copy that is, with its dimensions in the same order."""
    if tensor.dtype is dtype:
        return tensor
    result = torch.empty_like(tensor, dtype=dtype)
    elementwise.copy(result, tensor)
    return result


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    result = torch.empty(shape, dtype=dtype, device=device)
    elementwise.fill(result)
    return result


def as_rows(tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """A contiguous [rows, width] matrix of `dtype`."""
    if not (tensor.dtype is dtype and tensor.is_contiguous()):
        tensor = contiguous(tensor, dtype)
    if tensor.ndim == 2 and tensor.shape[1] == width:
        return tensor
    return tensor.view(-1, width)


def shaped(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`rows` as an output of an autograd function, which callers could not modify if it were a view."""
    return rows if rows.shape == shape else rows.view(shape).detach()


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dtypes = [tensor.dtype for tensor in tensors]
        results = _cast_all(list(tensors), [dtype] * len(tensors))
        ctx.mark_non_differentiable(
            *(r for r, t in zip(results, tensors, strict=True) if not t.requires_grad)
        )
        return tuple(results)

    @staticmethod
    @eager
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        used = [i for i, grad in enumerate(grads) if grad is not None]
        results = _cast_all([grad for grad in grads if grad is not None], [ctx.dtypes[i] for i in used])
        return None, *map(dict(zip(used, results, strict=True)).get, range(len(grads)))


def _cast_all(tensors: list[Tensor], dtypes: list[torch.dtype]) -> list[Tensor]:
    results = [t.new_empty(t.shape, dtype=dtype) for t, dtype in zip(tensors, dtypes, strict=True)]
    elementwise.copy_many(results, [contiguous(tensor, tensor.dtype) for tensor in tensors])
    return results


def differentiable_cast(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The tensors in `dtype`, in one launch each way. If they all have it, they are returned as they are."""
    if all(tensor.dtype is dtype for tensor in tensors):
        return list(tensors)
    return list(_Cast.apply(dtype, *tensors))
