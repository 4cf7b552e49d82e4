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


def _diagonal(c: Any) -> dict[str, Any]:
    return {"bottom_right_diagonal": None if c.diagonal == "default" else c.diagonal == "bottom_right"}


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
    layout: str = option(
        "sbhd", "Tensor format", "The order of the dimensions (`qkv_format`, `tensor_format`).",
        {
            "sbhd": "sequence, batch, heads, head width",
            "bshd": "batch, sequence, heads, head width",
            "thd": "packed sequences: tokens, heads, head width, with `cu_seqlens`",
        },
        layers=WithSequences, keyword="layout",
    )
    queries: tuple[int, ...] = option(
        (24, 24), "Sequence lengths",
        "The tokens of each sequence. Each call moves the first sequence to the end.",
        layers=WithSequences, keyword=_queries, size=True,
    )
    keys: tuple[int, ...] = option(
        (), "Key lengths", "The keys of each sequence. With none, there are as many as queries.",
        layers=WithAttention, keyword=_keys, size=True,
    )
    gap: int = option(
        0, "Padding between sequences", "Further rows of padding after each sequence.",
        layers=WithAttention, size=True,
    )
    grows: bool = option(
        False, "Growing sequences", "Every other call has longer sequences.",
        layers=WithSequences, keyword="grows",
    )
    heads: int = option(
        3, "Heads", "`num_attention_heads`.",
        layers=WithSequences, keyword="heads", size=True,
    )
    groups: int = option(
        0, "Key and value heads", "`num_gqa_groups`. With 0, there are as many as heads.",
        layers=WithAttention, keyword=lambda c: {"kv_heads": c.groups or c.heads}, size=True,
    )
    value_width: int = option(
        0, "Value head width", "The width of a value's head. With 0, it is that of the keys.",
        layers=WithAttention, keyword=lambda c: {"value_width": c.value_width or c.width}, size=True,
    )
    mask: str = option(
        "causal", "Attention mask", "`attn_mask_type`, apart from padding.",
        {
            "causal": "causal, with the diagonal starting at the top left",
            "none": "every query sees every key",
            "bottom_right": "causal, with the diagonal ending at the bottom right",
            "arbitrary": "a boolean tensor in `attention_mask`",
        },
        layers=WithAttention, keyword=_mask_type,
    )
    padding: str = option(
        "off", "Padded batch", "Outside `thd`, how the sequences' lengths are passed.",
        {
            "off": "no lengths are passed outside `thd`",
            "mask": "the lengths are in `attention_mask`",
            "offsets": "the lengths are in `cu_seqlens`",
        },
        layers=WithAttention,
    )
    poison: bool = option(
        False, "NaN in padding", "Padding holds NaN, in the inputs and in the output gradient.",
        layers=DotProductAttention,
    )
    behind: tuple[int, ...] = option(
        (), "Window to the left", "The left side of `window_size`. With none, it has no limit.",
        layers=WithAttention, keyword=_window, size=True,
    )
    ahead: tuple[int, ...] = option(
        (), "Window to the right",
        "The right side of `window_size`. With none, it is 0 under a causal mask, and otherwise as long as "
        "the left.",
        layers=WithAttention, size=True,
    )
    diagonal: str = option(
        "default", "Diagonal", "`bottom_right_diagonal`, which places a window and ALiBi.",
        {
            "default": "`bottom_right_diagonal` is left out",
            "top_left": "the diagonal starts at the top left",
            "bottom_right": "the diagonal ends at the bottom right",
        },
        layers=WithAttention, keyword=_diagonal,
    )
    scale: str = option(
        "default", "Softmax scale", "`softmax_scale`.",
        {
            "default": "one over the square root of the head width",
            "0.3": "the scores are multiplied by 0.3",
            "1": "the scores are not scaled",
            "0.01": "the scores are multiplied by 0.01",
            "0": "the scores are multiplied by 0, which a layer may mistake for the default",
        },
        layers=WithAttention,
        keyword=lambda c: {"softmax_scale": None if c.scale == "default" else float(c.scale)},
    )
    softcap: int = option(
        0, "Soft cap", "`softcap`: a score s becomes cap * tanh(s / cap). With 0 there is no cap.",
        layers=WithAttention, keyword=lambda c: {"softcap": float(c.softcap)},
    )
    softmax: str = option(
        "vanilla", "Softmax type", "`softmax_type`.",
        {
            "vanilla": "the ordinary softmax",
            "off_by_one": "1 is added to the denominator",
            "learnable": "each head adds the exponential of a learned offset (a sink) to the denominator",
        },
        layers=WithAttention, keyword=lambda c: {"softmax_type": c.softmax.replace("_", "-")},
    )
    score_bias: str = option(
        "none", "Attention bias", "`core_attention_bias_type`.",
        {
            "none": "no bias on the scores",
            "pre": "a bias that is added before the scale",
            "post": "a bias that is added after the scale",
            "alibi": "ALiBi with its default slopes",
            "slopes": "ALiBi with `alibi_slopes` for each head",
            "batch_slopes": "ALiBi with `alibi_slopes` for each sequence and head",
        },
        layers=WithAttention, keyword=_score_bias,
    )
    spread: str = option(
        "1hss", "Shape of a bias or mask",
        "The dimensions of a bias and of an arbitrary mask: batch, heads, queries and keys. A 1 is "
        "broadcast.",
        {
            "1hss": "a bias or an arbitrary mask is shared by the batch",
            "bhss": "there is one for each sequence and head",
            "b1ss": "one for each sequence, shared by the heads",
            "11ss": "one for the whole batch and all heads",
            "b11s": "one row for each sequence, shared by the heads and the queries",
        },
        layers=WithAttention, keyword=lambda c: {"bias_spread": c.spread, "mask_spread": c.spread},
    )
    dropout: str = option(
        "0", "Attention dropout", "`attention_dropout`.",
        {
            "0": "no attention dropout",
            "0.1": "a tenth of the attention weights are dropped",
            "0.5": "half of the attention weights are dropped",
            "0.9": "nine tenths of the attention weights are dropped",
            "1": "every attention weight is dropped",
        },
        layers=WithAttention,
        keyword=lambda c: {"attention_dropout": float(c.dropout), "training": c.made != "eval"},
    )
    scores: str = option(
        "normal", "Attention data", "The values of the queries, keys and values.",
        {
            "normal": "Gaussian noise",
            "mask": "every score is 0, and the results show which keys each row saw",
            "onehot": "each query picks exactly one key, whose value is its output",
            "peaked": "a few keys take nearly all the weight",
            "rising": "scores rise from key to key in some rows, and fall in others",
            "negative": "all scores are far below 0, and below the finite values that often stand for a mask",
            "large": "all scores are so large that their exponentials overflow",
            "positive": "values and output gradients are positive, which shows a narrow accumulator",
            "blocked": "Gaussian noise, with -inf in parts of the bias",
        },
        layers=DotProductAttention, keyword=_purpose,
    )
    packed: str = option(
        "off", "Packed inputs", "Whether Q, K and V share one tensor.",
        {
            "off": "Q, K and V are separate tensors",
            "heads": "they are views of one tensor, side by side in its heads",
            "columns": "they are views of one tensor, side by side in each head's columns",
            "kv": "K and V are views of one tensor",
            "qkv_layer": "all three are passed stacked, as `qkv_layer`",
            "kv_layer": "K and V are passed stacked, as `kv_layer`",
        },
        layers=DotProductAttention, keyword="packed", reference=False,
    )
    layer_number: int = option(
        0, "Layer number", "`layer_number`, which must change no result. With 0 it is left out.",
        layers=WithAttention, keyword="layer_number", reference=False,
    )
    per_call: bool = option(
        False, "Settings given to forward", "Forward overrules the constructor's format, mask and soft cap.",
        layers=WithAttention, keyword="per_call", reference=False,
    )
    company: str = option(
        "off", "Interfering call", "Another call whose settings must not leak into the one that is judged.",
        {
            "off": "no other call",
            "mask": "a call with another mask type comes just before each call",
            "lengths": "a call with other lengths in the same `cu_seqlens` tensors comes just before each "
                "call",
            "layer": "another layer, with another mask and scale, runs between forward and backward",
        },
        layers=DotProductAttention, keyword="company", reference=False,
    )
    context: str = option(
        "off", "Context parallelism",
        "`cp_comm_type`. Padding makes each sequence a multiple of twice the ranks.",
        {
            "off": "no context parallelism",
            "p2p": "K and V go round a ring of ranks",
            "batched": "the same ring, with batched sends and receives",
            "all_gather": "every rank gathers all of K and V",
            "a2a": "an all-to-all gives each rank whole sequences for some of the heads",
        },
        layers=WithAttention, keyword=lambda c: {"context_ranks": 1 if c.context == "off" else c.ranks},
    )

    rotated: int = option(
        0, "Rotated columns", "How many columns of a head are rotated. With 0, all are.",
        layers=ApplyRotaryPosEmb, keyword=lambda c: {"rotated": c.rotated or c.width}, size=True,
    )
    interleaved: bool = option(
        False, "Interleaved rotation",
        "A rotated pair is two neighbouring columns, and not one from each half (`interleaved`).",
        keyword="interleaved", layers=(RotaryPositionEmbedding, ApplyRotaryPosEmb, Composite),
    )
    fused_rope: bool = option(
        False, "Fused rotation", "The rotation is one kernel, which rounds once (`fused`).",
        layers=ApplyRotaryPosEmb, keyword="fused",
    )
    starts: tuple[int, ...] = option(
        (), "Start positions", "`start_positions`: the position of each sequence's first token.",
        layers=ApplyRotaryPosEmb, keyword=lambda c: {"starts": _each(c.starts, c)}, size=True,
    )
    cp_size: int = option(
        1, "Context-parallel size", "`cp_size`. The sequence lengths are then those of one rank.",
        layers=ApplyRotaryPosEmb, keyword="cp_size", size=True,
    )
    cp_rank: int = option(
        0, "Context-parallel rank", "`cp_rank`.",
        layers=ApplyRotaryPosEmb, keyword="cp_rank", size=True,
    )
    positions: int = option(
        24, "Positions", "`max_seq_len`.",
        layers=RotaryPositionEmbedding, keyword="max_seq_len", size=True,
    )
    offset: int = option(
        0, "First position", "`offset`.",
        layers=RotaryPositionEmbedding, keyword="offset", size=True,
    )
    base: int = option(
        10000, "Rotary base", "`rotary_base`.",
        layers=RotaryPositionEmbedding, keyword=lambda c: {"rotary_base": float(c.base)},
    )
    percent: int = option(
        100, "Rotated share", "`rotary_percent`, in hundredths.",
        layers=RotaryPositionEmbedding, keyword=lambda c: {"rotary_percent": c.percent / 100},
    )
    interpolate: str = option(
        "off", "Position interpolation",
        "`seq_len_interpolation_factor` and `pretrained_max_position_embeddings`.",
        {
            "off": "no interpolation",
            "factor": "only the factor is given, so nothing is interpolated",
            "length": "only the pretrained length is given, so nothing is interpolated",
            "within": "both are given, and the positions fit in the factor times the pretrained length",
            "beyond": "both are given, and the positions go beyond that range",
        },
        layers=RotaryPositionEmbedding, keyword=_interpolation,
    )
    # fmt: on
