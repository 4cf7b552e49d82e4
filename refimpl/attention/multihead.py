"""`MultiheadAttention`: projections to Q, K and V, attention, and a projection back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..arguments import Device, check_choice, check_input, check_size, refuse_overlap
from ..eager import eager
from ..gemm_layer import GemmLayer
from ..l2norm import L2Normalization
from ..layer import Init
from ..layernorm_linear import LayerNormLinear, pack
from ..linear import Linear
from ..norm import NORMALIZATIONS, LayerNorm, RMSNorm
from ..sharding.tensor_parallel import Group
from .arguments import check_number, refuse_unsupported
from .context_parallel import ContextParallel
from .dot_product import DotProductAttention, first_given
from .masks import Window
from .rope import apply_rotary_pos_emb

QK_NORMS = (None, "RMSNorm", "LayerNorm", "L2Normalization")

Angles = Tensor | tuple[Tensor, Tensor] | None


class Composite(torch.nn.Module):
    """A layer whose parameters and state are all its children's."""

    name: str | None

    def _name_of(self, child: str) -> str | None:
        return None if self.name is None else f"{self.name}.{child}"

    def backward_dw(self) -> None:
        """Finish every GEMM's weight gradients for the oldest waiting microbatch (DW-1)."""
        for module in self.modules():
            if isinstance(module, GemmLayer):
                module.backward_dw()

    def set_tensor_parallel_group(self, tp_group: Group) -> None:
        """Give the group to a layer that was built with `tp_size` alone."""
        for module in self.modules():
            if isinstance(module, GemmLayer | DotProductAttention):
                module.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: Group,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """The caller sums every parameter's gradient over `cp_group`, as over data-parallel ranks."""
        for module in self.modules():
            if isinstance(module, DotProductAttention):
                module.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)


def check_states(name: str, states: Any, hidden_size: int, format: str) -> None:
    """[s, b, hidden], [b, s, hidden] or [t, hidden]."""
    check_input(name, states, (hidden_size,), "hidden_size")
    if states.ndim != len(format) - 1:
        raise ValueError(
            f"{name} has shape {list(states.shape)}, but {format!r} needs {len(format) - 1} dimensions"
        )


class MultiheadAttention(Composite):
    """proj(attention(Q, K, V)), where Q, K and V are projections of the input, or of its norm.

    In cross-attention, K and V are projections of `encoder_output`. Returns the output, followed by
    `proj`'s bias with `return_bias` and by the input's norm with `return_layernorm_output`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Group = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
        delay_wgrad_compute: bool = False,
        **overlap_options: Any,
    ) -> None:
        """`seq_length` and `micro_batch_size` only warm up Transformer Engine's JIT, and are ignored."""
        super().__init__()
        refuse_overlap("MultiheadAttention", overlap_options)
        check_choice("normalization", normalization, NORMALIZATIONS)
        check_choice("qk_norm_type", qk_norm_type, QK_NORMS)
        check_number("layernorm_epsilon", layernorm_epsilon, least=0)
        check_number("qk_norm_eps", qk_norm_eps, least=0)
        self.tp_size = check_size("tp_size", tp_size) if tp_group is None else dist.get_world_size(tp_group)
        if self.tp_size > 1 and not set_parallel_mode:
            raise ValueError(f"tp_size is {self.tp_size}, which needs set_parallel_mode=True")
        if return_layernorm_output and not input_layernorm:
            raise ValueError("return_layernorm_output needs input_layernorm=True")
        self.name = name
        self.hidden_size = check_size("hidden_size", hidden_size)
        self.num_attention_heads = check_size("num_attention_heads", num_attention_heads)
        width = check_size("kv_channels", first_given(kv_channels, hidden_size // num_attention_heads))
        self.hidden_size_per_attention_head = width
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.attention_type = attention_type
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = qkv_weight_interleaved and fuse_qkv_params
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope

        place: dict[str, Any] = {"params_dtype": params_dtype, "device": device}
        ranks: dict[str, Any] = {
            "tp_group": tp_group,
            "tp_size": self.tp_size,
            "sequence_parallel": sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
        }
        core_attention = DotProductAttention(
            num_attention_heads,
            width,
            num_gqa_groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
            bottom_right_diagonal,
            softcap,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            name=self._name_of("core_attention"),
            **ranks,
            **place,
        )
        self.layer_number = core_attention.layer_number
        self.num_gqa_groups = core_attention.num_gqa_groups
        self.hidden_size_q = rows_q = width * self.num_attention_heads
        self.hidden_size_kv = rows_kv = width * self.num_gqa_groups
        self.q_norm = self._qk_norm(qk_norm_type, qk_norm_eps, place)
        self.k_norm = self._qk_norm(qk_norm_type, qk_norm_eps, place)

        gemm: dict[str, Any] = (
            ranks | place | {"bias": bias, "fuse_wgrad_accumulation": fuse_wgrad_accumulation}
        )
        gemm["delay_wgrad_compute"] = delay_wgrad_compute
        column: dict[str, Any] = gemm | {
            "init_method": init_method,
            "parallel_mode": "column" if set_parallel_mode else None,
        }
        norm: dict[str, Any] = {
            "eps": layernorm_epsilon,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": return_layernorm_output,
        }

        def projection(label: str, rows: Mapping[str, int], normed: bool, split: bool) -> GemmLayer:
            options: dict[str, Any] = column | {
                "parameters_split": rows if split else None,
                "name": self._name_of(label),
            }
            if normed:
                return LayerNormLinear(hidden_size, sum(rows.values()), **norm, **options)
            return Linear(hidden_size, sum(rows.values()), **options)

        query, key_value, split = {"query": rows_q}, {"key": rows_kv, "value": rows_kv}, not fuse_qkv_params
        if attention_type == "cross":
            if input_layernorm:
                self.layernorm_query = projection("layernorm_linear_q", query, normed=True, split=split)
            else:
                self.query_layer = projection("linear_q", query, normed=False, split=False)
            self.key_value = projection("linear_kv", key_value, normed=False, split=split)
        elif input_layernorm:
            self.layernorm_qkv = projection(
                "layernorm_linear_qkv", query | key_value, normed=True, split=split
            )
        else:
            self.qkv = projection("linear_qkv", query | key_value, normed=False, split=split)
        self.core_attention = core_attention
        self.proj = Linear(
            rows_q,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            name=self._name_of("proj"),
            **gemm,
        )

    def _qk_norm(self, kind: str | None, eps: float, place: dict[str, Any]) -> torch.nn.Module | None:
        """Each tensor-parallel rank sees only its own heads, so the gradients are marked for summing."""
        if kind is None:
            return None
        if kind == "L2Normalization":
            return L2Normalization(eps)
        norm = RMSNorm if kind == "RMSNorm" else LayerNorm
        return norm(self.hidden_size_per_attention_head, eps, sequence_parallel=self.tp_size > 1, **place)

    @eager
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: None = None,
        rotary_pos_emb: Angles = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        *,
        softcap: float | None = None,
        **unsupported: Any,
    ) -> Any:
        """`rotary_pos_emb` holds the angles of Q and K, or is a pair with those of each."""
        refuse_unsupported("MultiheadAttention", {"inference_params": inference_params, **unsupported})
        check_states("hidden_states", hidden_states, self.hidden_size, self.qkv_format)
        if self.attention_type == "cross":
            check_states("encoder_output", encoder_output, self.hidden_size, self.qkv_format)
        elif encoder_output is not None:
            raise ValueError('encoder_output needs attention_type="cross"')

        q, k, v, ln_out = self._project(hidden_states, encoder_output, is_first_microbatch)
        if self.qk_norm_before_rope:
            q, k = self._normalize(q, k)
        if rotary_pos_emb is not None:
            query_angles, key_angles = angle_pair(rotary_pos_emb)
            q = self._rotate(q, query_angles, first_given(cu_seqlens_q_padded, cu_seqlens_q))
            k = self._rotate(k, key_angles, first_given(cu_seqlens_kv_padded, cu_seqlens_kv))
        if not self.qk_norm_before_rope:
            q, k = self._normalize(q, k)
        context = self.core_attention(
            q,
            k,
            v,
            attention_mask=attention_mask,
            qkv_format=self.qkv_format,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            attn_mask_type=first_given(attn_mask_type, self.attn_mask_type),
            window_size=first_given(window_size, self.window_size),
            bottom_right_diagonal=first_given(bottom_right_diagonal, self.bottom_right_diagonal),
            softcap=first_given(softcap, self.softcap),
            checkpoint_core_attention=checkpoint_core_attention,
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            fast_zero_fill=fast_zero_fill,
            pad_between_seqs=pad_between_seqs,
        )
        projected = self.proj(context, is_first_microbatch=is_first_microbatch)
        out, bias = projected if self.return_bias else (projected, None)
        return pack(out, (self.return_bias, bias), (self.return_layernorm_output, ln_out))

    def _project(
        self, hidden_states: Tensor, encoder_output: Tensor | None, is_first_microbatch: bool | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Q, K and V as [..., heads, d], and the input's norm if it is to be returned."""
        is_cross = self.attention_type == "cross"
        if is_cross:
            first = self.layernorm_query if self.input_layernorm else self.query_layer
        else:
            first = self.layernorm_qkv if self.input_layernorm else self.qkv
        projected = first(hidden_states, is_first_microbatch=is_first_microbatch)
        projected, ln_out = projected if self.return_layernorm_output else (projected, None)

        queries_per_group = self.num_attention_heads // self.num_gqa_groups
        if is_cross:
            (q,) = self._heads(projected, [queries_per_group])
            k, v = self._heads(
                self.key_value(encoder_output, is_first_microbatch=is_first_microbatch), [1, 1]
            )
        else:
            q, k, v = self._heads(projected, [queries_per_group, 1, 1])
        return q, k, v, ln_out

    def _heads(self, projected: Tensor, per_group: list[int]) -> list[Tensor]:
        """Cut a projection into tensors that have `per_group` heads for each group.

        Interleaved features go group by group: its query heads, its key, its value. Otherwise all of Q come
        first, then all of K, then all of V.
        """
        groups, width = self.num_gqa_groups // self.tp_size, self.hidden_size_per_attention_head
        if self.qkv_weight_interleaved:
            by_group = projected.unflatten(-1, (groups, sum(per_group), width))
            return [part.flatten(-3, -2) for part in by_group.split(per_group, dim=-2)]
        heads = projected.unflatten(-1, (groups * sum(per_group), width))
        return list(heads.split([groups * count for count in per_group], dim=-2))

    def _normalize(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.q_norm is None or self.k_norm is None:
            return q, k
        return self.q_norm(q), self.k_norm(k)

    def _rotate(self, x: Tensor, angles: Tensor, offsets: Tensor | None) -> Tensor:
        """Positions count from where each sequence starts in memory, and follow this rank's chunks."""
        core = self.core_attention
        share = ContextParallel.of(core.cp_group, core.cp_global_ranks, core.cp_comm_type).share
        try:
            return apply_rotary_pos_emb(
                x,
                angles,
                self.qkv_format,
                interleaved=self.rotary_pos_interleaved,
                fused=True,
                cu_seqlens=offsets,
                cp_size=share.size,
                cp_rank=share.rank,
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"rotary_pos_emb cannot be applied (as freqs): {error}") from error


def angle_pair(rotary_pos_emb: Any) -> tuple[Tensor, Tensor]:
    pair = rotary_pos_emb if isinstance(rotary_pos_emb, tuple | list) else (rotary_pos_emb, rotary_pos_emb)
    if len(pair) != 2 or not all(isinstance(angles, Tensor) for angles in pair):
        raise TypeError("rotary_pos_emb must be a tensor of angles, or a pair of them for queries and keys")
    return pair[0], pair[1]
