"""The three formats, and what a call says about its sequences' lengths. No value is read from the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastimpl.arguments import check_beside
from fastimpl.cast import contiguous
from fastimpl.kernels.attention import Sequences
from fastimpl.kernels.attention.problem import MAX_TOKENS

FORMATS = ("sbhd", "bshd", "thd")


class Share(NamedTuple):
    """Under context parallelism, a rank holds chunks `rank` and 2·`size` - 1 - `rank` of every sequence."""

    size: int = 1
    rank: int = 0


def batch_first(x: Tensor, format: str) -> Tensor:
    """A view as [batch, token, head, width]. Packed sequences are a batch of one."""
    if format == "thd":
        return x.unsqueeze(0)
    return x.transpose(0, 1) if format == "sbhd" else x


def in_format(x: Tensor, format: str) -> Tensor:
    """Undoes `batch_first`."""
    return x.squeeze(0) if format == "thd" else batch_first(x, format)


def batch_and_tokens(name: str, x: Tensor, format: str, share: Share) -> tuple[int, int]:
    """The first two sizes of `batch_first(x)`, checked."""
    if x.ndim != len(format):
        raise ValueError(
            f"{name} must have {len(format)} dimensions in {format!r}, got shape {list(x.shape)}"
        )
    batch, tokens = (
        (1, len(x)) if format == "thd" else (x.shape[format.index("b")], x.shape[format.index("s")])
    )
    if tokens * share.size > MAX_TOKENS:
        raise ValueError(f"{name} has {tokens * share.size} tokens, and the kernels take {MAX_TOKENS}")
    if share.size > 1 and format != "thd" and tokens % 2:
        raise ValueError(
            f"under context parallelism {name} holds two equal chunks, but it has {tokens} tokens"
        )
    return batch, tokens


def running_totals(name: str, cu_seqlens: Any, device: torch.device, count: int | None = None) -> Tensor:
    """`cu_seqlens` as the kernels read it, for `count` sequences if that is known."""
    check_beside(name, cu_seqlens, device, [torch.int32])
    if cu_seqlens.ndim != 1 or len(cu_seqlens) < 1 or (count is not None and len(cu_seqlens) != count + 1):
        sequences = "the sequences" if count is None else f"the {count} sequences"
        raise ValueError(
            f"{name} must have one entry more than {sequences}, got shape {list(cu_seqlens.shape)}"
        )
    return contiguous(cu_seqlens, torch.int32)


class Lengths(NamedTuple):
    """The arguments that describe the queries (`side` is "q") or the keys ("kv")."""

    side: str
    mask: Any
    cu_seqlens: Any
    cu_seqlens_padded: Any

    def sequences(
        self, batch: int, tokens: int, device: torch.device, format: str, padded: bool, share: Share
    ) -> Sequences:
        """`padded` is whether the mask's type has padding. For "thd", `batch` counts the sequences."""
        name, offsets = f"cu_seqlens_{self.side}", None
        if format == "thd" and not padded:
            raise ValueError("qkv_format='thd' needs one of the padding types as attn_mask_type")
        if self.cu_seqlens_padded is not None:
            if format != "thd":
                raise ValueError(f"{name}_padded is for qkv_format='thd', not {format!r}")
            offsets = running_totals(f"{name}_padded", self.cu_seqlens_padded, device, batch)
        if not padded:
            return Sequences(rank=share.rank, ranks=share.size)
        if self.cu_seqlens is not None or format == "thd":
            totals = running_totals(name, self.cu_seqlens, device, batch)
            return Sequences(totals, offsets, None, share.rank, share.size)
        if self.mask is None:
            raise ValueError(f"with a padding attn_mask_type, pass {name} or attention_mask")
        check_beside("attention_mask", self.mask, device, [torch.bool])
        shape = [batch, 1, 1, tokens * share.size]
        if list(self.mask.shape) != shape:
            raise ValueError(
                f"attention_mask must have shape {shape} for padding, got {list(self.mask.shape)}"
            )
        return Sequences(None, None, self.mask[:, 0, 0], share.rank, share.size)


def mask_pair(attention_mask: Any) -> tuple[Any, Any]:
    """The queries' padding mask, and the keys'."""
    masks = attention_mask if isinstance(attention_mask, tuple | list) else [attention_mask] * 2
    if len(masks) != 2:
        raise ValueError(f"attention_mask must be a tensor or a pair of them, got {len(masks)}")
    return masks[0], masks[1]
