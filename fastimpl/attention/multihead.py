"""`MultiheadAttention`: attention between the projections that lead to it and from it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastimpl import arguments
from fastimpl.attention.arguments import refuse_unsupported
from fastimpl.attention.context_parallel import ContextParallel
from fastimpl.attention.dot_product import DotProductAttention, first_given
from fastimpl.attention.masks import Window
from fastimpl.attention.rope import apply_rotary_pos_emb
from fastimpl.branches import split_heads
from fastimpl.eager import eager
from fastimpl.gemm_layer import GemmLayer, InitMethod
from fastimpl.l2norm import L2Normalization
from fastimpl.layernorm_linear import LayerNormLinear
from fastimpl.linear import Linear
from fastimpl.norm import LayerNorm, RMSNorm

NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}

Angles = Tensor | tuple[Tensor, Tensor] | None


class Composite(torch.nn.Module):
    """A layer that is made of others, and has no parameter or state of its own."""

    name: str | None

    def _child_name(self, label: str) -> str | None:
        return self.name and f"{self.name}.{label}"

    def _descendants(self, *kinds: type) -> Iterator[Any]:
        return (module for module in self.modules() if isinstance(module, kinds))

    def backward_dw(self) -> None:
        """Runs the oldest waiting microbatch's weight gradients, in every layer with a GEMM (DW-1)."""
        for layer in self._descendants(GemmLayer):
            layer.backward_dw()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        for layer in self._descendants(GemmLayer, DotProductAttention):
            layer.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
    ) -> None:
        """Each rank's parameter gradients then cover its own tokens, and the caller adds them."""
        for layer in self._descendants(DotProductAttention):
            layer.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)


def check_states(name: str, states: Any, hidden_size: int, format: str) -> None:
    if not isinstance(states, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(states).__name__}")
    if states.ndim != len(format) - 1 or states.shape[-1] != hidden_size:
        wanted = ", ".join([*format[:-2], f"hidden_size={hidden_size}"])
        raise ValueError(f"{name} must have shape [{wanted}] in {format!r}, got {list(states.shape)}")


class MultiheadAttention(Composite):
    """proj(attention(Q, K, V)), with Transformer Engine's arguments and children."""

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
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
        device: torch.device | str | None = None,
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
        """There is no JIT to warm up, so `seq_length` and `micro_batch_size` have no effect."""
        super().__init__()
        arguments.refuse_options("MultiheadAttention", overlap_options)
        arguments.one_of("normalization", normalization, NORMS)
        arguments.one_of("qk_norm_type", qk_norm_type, (None, *NORMS, "L2Normalization"))
        arguments.number("layernorm_epsilon", layernorm_epsilon, 0)
        arguments.number("qk_norm_eps", qk_norm_eps, 0)
        tp_size = arguments.positive_int(
            "tp_size", tp_size if tp_group is None else dist.get_world_size(tp_group)
        )
        if tp_size > 1 and not set_parallel_mode:
            raise ValueError(f"with tp_size={tp_size}, set_parallel_mode must be True")
        if return_layernorm_output and not input_layernorm:
            raise ValueError("without input_layernorm there is nothing for return_layernorm_output to return")
        self.name = name
        self.tp_size = tp_size
        self.sequence_parallel = tp_size > 1 and sequence_parallel
        self.hidden_size = arguments.positive_int("hidden_size", hidden_size)
        self.num_attention_heads = heads = arguments.positive_int("num_attention_heads", num_attention_heads)
        width = arguments.positive_int("kv_channels", first_given(kv_channels, hidden_size // heads))
        self.hidden_size_per_attention_head = width
        self.attention_type = attention_type
        self.qkv_format = qkv_format
        self.attn_mask_type = attn_mask_type
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.input_layernorm = input_layernorm
        self.return_bias = return_bias
        self.return_layernorm_output = return_layernorm_output
        self.qkv_weight_interleaved = fuse_qkv_params and qkv_weight_interleaved
        self.rotary_pos_interleaved = rotary_pos_interleaved
        self.qk_norm_before_rope = qk_norm_before_rope

        shared: dict[str, Any] = {
            "sequence_parallel": sequence_parallel,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "params_dtype": params_dtype,
            "device": device,
        }
        core = DotProductAttention(
            heads,
            width,
            num_gqa_groups=num_gqa_groups,
            attention_dropout=attention_dropout,
            qkv_format=qkv_format,
            attn_mask_type=attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            softcap=softcap,
            layer_number=layer_number,
            attention_type=attention_type,
            softmax_type=softmax_type,
            name=self._child_name("core_attention"),
            **shared,
        )
        self.layer_number, self.num_gqa_groups = core.layer_number, core.num_gqa_groups
        self.hidden_size_q, self.hidden_size_kv = heads * width, core.num_gqa_groups * width

        def head_norm() -> torch.nn.Module | None:
            if (
                qk_norm_type in NORMS
            ):  # A rank has only some heads, so it asks for its gradients to be summed.
                return NORMS[qk_norm_type](width, qk_norm_eps, tp_size > 1, params_dtype, device=device)
            return None if qk_norm_type is None else L2Normalization(qk_norm_eps)

        shared |= {
            "bias": bias,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "delay_wgrad_compute": delay_wgrad_compute,
        }

        def projection(
            label: str, *pieces: str, norm: bool = False, whole: bool = fuse_qkv_params
        ) -> GemmLayer:
            rows = {
                piece: self.hidden_size_q if piece == "query" else self.hidden_size_kv for piece in pieces
            }
            options: dict[str, Any] = shared | {
                "init_method": init_method,
                "parallel_mode": "column" if set_parallel_mode else None,
                "parameters_split": None if whole else rows,
                "name": self._child_name(label),
            }
            if not norm:
                return Linear(hidden_size, sum(rows.values()), **options)
            return LayerNormLinear(
                hidden_size,
                sum(rows.values()),
                layernorm_epsilon,
                normalization=normalization,
                zero_centered_gamma=zero_centered_gamma,
                return_layernorm_output=return_layernorm_output,
                **options,
            )

        # Children are registered in the order of Transformer Engine's state dict.
        self.q_norm, self.k_norm = head_norm(), head_norm()
        if attention_type == "self" and input_layernorm:
            self.layernorm_qkv = projection("layernorm_linear_qkv", "query", "key", "value", norm=True)
        elif attention_type == "self":
            self.qkv = projection("linear_qkv", "query", "key", "value")
        elif input_layernorm:
            self.layernorm_query = projection("layernorm_linear_q", "query", norm=True)
        else:
            self.query_layer = projection("linear_q", "query", whole=True)
        if attention_type == "cross":
            self.key_value = projection("linear_kv", "key", "value")
        self.core_attention = core
        self.proj = Linear(
            self.hidden_size_q,
            hidden_size,
            init_method=output_layer_init_method,
            return_bias=return_bias,
            parallel_mode="row" if set_parallel_mode else None,
            name=self._child_name("proj"),
            **shared,
        )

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
        """Returns `out`, then the bias with `return_bias`, then `ln_out` with `return_layernorm_output`."""
        refuse_unsupported("MultiheadAttention", unsupported | {"inference_params": inference_params})
        check_states("hidden_states", hidden_states, self.hidden_size, self.qkv_format)
        if self.attention_type == "cross":
            check_states("encoder_output", encoder_output, self.hidden_size, self.qkv_format)
        elif encoder_output is not None:
            raise ValueError("attention_type='self' has no use for encoder_output")
        q_angles, k_angles = _angle_pair(rotary_pos_emb)

        (q, k, v), ln_out = self._project(hidden_states, encoder_output, is_first_microbatch)
        context = self.core_attention(
            self._positioned(q, self.q_norm, q_angles, first_given(cu_seqlens_q_padded, cu_seqlens_q)),
            self._positioned(k, self.k_norm, k_angles, first_given(cu_seqlens_kv_padded, cu_seqlens_kv)),
            v,
            attention_mask=attention_mask,
            qkv_format=self.qkv_format,
            attn_mask_type=first_given(attn_mask_type, self.attn_mask_type),
            window_size=first_given(window_size, self.window_size),
            bottom_right_diagonal=first_given(bottom_right_diagonal, self.bottom_right_diagonal),
            softcap=first_given(softcap, self.softcap),
            core_attention_bias_type=core_attention_bias_type,
            core_attention_bias=core_attention_bias,
            alibi_slopes=alibi_slopes,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_kv=cu_seqlens_kv,
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_kv=max_seqlen_kv,
            checkpoint_core_attention=checkpoint_core_attention,
            fast_zero_fill=fast_zero_fill,
            pad_between_seqs=pad_between_seqs,
        )
        result = self.proj(context, is_first_microbatch=is_first_microbatch)
        if ln_out is None:
            return result
        return (*result, ln_out) if self.return_bias else (result, ln_out)

    def _project(
        self, hidden_states: Tensor, encoder_output: Tensor | None, is_first_microbatch: bool | None
    ) -> tuple[Sequence[Tensor], Tensor | None]:
        """Q, K and V with their heads apart, and the norm's output if that was asked for."""
        if self.attention_type == "self":
            leading = self.layernorm_qkv if self.input_layernorm else self.qkv
        else:
            leading = self.layernorm_query if self.input_layernorm else self.query_layer
        result = leading(hidden_states, is_first_microbatch=is_first_microbatch)
        features, ln_out = result if self.return_layernorm_output else (result, None)

        queries = self.num_attention_heads // self.num_gqa_groups
        layout = self.num_gqa_groups // self.tp_size, self.qkv_weight_interleaved
        if self.attention_type == "self":
            return split_heads(features, (queries, 1, 1), *layout), ln_out
        kv = self.key_value(encoder_output, is_first_microbatch=is_first_microbatch)
        q = features.unflatten(-1, (queries * layout[0], self.hidden_size_per_attention_head))
        return (q, *split_heads(kv, (1, 1), *layout)), ln_out

    def _positioned(
        self, x: Tensor, norm: torch.nn.Module | None, angles: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        """Q or K after its norm and its rotation. `offsets` say where packed sequences begin in memory."""
        if norm is not None and self.qk_norm_before_rope:
            x = norm(x)
        if angles is not None:
            core = self.core_attention
            size, rank = ContextParallel.of(core.cp_group, core.cp_global_ranks, core.cp_comm_type).share
            interleaved = self.rotary_pos_interleaved
            try:
                x = apply_rotary_pos_emb(
                    x,
                    angles,
                    self.qkv_format,
                    None,
                    interleaved,
                    fused=True,
                    cu_seqlens=offsets,
                    cp_size=size,
                    cp_rank=rank,
                )
            except (TypeError, ValueError) as error:
                raise type(error)(f"with rotary_pos_emb as freqs: {error}") from error
        return x if norm is None or self.qk_norm_before_rope else norm(x)


def _angle_pair(rotary_pos_emb: Any) -> tuple[Tensor | None, Tensor | None]:
    match rotary_pos_emb:
        case None | Tensor():
            return rotary_pos_emb, rotary_pos_emb
        case (Tensor() as of_queries, Tensor() as of_keys):
            return of_queries, of_keys
    raise TypeError("rotary_pos_emb must be the angles, or a pair with the queries' angles and the keys'")
