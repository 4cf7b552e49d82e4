"""`DotProductAttention`: checks a call's arguments, and states them as the kernels' problem."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastimpl import arguments
from fastimpl.arguments import Setting, check_beside, number, one_of
from fastimpl.attention.arguments import (
    ATTENTION_TYPES,
    SOFTMAX_TYPES,
    check_bias,
    check_heads,
    check_widths,
    per_score,
    refuse_unsupported,
    unpack_qkv,
)
from fastimpl.attention.context_parallel import ContextParallel
from fastimpl.attention.formula import constant, default_slopes
from fastimpl.attention.masks import Mask, Window
from fastimpl.attention.sequences import FORMATS, Lengths, batch_and_tokens, mask_pair, running_totals
from fastimpl.cast import contiguous, differentiable_cast
from fastimpl.eager import eager
from fastimpl.kernels import elementwise
from fastimpl.kernels.attention import largest_scores
from fastimpl.kernels.dropout import Dropout
from fastimpl.layer import Layer
from fastimpl.parameters import Bound, Declaration
from fastimpl.quantized_tensor import QuantizedTensor
from fastimpl.recompute import taped
from fastimpl.sharding.tensor_parallel import GroupHandle, local_size

_OPERANDS = ("query_layer", "key_layer", "value_layer")
_SHARDED = {"tensor_model_parallel": True, "partition_dim": 0, "partition_stride": 1}


def first_given(value: Any, default: Any) -> Any:
    return default if value is None else value


class DotProductAttention(Layer):
    """O = dropout(softmax(scale·Q·Kᵀ))·V, with memory that is linear in the sequences' lengths.

    Q, K and V are [s, b, heads, d], [b, s, heads, d] or [t, heads, d], and O has heads and d merged. Padding,
    and rows that see no key, give zeros. Lengths on the device are never read back: bad ones give NaN.
    """

    softmax_offset: Tensor | None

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
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool | None = False,
        name: str | None = None,
        *,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """A learnable sink is fp32, whatever `params_dtype` is. `layer_number` is only a label."""
        super().__init__()
        arguments.parameter_dtype("params_dtype", params_dtype)
        arguments.switch("return_max_logit", return_max_logit)
        self.name = name
        self.tp_size = arguments.positive_int(
            "tp_size", tp_size if tp_group is None else dist.get_world_size(tp_group)
        )
        heads, groups = check_heads(num_attention_heads, num_gqa_groups)
        self.num_attention_heads, self.num_gqa_groups = heads, groups
        self.num_attention_heads_per_partition = local_size("num_attention_heads", heads, self.tp_size)
        self.num_gqa_groups_per_partition = local_size("num_gqa_groups", groups, self.tp_size)
        width, v_width = check_widths(kv_channels)
        self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v = width, v_width
        self.attention_dropout = number("attention_dropout", attention_dropout, 0, 1)
        self.qkv_format = one_of("qkv_format", qkv_format, FORMATS)
        self.attn_mask_type = Mask.of(attn_mask_type, window_size, bottom_right_diagonal).kind
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = number("softcap", softcap, 0)
        self.sequence_parallel = sequence_parallel
        self.get_rng_state_tracker = get_rng_state_tracker
        self.layer_number = arguments.positive_int("layer_number", first_given(layer_number, 1))
        self.attention_type = one_of("attention_type", attention_type, ATTENTION_TYPES)
        self.softmax_scale = number("softmax_scale", first_given(softmax_scale, width**-0.5))
        self.softmax_type = one_of("softmax_type", softmax_type, SOFTMAX_TYPES)
        self.return_max_logit = return_max_logit
        self.set_tensor_parallel_group(tp_group)
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)

        if softmax_type == "learnable":
            shape, device = (self.num_attention_heads_per_partition,), arguments.parameter_device(device)
            sinks = Declaration(["softmax_offset"], [shape], torch.nn.init.zeros_, tags=_SHARDED)
            self._declare(torch.float32, device, sinks)
            self.reset_parameters(defer_init=device.type == "meta")
        else:
            self.softmax_offset = None

    @property
    def tp_group(self) -> Any:
        return self._tp.group

    @property
    def cp_group(self) -> Any:
        return self._cp.group

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """The ranks have different heads, and exchange nothing."""
        self._tp = GroupHandle(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Shares each sequence among the ranks of `cp_group`. No kernel runs on `cp_stream`."""
        ContextParallel.of(cp_group, cp_global_ranks, cp_comm_type)
        self._cp = GroupHandle(cp_group)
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

        The kernels have no use for `max_seqlen_q`, `max_seqlen_kv`, `fast_zero_fill` or `pad_between_seqs`.
        Nor for `checkpoint_core_attention`: backward always works the probabilities out again.
        """
        refuse_unsupported("DotProductAttention", unsupported)
        format = one_of("qkv_format", first_given(qkv_format, self.qkv_format), FORMATS)
        check_bias(core_attention_bias_type, core_attention_bias, alibi_slopes, format)
        mask = Mask.of(
            first_given(attn_mask_type, self.attn_mask_type),
            first_given(window_size, self.window_size),
            first_given(bottom_right_diagonal, self.bottom_right_diagonal),
        )
        mask.warn_if_unread(attention_mask, cu_seqlens_q, cu_seqlens_kv)
        ranks = ContextParallel.of(self.cp_group, self.cp_global_ranks, self.cp_comm_type)
        share = ranks.share
        given = unpack_qkv(query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim)
        q, k, v = self._operands(given)
        device, heads = q.device, self.num_attention_heads_per_partition
        batch, q_tokens = batch_and_tokens("query_layer", q, format, share)
        k_batch, k_tokens = batch_and_tokens("key_layer", k, format, share)
        if k_batch != batch:
            raise ValueError(f"query_layer has {batch} sequences, but key_layer has {k_batch}")
        count = len(running_totals("cu_seqlens_q", cu_seqlens_q, device)) - 1 if format == "thd" else batch

        q_mask, k_mask = mask_pair(attention_mask)
        queries = Lengths("q", q_mask, cu_seqlens_q, cu_seqlens_q_padded)
        keys = Lengths("kv", k_mask, cu_seqlens_kv, cu_seqlens_kv_padded)
        terms: dict[str, Any] = {
            "queries": queries.sequences(count, q_tokens, device, format, mask.padded, share),
            "keys": keys.sequences(count, k_tokens, device, format, mask.padded, share),
            "window": (mask.left, mask.right),
            "bottom_right": mask.bottom_right,
            "scale": self.softmax_scale,
            "cap": number("softcap", first_given(softcap, self.softcap), 0),
            "sinks": self._sinks(device),
        }
        scores = (count, heads, q_tokens, k_tokens * share.size)
        if mask.kind == "arbitrary":
            check_beside("attention_mask", attention_mask, device, [torch.bool])
            assert isinstance(attention_mask, Tensor)
            terms["mask"] = per_score("attention_mask", attention_mask, scores)
        if core_attention_bias is not None:
            check_beside("core_attention_bias", core_attention_bias, device)
            terms["bias"] = per_score("core_attention_bias", core_attention_bias.resolve_neg(), scores)
            terms["bias_before_scale"] = core_attention_bias_type == "pre_scale_bias"
        if core_attention_bias_type == "alibi":
            terms["slopes"] = _slopes(alibi_slopes, count, heads, device)
        if self.return_max_logit:
            terms["row_maxima"] = q.new_empty((batch, heads, q_tokens), dtype=torch.float32)
            elementwise.fill(terms["row_maxima"], -math.inf)

        out = ranks.attend(q, k, v, format, terms | {"dropout": self._dropout(device)})
        if not self.return_max_logit:
            return out
        return out, ranks.largest(largest_scores(terms["row_maxima"], q.dtype))

    def _operands(self, given: tuple[Any, ...]) -> list[Tensor]:
        """Q, K and V, checked, in the activation dtype."""
        heads, groups = self.num_attention_heads_per_partition, self.num_gqa_groups_per_partition
        width, v_width = self.hidden_size_per_attention_head_k, self.hidden_size_per_attention_head_v
        for name, x in zip(_OPERANDS, given, strict=True):
            if isinstance(x, QuantizedTensor):
                raise NotImplementedError(f"there is no FP8 attention, so {name} cannot be quantized")
        q, k, v = given
        device, autocast_dtype = arguments.check_input("query_layer", q)
        tails = ((heads, width), (groups, width), (groups, v_width))
        for name, x, tail in zip(_OPERANDS, given, tails, strict=True):
            check_beside(name, x, device, arguments.DTYPES if autocast_dtype else [q.dtype])
            if x.shape[-2:] != tail:
                counted = "num_attention_heads" if name == "query_layer" else "num_gqa_groups"
                raise ValueError(
                    f"{name} has shape {list(x.shape)}, which must end in {list(tail)}, "
                    f"by {counted} and kv_channels"
                )
        if k.shape[:-1] != v.shape[:-1]:
            raise ValueError(f"key_layer has shape {list(k.shape)}, but value_layer has {list(v.shape)}")
        return differentiable_cast([q, k, v], autocast_dtype or q.dtype)

    def _sinks(self, device: torch.device) -> Tensor | None:
        if self.softmax_type == "vanilla":
            return None
        if self.softmax_type == "off-by-one":
            return constant((0.0,) * self.num_attention_heads_per_partition, device)
        bound = Bound(self, self._declarations[0], Setting(device, torch.float32, True, False))
        sinks = bound.differentiable()
        assert isinstance(sinks, Tensor)
        return sinks

    def _dropout(self, device: torch.device) -> Dropout:
        """The tracker makes ranks differ. Under sequence parallelism their default generators do already."""
        if not (self.training and self.attention_dropout):
            return Dropout()
        tracker = None if self.sequence_parallel else self.get_rng_state_tracker
        if tracker is None:
            return Dropout.draw(self.attention_dropout, device)

        def tracked() -> Dropout:
            with tracker().fork():
                return Dropout.draw(self.attention_dropout, device)

        return taped(tracked)  # `checkpoint` restores only the default generators for its replay.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """There is nothing in `_extra_state`, and Megatron saves none."""
        super()._load_from_state_dict({f"{prefix}_extra_state": None} | state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return (
            f"heads={self.num_attention_heads}, groups={self.num_gqa_groups}, "
            f"{self.qkv_format}, {self.attn_mask_type}"
        )


def _slopes(alibi_slopes: Tensor | None, count: int, heads: int, device: torch.device) -> Tensor:
    """fp32 [sequences or 1, heads, 1, 1]. They get no gradient."""
    if alibi_slopes is None:
        alibi_slopes = constant(default_slopes(heads), device)
    check_beside("alibi_slopes", alibi_slopes, device)
    if alibi_slopes.shape not in ((heads,), (count, heads)):
        raise ValueError(
            f"alibi_slopes must have shape {[heads]} or {[count, heads]}, got {list(alibi_slopes.shape)}"
        )
    return contiguous(alibi_slopes.detach(), torch.float32).view(-1, heads, 1, 1)
