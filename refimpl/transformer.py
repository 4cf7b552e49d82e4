"""`TransformerLayer`: attention and an MLP, each inside a residual connection."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .arguments import Device, check_choice, refuse_overlap
from .attention.arguments import check_number, refuse_unsupported
from .attention.dot_product import first_given
from .attention.masks import Window, check_window, mask_type
from .attention.multihead import Angles, Composite, MultiheadAttention, check_states
from .attention.sequences import FORMATS
from .dropout import Dropout
from .eager import eager
from .layer import Init
from .layernorm_mlp import LayerNormMLP
from .norm import LayerNorm, RMSNorm
from .precision import autocast_dtype, round_to
from .quantized_tensor import plain
from .recording import Note
from .residual import bias_dropout_add
from .sharding.tensor_parallel import Group

LAYER_TYPES = ("encoder", "decoder")


class TransformerLayer(Composite):
    """x += dropout(attention(norm(x))), and then x += dropout(mlp(norm(x))).

    - `layer_type="decoder"` puts cross-attention between the two, in the same form.
    - `apply_residual_connection_post_layernorm` adds each branch to norm(x) instead of x.
    - `parallel_attention_mlp` gives both branches the same x, and adds their sum to it.
    - `output_layernorm` moves the first norm to the end.
    """

    keep_masks: Mapping[str, Tensor] | None = None
    """Masks for `hidden_dropout` to use instead of drawing them, by the name of the child before it."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Group = None,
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
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
        delay_wgrad_compute: bool = False,
        **overlap_options: Any,
    ) -> None:
        """`seq_length` and `micro_batch_size` only warm up Transformer Engine's JIT, and are ignored."""
        super().__init__()
        # The other overlap options ask for nothing while this one is off.
        overlap = dict.fromkeys(overlap_options, False) | {"ub_tp_comm_overlap": ub_tp_comm_overlap}
        refuse_overlap("TransformerLayer", overlap)
        check_choice("layer_type", layer_type, LAYER_TYPES)
        check_choice("attn_input_format", attn_input_format, FORMATS)
        check_window("enc_dec_window_size", enc_dec_window_size)
        post_layernorm = apply_residual_connection_post_layernorm
        if parallel_attention_mlp and (layer_type == "decoder" or post_layernorm or output_layernorm):
            raise ValueError(
                'parallel_attention_mlp cannot be used with layer_type="decoder", '
                "apply_residual_connection_post_layernorm or output_layernorm"
            )
        if fuse_wgrad_accumulation and not fuse_qkv_params:
            raise ValueError("fuse_wgrad_accumulation needs fuse_qkv_params=True")
        self.name = name
        self.layer_number = layer_number
        self.layer_type = layer_type
        self.attn_input_format = attn_input_format
        self.hidden_dropout = check_number("hidden_dropout", hidden_dropout, 0, 1)
        self.drop_path_rate = check_number("drop_path_rate", drop_path_rate, 0, 1)
        self.self_attn_mask_type = mask_type("self_attn_mask_type", self_attn_mask_type)
        self.window_size = window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap = softcap
        self.enc_dec_attn_mask_type = mask_type("enc_dec_attn_mask_type", enc_dec_attn_mask_type)
        self.enc_dec_window_size = enc_dec_window_size
        self.enc_dec_bottom_right_diagonal = enc_dec_bottom_right_diagonal
        self.apply_residual_connection_post_layernorm = post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp

        sublayer: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "bias": bias,
            "return_bias": not parallel_attention_mlp,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "delay_wgrad_compute": delay_wgrad_compute,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "set_parallel_mode": set_parallel_mode,
            "sequence_parallel": sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
            "params_dtype": params_dtype,
            "device": device,
        }
        attention: dict[str, Any] = sublayer | {
            "hidden_size": hidden_size,
            "num_attention_heads": num_attention_heads,
            "num_gqa_groups": num_gqa_groups,
            "kv_channels": kv_channels,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "softcap": softcap,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            "softmax_type": softmax_type,
        }
        self.self_attention = MultiheadAttention(
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            return_layernorm_output=post_layernorm and not output_layernorm,
            name=self._name_of("self_attention"),
            **attention,
        )
        self.tp_size = self.self_attention.tp_size
        self.sequence_parallel = self.self_attention.sequence_parallel
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                attention_type="cross",
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                return_layernorm_output=post_layernorm,
                name=self._name_of("inter_attention"),
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            return_layernorm_output=post_layernorm,
            name=self._name_of("layernorm_mlp"),
            **sublayer,
        )
        if output_layernorm:
            self.layernorm = (RMSNorm if normalization == "RMSNorm" else LayerNorm)(
                hidden_size,
                layernorm_epsilon,
                self.sequence_parallel,
                params_dtype,
                zero_centered_gamma,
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
        """The arguments for "kv" describe `encoder_output`: in self-attention the keys are the queries."""
        refuse_unsupported("TransformerLayer", {"inference_params": inference_params, **unsupported})
        check_states("hidden_states", hidden_states, self.self_attention.hidden_size, self.attn_input_format)
        if self.layer_type == "encoder" and not (encoder_output is None and enc_dec_attn_mask is None):
            raise ValueError('encoder_output and enc_dec_attn_mask need layer_type="decoder"')
        both_attentions: dict[str, Any] = {
            "softcap": first_given(softcap, self.softcap),
            "is_first_microbatch": is_first_microbatch,
            "checkpoint_core_attention": checkpoint_core_attention,
            "rotary_pos_emb": rotary_pos_emb,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
            "fast_zero_fill": fast_zero_fill,
            "pad_between_seqs": pad_between_seqs,
        }
        note = Note.begin(self)
        x = note(
            "input", round_to(plain(hidden_states), autocast_dtype(hidden_states) or hidden_states.dtype)
        )

        attended = self.self_attention(
            x,
            attention_mask=attention_mask,
            attn_mask_type=mask_type("self_attn_mask_type", self_attn_mask_type or self.self_attn_mask_type),
            window_size=first_given(window_size, self.window_size),
            bottom_right_diagonal=first_given(bottom_right_diagonal, self.bottom_right_diagonal),
            cu_seqlens_kv=cu_seqlens_q,
            cu_seqlens_kv_padded=cu_seqlens_q_padded,
            max_seqlen_kv=max_seqlen_q,
            **both_attentions,
        )
        if self.parallel_attention_mlp:
            mlp_out = self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch)
            return self._join("layernorm_mlp", (attended, mlp_out), x, note)
        x = self._join("self_attention", attended, x, note)

        if self.layer_type == "decoder":
            cross_type = enc_dec_attn_mask_type or self.enc_dec_attn_mask_type
            attended = self.inter_attention(
                x,
                attention_mask=enc_dec_attn_mask,
                encoder_output=encoder_output,
                attn_mask_type=mask_type("enc_dec_attn_mask_type", cross_type),
                window_size=first_given(enc_dec_window_size, self.enc_dec_window_size),
                bottom_right_diagonal=first_given(
                    enc_dec_bottom_right_diagonal, self.enc_dec_bottom_right_diagonal
                ),
                cu_seqlens_kv=cu_seqlens_kv,
                cu_seqlens_kv_padded=cu_seqlens_kv_padded,
                max_seqlen_kv=max_seqlen_kv,
                **both_attentions,
            )
            x = self._join("inter_attention", attended, x, note)

        x = self._join(
            "layernorm_mlp", self.layernorm_mlp(x, is_first_microbatch=is_first_microbatch), x, note
        )
        return self.layernorm(x) if self.output_layernorm else x

    def _join(self, child: str, outputs: tuple[Tensor, ...], x: Tensor, note: Note) -> Tensor:
        """Add a child's output and bias to `x`, or to the norm of `x` if the child returned that too.

        As in Transformer Engine, cross-attention's path is never dropped.
        """
        out, bias, *normalized = outputs
        dropout = Dropout.draw(self.hidden_dropout if self.training else 0.0, x.device)
        drops_paths = self.training and child != "inter_attention"
        drop_path = Dropout.draw(self.drop_path_rate if drops_paths else 0.0, x.device)
        keep = None if self.keep_masks is None else self.keep_masks[child]
        residual = normalized[0] if normalized else x
        return bias_dropout_add(out, bias, residual, dropout, drop_path, keep, note.within(child))
