"""Reads a live call of attention, for shadow mode. ValueError says why one cannot be described."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from conformance.layers.attention import Sequences
from conformance.layers.with_attention import WithAttention

NOT_DESCRIBED = ("inference_params", "score_mod", "thd_attention_policies", "qkv_layer", "kv_layer")


def require_plain_call(module: Any, arguments: Mapping[str, Any]) -> None:
    if getattr(module, "cp_group", None) is not None:
        raise ValueError("it is context-parallel")
    for name in NOT_DESCRIBED:
        if arguments.get(name) is not None:
            raise ValueError(f"it is called with {name}")


def mask_type(spelled: str) -> str:
    return spelled.replace(",", "_").replace("causal_padding", "padding_causal")


def settings(module: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the constructor sets, unless the call overrules it."""

    def chosen(name: str) -> Any:
        return getattr(module, name, None) if arguments.get(name) is None else arguments[name]

    # Transformer Engine hands the scale to its back ends, and keeps none.
    scale = getattr(module, "unfused_attention", module).softmax_scale
    return {
        "layout": chosen("qkv_format"),
        "attn_mask_type": mask_type(chosen("attn_mask_type")),
        "window": [int(side) for side in chosen("window_size") or ()],
        "bottom_right_diagonal": chosen("bottom_right_diagonal"),
        "softcap": float(chosen("softcap") or 0),
        "softmax_scale": scale,
        "softmax_type": getattr(module, "softmax_type", "vanilla"),
        "attention_dropout": float(module.attention_dropout),
        "training": module.training,
    }


def differences(totals: Any) -> list[int]:
    return [end - start for start, end in pairwise(totals.tolist())]


def whole_sequences(layout: str, x: Any) -> Sequences:
    slots, batch = x.shape[:2] if layout == "sbhd" else (x.shape[1], x.shape[0])
    return Sequences([slots] * batch, [slots] * batch)


def scores(
    layer: WithAttention, arguments: Mapping[str, Any], query: Any, key: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that only a call sets, and the operands that go with them."""
    mask = arguments.get("attention_mask")
    query_mask, key_mask = mask if isinstance(mask, tuple | list) else (mask, mask)
    fields: dict[str, Any] = {
        "queries": _sequences(layer, arguments, "q", query, query_mask),
        "keys": _sequences(layer, arguments, "kv", key, key_mask),
        "lengths_in_mask": layer.padded and arguments.get("cu_seqlens_q") is None,
        "bias_type": arguments.get("core_attention_bias_type", "no_bias"),
        "checkpoint": bool(arguments.get("checkpoint_core_attention")),
    }
    operands = {}
    if fields["bias_type"].endswith("scale_bias"):
        operands["bias"] = arguments["core_attention_bias"]
        fields["bias_spread"] = _spread("bias", operands["bias"])
        if operands["bias"].dtype != query.dtype:
            raise ValueError("its bias has another dtype than its query")
    if layer.attn_mask_type == "arbitrary":
        operands["hidden"], fields["mask_spread"] = mask, _spread("mask", mask)
    if (slopes := arguments.get("alibi_slopes")) is not None:
        operands["slopes"], fields["slopes"] = slopes, "bh"[-slopes.ndim :]
    return fields, operands


def _spread(name: str, tensor: Any) -> str:
    if tensor.ndim != 4:
        raise ValueError(f"its {name} does not have four dimensions")
    return "".join("1" if size == 1 else letter for size, letter in zip(tensor.shape, "bhss", strict=True))


def _sequences(layer: WithAttention, arguments: Mapping[str, Any], side: str, x: Any, mask: Any) -> Sequences:
    totals, offsets = arguments.get(f"cu_seqlens_{side}"), arguments.get(f"cu_seqlens_{side}_padded")
    if layer.layout == "thd":
        rooms = differences(totals if offsets is None else offsets)
        return Sequences(differences(totals), rooms, len(x) - sum(rooms))
    whole = whole_sequences(layer.layout, x)
    if not layer.padded:
        return whole
    if totals is not None:
        return Sequences(differences(totals), whole.rooms)
    padding = mask.flatten(1)
    if (padding[:, :-1] & ~padding[:, 1:]).any():
        raise ValueError("its padding does not come last")
    return Sequences((~padding).sum(1).tolist(), whole.rooms)
