"""Rotary position embeddings: the angles, and the rotation by them."""

from collections.abc import Callable
from numbers import Integral
from typing import Self

import torch
from torch import Tensor

from ..arguments import Device, check_choice, check_dtype, check_size, choose_device
from ..eager import eager
from ..precision import result, wide_dtype, widen
from .arguments import check_format, check_number, check_tensor
from .sequences import FORMATS, Share, Tokens, check_offsets, running_totals


class RotaryPositionEmbedding(torch.nn.Module):
    """The angles position·base^(-2k/r) for k < r/2, each twice, as [max_seq_len, 1, 1, r].

    r is `dim`·`rotary_percent`. The angles are fp32, or float64 if `params_dtype` is. A cast of the model to
    16 bits leaves them so: bf16 could not tell position 256 from 257.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
        *,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        super().__init__()
        width = int(check_size("dim", dim) * check_number("rotary_percent", rotary_percent, 0, 1))
        if width == 0:
            raise ValueError(f"rotary_percent={rotary_percent} leaves none of dim ({dim}) to rotate")
        if check_number("rotary_base", rotary_base, least=0) == 0:
            raise ValueError("rotary_base must be positive, not 0")
        factor = seq_len_interpolation_factor
        if factor is not None and check_number("seq_len_interpolation_factor", factor, least=0) == 0:
            raise ValueError("seq_len_interpolation_factor must be positive, not 0")
        if pretrained_max_position_embeddings is not None:
            check_size("pretrained_max_position_embeddings", pretrained_max_position_embeddings)
        check_dtype("params_dtype", params_dtype or torch.float32)
        self.seq_len_interpolation_factor = factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved

        exponents = torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width
        dtype = wide_dtype(params_dtype or torch.float32)
        self.register_buffer("inv_freq", (rotary_base**-exponents).to(choose_device(device), dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.dtype != wide_dtype(self.inv_freq.dtype):
            self.inv_freq = before.to(self.inv_freq.device)
        return self

    @eager
    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """For the positions from `offset` on."""
        check_size("max_seq_len", max_seq_len)
        if isinstance(offset, bool) or not isinstance(offset, Integral):
            raise TypeError(f"offset must be an integer, not {offset!r}")
        inv_freq = widen(self.inv_freq)
        positions = torch.arange(offset, offset + max_seq_len, device=inv_freq.device).to(inv_freq.dtype)
        angles = (positions / self._compression(max_seq_len))[:, None] * inv_freq
        twice = angles.repeat_interleave(2, dim=-1) if self.interleaved else angles.repeat(1, 2)
        return twice[:, None, None, :]

    def _compression(self, max_seq_len: int) -> float:
        """Interpolation, which needs both its options, squeezes the positions into the pretrained range."""
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is None or pretrained is None:
            return 1
        return max(factor, max_seq_len / pretrained)


@eager
def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Turn each pair (a, b) of `t` into (a·cos - b·sin, b·cos + a·sin). Rounds once, to t's dtype.

    `freqs` is [positions, 1, 1, r]. The pairs are the columns (k, k + r/2), or (2k, 2k + 1) if `interleaved`.
    Columns from r on pass through, and so do the rows of a "thd" tensor that follow its last sequence.
    Each sequence counts from `start_positions`, or from 0. If `fused`, `freqs` gets no gradient.
    """
    check_operands(t, freqs, tensor_format)
    tokens = tokens_of(t, tensor_format, cu_seqlens, share_of(cp_size, cp_rank))
    positions = (tokens.positions + starts_of(start_positions, tokens))[tokens.real]
    if ((positions < 0) | (positions >= len(freqs))).any():
        raise ValueError(
            f"freqs has the positions below {len(freqs)}, but t and start_positions need those from "
            f"{int(positions.min())} to {int(positions.max())}"
        )

    x = widen(t).flatten(0, -3)
    angles = (freqs.detach() if fused else freqs).to(x.dtype)[positions, 0]
    rows, width = tokens.rows[tokens.real], freqs.shape[-1]
    y = x.clone()
    y[rows, :, :width] = rotate(x[rows, :, :width], angles, interleaved)
    return result(y.view(t.shape), t.dtype)


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    return x * torch.cos(angles) + quarter_turn(x, interleaved) * torch.sin(angles)


def quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """(-b, a) for each pair (a, b)."""
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([-b, a], dim=-1)


def check_operands(t: Tensor, freqs: Tensor, format: str) -> None:
    check_choice("tensor_format", format, FORMATS)
    if not isinstance(t, Tensor):
        raise TypeError(f"t must be a tensor, not {type(t).__name__}")
    check_dtype("the dtype of t", t.dtype)
    check_format("t", t, format)
    check_tensor("freqs", freqs, t.device)
    if freqs.ndim != 4 or freqs.shape[1:3] != (1, 1) or freqs.shape[3] not in range(2, t.shape[-1] + 1, 2):
        raise ValueError(
            f"freqs has shape {list(freqs.shape)}, not [positions, 1, 1, r] with r even and at most "
            f"the width of t, {t.shape[-1]}"
        )


def share_of(cp_size: int, cp_rank: int) -> Share:
    if cp_rank not in range(check_size("cp_size", cp_size)):
        raise ValueError(f"cp_rank must be at least 0 and less than cp_size ({cp_size}), not {cp_rank!r}")
    return Share(cp_size, cp_rank)


def tokens_of(t: Tensor, format: str, cu_seqlens: Tensor | None, share: Share) -> Tokens:
    """Only "thd" reads `cu_seqlens`, which says where the sequences start, gaps included."""
    if format != "thd":
        return Tokens.dense("t", t, format, None, share)
    offsets = running_totals("cu_seqlens", cu_seqlens, t.device)
    check_offsets("cu_seqlens", offsets, len(t), share)
    return Tokens.packed(offsets, offsets.diff(), share)


def starts_of(start_positions: Tensor | None, tokens: Tokens) -> Tensor | int:
    if start_positions is None:
        return 0
    is_long = getattr(start_positions, "dtype", None) == torch.int64
    check_tensor(
        "start_positions", start_positions, tokens.rows.device, torch.int64 if is_long else torch.int32
    )
    if start_positions.shape != tokens.lengths.shape:
        raise ValueError(
            f"start_positions has shape {list(start_positions.shape)}, not [{len(tokens.lengths)}]"
        )
    return start_positions[:, None]
