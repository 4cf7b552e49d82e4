"""`DotProductAttention`: from a caller's arguments to the terms of `formula.py`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor

from ..arguments import Device, check_choice, check_size, check_switch
from ..dropout import Dropout
from ..eager import eager
from ..layer import Layer, zeros
from ..precision import autocast_dtype, result, round_to, wide_dtype, widen
from ..quantized_tensor import QuantizedTensor
from ..recompute import as_first_time
from ..recording import Note
from ..sharding.tensor_parallel import Group, local_size, sharded_tags
from .arguments import (
    ATTENTION_TYPES,
    SOFTMAX_TYPES,
    check_bias,
    check_broadcast,
    check_heads,
    check_number,
    check_qkv,
    check_tensor,
    check_widths,
    mask_pair,
    refuse_unsupported,
    unpack_qkv,
)
from .context_parallel import ContextParallel
from .formula import Attended, Formula, default_slopes
from .masks import Mask, Window, mask_type
from .sequences import FORMATS, Lengths, Tokens


def first_given(value: Any, default: Any) -> Any:
    return default if value is None else value


class DotProductAttention(Layer):
    """O = dropout(softmax(scale·Q·Kᵀ))·V, rounded once to the activation dtype.

    Q, K and V are [s, b, heads, d], [b, s, heads, d] or [t, heads, d], and O has heads and d merged.
    Padded rows, and rows that see no key, are zero. With `return_max_logit`, each head's largest score
    follows O.
    """

    softmax_offset: Tensor | None
    keep_mask: Tensor | None = None
    """A dropout mask to use instead of drawing one: [b, heads, s_q, s_kv] or larger, and True keeps."""

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Group = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Group = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
        *,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        """A learnable sink is fp32, or float64 if `params_dtype` is. `layer_number` is only a label."""
        super().__init__(device, params_dtype)
        self.params_dtype = wide_dtype(self.params_dtype)
        check_choice("qkv_format", qkv_format, FORMATS)
        check_choice("attention_type", attention_type, ATTENTION_TYPES)
        check_choice("softmax_type", softmax_type, SOFTMAX_TYPES)
        check_switch("return_max_logit", return_max_logit)
        Mask.of(attn_mask_type, window_size, bottom_right_diagonal)

        self.tp_group = tp_group
        self.tp_size = check_size("tp_size", tp_size) if tp_group is None else dist.get_world_size(tp_group)
        self.num_attention_heads, self.num_gqa_groups = check_heads(num_attention_heads, num_gqa_groups)
        heads = local_size("num_attention_heads", self.num_attention_heads, self.tp_size)
        self.num_attention_heads_per_partition = heads
        self.num_gqa_groups_per_partition = local_size("num_gqa_groups", self.num_gqa_groups, self.tp_size)
        key_width, value_width = check_widths(kv_channels)
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = key_width, value_width
        self.attention_dropout = check_number("attention_dropout", attention_dropout, 0, 1)
        self.qkv_format = qkv_format
        self.attn_mask_type = mask_type("attn_mask_type", attn_mask_type)
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = check_number("softcap", softcap, least=0)
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.layer_number = check_size("layer_number", first_given(layer_number, 1))
        self.attention_type = attention_type
        self.softmax_scale = check_number("softmax_scale", first_given(softmax_scale, key_width**-0.5))
        self.softmax_type = softmax_type
        self.return_max_logit = return_max_logit
        self.name = name
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

        if softmax_type == "learnable":
            self._declare({"softmax_offset": (heads,)}, zeros, sharded_tags(0))
        else:
            self.softmax_offset = None
        self._initialise()

    def set_tensor_parallel_group(self, tp_group: Group) -> None:
        """Each rank has its own heads, so nothing travels in this group."""
        self.tp_group = tp_group

    def set_context_parallel_group(
        self,
        cp_group: Group,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Share each sequence among the ranks of `cp_group`. All work stays on the current stream."""
        ContextParallel.of(cp_group, cp_global_ranks, cp_comm_type)
        self.cp_group = cp_group
        self.cp_global_ranks = cp_global_ranks
        self.cp_stream = cp_stream
        self.cp_comm_type = cp_comm_type

    @eager
    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        *,
        pad_between_seqs: bool | None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        **unsupported: Any,
    ) -> Any:
        """An option that is None defers to the constructor's.

        `fast_zero_fill` and `pad_between_seqs` only choose among Transformer Engine's kernels.
        """
        refuse_unsupported("DotProductAttention", unsupported)
        format = first_given(qkv_format, self.qkv_format)
        check_choice("qkv_format", format, FORMATS)
        check_bias(core_attention_bias_type, core_attention_bias, alibi_slopes, format)
        mask = Mask.of(
            first_given(attn_mask_type, self.attn_mask_type),
            first_given(window_size, self.window_size),
            first_given(bottom_right_diagonal, self.bottom_right_diagonal),
        )
        mask.warn_if_unread(attention_mask, cu_seqlens_q, cu_seqlens_kv)
        softcap = check_number("softcap", first_given(softcap, self.softcap), least=0)
        q, k, v = unpack_qkv(query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim)
        q, k, v = self._inputs(q, k, v, format)

        ranks = ContextParallel.of(self.cp_group, self.cp_global_ranks, self.cp_comm_type)
        query_mask, key_mask = mask_pair(attention_mask)
        query_lengths = Lengths("q", query_mask, cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
        key_lengths = Lengths("kv", key_mask, cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
        queries = query_lengths.tokens("query_layer", q, format, mask.padded, ranks.share)
        keys = key_lengths.tokens("key_layer", k, format, mask.padded, ranks.share)
        batch, query_slots = queries.rows.shape
        if len(keys.lengths) != batch:
            names = ("cu_seqlens_q", "cu_seqlens_kv") if format == "thd" else ("query_layer", "key_layer")
            raise ValueError(f"{names[0]} has {batch} sequences, but {names[1]} has {len(keys.lengths)}")
        shape = (batch, q.shape[-2], query_slots, keys.rows.shape[1] * ranks.share.size)

        note = Note.begin(self)
        formula = Formula(
            mask, self.softmax_scale, softcap, self._dropout(q.device), note, sink=self._sink(q)
        )
        if mask.kind == "arbitrary":
            check_tensor("attention_mask", attention_mask, q.device, torch.bool)
            assert isinstance(attention_mask, Tensor)
            formula = replace(formula, hidden=check_broadcast("attention_mask", attention_mask, shape))
        if core_attention_bias is not None:
            check_tensor("core_attention_bias", core_attention_bias, q.device)
            bias = note("bias", core_attention_bias).to(wide_dtype(q.dtype))
            term: dict[str, Any] = {
                core_attention_bias_type: check_broadcast("core_attention_bias", bias, shape)
            }
            formula = replace(formula, **term)
        if core_attention_bias_type == "alibi":
            formula = replace(formula, slopes=slopes_for(q, alibi_slopes, batch))
        if self.keep_mask is not None:
            keep = self.keep_mask[..., : shape[2], : shape[3]]
            formula = replace(formula, keep=check_broadcast("keep_mask", keep, shape))

        attend = recomputed if checkpoint_core_attention and torch.is_grad_enabled() else plainly
        q, k, v = note("query", q), note("key", k), note("value", v)
        attended = attend(ranks, formula, q, k, v, queries, keys)
        out = note("output", result(queries.scatter(attended.output, q.shape[:-2]), q.dtype))
        return (out, round_to(attended.max_logit, q.dtype)) if self.return_max_logit else out

    def _inputs(self, q: Any, k: Any, v: Any, format: str) -> list[Tensor]:
        """Q, K and V, checked, in the activation dtype."""
        if any(isinstance(x, QuantizedTensor) for x in (q, k, v)):
            raise NotImplementedError("a quantized query, key or value: FP8 attention is not supported")
        heads = (self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition)
        widths = (self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v)
        check_qkv(q, k, v, format, heads, widths)
        self._check_parameters(q, None)
        dtype = autocast_dtype(q)
        if dtype is None:
            check_tensor("key_layer", k, q.device, q.dtype)
            check_tensor("value_layer", v, q.device, q.dtype)
        return [round_to(x, dtype or q.dtype) for x in (q, k, v)]

    def _sink(self, q: Tensor) -> Tensor | None:
        """[heads, 1, 1]. It is not scaled, and never rounded to 16 bits."""
        if self.softmax_type == "vanilla":
            return None
        sink = q.new_zeros(q.shape[-2]) if self.softmax_offset is None else self.softmax_offset
        return sink.to(wide_dtype(q.dtype))[:, None, None]

    def _dropout(self, device: torch.device) -> Dropout:
        """Under sequence parallelism the default generator differs among the ranks, and needs no tracker."""
        rate, get_tracker = self.attention_dropout if self.training else 0.0, self.get_rng_state_tracker
        if rate == 0 or get_tracker is None or self.sequence_parallel:
            return Dropout.draw(rate, device)

        def draw() -> Dropout:
            with get_tracker().fork():
                return Dropout.draw(rate, device)

        return as_first_time(draw)  # A checkpoint winds back the default generator, but not the tracker.

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state_dict.setdefault(f"{prefix}_extra_state", None)  # Megatron's checkpoints leave it out.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        heads = f"heads={self.num_attention_heads}, groups={self.num_gqa_groups}"
        return f"{heads}, {self.qkv_format}, {self.attn_mask_type}"


def slopes_for(q: Tensor, alibi_slopes: Tensor | None, batch: int) -> Tensor:
    """[b, heads, 1, 1], with no gradient."""
    heads, dtype = q.shape[-2], wide_dtype(q.dtype)
    if alibi_slopes is None:
        alibi_slopes = torch.tensor(default_slopes(heads), dtype=dtype, device=q.device)
    check_tensor("alibi_slopes", alibi_slopes, q.device)
    if alibi_slopes.shape not in ((heads,), (batch, heads)):
        raise ValueError(
            f"alibi_slopes has shape {list(alibi_slopes.shape)}, not {[heads]} or {[batch, heads]}"
        )
    return alibi_slopes.detach().to(dtype).expand(batch, heads)[:, :, None, None]


def plainly(
    ranks: ContextParallel, formula: Formula, q: Tensor, k: Tensor, v: Tensor, queries: Tokens, keys: Tokens
) -> Attended:
    q, k, v = widen(queries.gather(q)), widen(keys.gather(k)), widen(keys.gather(v))
    return ranks.attend(formula, q, k, v, queries, keys)


def recomputed(ranks: ContextParallel, formula: Formula, *operands: Any) -> Attended:
    """Keep only Q, K and V, and work out the scores again in backward."""
    formulas = chain([formula], repeat(replace(formula, note=formula.note.muted())))
    return torch.utils.checkpoint.checkpoint(
        lambda *same: plainly(ranks, next(formulas), *same), *operands, use_reentrant=False
    )
