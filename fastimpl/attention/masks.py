"""A mask's type, window and diagonal, as the one band that the kernels know."""

import warnings
from numbers import Integral
from typing import Any, NamedTuple

from fastimpl.arguments import one_of, switch

MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
)

Window = tuple[int, int] | None


class Mask(NamedTuple):
    """A query sees `left` keys before its diagonal and `right` after it, where -1 means all."""

    kind: str
    left: int
    right: int
    bottom_right: bool

    @classmethod
    def of(cls, attn_mask_type: str, window_size: Window, bottom_right_diagonal: bool | None) -> "Mask":
        """Where the type disagrees with the other two, it wins."""
        kind = mask_type("attn_mask_type", attn_mask_type)
        left, right = check_window("window_size", window_size)
        switch("bottom_right_diagonal", bottom_right_diagonal)
        causal = "causal" in kind
        if right > 0 if causal else (left, right) == (-1, 0):
            message = f"attn_mask_type={kind!r} overrules the right side of window_size={window_size}"
            warnings.warn(message, stacklevel=2)
            right = -1
        if causal:
            return cls(kind, left, 0, "bottom_right" in kind)
        return cls(kind, left, right, bottom_right_diagonal is None or bool(bottom_right_diagonal))

    @property
    def padded(self) -> bool:
        return "padding" in self.kind

    def warn_if_unread(self, attention_mask: Any, cu_seqlens_q: Any, cu_seqlens_kv: Any) -> None:
        """Not an error: Megatron passes a mask that only repeats the causal type."""
        if self.padded:
            return
        if attention_mask is not None and self.kind != "arbitrary":
            warnings.warn(f"attention_mask has no effect with attn_mask_type={self.kind!r}", stacklevel=2)
        if cu_seqlens_q is not None or cu_seqlens_kv is not None:
            message = f"cu_seqlens_q and cu_seqlens_kv have no effect with attn_mask_type={self.kind!r}"
            warnings.warn(message, stacklevel=2)


def mask_type(name: str, value: Any) -> str:
    """Its usual spelling. Transformer Engine also takes the two words in either order, with a comma."""
    if isinstance(value, str):
        value = value.replace(",", "_")
    return one_of(name, "padding_causal" if value == "causal_padding" else value, MASK_TYPES)


def check_window(name: str, window: Any) -> tuple[int, int]:
    match window:
        case None:
            return -1, -1
        case (Integral() as left, Integral() as right) if min(int(left), int(right)) >= -1:
            return int(left), int(right)
    raise ValueError(f"{name} must be a pair of integers, each at least -1 (no limit); got {window!r}")
