"""Reads a live composite layer and its call, for shadow mode. ValueError says why one cannot be described."""

from collections.abc import Mapping
from typing import Any

from conformance.layers import attention_calls
from conformance.layers.attention import Sequences
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.kinds.layernorm_linear import LayerNormLinear
from conformance.layers.kinds.linear import Linear

NORM = ("eps", "zero_centered_gamma", "normalization")


def settings(attention: Any) -> dict[str, Any]:
    """What a MultiheadAttention was built with, apart from its mask. One token stands for a call."""
    if attention.tp_size > 1:
        raise ValueError("it is tensor-parallel")
    core, proj, token = attention.core_attention, Linear.read(attention.proj), Sequences([1], [1])
    cross = attention.attention_type == "cross"
    name = "key_value" if cross else "layernorm_qkv" if attention.input_layernorm else "qkv"
    found = {
        "shape": [attention.hidden_size_per_attention_head],
        "hidden_size": proj.out,
        "heads": attention.num_attention_heads,
        "kv_heads": attention.num_gqa_groups,
        "layout": attention.qkv_format,
        "queries": token,
        "keys": token,
        "attention_dropout": float(core.attention_dropout),
        "softmax_type": core.softmax_type,
        "training": attention.training,
        "fuse_qkv_params": not Linear.read(getattr(attention, name)).pieces,
        "qkv_weight_interleaved": bool(attention.qkv_weight_interleaved),
        "interleaved": bool(attention.rotary_pos_interleaved),
        "qk_norm_before_rope": bool(attention.qk_norm_before_rope),
    }
    found |= {
        name: getattr(proj, name) for name in ("bias", "fuse_wgrad_accumulation", "delay_wgrad_compute")
    }
    if attention.input_layernorm:
        first = LayerNormLinear.read(attention.layernorm_query if cross else attention.layernorm_qkv)
        found |= {name: getattr(first, name) for name in NORM}
    if attention.q_norm is not None:
        found |= {"qk_norm_type": _norm_type(attention.q_norm), "qk_norm_eps": float(attention.q_norm.eps)}
    return found


def _norm_type(norm: Any) -> str:
    names = [cls.__name__ for cls in type(norm).__mro__]
    known = [name for name in names if name in ("LayerNorm", "RMSNorm", "L2Normalization")]
    if not known:
        raise ValueError(f"its q_norm is a {names[0]}")
    return known[0]


def mask(module: Any, arguments: Mapping[str, Any], type_keyword: str, prefix: str = "") -> dict[str, Any]:
    """The fields of one attention that the constructor sets, unless the call overrules it."""

    def chosen(name: str) -> Any:
        return getattr(module, name, None) if arguments.get(name) is None else arguments[name]

    return {
        "attn_mask_type": attention_calls.mask_type(chosen(type_keyword)),
        "window": [int(side) for side in chosen(f"{prefix}window_size") or ()],
        "bottom_right_diagonal": chosen(f"{prefix}bottom_right_diagonal"),
        "softcap": float(chosen("softcap") or 0),
    }


def operands(
    layer: Composite, attention: Any, arguments: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that only a call sets, and its tensors."""
    attention_calls.require_plain_call(attention.core_attention, arguments)
    x = arguments["hidden_states"]
    tensors = {"input": x} | ({"encoder_output": arguments["encoder_output"]} if layer.decoder else {})
    if not layer.decoder:
        own = {name.replace("_q", "_kv"): one for name, one in arguments.items() if "cu_seqlens_q" in name}
        arguments = {name: one for name, one in arguments.items() if "cu_seqlens_kv" not in name} | own
    fields, others = attention_calls.scores(layer, arguments, x, tensors.get("encoder_output", x))
    fields["unhinted"] = not arguments.get("pad_between_seqs")
    if (angles := arguments.get("rotary_pos_emb")) is not None:
        pair = list(angles) if isinstance(angles, tuple | list) else [angles]
        others |= dict(zip(("freqs", "key_freqs"), pair, strict=False))
        fields["angles"] = [size for one in pair for size in (one.shape[0], one.shape[-1])]
    return fields, tensors | others
