"""The cases of MultiheadAttention and TransformerLayer.

Their children have cases of their own, so these are small, and aim at what is passed on and how it is joined.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance.cases import parse
from conformance.cases.case import Case, read_id
from conformance.cases.generate.axes import own
from conformance.cases.generate.pairwise import cover
from conformance.layers.options import takes

_SMALL = {"width": 16, "heads": 2, "queries": (8, 8), "ffn": 32}

# A line is a case of each layer that has all of its options. Its sizes are small, unless it gives its own.
QUICK = """
    # What the usual language model has, and no more, so that a block without the rarer options is asked too.
    dtype-fp32:heads-4:groups-2:width-8:rope-whole
    dtype-fp32:norm-RMSNorm:activation-swiglu:eps-1e-1:bias-off
    dtype-fp32:ffn-48:layout-bshd:behind-2
    dtype-fp32:ffn-48:layout-thd:queries-3+5:rope-whole
    # Q, K and V.
    dtype-fp32:input_norm:qkv-interleaved:heads-4:groups-2:width-8:bias-returned:ln_out-on
    dtype-fp32:joins-normed:qkv-stacked:heads-4:groups-2:width-8:rope-whole:qk_norm-RMSNorm:qk_eps-1e-2
    dtype-fp32:input_norm:rope-part:interleaved:qk_norm-LayerNorm:before_rope:layout-bshd:hidden-24
    dtype-fp32:joins-last:rope-whole:qk_norm-L2:qk_eps-1e-2:eps-1e-1:zero_centered
    dtype-fp32:input_norm:decoder:keys-5:qkv-interleaved:mask-none:rope-pair
    dtype-fp32:input_norm:layout-thd:queries-3+5:gap-2:rope-whole:unhinted
    dtype-fp32:joins-normed:layout-thd:queries-3+5:rope-whole:micro-2
    # What attention is told.
    dtype-fp32:input_norm:behind-2:softcap-2:softmax-learnable:score_bias-post:per_call
    dtype-fp32:joins-last:mask-none:queries-8+5:padding-mask:score_bias-slopes:softcap-2
    dtype-fp32:ffn-48:decoder:keys-11
    dtype-fp32:joins-normed:decoder:behind-2:queries-8+5:keys-11+4:padding-offsets:rope-pair:softcap-2
    dtype-fp32:decoder:keys-6:mask-none:cross_mask-causal:cross_behind-2:per_call:bias-off
    # The residual connections, and dropout.
    dtype-fp32:joins-parallel:norm-RMSNorm:activation-swiglu
    hidden_dropout-0.25:dropout-0.5:queries-24+24:micro-2:recompute-checkpoint
    dtype-fp32:hidden_dropout-0.5:drop_path-0.375:joins-normed_last:decoder
    hidden_dropout-0.25:dropout-0.1:made-eval
    # The children's state.
    joins-normed:qkv-interleaved:fused:first-once:flags-zero:micro-2
    decoder:cross_top_left:qkv-stacked:fused:first-once:hook:flags-flag
    ffn-48:delay-end:micro-2
    input_norm:frozen-input+gamma+beta+bias
    ffn-48:evaluate-no_grad:made-loaded
    ffn-48:autocast-on:recompute-reentrant
    ffn-48:also-init:qk_norm-LayerNorm:zero_centered:decoder:joins-last
    joins-normed:recipe-delayed:steps-2:first-once:resume
    input_norm:recipe-current:qkv-interleaved:fused
    input_norm:fused:flags-flag
"""
STANDARD = """
    heads-1:queries-1:width-8
    heads-1:queries-1:width-8:hidden-1:ffn-1:eps-1e-1
    heads-1:queries-1:width-8:hidden-1
    heads-2:groups-1:queries-2+2:width-8
    queries-4+4+4+4:heads-4:width-8:rope-whole
    queries-4+4+4+4:heads-4:width-8:rope-whole:layout-bshd
    queries-130:heads-4:groups-2:width-64:rope-whole:qk_norm-RMSNorm:qkv-interleaved
    queries-130:width-128:rope-whole:ffn-136:activation-swiglu:norm-RMSNorm:bias-off:dtype-fp16
    layout-thd:queries-5+0+9:rope-whole:qk_norm-L2:micro-2:schedule-fifo
    layout-thd:queries-3+5:gap-2:rope-whole
    layout-thd:queries-3+5:gap-2:rope-whole:unhinted
    layout-thd:queries-3+5:keys-7+2:decoder:gap-2:rope-pair:mask-bottom_right
    layout-thd:queries-3+5:keys-7+2:decoder:qkv-interleaved:rope-whole
    queries-8+3:keys-4+9:decoder:padding-mask:mask-none
    queries-8+3:decoder:padding-mask
    mask-arbitrary:spread-b1ss
    mask-none:behind-2:ahead-1:diagonal-top_left
    mask-none:behind-2:ahead-1:diagonal-top_left:decoder:keys-11:per_call
    decoder:keys-11:cross_behind-2:cross_top_left
    decoder:keys-11:cross_behind-2:cross_top_left:per_call
    decoder:keys-11:cross_mask-bottom_right:score_bias-alibi
    decoder:score_bias-pre:dropout-0.5
    decoder:qk_norm-RMSNorm:qk_eps-0:softmax-learnable:dropout-0.1:recompute-own
    input_norm:eps-0:ln_out-on:unused
    input_norm:bias-returned:unused
    ffn-48:eps-0:activation-clamped_swiglu:tuned
    ffn-48:activation-relu:dtype-fp32
    hidden_dropout-1:dropout-1
    dropout-1
    drop_path-1
    drop_path-0.375:queries-300:dtype-fp32:width-32:heads-1
    drop_path-0.375:queries-3+3+3+3+3+3:layout-bshd:joins-parallel:hidden_dropout-0.25
    hidden_dropout-0.5:queries-64+64:decoder:keys-3:micro-2:schedule-lifo
    hidden_dropout-0.25:dropout-0.1:evaluate-no_grad:recompute-reentrant
    hidden_dropout-0.25:schedule-retain:bias-off
    hidden_dropout-0.25:also-again
    hidden_dropout-0.25:recompute-checkpoint:also-plain
    delay-each:recompute-own:also-plain
    also-tracker
    also-init:qkv-stacked:made-meta
    also-graphed:rope-whole
    grows:micro-2:schedule-lifo:rope-whole
    layout-thd:queries-1:decoder:groups-1:softcap-1:per_call
    rope-part:interleaved:qk_norm-RMSNorm:before_rope:score_bias-post:dtype-fp32
    input_norm:decoder:keys-3
    input_norm:decoder:keys-3:mask-bottom_right
    layer_number-1
    layer_number-3:dtype-fp32
    made-converted:qk_norm-RMSNorm
    made-reused:rope-whole
    qkv-stacked:fused:graph-twice:first-once:flags-zero
    qkv-stacked:fused:graph-tied:attach-getter:overwrite-mixed
    qkv-interleaved:fused:embedding-joint:flags-zero
    graph-skipped:steps-2
    steps-2:update-rebound
    frozen-input+weight
    frozen-input+weight+bias+sink:softmax-learnable:qk_norm-LayerNorm
    frozen-first:decoder
    recipe-delayed:life-train+save+train+load+copy+cast:qkv-stacked
    recipe-delayed:life-calibrate+resume+evaluate+current:decoder
    recipe-delayed:steps-3:recompute-checkpoint:rope-whole
    recipe-delayed:steps-2:recompute-reentrant:inside
    recipe-current:first-once:micro-2:steps-2:decoder
    recipe-current:stored-on:qkv-stacked:fused:steps-2
    recipe-current:nested
    recipe-current:override-high_precision
    recipe-block:qk_norm-RMSNorm:delay-each
    recipe-mx:queries-16+16:qkv-interleaved:fused:first-once:micro-2
    recipe-delayed:steps-2:hidden_dropout-0.25:dropout-0.1:recompute-checkpoint
"""
ON_RANKS = """
    ranks-1:dtype-fp32
    ranks-2:dtype-fp32
    ranks-2:dtype-fp32:sequence
    ranks-2:dtype-fp32:qkv-interleaved:heads-8:groups-4:width-8:fused:micro-2:qk_norm-RMSNorm
    ranks-2:dtype-fp32:sequence:qkv-stacked:heads-8:groups-4:width-8:rope-whole:qk_norm-LayerNorm
    ranks-2:dtype-fp32:sequence:decoder:keys-6:qkv-stacked:heads-4:softmax-learnable:late_group
    ranks-2:dtype-fp32:sequence:input_norm:ln_out-on:frozen-weight
    ranks-2:dtype-fp32:joins-normed:activation-swiglu:delay-each
    ranks-2:dtype-fp32:sequence:joins-normed_last:recompute-own
    ranks-2:dtype-fp32:sequence:joins-parallel:frozen-input
    ranks-2:dtype-fp32:sequence:layout-thd:queries-5+9:rope-whole:subgroup
    ranks-2:sequence:rope-whole
    ranks-3:dtype-fp32:sequence:heads-3:queries-9+9:ffn-48:decoder:keys-6
    ranks-3:dtype-fp32:heads-3:input_norm
    ranks-3:dtype-fp16:heads-3:ffn-48
"""
FULL = """
    queries-2048:heads-16:groups-4:width-128:rope-whole:qk_norm-RMSNorm:qkv-interleaved:fused:micro-2
    queries-1024+1024:heads-8:width-128:ffn-2816:activation-swiglu:norm-RMSNorm:bias-off:hidden_dropout-0.25
    queries-1024:heads-8:width-128:ffn-4096:recipe-delayed:steps-2:rope-whole
"""
# Each pair of these values meets in some case of `standard`.
PAIRED: dict[str, list[Any]] = {
    "dtype": ["bf16", "fp16", "fp32"],
    "autocast": ["off", "on"],
    "layout": ["sbhd", "bshd", "thd"],
    "groups": [0, 2],
    "decoder": [False, True],
    "input_norm": [False, True],
    "qkv": ["split", "interleaved", "stacked"],
    "rope": ["off", "whole", "pair"],
    "qk_norm": ["none", "RMSNorm", "LayerNorm", "L2"],
    "before_rope": [False, True],
    "bias": ["on", "off", "returned"],
    "ln_out": ["off", "on"],
    "norm": ["LayerNorm", "RMSNorm"],
    "zero_centered": [False, True],
    "joins": ["plain", "normed", "last", "normed_last", "parallel"],
    "hidden_dropout": ["0", "0.25"],
    "dropout": ["0", "0.1"],
    "fused": [False, True],
    "first": ["none", "once"],
    "recompute": ["off", "checkpoint", "own"],
}


def small(layer: str) -> dict[str, Any]:
    return own(layer, _SMALL)


def _listed(layer: str, text: str, **more: Any) -> Iterator[Case]:
    for line in (line.strip() for line in text.strip().splitlines()):
        names = [part.partition("-")[0] for part in line.split(":")]
        if not line.startswith("#") and all(takes(layer, name) for name in names):
            sizes = {name: size for name, size in small(layer).items() if name not in names}
            yield parse(replace(read_id(f"{layer}:{line}"), **sizes, **more).id)


def cases(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    yield from _listed(layer, {"quick": QUICK, "standard": STANDARD, "full": FULL}[level])
    if level == "standard":
        base = replace(Case(layer, **small(layer)), heads=4, width=8)
        yield from cover(base, own(layer, PAIRED), have, most=8)
        yield from _listed(layer, ON_RANKS, parallel="both")
