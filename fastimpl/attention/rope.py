"""Rotary position embeddings: the table of angles, and the rotation, each in one launch."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.arguments import check_beside, number, positive_int
from fastimpl.attention.sequences import FORMATS, Share, batch_and_tokens, batch_first, running_totals
from fastimpl.cast import contiguous
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.kernels import rope as kernels
from fastimpl.kernels.rope import MAX_ROTATED, Rotation


def _positive(name: str, value: Any) -> None:
    if number(name, value) <= 0:
        raise ValueError(f"{name} must be positive, got {value}")


class RotaryPositionEmbedding(torch.nn.Module):
    """The angles position·base^(-2k/r) for k < r/2, each twice, as fp32 [max_seq_len, 1, 1, r].

    r is `dim`·`rotary_percent`. Casting the model to 16 bits does not narrow the frequencies.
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
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        rotated = int(positive_int("dim", dim) * number("rotary_percent", rotary_percent, 0, 1))
        if rotated < 1:
            raise ValueError(f"rotary_percent={rotary_percent} of dim={dim} is less than one column")
        _positive("rotary_base", rotary_base)
        if seq_len_interpolation_factor is not None:
            _positive("seq_len_interpolation_factor", seq_len_interpolation_factor)
        if pretrained_max_position_embeddings is not None:
            positive_int("pretrained_max_position_embeddings", pretrained_max_position_embeddings)
        arguments.kernel_dtype("params_dtype", params_dtype or torch.float32)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        frequencies = [float(rotary_base) ** -(column / rotated) for column in range(0, rotated, 2)]
        device = arguments.parameter_device(device)
        self.register_buffer("inv_freq", torch.tensor(frequencies, dtype=torch.float32, device=device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        exact = self.inv_freq
        super()._apply(fn, recurse)
        if self.inv_freq.itemsize < exact.itemsize == 4:
            self.inv_freq = exact.to(self.inv_freq.device)
        return self

    @eager
    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """For the positions from `offset` on."""
        count = positive_int("max_seq_len", max_seq_len)
        if isinstance(offset, bool) or not isinstance(offset, Integral):
            raise TypeError(f"offset must be an integer, got {offset!r}")
        arguments.check_input("inv_freq", self.inv_freq)
        factor, pretrained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        compression = max(factor, count / pretrained) if factor and pretrained else 1.0
        frequencies = contiguous(self.inv_freq, torch.float32)
        return kernels.angles(frequencies, int(offset), count, compression, bool(self.interleaved))


class _RotationCall(Call):
    def __init__(self, rotation: Rotation, format: str, needs_dx: bool, freqs: Tensor | None) -> None:
        """`freqs` is given if it needs a gradient."""
        self.rotation: Rotation | None = rotation
        self.format = format
        self.needs_dx = needs_dx
        self.freqs_dtype = None if freqs is None else freqs.dtype

    def _rotated(self, x: Tensor, rotation: Rotation, transposed: bool) -> Tensor:
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        kernels.rotate(self._seen(x), batch_first(y, self.format), rotation, transposed)
        return y

    def _seen(self, x: Tensor) -> Tensor:
        return batch_first(x.resolve_neg(), self.format)

    def forward(self, inp: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        rotation, self.rotation = self.rotation, None
        assert rotation is not None
        return self._rotated(inp, rotation, transposed=False), (rotation, inp if self.freqs_dtype else None)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        (rotation, x), (dy,) = saved, grads
        dfreqs = None
        if self.freqs_dtype:
            dangles = kernels.angles_gradient(self._seen(x), self._seen(dy), rotation)
            dfreqs = contiguous(dangles, self.freqs_dtype)[:, None, None]
        return self._rotated(dy, rotation, transposed=True) if self.needs_dx else None, [dfreqs]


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
    """Turns each pair (a, b) of `t` into (a·cos - b·sin, b·cos + a·sin), in fp32 and rounded once.

    `freqs` is [positions, 1, 1, r], and gets no gradient if `fused`. The pairs are the columns (k, k + r/2),
    or (2k, 2k + 1) if `interleaved`. Later columns pass through, as do rows after the last packed sequence.
    Nothing is read back: bad `cu_seqlens`, and a position that only the device knows to be missing, give NaN.
    """
    format = arguments.one_of("tensor_format", tensor_format, FORMATS)
    device, _ = arguments.check_input("t", t)
    share = Share(positive_int("cp_size", cp_size), cp_rank)
    if not (isinstance(cp_rank, Integral) and 0 <= cp_rank < cp_size):
        raise ValueError(f"cp_rank must be an integer from 0 to cp_size - 1 = {cp_size - 1}, got {cp_rank!r}")
    count, tokens = batch_and_tokens("t", t, format, share)
    angles = _angles(freqs, t)
    offsets = starts = None
    if format == "thd":
        offsets = running_totals("cu_seqlens", cu_seqlens, device)
        count = len(offsets) - 1
    if start_positions is not None:
        check_beside("start_positions", start_positions, device, [torch.int32, torch.int64])
        if start_positions.shape != (count,):
            raise ValueError(f"start_positions must have shape {[count]}, got {list(start_positions.shape)}")
        starts = contiguous(start_positions, start_positions.dtype)
    elif offsets is None and count and (needed := tokens * (2 * cp_size - cp_rank) // 2) > len(angles):
        raise ValueError(f"freqs has {len(angles)} positions, but t needs {needed}")
    rotation = Rotation(angles, offsets, starts, bool(interleaved), int(cp_rank), share.size)
    trained = freqs if freqs.requires_grad and not fused else None
    return _RotationCall(rotation, format, t.requires_grad, trained).run(t, [trained])


def _angles(freqs: Tensor, t: Tensor) -> Tensor:
    """`freqs`, checked, as contiguous fp32 [positions, r]."""
    check_beside("freqs", freqs, t.device)
    most = min(t.shape[-1], MAX_ROTATED)
    if freqs.ndim != 4 or freqs.shape[1:3] != (1, 1) or freqs.shape[3] % 2 or not 0 < freqs.shape[3] <= most:
        raise ValueError(
            f"freqs must have shape [positions, 1, 1, r], with r even and from 2 to {most}; "
            f"got {list(freqs.shape)}"
        )
    return contiguous(freqs.detach()[:, 0, 0], torch.float32)
