"""`TransformerLayer`: attention and an MLP, each on a branch of the residual stream."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.attention.arguments import refuse_unsupported
from fastimpl.attention.dot_product import first_given
from fastimpl.attention.masks import Window, check_window, mask_type
from fastimpl.attention.multihead import NORMS, Angles, Composite, MultiheadAttention, check_states
from fastimpl.attention.sequences import FORMATS
from fastimpl.branches import fork
from fastimpl.cast import differentiable_cast
from fastimpl.eager import eager
from fastimpl.gemm_layer import InitMethod
from fastimpl.layernorm_mlp import LayerNormMLP
from fastimpl.quantized_tensor import dequantized
from fastimpl.residual import bias_dropout_add


class TransformerLayer(Composite):
    """x += dropout(attention(norm(x))); x += dropout(mlp(norm(x))), and its variants."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        *,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: torch.device | str | None = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        delay_wgrad_compute: bool = False,
        **overlap_options: Any,
    ) -> None:
        """There is no JIT to warm up, so `seq_length` and `micro_batch_size` have no effect."""
        super().__init__()
        # `ub_tp_comm_overlap` is the switch for all the other overlap options, so only their names count.
        arguments.refuse_options(
            "TransformerLayer", {"ub_tp_comm_overlap": ub_tp_comm_overlap, **dict.fromkeys(overlap_options)}
        )
        self.name = name
        self.layer_number = layer_number
        self.layer_type = arguments.one_of("layer_type", layer_type, ("encoder", "decoder"))
        self.attn_input_format = arguments.one_of("attn_input_format", attn_input_format, FORMATS)
        self.hidden_dropout = arguments.number("hidden_dropout", hidden_dropout, 0, 1)
        self.drop_path_rate = arguments.number("drop_path_rate", drop_path_rate, 0, 1)
        self.self_attn_mask_type = mask_type("self_attn_mask_type", self_attn_mask_type)
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.enc_dec_attn_mask_type = mask_type("enc_dec_attn_mask_type", enc_dec_attn_mask_type)
        self.enc_dec_window_size = enc_dec_window_size
        self.enc_dec_bottom_right_diagonal = enc_dec_bottom_right_diagonal
        self.apply_residual_connection_post_layernorm = from_norm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        check_window("enc_dec_window_size", enc_dec_window_size)
        if parallel_attention_mlp and (from_norm or output_layernorm or layer_type != "encoder"):
            raise ValueError(
                "parallel_attention_mlp needs layer_type='encoder', "
                "and neither apply_residual_connection_post_layernorm nor output_layernorm"
            )
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("with fuse_wgrad_accumulation, fuse_qkv_params must be True")

        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "bias": bias,
            "return_bias": not parallel_attention_mlp,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "delay_wgrad_compute": delay_wgrad_compute,
            "set_parallel_mode": set_parallel_mode,
            "sequence_parallel": sequence_parallel,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "get_rng_state_tracker": get_rng_state_tracker,
            "params_dtype": params_dtype,
            "device": device,
        }
        attention = partial(
            MultiheadAttention,
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            layer_number=layer_number,
            num_gqa_groups=num_gqa_groups,
            softcap=softcap,
            softmax_type=softmax_type,
            qkv_format=attn_input_format,
            fuse_qkv_params=fuse_qkv_params,
            qkv_weight_interleaved=qkv_weight_interleaved,
            rotary_pos_interleaved=rotary_pos_interleaved,
            qk_norm_type=qk_norm_type,
            qk_norm_eps=qk_norm_eps,
            qk_norm_before_rope=qk_norm_before_rope,
            **shared,
        )
        self.self_attention = attention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            return_layernorm_output=from_norm and not output_layernorm,
            name=self._child_name("self_attention"),
        )
        self.tp_size = self.self_attention.tp_size
        self.sequence_parallel = self.self_attention.sequence_parallel
        if layer_type == "decoder":
            self.inter_attention = attention(
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                attention_type="cross",
                input_layernorm=True,
                return_layernorm_output=from_norm,
                name=self._child_name("inter_attention"),
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            eps=layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            return_layernorm_output=from_norm,
            name=self._child_name("layernorm_mlp"),
            **shared,
        )
        if output_layernorm:
            self.layernorm = NORMS[normalization](
                hidden_size,
                eps=layernorm_epsilon,
                sequence_parallel=self.sequence_parallel,
                zero_centered_gamma=zero_centered_gamma,
                params_dtype=params_dtype,
                device=device,
            )

    @eager
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
    ) -> Tensor:
        """Self-attention's keys are its queries, so the arguments for "kv" are about `encoder_output`."""
        refuse_unsupported("TransformerLayer", unsupported | {"inference_params": inference_params})
        check_states("hidden_states", hidden_states, self.self_attention.hidden_size, self.attn_input_format)
        is_decoder = self.layer_type == "decoder"
        if not is_decoder and (encoder_output is not None or enc_dec_attn_mask is not None):
            raise ValueError("layer_type='encoder' has no use for encoder_output or enc_dec_attn_mask")
        x = dequantized(hidden_states)
        _, autocast_dtype = arguments.check_input("hidden_states", x)
        (x,) = differentiable_cast([x], autocast_dtype or x.dtype)
        self_bias = cross_bias = core_attention_bias
        if is_decoder and isinstance(core_attention_bias, Tensor):
            self_bias, cross_bias = fork(core_attention_bias)
        shared: dict[str, Any] = {
            "is_first_microbatch": is_first_microbatch,
            "rotary_pos_emb": rotary_pos_emb,
            "softcap": first_given(softcap, self.softcap),
            "core_attention_bias_type": core_attention_bias_type,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
            "checkpoint_core_attention": checkpoint_core_attention,
            "fast_zero_fill": fast_zero_fill,
            "pad_between_seqs": pad_between_seqs,
        }

        attend = partial(
            self.self_attention,
            attention_mask=attention_mask,
            attn_mask_type=mask_type("self_attn_mask_type", self_attn_mask_type or self.self_attn_mask_type),
            window_size=first_given(window_size, self.window_size),
            bottom_right_diagonal=first_given(bottom_right_diagonal, self.bottom_right_diagonal),
            core_attention_bias=self_bias,
            cu_seqlens_kv=cu_seqlens_q,
            cu_seqlens_kv_padded=cu_seqlens_q_padded,
            max_seqlen_kv=max_seqlen_q,
            **shared,
        )
        mlp = partial(self.layernorm_mlp, is_first_microbatch=is_first_microbatch)
        if self.parallel_attention_mlp:
            return self._with_branch(x, partial(_side_by_side, attend, mlp), self.drop_path_rate)
        x = self._with_branch(x, attend, self.drop_path_rate)
        if is_decoder:
            kind = mask_type("enc_dec_attn_mask_type", enc_dec_attn_mask_type or self.enc_dec_attn_mask_type)
            bottom_right = first_given(enc_dec_bottom_right_diagonal, self.enc_dec_bottom_right_diagonal)
            attend = partial(
                self.inter_attention,
                encoder_output=encoder_output,
                attention_mask=enc_dec_attn_mask,
                attn_mask_type=kind,
                window_size=first_given(enc_dec_window_size, self.enc_dec_window_size),
                bottom_right_diagonal=bottom_right,
                core_attention_bias=cross_bias,
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                max_seqlen_kv=max_seqlen_kv,
                **shared,
            )
            x = self._with_branch(x, attend, drop_path_rate=0.0)  # Transformer Engine never drops this one.
        x = self._with_branch(x, mlp, self.drop_path_rate)
        return self.layernorm(x) if self.output_layernorm else x

    def _with_branch(self, x: Tensor, branch: Callable[[Tensor], Any], drop_path_rate: float) -> Tensor:
        """`branch` returns its output and its bias, and then norm(x) if that replaces x as the residual."""
        x, residual = fork(x)
        out, bias, *ln_out = branch(x)
        if ln_out:
            (residual,) = ln_out
        if not (drop_path_rate and self.training):
            return bias_dropout_add(out, bias, residual, self.hidden_dropout, self.training)
        out = bias_dropout_add(out, bias, None, self.hidden_dropout, training=True)
        return bias_dropout_add(out, None, residual, drop_path_rate, training=True, whole_samples=True)


def _side_by_side(
    attend: Callable[[Tensor], Tensor], mlp: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, None]:
    """One branch that is the sum of two, which have added their own biases."""
    for_attention, for_mlp = fork(x)
    return bias_dropout_add(attend(for_attention), None, mlp(for_mlp), 0.0, training=False), None
