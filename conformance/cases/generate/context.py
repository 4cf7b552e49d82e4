"""The cases of context parallelism. Without padding, a length is a multiple of twice the ranks."""

from collections.abc import Iterator

from conformance.cases import parse
from conformance.cases.case import Case
from conformance.layers.options import OPTIONS

MODES = ("p2p", "all_gather", "a2a")

# In every mode, on two ranks and on three.
EVERYWHERE = """
    queries-48+48
    layout-bshd:queries-12:mask-none:dtype-fp32:micro-2:schedule-fifo
    layout-thd:queries-12+24+7:scores-mask
    layout-thd:queries-13+0+1+30:poison:gap-1:micro-2
"""
# In every mode, on two ranks and on three in turn.
IN_TURN = """
    queries-264:scores-mask
    queries-36:behind-7:scores-mask
    queries-12:keys-36:mask-bottom_right:scores-mask
    queries-24:mask-none:behind-3:ahead-5:score_bias-alibi:dtype-fp32
    queries-24+5:padding-offsets:mask-none:softmax-learnable:softcap-2:dtype-fp32
    layout-thd:queries-12+24:keys-5+30:mask-none:value_width-32:dtype-fp16
    queries-24:scores-negative:dtype-fp32
    queries-48:scores-rising:mask-none
    queries-24:dropout-0.5:mask-none:recompute-own
    queries-24:frozen-key+value
    queries-24:softmax-off_by_one:evaluate-no_grad:schedule-retain
"""
ONE_MODE = """
    context-batched:ranks-2:queries-24+24:micro-2
    context-batched:ranks-3:layout-thd:queries-12+24+7
    context-p2p:ranks-2:queries-24+24:score_bias-post:groups-1
    context-p2p:ranks-3:queries-24:score_bias-pre:mask-none:dtype-fp32:spread-11ss
    context-all_gather:ranks-3:queries-24+24:score_bias-post:spread-bhss:dtype-fp32
    context-p2p:ranks-2:queries-32:dropout-0.1:mask-none
    context-p2p:ranks-2:subgroup:queries-24
    context-batched:ranks-2:subgroup:queries-24
    context-all_gather:ranks-2:subgroup:queries-24
    context-a2a:ranks-2:subgroup:queries-24:heads-2
"""
# Through the projections and the rotation.
BLOCKS = """
    MultiheadAttention:context-p2p:ranks-2:queries-8+8:rope-whole
    MultiheadAttention:context-a2a:ranks-3:layout-bshd:queries-12+12:heads-3:rope-part:interleaved:qk_norm-RMSNorm
    MultiheadAttention:context-all_gather:ranks-2:queries-8+8:keys-12:decoder:mask-none:rope-pair
    TransformerLayer:context-batched:ranks-3:layout-thd:queries-12+7:gap-1:rope-whole
    TransformerLayer:context-all_gather:ranks-2:queries-8+8:rope-whole:qkv-interleaved:micro-2
    TransformerLayer:context-a2a:ranks-2:layout-thd:queries-5+8:heads-2:rope-whole:softmax-learnable
    TransformerLayer:context-p2p:ranks-2:subgroup:queries-8+8:keys-12:decoder:rope-whole
"""


def cases() -> Iterator[Case]:
    (layer,) = OPTIONS["scores"].layers
    for number, mode in enumerate(MODES):
        chosen = [(ranks, text) for text in EVERYWHERE.split() for ranks in (2, 3)]
        chosen += [(2 + (number + turn) % 2, text) for turn, text in enumerate(IN_TURN.split())]
        for ranks, text in chosen:
            heads = f"heads-{2 * ranks}:groups-{ranks}" if mode == "a2a" else "heads-2:groups-1"
            yield parse(f"{layer}:context-{mode}:ranks-{ranks}:{heads}:{text}")
    yield from (parse(f"{layer}:{text}") for text in ONE_MODE.split())
    for text in BLOCKS.split():
        yield from (parse(f"{text}:width-16:dtype-{dtype}") for dtype in ("fp32", "bf16"))
