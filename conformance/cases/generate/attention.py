"""The cases of attention. Most of `quick` sets one feature each, so that a subject may lack the others."""

from collections.abc import Iterator
from typing import Any

from conformance.cases import parse
from conformance.cases.case import Case
from conformance.cases.generate.directed import grid, valid
from conformance.cases.generate.pairwise import cover

# Kernels take 16 to 256 rows or keys at a time.
EDGES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 95, 97, 127, 128, 129, 175, 177, 191, 193, 255, 256, 257)
DTYPES = ["bf16", "fp16", "fp32"]
ONE_HEAD = {"heads": 1}

QUICK = """
    # The formula's terms. fp32 shows the least slip in each.
    dtype-fp32:mask-none:scale-0.3
    dtype-fp32:layout-bshd:heads-4:groups-2
    dtype-fp32:softcap-2
    dtype-fp32:softmax-off_by_one
    dtype-fp32:softmax-learnable:micro-2:steps-2
    dtype-fp32:score_bias-pre:spread-bhss
    dtype-fp32:mask-none:score_bias-post
    dtype-fp32:score_bias-alibi
    dtype-fp32:score_bias-slopes
    dtype-fp32:score_bias-slopes:micro-2:layer_number-2
    dtype-fp32:width-24:value_width-40:groups-1
    dtype-fp32:mask-none:keys-33:softcap-3:softmax-learnable:score_bias-post:spread-b1ss
    dtype-fp32:mask-bottom_right:queries-9+20:keys-30+21:padding-offsets:score_bias-alibi:micro-2
    dtype-fp32:mask-none:queries-9+20:keys-30+21:padding-mask:behind-40:ahead-40:score_bias-alibi
    dtype-fp32:mask-arbitrary:spread-bhss
    softmax-learnable:softcap-3:scale-0.3
    score_bias-post:scores-blocked:spread-11ss
    # Which keys are seen.
    scores-mask:queries-65:heads-1
    scores-mask:queries-129:heads-1:width-128
    scores-mask:queries-127:keys-129:heads-1:mask-none
    scores-mask:queries-63:keys-130:heads-1:mask-bottom_right
    scores-mask:queries-130:keys-63:heads-1:mask-bottom_right
    scores-mask:queries-256:keys-2:heads-1
    scores-mask:queries-20:keys-70:heads-1
    scores-mask:queries-200:heads-1:behind-65
    scores-mask:queries-7:heads-1:behind-1
    scores-mask:queries-7:heads-1:behind-0
    scores-mask:queries-130:keys-140:heads-1:mask-none:behind-3:ahead-64
    scores-mask:queries-20:keys-30:heads-1:mask-none:behind-3:ahead-2:diagonal-top_left
    scores-mask:queries-9:heads-1:mask-none:ahead-0
    scores-mask:queries-70:heads-2:mask-arbitrary:spread-11ss
    scores-mask:queries-1+1:keys-65:heads-2:groups-1:mask-bottom_right
    # Padding, and sequences without tokens.
    queries-24+7:padding-mask:micro-2
    queries-9+20:keys-30+3:padding-mask:mask-none
    queries-24+7:padding-offsets:layout-bshd:mask-none:poison
    queries-24+7:padding-mask:behind-2
    layout-thd:queries-66+1+30:heads-1:micro-3:schedule-fifo
    layout-thd:queries-3+2:gap-1:heads-2
    layout-thd:queries-65+0+5:gap-3:heads-1:poison
    layout-thd:queries-5+7+0+9:keys-8+0+6+2:heads-1:mask-none
    layout-thd:queries-5+70:keys-66+9:heads-1:mask-bottom_right:scores-mask:micro-2
    # The range of the scores.
    dtype-fp32:scores-negative:heads-1:queries-70
    scores-negative:heads-1:queries-70
    scores-negative:heads-1:queries-256:keys-2
    scores-large:heads-1:queries-70:mask-none
    dtype-fp16:scores-peaked:heads-1:queries-140
    scores-rising:heads-1:queries-8:keys-300:mask-none
    dtype-fp32:scores-rising:heads-1:queries-8:keys-140:mask-none
    scores-rising:heads-1:queries-8:keys-270:mask-none:scale-0.3
    scores-onehot:heads-1:queries-140
    scores-positive:heads-1:queries-64:keys-1025:mask-none
    heads-1:queries-128
    dtype-fp16:heads-2:groups-1:queries-130:width-128:mask-none
    # Memory, and sizes that happen to be equal.
    queries-4+4+4+4:heads-4:width-8
    queries-8:heads-8:groups-2:width-8:layout-bshd
    layout-thd:queries-3+5:heads-8:width-8:mask-none
    packed-columns
    packed-heads:groups-1:layout-bshd
    x-transposed:dy-transposed
    x-sliced:dy-broadcast
    # Calls.
    queries-9+9:grows:micro-2:schedule-lifo
    queries-9+9:per_call:behind-3:layout-bshd:softcap-2
    queries-9+9:company-mask
    queries-9+9:company-layer
    layout-thd:queries-5+12:company-lengths
    queries-9+9:frozen-query
    queries-9+9:frozen-key+value
    queries-9+9:schedule-retain:evaluate-no_grad
    queries-9+9:also-again
    also-freed
    queries-9+9:also-logits
    # Dropout.
    dropout-0.5:mask-none:micro-2:schedule-fifo
    dropout-0.1:queries-66:heads-2:groups-1:recompute-checkpoint
    dropout-0.5:queries-70:heads-1:scores-mask:mask-none:recompute-own
    dropout-0.5:queries-9+9:made-eval
    dropout-0.5:queries-9+9:also-forked
    dropout-0.5:queries-140:heads-1:mask-none
    dropout-0.5:dtype-fp16:layout-thd:queries-24+24:heads-2:behind-15:softcap-2:evaluate-no_grad
    # Packed sequences, fp16 and groups often have kernels of their own, which must honour the options too.
    layout-thd:queries-9+20+1+2+1+1+3+1+2+5:heads-4:groups-2:behind-3:scale-0.3
    layout-thd:queries-9+20:keys-30+21:gap-2:heads-2:mask-bottom_right:softcap-2:softmax-learnable
    dtype-fp16:scores-mask:queries-70:keys-80:heads-1:width-128:mask-bottom_right:behind-64:scale-0.3
    dtype-fp16:scores-negative:heads-1:queries-20
    dtype-fp16:scores-large:heads-1:queries-20:softcap-30
    # The terms beyond the first tile, and sizes beyond the usual ones.
    softmax-learnable:queries-130:heads-2:groups-1:mask-none:scores-positive
    score_bias-post:queries-130:heads-1
    score_bias-batch_slopes:queries-4+4:keys-300:heads-4:groups-2:mask-bottom_right
    scores-positive:queries-520:keys-8:heads-1:mask-none
    queries-5:heads-10:groups-1
    queries-9:heads-1:width-136
"""
STANDARD = """
    scores-mask:queries-600:heads-1:behind-10
    scores-mask:queries-520:keys-300:heads-1:width-128:mask-bottom_right:behind-128
    scores-mask:queries-300:keys-520:heads-1:width-128:mask-none:behind-127:ahead-129
    scores-positive:queries-1100:keys-64:heads-1:mask-none
    scores-positive:queries-64:keys-2100:heads-1:mask-none:dtype-fp16
    scores-positive:queries-64:heads-32:groups-1:width-16:mask-none
    # The terms of dQ and dK have both signs, so a 16-bit accumulator shows only in a very long sum.
    queries-64:keys-8200:heads-1:width-16:mask-none
    queries-8200:keys-64:heads-1:width-16:mask-none
    scores-negative:queries-130+3:padding-offsets:heads-1:mask-none
    scores-negative:queries-200:heads-1:behind-9:width-128
    scores-negative:queries-130:keys-67:heads-1:mask-none
    scores-negative:softmax-learnable
    scores-large:softmax-off_by_one
    scores-large:softcap-30:dtype-fp32
    scores-peaked:softcap-30:queries-130:heads-1
    layout-thd:queries-1+0+2+3+0+1+5+1+1+2+0+0+7+1+3+2+1+1+4+1+2+0+1+3+1+1+2+6+1+1+0+2+1+1+3:heads-1:micro-2
    layout-thd:queries-0+0
    layout-thd:queries-128+64+129:heads-2:groups-1:width-128:gap-64:poison
    layout-thd:queries-5+7:keys-8+0:softmax-learnable:mask-none
    queries-0+0:keys-4:mask-none
    queries-1:heads-1:width-8
    queries-1:heads-2:groups-1:width-8
    queries-64:heads-64:width-8
    queries-64:heads-2:layout-bshd:score_bias-post:spread-bhss
    heads-12:width-8:score_bias-alibi:dtype-fp32
    heads-8:groups-2:width-8:score_bias-batch_slopes:dtype-fp32
    queries-9+9:keys-20:mask-none:score_bias-alibi:diagonal-top_left:dtype-fp32
    queries-9+9:keys-20:diagonal-bottom_right:scores-mask
    queries-9+9:keys-20:mask-none:behind-12:ahead-1:per_call:diagonal-top_left:scores-mask
    queries-9+9:score_bias-alibi:grows:micro-3:dtype-fp32
    queries-9+9:score_bias-slopes:graph-pair:dtype-fp32
    queries-9+4:padding-offsets:score_bias-post:spread-bhss:poison
    score_bias-post:frozen-query+key+value
    score_bias-pre:frozen-bias
    softmax-learnable:frozen-input
    softmax-learnable:frozen-sink
    softmax-learnable:hook:graph-twice
    softmax-learnable:made-loaded
    softmax-learnable:also-init
    softmax-learnable:also-again:dtype-fp32:score_bias-post:heads-4:groups-1:queries-70+70
    scale-0
    layout-thd:queries-1+1:per_call:softcap-1
    layer_number-1:per_call
    packed-kv:groups-1:keys-30:mask-none
    packed-qkv_layer
    packed-kv_layer:groups-1
    recompute-own:also-plain
    layout-thd:queries-66+1+30:also-graphed
    layout-thd:queries-5+7+0:keys-8+0+2:mask-none:also-logits
    queries-2:keys-0:mask-none:also-logits
    queries-0
    softcap-3:score_bias-post:also-logits:dtype-fp32
    dropout-1
    dropout-0.9:queries-130:heads-2:mask-none
    dropout-0.1:queries-260:heads-2:width-128:micro-2:mask-none
    dropout-0.5:layout-thd:queries-66+40+30:heads-2:recompute-reentrant
    dropout-0.5:dtype-fp32:softmax-learnable:score_bias-post:softcap-3:evaluate-no_grad
    dropout-0.5:dtype-fp16:queries-140:heads-2:groups-1:behind-70:schedule-retain
"""
# Only on a GPU: more blocks than it has multiprocessors, long rows, and offsets beyond 2^31.
FULL = """
    queries-2048:heads-4:groups-1:width-128
    queries-2048:heads-4:width-128:mask-none:dtype-fp16
    queries-4099:heads-1:width-128:scores-mask
    queries-4099:heads-1:width-64:scores-rising
    queries-4096:heads-1:width-128:behind-1024
    queries-64:keys-70000:heads-1:mask-bottom_right:scores-positive
    queries-70000:keys-64:heads-1:mask-none
    queries-384+384+384+384:heads-32:groups-8:width-128:also-again
    queries-1024+1024:heads-4:width-192:value_width-128:layout-bshd
    queries-1024:heads-4:width-256:softcap-50
    queries-2:heads-70000:width-8
    layout-thd:queries-1000+17+0+700+129:heads-4:groups-2:width-128:gap-7:poison:micro-2
    queries-1024:heads-4:dropout-0.1
    queries-3:heads-1:x-vast
    queries-3:heads-1:dy-vast
"""
# Each pair of these values meets in some case of `standard`.
PAIRED: dict[str, list[Any]] = {
    "dtype": DTYPES,
    "width": [64, 128, 40],
    "layout": ["sbhd", "bshd", "thd"],
    "queries": [(24, 24), (70, 70), (65, 9)],
    "keys": [(), (67,), (5,)],
    "groups": [0, 1],
    "mask": ["causal", "none", "bottom_right", "arbitrary"],
    "padding": ["off", "mask", "offsets"],
    "behind": [(), (6,)],
    "scale": ["default", "0.3"],
    "softcap": [0, 2],
    "softmax": ["vanilla", "learnable"],
    "score_bias": ["none", "pre", "post", "slopes"],
    "dropout": ["0", "0.1"],
}


def listed(layer: str, text: str) -> Iterator[Case]:
    """One id on each line, without the layer's name."""
    lines = (line.strip() for line in text.strip().splitlines())
    return (parse(f"{layer}:{line}") for line in lines if not line.startswith("#"))


def cases(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    yield from listed(layer, {"quick": QUICK, "standard": STANDARD, "full": FULL}[level])
    if level == "standard":
        yield from _edges(layer)
        yield from cover(Case(layer, heads=2), PAIRED, have, most=7)
        yield from valid(
            layer,
            grid(width=[8, 16, 32, 72, 80, 96, 136, 192, 256], queries=(70,), heads=2),
            grid(width=[192, 64], value_width=128, queries=(70,), heads=2),
            grid(width=256, queries=(70,), dtype="fp32", **ONE_HEAD),
            grid(scores=["peaked", "rising", "large", "onehot"], dtype=DTYPES, queries=(270,), **ONE_HEAD),
            grid(scale=["1", "0.01"], dtype=DTYPES),
            grid(score_bias="post", spread=["bhss", "b1ss", "11ss", "b11s"], mask="none", keys=(30,)),
            grid(mask="arbitrary", spread=["1hss", "b1ss", "b11s"], keys=(70,)),
        )


def _edges(layer: str) -> Iterator[Case]:
    """Each length alone, and against the lengths on the other side of other tiles."""
    masks, dtypes, widths = ("none", "bottom_right", "causal"), DTYPES, (64, 128)
    for turn, length in enumerate(EDGES):
        probe: dict[str, Any] = {"scores": "mask", "queries": (length,), **ONE_HEAD}
        other = EDGES[(5 * turn + 8) % len(EDGES)]
        yield Case(layer, **probe, width=widths[turn % 2])
        yield Case(layer, **probe, keys=(other,), mask=masks[turn % 3], width=widths[(turn + 1) % 2])
        window: dict[str, Any] = {"queries": (length + 70,), "behind": (length,), **ONE_HEAD}
        yield Case(layer, **window, scores="mask", dtype=dtypes[turn // 2 % 3])
