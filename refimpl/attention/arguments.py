"""Checks of attention's arguments. Each error names its argument."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..arguments import check_choice, check_input, check_size

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
ATTENTION_TYPES = ("self", "cross")

# Transformer Engine's keywords for what is not supported: the feature, and the values that leave it off.
UNSUPPORTED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "inference_params": ("an inference cache", (None,)),
    "fp8_output": ("FP8 attention", (None, False)),
    "bf16_backward": ("FP8 attention", (None, False)),
    "num_splits": ("splitting the keys", (None, 1)),
    "score_mod": ("a custom score function", (None,)),
    "score_mod_bprop": ("a custom score function", (None,)),
    "score_mod_tensors": ("a custom score function", (None,)),
    "score_mod_bprop_tensors": ("a custom score function", (None,)),
    "thd_attention_policies": ("a mask type for each sequence", (None,)),
    "thd_attention_policy_dispatch": ("a mask type for each sequence", ("auto",)),
}


def refuse_unsupported(layer: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in UNSUPPORTED:
            raise TypeError(f"{layer}.forward() got an unexpected keyword argument {name!r}")
        feature, off = UNSUPPORTED[name]
        if isinstance(value, Tensor) or value not in off:
            raise NotImplementedError(f"{name}: {feature} is not supported")


def check_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (math.isfinite(value) and least <= float(value) <= most):
        raise ValueError(f"{name} must be finite and lie in [{least}, {most}], not {value}")
    return float(value)


def check_heads(num_attention_heads: Any, num_gqa_groups: Any) -> tuple[int, int]:
    heads = check_size("num_attention_heads", num_attention_heads)
    groups = heads if num_gqa_groups is None else check_size("num_gqa_groups", num_gqa_groups)
    if heads % groups:
        raise ValueError(f"num_attention_heads ({heads}) must be a multiple of num_gqa_groups ({groups})")
    return heads, groups


def check_widths(kv_channels: Any) -> tuple[int, int]:
    """The width of a query or key head, and that of a value head."""
    widths = kv_channels if isinstance(kv_channels, tuple | list) else (kv_channels, kv_channels)
    if len(widths) != 2:
        raise ValueError(f"kv_channels must be one width or a pair of them, not {kv_channels!r}")
    return check_size("kv_channels", widths[0]), check_size("kv_channels", widths[1])


def check_format(name: str, x: Tensor, format: str) -> None:
    if x.ndim != len(format):
        raise ValueError(f"{name} has shape {list(x.shape)}, but {format!r} has {len(format)} dimensions")


def check_tensor(name: str, x: Any, device: torch.device, dtype: torch.dtype | None = None) -> None:
    """`x` is on `device`, and has `dtype`. With None, any floating-point dtype will do."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if not (x.is_floating_point() if dtype is None else x.dtype == dtype):
        raise TypeError(f"{name} must have {dtype or 'a floating-point dtype'}, not {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} is on device {x.device}, but the input is on {device}")


def check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`x`, expanded to `shape`."""
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"{name} has shape {list(x.shape)}, which does not broadcast to {list(shape)}")
    return x.expand(shape)


def check_bias(bias_type: Any, bias: Any, slopes: Any, format: str) -> None:
    check_choice("core_attention_bias_type", bias_type, BIAS_TYPES)
    if (bias is not None) != bias_type.endswith("scale_bias"):
        verb = "needs" if bias is None else "takes no"
        raise ValueError(f"core_attention_bias_type={bias_type!r} {verb} core_attention_bias")
    if slopes is not None and bias_type != "alibi":
        raise ValueError(f'alibi_slopes needs core_attention_bias_type="alibi", not {bias_type!r}')
    if bias is not None and format == "thd":
        raise NotImplementedError('core_attention_bias is not supported with qkv_format="thd"')


def check_qkv(
    q: Tensor, k: Tensor, v: Tensor, format: str, heads: tuple[int, int], widths: tuple[int, int]
) -> None:
    """`heads` counts this rank's query heads and groups, and `widths` is (d_qk, d_v)."""
    check_input("query_layer", q, (heads[0], widths[0]), "num_attention_heads and kv_channels")
    check_input("key_layer", k, (heads[1], widths[0]), "num_gqa_groups and kv_channels")
    check_input("value_layer", v, (heads[1], widths[1]), "num_gqa_groups and kv_channels")
    for name, x in (("query_layer", q), ("key_layer", k), ("value_layer", v)):
        check_format(name, x, format)
        check_tensor(name, x, q.device)
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"key_layer has shape {list(k.shape)}, but value_layer has {list(v.shape)}")


def unpack_qkv(q: Any, k: Any, v: Any, qkv_layer: Any, kv_layer: Any, dim: int) -> tuple[Any, ...]:
    """Q, K and V, of which all three or the last two may come stacked along `dim`."""
    if qkv_layer is None and kv_layer is None:
        return q, k, v
    check_choice("qkv_interleave_dim", dim, (-3, -2))
    name, packed, count = ("kv_layer", kv_layer, 2) if qkv_layer is None else ("qkv_layer", qkv_layer, 3)
    replaced = (k, v) if qkv_layer is None else (q, k, v, kv_layer)
    if any(x is not None for x in replaced):
        raise ValueError(f"the tensors that {name} holds cannot be passed beside it")
    if not isinstance(packed, Tensor) or packed.ndim < 3 or packed.shape[dim] != count:
        raise ValueError(f"{name} must be a tensor with size {count} at qkv_interleave_dim={dim}")
    return (q, *packed.unbind(dim))[-3:]


def mask_pair(attention_mask: Any) -> tuple[Any, Any]:
    """The padding masks of the queries and of the keys. One mask serves both."""
    if not isinstance(attention_mask, tuple | list):
        return attention_mask, attention_mask
    if len(attention_mask) != 2:
        raise ValueError(f"attention_mask must be one mask or a pair, not {len(attention_mask)} masks")
    return attention_mask[0], attention_mask[1]
