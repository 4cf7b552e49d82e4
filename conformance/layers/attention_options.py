"""The options of attention and of rotary embeddings."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from conformance.layers.attention import NO_LIMIT, Sequences
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.rope import ApplyRotaryPosEmb, RotaryPositionEmbedding
from conformance.layers.option import option
from conformance.layers.with_attention import WithAttention, WithSequences

SCORES = "normal mask onehot peaked rising negative large positive blocked"
BIAS_TYPES = {"none": "no_bias", "pre": "pre_scale_bias", "post": "post_scale_bias"}
INTERPOLATIONS = {  # the factor, and the pretrained length
    "off": (None, None),
    "factor": (4, None),
    "length": (None, 16),
    "within": (2.5, 4096),
    "beyond": (1, 1),
}


def _each(sizes: tuple[int, ...], c: Any) -> list[int]:
    """One for each sequence, repeating them as often as that takes."""
    return list(islice(cycle(sizes), len(c.queries)))


def _chunks(c: Any) -> int:
    """Into how many equal parts a sequence is cut."""
    return 1 if c.context == "off" else max(2 * c.ranks, 1)


def _queries(c: Any) -> dict[str, Any]:
    return {"queries": Sequences.of(c.layout, list(c.queries), c.gap, _chunks(c))}


def _keys(c: Any) -> dict[str, Any]:
    return {"keys": Sequences.of(c.layout, _each(c.keys or c.queries, c), c.gap, _chunks(c))}


def mask_type(c: Any, mask: str) -> str:
    words = {"none": [], "bottom_right": ["causal_bottom_right"]}.get(mask, [mask])
    if mask != "arbitrary" and (c.layout == "thd" or c.padding != "off"):
        words = ["padding", *words]
    return "_".join(words) or "no_mask"


def _mask_type(c: Any) -> dict[str, Any]:
    return {"attn_mask_type": mask_type(c, c.mask), "lengths_in_mask": c.padding == "mask"}


def _window(c: Any) -> dict[str, Any]:
    right = (0,) if c.mask in ("causal", "bottom_right") else c.behind
    return {"window": [*(c.behind or (NO_LIMIT,)), *(c.ahead or right)] if c.behind or c.ahead else []}


def _score_bias(c: Any) -> dict[str, Any]:
    slopes = {"slopes": "h", "batch_slopes": "bh"}.get(c.score_bias, "")
    return {"bias_type": BIAS_TYPES.get(c.score_bias, "alibi"), "slopes": slopes}


def _purpose(c: Any) -> dict[str, Any]:
    purposes = {"ATT-10": c.dropout != "0", "ATT-9": c.poison, "ATT-6": c.scores == "mask"}
    focus = next((clause for clause, holds in purposes.items() if holds), "")
    return {"focus": focus, "ordinary": c.scores in ("normal", "positive")}


def _interpolation(c: Any) -> dict[str, Any]:
    factor, pretrained = INTERPOLATIONS[c.interpolate]
    return {"seq_len_interpolation_factor": factor, "pretrained_max_position_embeddings": pretrained}


@dataclass(frozen=True)
class AttentionOptions:
    # fmt: off
    layout: str = option("sbhd", "The order of the dimensions. `thd` packs the sequences.", "sbhd bshd thd",
                         WithSequences, keyword="layout")
    queries: tuple[int, ...] = option((24, 24), "The tokens of each sequence. Each call moves the first "
                                      "sequence to the end.", layers=WithSequences, keyword=_queries,
                                      size=True)
    keys: tuple[int, ...] = option((), "The keys of each sequence, if they are not as many as its queries.",
                                   layers=WithAttention, keyword=_keys, size=True)
    gap: int = option(0, "Further rows of padding after each sequence.", layers=WithAttention, size=True)
    grows: bool = option(False, "Every other call has longer sequences.", layers=WithSequences,
                         keyword="grows")
    heads: int = option(3, "`num_attention_heads`.", layers=WithSequences, keyword="heads", size=True)
    groups: int = option(0, "`num_gqa_groups`, if there are fewer than heads.", layers=WithAttention,
                         keyword=lambda c: {"kv_heads": c.groups or c.heads}, size=True)
    value_width: int = option(0, "Of a value's head, if it is not `width`.", layers=WithAttention,
                              keyword=lambda c: {"value_width": c.value_width or c.width}, size=True)
    mask: str = option("causal", "`attn_mask_type`, but for padding.", "causal none bottom_right arbitrary",
                       WithAttention, keyword=_mask_type)
    padding: str = option("off", "Outside `thd`, the lengths are in `attention_mask` or in `cu_seqlens`.",
                          "off mask offsets", WithAttention)
    poison: bool = option(False, "Padding holds NaN, in the inputs and in the output gradient.",
                          layers=DotProductAttention)
    behind: tuple[int, ...] = option((), "The left side of `window_size`.", layers=WithAttention,
                                     keyword=_window, size=True)
    ahead: tuple[int, ...] = option((), "Its right side, which without a causal mask is by default as long.",
                                    layers=WithAttention, size=True)
    diagonal: str = option("default", "`bottom_right_diagonal`.", "default top_left bottom_right",
                           WithAttention, keyword=lambda c: {"bottom_right_diagonal":
                               None if c.diagonal == "default" else c.diagonal == "bottom_right"})
    scale: str = option("default", "`softmax_scale`.", "default 0.3 1 0.01 0", WithAttention,
                        keyword=lambda c: {"softmax_scale": None if c.scale == "default" else float(c.scale)})
    softcap: int = option(0, "`softcap`.", layers=WithAttention,
                          keyword=lambda c: {"softcap": float(c.softcap)})
    softmax: str = option("vanilla", "`softmax_type`.", "vanilla off_by_one learnable", WithAttention,
                          keyword=lambda c: {"softmax_type": c.softmax.replace("_", "-")})
    score_bias: str = option("none", "A bias before or after the scale; or ALiBi with its own slopes, or "
                             "with `alibi_slopes` for each head or also for each sequence.",
                             "none pre post alibi slopes batch_slopes", WithAttention, keyword=_score_bias)
    spread: str = option("1hss", "The dimensions of a bias and of an arbitrary mask. A 1 is broadcast.",
                         "1hss bhss b1ss 11ss b11s", WithAttention,
                         keyword=lambda c: {"bias_spread": c.spread, "mask_spread": c.spread})
    dropout: str = option("0", "`attention_dropout`.", "0 0.1 0.5 0.9 1", WithAttention,
                          keyword=lambda c: {"attention_dropout": float(c.dropout),
                                             "training": c.made != "eval"})
    scores: str = option("normal", "The distribution of queries, keys and values.", SCORES,
                         DotProductAttention, keyword=_purpose)
    packed: str = option("off", "Q, K and V are views of one tensor, side by side in its heads or its "
                         "columns; K and V are; or they are passed stacked.",
                         "off heads columns kv qkv_layer kv_layer", DotProductAttention, keyword="packed",
                         reference=False)
    layer_number: int = option(0, "`layer_number`, if it is given.", layers=WithAttention,
                               keyword="layer_number", reference=False)
    per_call: bool = option(False, "Forward overrules the constructor's format, mask and soft cap.",
                            layers=WithAttention, keyword="per_call", reference=False)
    company: str = option("off", "A call with another `mask` type comes just before each call, or one with "
                          "other `lengths` in the same tensors; or another `layer`, with another mask and "
                          "scale, runs before backward.", "off mask lengths layer", DotProductAttention,
                          keyword="company", reference=False)
    context: str = option("off", "`cp_comm_type` on several ranks, where `batched` is `p2p` with batched "
                          "sends. Padding makes each sequence a multiple of twice the ranks.",
                          "off p2p batched all_gather a2a", WithAttention,
                          keyword=lambda c: {"context_ranks": 1 if c.context == "off" else c.ranks})

    rotated: int = option(0, "The columns that are turned, if not all are.", layers=ApplyRotaryPosEmb,
                          keyword=lambda c: {"rotated": c.rotated or c.width}, size=True)
    interleaved: bool = option(False, "`interleaved`.", keyword="interleaved",
                               layers=(RotaryPositionEmbedding, ApplyRotaryPosEmb, Composite))
    fused_rope: bool = option(False, "`fused`.", layers=ApplyRotaryPosEmb, keyword="fused")
    starts: tuple[int, ...] = option((), "`start_positions`.", layers=ApplyRotaryPosEmb,
                                     keyword=lambda c: {"starts": _each(c.starts, c)}, size=True)
    cp_size: int = option(1, "`cp_size`. `queries` are then one rank's.", layers=ApplyRotaryPosEmb,
                          keyword="cp_size", size=True)
    cp_rank: int = option(0, "`cp_rank`.", layers=ApplyRotaryPosEmb, keyword="cp_rank", size=True)
    positions: int = option(24, "`max_seq_len`.", layers=RotaryPositionEmbedding, keyword="max_seq_len",
                            size=True)
    offset: int = option(0, "`offset`.", layers=RotaryPositionEmbedding, keyword="offset", size=True)
    base: int = option(10000, "`rotary_base`.", layers=RotaryPositionEmbedding,
                       keyword=lambda c: {"rotary_base": float(c.base)})
    percent: int = option(100, "`rotary_percent`, in hundredths.", layers=RotaryPositionEmbedding,
                          keyword=lambda c: {"rotary_percent": c.percent / 100})
    interpolate: str = option("off", "Interpolation has one of its two arguments, or both with the positions "
                              "within or beyond its range.", " ".join(INTERPOLATIONS),
                              RotaryPositionEmbedding, keyword=_interpolation)
    # fmt: on
