"""Checks on what callers pass to attention. Each error names the argument."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastimpl.arguments import one_of, positive_int
from fastimpl.kernels.attention.problem import MAX_WIDTH

BIAS_TYPES = ("no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
SOFTMAX_TYPES = ("vanilla", "off-by-one", "learnable")
ATTENTION_TYPES = ("self", "cross")

# What Transformer Engine has and these kernels lack, by the keywords that ask for it.
_LACKING = {
    "inference cache": ("inference_params",),
    "FP8 attention": ("fp8_output", "bf16_backward"),
    "splitting of the keys": ("num_splits",),
    "custom score function": ("score_mod", "score_mod_bprop", "score_mod_tensors", "score_mod_bprop_tensors"),
    "mask type for each sequence": ("thd_attention_policies", "thd_attention_policy_dispatch"),
}
_HARMLESS = {
    "fp8_output": False,
    "bf16_backward": False,
    "num_splits": 1,
    "thd_attention_policy_dispatch": "auto",
}


def refuse_unsupported(layer: str, options: Mapping[str, Any]) -> None:
    """Rejects leftover keywords, unless they are Transformer Engine's and ask for nothing."""
    for name, value in options.items():
        feature = next((feature for feature, names in _LACKING.items() if name in names), None)
        if feature is None:
            raise TypeError(f"{layer}.forward() got an unexpected keyword argument {name!r}")
        if value is not None and (isinstance(value, Tensor) or value != _HARMLESS.get(name)):
            raise NotImplementedError(f"{layer} has no {feature}, so it cannot take {name}")


def check_heads(num_attention_heads: Any, num_gqa_groups: Any) -> tuple[int, int]:
    heads = positive_int("num_attention_heads", num_attention_heads)
    groups = heads if num_gqa_groups is None else positive_int("num_gqa_groups", num_gqa_groups)
    if heads % groups:
        raise ValueError(f"num_attention_heads={heads} must be a multiple of num_gqa_groups={groups}")
    return heads, groups


def check_widths(kv_channels: Any) -> tuple[int, int]:
    """Those of a key's head and of a value's."""
    given = kv_channels if isinstance(kv_channels, tuple | list) else [kv_channels] * 2
    if len(given) != 2:
        raise ValueError(f"kv_channels must be an integer or a pair of them, got {kv_channels!r}")
    of_keys, of_values = (positive_int("kv_channels", width) for width in given)
    if of_keys % 8 or of_values % 8 or max(of_keys, of_values) > MAX_WIDTH:
        raise NotImplementedError(
            f"kv_channels must be a multiple of 8 up to {MAX_WIDTH}, got {kv_channels!r}"
        )
    return of_keys, of_values


def check_bias(bias_type: Any, bias: Any, slopes: Any, format: str) -> None:
    one_of("core_attention_bias_type", bias_type, BIAS_TYPES)
    given = f"core_attention_bias_type={bias_type!r}"
    if bias_type not in ("pre_scale_bias", "post_scale_bias"):
        if bias is not None:
            raise ValueError(f"{given} has no use for core_attention_bias")
    elif bias is None:
        raise ValueError(f"{given} needs core_attention_bias")
    elif format == "thd":
        raise NotImplementedError("qkv_format='thd' cannot take core_attention_bias")
    if slopes is not None and bias_type != "alibi":
        raise ValueError(f"{given} has no use for alibi_slopes")


def per_score(name: str, tensor: Tensor, scores: tuple[int, ...]) -> Tensor:
    """`tensor` with four dimensions, each of which is the scores' or 1."""
    shape = (1,) * (4 - tensor.ndim) + tensor.shape
    if len(shape) > 4 or any(size not in (1, whole) for size, whole in zip(shape, scores, strict=True)):
        raise ValueError(
            f"{name} must broadcast to the scores' {list(scores)}, got shape {list(tensor.shape)}"
        )
    return tensor if tensor.ndim == 4 else tensor.view(shape)


def unpack_qkv(q: Any, k: Any, v: Any, qkv_layer: Any, kv_layer: Any, dim: int) -> tuple[Any, ...]:
    """Views of Q, K and V, where `qkv_layer` or `kv_layer` stacks them along `dim`."""
    if qkv_layer is not None:
        return _unstacked("qkv_layer", qkv_layer, 3, dim, (q, k, v, kv_layer))
    if kv_layer is not None:
        return q, *_unstacked("kv_layer", kv_layer, 2, dim, (k, v))
    return q, k, v


def _unstacked(name: str, stacked: Any, count: int, dim: int, rivals: tuple[Any, ...]) -> tuple[Tensor, ...]:
    one_of("qkv_interleave_dim", dim, (-3, -2))
    if any(rival is not None for rival in rivals):
        raise ValueError(f"{name} holds tensors that were also passed by themselves")
    if not (isinstance(stacked, Tensor) and stacked.ndim >= 3 and stacked.shape[dim] == count):
        raise ValueError(f"{name} must be a tensor that has size {count} at qkv_interleave_dim={dim}")
    return stacked.unbind(dim)
