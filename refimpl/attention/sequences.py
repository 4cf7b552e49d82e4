"""Where the tokens of each sequence lie.

The formula works on [b, heads, s, width]. `Tokens` takes a caller's tensor to that form and back. It copies
only real tokens and leaves zeros elsewhere, so whatever padding holds reaches nothing.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMATS = ("sbhd", "bshd", "thd")


class Share(NamedTuple):
    """One rank's part in context parallelism.

    Each sequence is cut into 2·size equal chunks. Rank r holds chunk r and then chunk 2·size - 1 - r, so
    that every rank has the same amount of causal work.
    """

    size: int = 1
    rank: int = 0

    def positions(self, slots: Tensor, held: Tensor) -> Tensor:
        """The position in its sequence of each slot, where the rank has `held` slots of that sequence."""
        if self.size == 1:
            return slots.expand(len(held), -1)
        chunk = held[:, None] // 2
        first, second = self.rank * chunk, (2 * self.size - 1 - self.rank) * chunk
        return torch.where(slots < chunk, first + slots, second + slots - chunk)


@dataclass(frozen=True)
class Tokens:
    """The queries or the keys of one call, as b sequences of s slots."""

    rows: Tensor
    """[b, s]: each slot's row in the caller's tensor, once its token dimensions are flattened."""
    positions: Tensor
    """[b, s]: each slot's position in its sequence."""
    real: Tensor
    """[b, s]: False for padding."""
    lengths: Tensor
    """[b]: each sequence's real length, over all ranks."""
    held: Tensor
    """[b]: the rows that each sequence has in the caller's tensor, padding included."""

    @classmethod
    def of(cls, rows: Tensor, held: Tensor, lengths: Tensor, share: Share) -> "Tokens":
        slots = torch.arange(rows.shape[1], device=rows.device)
        positions = share.positions(slots, held)
        real = (slots < held[:, None]) & (positions < lengths[:, None])
        return cls(rows, positions, real, lengths, held)

    @classmethod
    def dense(cls, name: str, x: Tensor, format: str, lengths: Tensor | None, share: Share) -> "Tokens":
        """For "sbhd" and "bshd". Without `lengths`, no token is padding."""
        rows = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(x.shape[:2])
        if format == "sbhd":
            rows = rows.T
        batch, slots = rows.shape
        if share.size > 1 and slots % 2:
            raise ValueError(
                f"with context parallelism {name} must hold two equal chunks, not {slots} tokens"
            )
        held = torch.full((batch,), slots, device=x.device)
        return cls.of(rows, held, held * share.size if lengths is None else lengths, share)

    @classmethod
    def packed(cls, offsets: Tensor, lengths: Tensor, share: Share) -> "Tokens":
        """For "thd". Sequence i has the rows from offsets[i] to offsets[i + 1], and begins at the first."""
        held = offsets.diff() // share.size
        slots = torch.arange(largest(lengths if share.size == 1 else held), device=offsets.device)
        return cls.of(offsets[:-1, None] // share.size + slots, held, lengths, share)

    def on_rank(self, share: Share) -> "Tokens":
        """The tokens that another rank has in the same slots."""
        return Tokens.of(self.rows, self.held, self.lengths, share)

    def on_all_ranks(self, size: int) -> "Tokens":
        """The slots of every rank, one rank after the other."""
        ranks = [self.on_rank(Share(size, rank)) for rank in range(size)]
        positions = torch.cat([tokens.positions for tokens in ranks], dim=1)
        return replace(self, positions=positions, real=torch.cat([tokens.real for tokens in ranks], dim=1))

    def gather(self, x: Tensor) -> Tensor:
        """The caller's tensor as [b, heads, s, width]."""
        batched = x.new_zeros(*self.rows.shape, *x.shape[-2:])
        batched[self.real] = x.flatten(0, -3)[self.rows[self.real]]
        return batched.transpose(1, 2)

    def scatter(self, batched: Tensor, shape: torch.Size) -> Tensor:
        """[b, heads, s, width] as [*shape, heads·width], where `shape` has the caller's token dimensions."""
        tokens = batched.transpose(1, 2).flatten(2)
        x = tokens.new_zeros(shape.numel(), tokens.shape[-1])
        x[self.rows[self.real]] = tokens[self.real]
        return x.view(*shape, tokens.shape[-1])


def largest(counts: Tensor) -> int:
    return max(counts.tolist(), default=0)


def running_totals(name: str, cu_seqlens: Any, device: torch.device, batch: int | None = None) -> Tensor:
    """`cu_seqlens`, checked, as int64."""
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype != torch.int32:
        found = cu_seqlens.dtype if isinstance(cu_seqlens, Tensor) else type(cu_seqlens).__name__
        raise TypeError(f"{name} must be an int32 tensor, not {found}")
    if cu_seqlens.device != device:
        raise ValueError(f"{name} is on device {cu_seqlens.device}, but the input is on {device}")
    if cu_seqlens.ndim != 1 or len(cu_seqlens) == 0 or batch not in (None, len(cu_seqlens) - 1):
        wanted = "batch size + 1" if batch is None else batch + 1
        raise ValueError(f"{name} has shape {list(cu_seqlens.shape)}, not [{wanted}]")
    totals = cu_seqlens.long()
    if totals[0] != 0 or (totals.diff() < 0).any():
        raise ValueError(f"{name} must start at 0 and never decrease, but is {totals.tolist()}")
    return totals


def check_offsets(name: str, offsets: Tensor, rows: int, share: Share) -> None:
    """The sequences of a packed tensor lie inside it, and each can be shared among the ranks."""
    if share.size > 1 and (offsets % (2 * share.size)).any():
        raise ValueError(
            f"with context parallelism over {share.size} ranks, {name} must hold multiples of "
            f"{2 * share.size}, but is {offsets.tolist()}"
        )
    if offsets[-1] > rows * share.size:
        raise ValueError(f"{name} ends at {int(offsets[-1])}, but there are only {rows * share.size} tokens")


def unmasked_lengths(mask: Any, batch: int, slots: int, device: torch.device) -> Tensor:
    """The real lengths in a padding mask, where True marks padding."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"attention_mask must be a bool tensor or a pair of them, not {found}")
    if mask.device != device:
        raise ValueError(f"attention_mask is on device {mask.device}, but the input is on {device}")
    if mask.shape != (batch, 1, 1, slots):
        raise ValueError(f"a padding attention_mask has shape {list(mask.shape)}, not {[batch, 1, 1, slots]}")
    padding = mask[:, 0, 0]
    if (padding[:, :-1] & ~padding[:, 1:]).any():
        raise ValueError('padding must come last in attention_mask; use attn_mask_type="arbitrary" otherwise')
    return slots - padding.sum(dim=1)


@dataclass(frozen=True)
class Lengths:
    """What a call says about the lengths of its queries (`side` is "q") or of its keys ("kv")."""

    side: str
    mask: Tensor | None
    cu_seqlens: Tensor | None
    cu_seqlens_padded: Tensor | None
    max_seqlen: int | None

    def tokens(self, name: str, x: Tensor, format: str, padded: bool, share: Share) -> Tokens:
        """`padded` says whether the mask type is one of those with padding."""
        if format == "thd":
            if not padded:
                raise ValueError('qkv_format="thd" needs an attn_mask_type that begins with "padding"')
            return self._packed(x, share)
        if self.cu_seqlens_padded is not None:
            raise ValueError(f'cu_seqlens_{self.side}_padded needs qkv_format="thd", not {format!r}')
        batch, slots = (x.shape[0], x.shape[1]) if format == "bshd" else (x.shape[1], x.shape[0])
        lengths = self._dense(batch, slots * share.size, x.device) if padded else None
        return Tokens.dense(name, x, format, lengths, share)

    def _dense(self, batch: int, slots: int, device: torch.device) -> Tensor:
        name = f"cu_seqlens_{self.side}"
        if self.cu_seqlens is None:
            if self.mask is None:
                raise ValueError(f"a padding attn_mask_type needs {name} or attention_mask")
            return unmasked_lengths(self.mask, batch, slots, device)
        lengths = running_totals(name, self.cu_seqlens, device, batch).diff()
        if largest(lengths) > slots:
            raise ValueError(
                f"{name} has a sequence of {largest(lengths)} tokens, but there is room for {slots}"
            )
        return lengths

    def _packed(self, x: Tensor, share: Share) -> Tokens:
        name = f"cu_seqlens_{self.side}"
        offsets = running_totals(name, self.cu_seqlens, x.device)
        lengths = offsets.diff()
        if self.cu_seqlens_padded is not None:
            name = f"{name}_padded"
            offsets = running_totals(name, self.cu_seqlens_padded, x.device, len(lengths))
            if (offsets.diff() < lengths).any():
                raise ValueError(
                    f"{name} is {offsets.tolist()}, too tight for the lengths {lengths.tolist()}"
                )
        check_offsets(name, offsets, len(x), share)
        if self.max_seqlen is not None and self.max_seqlen < largest(lengths):
            raise ValueError(
                f"max_seqlen_{self.side} is {self.max_seqlen}, but a sequence has {largest(lengths)} tokens"
            )
        return Tokens.packed(offsets, lengths, share)
