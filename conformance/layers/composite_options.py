"""The options of MultiheadAttention and TransformerLayer, beside those of their children."""

from dataclasses import dataclass
from typing import Any

from conformance.layers.attention_options import mask_type
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.kinds.multihead_attention import MultiheadAttention
from conformance.layers.kinds.transformer_layer import ARRANGEMENTS, TransformerLayer
from conformance.layers.option import option
from conformance.layers.with_attention import GROWTH

JOINS = {  # the value of each of `ARRANGEMENTS`
    "plain": (False, False, False),
    "normed": (True, False, False),
    "last": (False, True, False),
    "normed_last": (True, True, False),
    "parallel": (False, False, True),
}
QK_NORMS = {"none": "", "RMSNorm": "RMSNorm", "LayerNorm": "LayerNorm", "L2": "L2Normalization"}


def _qkv(c: Any) -> dict[str, Any]:
    return {"fuse_qkv_params": c.qkv != "split", "qkv_weight_interleaved": c.qkv != "stacked"}


def _angles(c: Any) -> dict[str, Any]:
    """There are more positions than tokens, as for a model's longest sequence."""
    positions, even = max((*c.queries, *c.keys)) + c.gap + GROWTH, c.width // 2 * 2
    positions += 0 if c.context == "off" else 2 * c.ranks  # for the padding that it adds
    widths = {"off": [], "whole": [even], "part": [c.width // 4 * 2], "pair": [even, even]}[c.rope]
    return {"angles": [size for width in widths for size in (positions, width)] or None}


def _cross_mask(c: Any) -> dict[str, Any]:
    right = c.cross_behind if c.cross_mask == "none" else (0,)
    return {
        "enc_dec_attn_mask_type": mask_type(c, c.cross_mask) if c.decoder else "no_mask",
        "enc_dec_window": [*c.cross_behind, *right] if c.cross_behind else [],
        "enc_dec_bottom_right_diagonal": False if c.cross_top_left else None,
    }


@dataclass(frozen=True)
class CompositeOptions:
    # fmt: off
    hidden: int = option(0, "`hidden_size`, if it is not `heads` times `width`, which is `kv_channels`.",
                         layers=Composite, size=True,
                         keyword=lambda c: {"hidden_size": c.hidden or c.heads * c.width})
    decoder: bool = option(False, "It attends to `encoder_output`, whose tokens are `keys`.",
                           layers=Composite, keyword="decoder")
    input_norm: bool = option(False, "`input_layernorm`.", layers=MultiheadAttention,
                              keyword="input_layernorm")
    qkv: str = option("split", "Q, K and V have parameters of their own, or one whose rows go group by "
                      "group, or one that has all of Q first.", "split interleaved stacked", Composite,
                      keyword=_qkv)
    rope: str = option("off", "`rotary_pos_emb` turns a whole head or half of it, or is a pair.",
                       "off whole part pair", Composite, keyword=_angles)
    unhinted: bool = option(False, "Gaps in `thd` come without `pad_between_seqs`.", layers=Composite,
                            keyword="unhinted", reference=False)
    qk_norm: str = option("none", "`qk_norm_type`.", " ".join(QK_NORMS), Composite,
                          keyword=lambda c: {"qk_norm_type": QK_NORMS[c.qk_norm]})
    qk_eps: str = option("1e-6", "`qk_norm_eps`.", "1e-6 1e-2 0", Composite,
                         keyword=lambda c: {"qk_norm_eps": float(c.qk_eps)})
    before_rope: bool = option(False, "`qk_norm_before_rope`.", layers=Composite,
                               keyword="qk_norm_before_rope")
    joins: str = option("plain", "A branch is added to its input or to its `normed` input; the first norm "
                        "comes `last`; or attention and the MLP are `parallel`.", " ".join(JOINS),
                        TransformerLayer,
                        keyword=lambda c: dict(zip(ARRANGEMENTS, JOINS[c.joins], strict=True)))
    hidden_dropout: str = option("0", "`hidden_dropout`.", "0 0.25 0.5 1", TransformerLayer,
                                 keyword=lambda c: {"hidden_dropout": float(c.hidden_dropout)})
    drop_path: str = option("0", "`drop_path_rate`.", "0 0.375 1", TransformerLayer,
                            keyword=lambda c: {"drop_path_rate": float(c.drop_path)})
    cross_mask: str = option("none", "`enc_dec_attn_mask_type`, apart from padding.",
                             "none causal bottom_right", TransformerLayer, keyword=_cross_mask)
    cross_behind: tuple[int, ...] = option((), "The left side of `enc_dec_window_size`, and without a "
                                           "causal mask its right side.",
                                           layers=TransformerLayer, size=True)
    cross_top_left: bool = option(False, "`enc_dec_bottom_right_diagonal` is False.", layers=TransformerLayer)
    # fmt: on
