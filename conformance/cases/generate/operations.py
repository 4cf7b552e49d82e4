"""The cases of an `Operation`: what every one is put through, and what its entry in `GENERATORS` adds."""

from collections.abc import Callable, Iterator
from typing import Any

from conformance.cases.case import Case
from conformance.cases.generate import attention, composite, experts, rope
from conformance.cases.generate.directed import grid, own_cases, valid
from conformance.layers.description import Layer
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.multihead_attention import MultiheadAttention
from conformance.layers.kinds.rope import ApplyRotaryPosEmb, RotaryPositionEmbedding
from conformance.layers.kinds.transformer_layer import TransformerLayer
from conformance.layers.options import takes
from conformance.layers.registry import DESCRIPTIONS

# Each gets the level, the layer's name, and the cases so far, which grow by each one that it yields.
GENERATORS: dict[type[Layer], Callable[[str, str, list[Case]], Iterator[Case]]] = {
    DotProductAttention: attention.cases,
    RotaryPositionEmbedding: rope.angles,
    ApplyRotaryPosEmb: rope.rotation,
    **dict.fromkeys(experts.KINDS, experts.cases),
    MultiheadAttention: composite.cases,
    TransformerLayer: composite.cases,
}

_EVERY_OPERATION: dict[str, list[dict[str, Any]]] = {
    "quick": [{"dtype": ["bf16", "fp16", "fp32"]}],
    "standard": [
        {"x": ["transposed", "sliced", "strided", "offset"]},
        {"dy": ["transposed", "sliced", "strided", "offset", "broadcast"]},
        {"schedule": ["fifo", "lifo", "retain"]},
        {"graph": ["twice", "pair", "residual"]},
        {"recompute": ["reentrant", "checkpoint", "copies"]},
        {"evaluate": ["no_grad", "inference"]},
        {"made": ["copied", "loaded", "eval"]},
        {"stream": ["side", "foreign"], "micro": 2},
        {"also": ["again", "freed"]},
    ],
    "full": [],
}


def cases(level: str, layer: str, have: list[Case]) -> Iterator[Case]:
    sizes = composite.small(layer) if takes(layer, "qkv") else {}
    yield from valid(layer, *(grid(**sizes, **choices) for choices in _EVERY_OPERATION[level]))
    if level == "quick":
        yield from own_cases(layer)
    if generator := GENERATORS.get(DESCRIPTIONS[layer]):
        yield from generator(level, layer, have)
