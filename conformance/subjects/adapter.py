"""Makes a `DotProductAttention` of a plain attention function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from conformance.layers.attention import NO_LIMIT

ORDERS = ("bhsd", "bshd", "sbhd")
FEATURES = ("causal", "scale", "dropout", "window", "softcap", "bias", "visible", "grouped")


def attention_layer(function: Callable[..., Tensor], order: str = "bhsd") -> type[nn.Module]:
    """A class with Transformer Engine's interface that calls `function(q, k, v, ...)`.

    The tensors and the result have their dimensions in that `order`. Of these keywords, the function gets
    those that it names. A case that needs one which it does not name is unsupported.

        causal    True hides the keys after a row's own index
        scale     of the scores
        dropout   the rate, which is 0 in evaluation mode
        window    (left, right), with -1 for no limit; only where queries and keys are equally many
        softcap   0 for none
        bias      [b or 1, h or 1, s_q or 1, s_kv], added after the scale; or None
        visible   a bool mask like that, in which True is seen; or None. It serves for every other mask
        grouped   True if K and V have fewer heads than Q. Otherwise they are repeated for the function
    """
    if order not in ORDERS:
        raise ValueError(f"order must be one of {', '.join(ORDERS)}, not {order!r}")
    parameters = list(inspect.signature(function).parameters.values())[3:]
    for one in parameters:
        if one.name not in FEATURES and one.default is one.empty and one.kind != one.VAR_KEYWORD:
            raise TypeError(f"the function needs {one.name!r}, but can only be given {', '.join(FEATURES)}")
    members = {"function": staticmethod(function), "order": order, "takes": {one.name for one in parameters}}
    return type("DotProductAttention", (_Adapter,), members)


class _Adapter(nn.Module):
    function: Callable[..., Tensor]
    order: str
    takes: set[str]

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        softmax_scale: float | None = None,
        layer_number: int | None = None,
        attention_type: str = "self",
    ) -> None:
        super().__init__()
        if qkv_format == "thd":
            raise NotImplementedError('the adapter has no qkv_format="thd"')
        self.attention_dropout, self.qkv_format = attention_dropout, qkv_format
        self.attn_mask_type, self.window_size = attn_mask_type, window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.softcap, self.softmax_scale = softcap, softmax_scale

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Any = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
    ) -> Tensor:
        if core_attention_bias_type not in ("no_bias", "post_scale_bias"):
            raise NotImplementedError(f"the adapter has no {core_attention_bias_type}")
        q, k, v = (_reordered(x, self.qkv_format, "bhsd") for x in (query_layer, key_layer, value_layer))
        if q.shape[1] != k.shape[1] and "grouped" not in self.takes:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        real = None
        if self.attn_mask_type.startswith("padding"):
            masks = attention_mask if isinstance(attention_mask, tuple) else (attention_mask,) * 2
            real = _real(q, cu_seqlens_q, masks[0]), _real(k, cu_seqlens_kv, masks[1])
            # Hiding padding is the adapter's doing, and so it is the adapter that keeps NaN out.
            q, k, v = (
                x.where(one[:, None, :, None], 0) for x, one in zip((q, k, v), (*real, real[1]), strict=True)
            )
        needed = self._mask(q, k, real, attention_mask) | {
            "scale": self.softmax_scale,
            "dropout": self.attention_dropout * self.training or None,
            "softcap": self.softcap or None,
            "bias": core_attention_bias,
            "grouped": q.shape[1] != k.shape[1] or None,
        }
        needed = {name: value for name, value in needed.items() if value is not None}
        if lacking := sorted(needed.keys() - self.takes):
            raise NotImplementedError(f"the function takes no {lacking[0]}")
        idle = {
            "causal": False,
            "scale": q.shape[-1] ** -0.5,
            "dropout": 0.0,
            "softcap": 0.0,
            "grouped": False,
        }
        idle |= {"window": (NO_LIMIT, NO_LIMIT), "bias": None, "visible": None}
        keywords = {name: value for name, value in (idle | needed).items() if name in self.takes}
        output = self.function(*(_reordered(x, "bhsd", self.order) for x in (q, k, v)), **keywords)
        output = _reordered(output, self.order, "bhsd")
        output = output if real is None else output.where(real[0][:, None, :, None], 0)
        return _reordered(output, "bhsd", self.qkv_format).flatten(2)

    def _mask(self, q: Tensor, k: Tensor, real: tuple[Tensor, Tensor] | None, hidden: Any) -> dict[str, Any]:
        """The plainest keywords that spell it."""
        kind, (left, right) = self.attn_mask_type, self.window_size or (NO_LIMIT, NO_LIMIT)
        causal, bottom_right = "causal" in kind, self.bottom_right_diagonal is not False
        if causal:
            right, bottom_right = 0, kind.endswith("bottom_right")
        elif (left, right) == (NO_LIMIT, 0):
            right = NO_LIMIT
        square, windowed = q.shape[2] == k.shape[2], left != NO_LIMIT or right > 0
        if real is None and kind != "arbitrary" and (not causal or "causal" in self.takes):
            if not windowed and (square or not causal or not bottom_right):
                return {"causal": causal or None}
            if windowed and square and "window" in self.takes:
                return {"causal": causal or None, "window": (left, right)}

        queries, keys = real or (x.new_ones(1, x.shape[2], dtype=torch.bool) for x in (q, k))
        rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        shift = (keys.sum(1) - queries.sum(1)) * bottom_right
        distance = columns - (rows + shift[:, None])[:, None, :, None]
        visible = keys[:, None, None, :] & ((distance >= -left) | (left == NO_LIMIT))
        visible = visible & ((distance <= right) | (right == NO_LIMIT))
        visible = visible & ~hidden if kind == "arbitrary" else visible
        return {"visible": visible | ~queries[:, None, :, None]}  # a padded row is cleared afterwards


def _reordered(x: Tensor, old: str, new: str) -> Tensor:
    return x.permute([old.index(letter) for letter in new])


def _real(x: Tensor, cu_seqlens: Tensor | None, padding: Tensor) -> Tensor:
    """[b, s], in which True is a real token."""
    if cu_seqlens is None:
        return ~padding[:, 0, 0]
    return torch.arange(x.shape[2], device=x.device) < cu_seqlens.diff()[:, None]
