"""What Megatron-Core's subclasses of Transformer Engine's layers hand to their bases, which no hook sees."""

from typing import Any

from conformance.live.observation import UnsupportedLayer

ATTENTION = (
    "query",
    "key",
    "value",
    "attention_mask",
    "attn_mask_type",
    "attention_bias",
    "packed_seq_params",
)
PACKED_MASKS = {"causal": "padding_causal", "no_mask": "padding"}


def implied_arguments(module: Any) -> dict[str, Any]:
    """Those of a layer with a GEMM, which keeps `is_first_microbatch` itself."""
    if not hasattr(module, "disable_parameter_transpose_cache"):
        return {}
    if getattr(module, "te_quant_params", None) is not None:
        raise UnsupportedLayer("it chooses its own FP8 recipe")
    return {
        "is_first_microbatch": None
        if module.disable_parameter_transpose_cache
        else module.is_first_microbatch
    }


def is_attention(module: Any) -> bool:
    return hasattr(module, "te_forward_mask_type")


def attention_arguments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Under Transformer Engine's names."""
    own = dict(zip(ATTENTION, args, strict=False)) | kwargs
    named = {f"{name}_layer": own[name] for name in ATTENTION[:3]} | {"attention_mask": own["attention_mask"]}
    if (packed := own.get("packed_seq_params")) is not None:
        if packed.cp_group is not None:
            raise UnsupportedLayer("it is context-parallel")
        named |= {name: getattr(packed, name) for name in module.kept_packed_seq_params}
    if own.get("attention_bias") is not None:
        named |= {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": own["attention_bias"]}
    mask, layout = own["attn_mask_type"].name, named.get("qkv_format") or module.qkv_format
    if layout == "thd":
        mask = PACKED_MASKS.get(mask, mask)
    elif mask == "no_mask" and module.config.window_size and own["query"].shape[layout.index("s")] == 1:
        mask = "causal_bottom_right"
    return named | ({"attn_mask_type": mask} if module.te_forward_mask_type else {})
