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
    hidden: int = option(
        0, "Hidden size", "`hidden_size`. With 0, it is the heads times the head width (`kv_channels`).",
        layers=Composite, size=True, keyword=lambda c: {"hidden_size": c.hidden or c.heads * c.width},
    )
    decoder: bool = option(
        False, "Cross-attention", "The layer attends to `encoder_output`, whose lengths are the key lengths.",
        layers=Composite, keyword="decoder",
    )
    input_norm: bool = option(
        False, "Input norm", "A norm comes before the projection to Q, K and V (`input_layernorm`).",
        layers=MultiheadAttention, keyword="input_layernorm",
    )
    qkv: str = option(
        "split", "Q, K and V parameters", "`fuse_qkv_params` and `qkv_weight_interleaved`.",
        {
            "split": "Q, K and V have parameters of their own",
            "interleaved": "they share one parameter, whose rows go group by group",
            "stacked": "they share one parameter, with all of Q first, then K, then V",
        },
        layers=Composite, keyword=_qkv,
    )
    rope: str = option(
        "off", "Rotary embedding", "`rotary_pos_emb`.",
        {
            "off": "no rotary embedding",
            "whole": "the whole head is rotated",
            "part": "half of the head is rotated",
            "pair": "Q and K get angles of their own, passed as a pair",
        },
        layers=Composite, keyword=_angles,
    )
    unhinted: bool = option(
        False, "Unannounced gaps", "Gaps in `thd` come without `pad_between_seqs`.",
        layers=Composite, keyword="unhinted", reference=False,
    )
    qk_norm: str = option(
        "none", "Norm of Q and K", "`qk_norm_type`.",
        {
            "none": "Q and K are not normalised",
            "RMSNorm": "RMSNorm on each head of Q and K",
            "LayerNorm": "LayerNorm on each head of Q and K",
            "L2": "`L2Normalization`, which has no parameters, on each head of Q and K",
        },
        layers=Composite, keyword=lambda c: {"qk_norm_type": QK_NORMS[c.qk_norm]},
    )
    qk_eps: str = option(
        "1e-6", "Epsilon for Q and K", "`qk_norm_eps`.",
        {
            "1e-6": "the usual epsilon",
            "1e-2": "a large epsilon",
            "0": "no epsilon",
        },
        layers=Composite, keyword=lambda c: {"qk_norm_eps": float(c.qk_eps)},
    )
    before_rope: bool = option(
        False, "Norm before rotation",
        "Q and K are normalised before they are rotated (`qk_norm_before_rope`).",
        layers=Composite, keyword="qk_norm_before_rope",
    )
    joins: str = option(
        "plain", "Residual arrangement", "Where a block has its norms and its residual connections.",
        {
            "plain": "each branch starts with a norm, and is added to its input",
            "normed": "each branch is added to its normalised input "
                "(`apply_residual_connection_post_layernorm`)",
            "last": "the first norm moves to the block's output (`output_layernorm`)",
            "normed_last": "both `apply_residual_connection_post_layernorm` and `output_layernorm`",
            "parallel": "attention and the MLP read the same input (`parallel_attention_mlp`)",
        },
        layers=TransformerLayer, keyword=lambda c: dict(zip(ARRANGEMENTS, JOINS[c.joins], strict=True)),
    )
    hidden_dropout: str = option(
        "0", "Hidden dropout", "`hidden_dropout`, on each branch's output.",
        {
            "0": "no hidden dropout",
            "0.25": "a quarter of the elements are dropped",
            "0.5": "half of the elements are dropped",
            "1": "every element is dropped",
        },
        layers=TransformerLayer, keyword=lambda c: {"hidden_dropout": float(c.hidden_dropout)},
    )
    drop_path: str = option(
        "0", "Stochastic depth", "`drop_path_rate`, which drops slices along a branch's first dimension.",
        {
            "0": "no slice is dropped",
            "0.375": "three eighths of the slices are dropped",
            "1": "every slice is dropped",
        },
        layers=TransformerLayer, keyword=lambda c: {"drop_path_rate": float(c.drop_path)},
    )
    cross_mask: str = option(
        "none", "Cross-attention mask", "`enc_dec_attn_mask_type`, apart from padding.",
        {
            "none": "in cross-attention, every query sees every key",
            "causal": "causal, with the diagonal starting at the top left",
            "bottom_right": "causal, with the diagonal ending at the bottom right",
        },
        layers=TransformerLayer, keyword=_cross_mask,
    )
    cross_behind: tuple[int, ...] = option(
        (), "Cross-attention window",
        "The left side of `enc_dec_window_size`, and without a causal mask its right side. With none, there"
        " is no window.",
        layers=TransformerLayer, size=True,
    )
    cross_top_left: bool = option(
        False, "Cross-attention diagonal at the top left", "`enc_dec_bottom_right_diagonal` is False.",
        layers=TransformerLayer,
    )
    # fmt: on
