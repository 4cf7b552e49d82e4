"""Which keys a query sees."""

import warnings
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from torch import Tensor

from ..arguments import check_choice, check_switch
from .sequences import Tokens

MASK_TYPES = (
    "no_mask",
    "causal",
    "causal_bottom_right",
    "padding",
    "padding_causal",
    "padding_causal_bottom_right",
    "arbitrary",
)
NO_LIMIT = -1

Window = tuple[int, int] | None


@dataclass(frozen=True)
class Mask:
    """Query i has its diagonal at key c, and sees the keys from c - left to c + right.

    c is i at the top left, and i + len_kv - len_q at the bottom right, by each sequence's real lengths.
    """

    kind: str
    left: int
    right: int
    bottom_right: bool

    @classmethod
    def of(cls, attn_mask_type: str, window_size: Window, bottom_right_diagonal: bool | None) -> "Mask":
        """The type wins over the other two, as it does in Transformer Engine."""
        kind = mask_type("attn_mask_type", attn_mask_type)
        check_switch("bottom_right_diagonal", bottom_right_diagonal)
        left, right = check_window("window_size", window_size)
        if "causal" in kind:
            if right not in (NO_LIMIT, 0):
                warnings.warn(f"window_size={window_size} ends at the diagonal under {kind!r}", stacklevel=2)
            return cls(kind, left, 0, bottom_right=kind.endswith("bottom_right"))
        if (left, right) == (NO_LIMIT, 0):
            warnings.warn(f"window_size={window_size} hides nothing under {kind!r}", stacklevel=2)
            right = NO_LIMIT
        return cls(kind, left, right, bottom_right=bottom_right_diagonal in (None, True))

    @property
    def padded(self) -> bool:
        return self.kind.startswith("padding")

    def warn_if_unread(self, attention_mask: Any, cu_seqlens_q: Any, cu_seqlens_kv: Any) -> None:
        """It is no error, since Megatron passes a causal mask with the causal type."""
        given = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_kv": cu_seqlens_kv}
        given["attention_mask"] = None if self.kind == "arbitrary" else attention_mask
        if not self.padded and (unread := [name for name, value in given.items() if value is not None]):
            warnings.warn(f"attn_mask_type={self.kind!r} does not read {' or '.join(unread)}", stacklevel=2)

    def distance(self, queries: Tokens, keys: Tokens) -> Tensor:
        """j - c, as [b, 1, s_q, s_kv]."""
        diagonal = queries.positions
        if self.bottom_right:
            diagonal = diagonal + (keys.lengths - queries.lengths)[:, None]
        return keys.positions[:, None, None, :] - diagonal[:, None, :, None]

    def visible(self, queries: Tokens, keys: Tokens) -> Tensor:
        """[b, 1, s_q, s_kv]. Padding sees nothing, and is seen by nothing."""
        visible = queries.real[:, None, :, None] & keys.real[:, None, None, :]
        distance = self.distance(queries, keys)
        if self.left != NO_LIMIT:
            visible = visible & (distance >= -self.left)
        if self.right != NO_LIMIT:
            visible = visible & (distance <= self.right)
        return visible


def mask_type(name: str, value: Any) -> str:
    """Transformer Engine also reads "padding,causal" and "causal,padding"."""
    kind = value.replace(",", "_") if isinstance(value, str) else value
    kind = "padding_causal" if kind == "causal_padding" else kind
    check_choice(name, kind, MASK_TYPES)
    return kind


def check_window(name: str, window: Any) -> tuple[int, int]:
    if window is None:
        return NO_LIMIT, NO_LIMIT
    is_pair = isinstance(window, tuple | list) and len(window) == 2
    if not is_pair or not all(isinstance(side, Integral) and int(side) >= NO_LIMIT for side in window):
        raise ValueError(f"{name} must be two integers (left, right), with -1 for no limit, not {window!r}")
    return int(window[0]), int(window[1])
