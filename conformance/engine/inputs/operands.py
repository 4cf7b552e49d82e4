"""The values of an `Operation`'s operands. Those of a layer without an entry in `SOURCES` are normal."""

from typing import Any

import torch
from torch import Tensor

from conformance.cases.case import Case
from conformance.engine.inputs.attention import AttentionInputs, CompositeInputs, RotationInputs
from conformance.engine.inputs.distributions import DISTRIBUTIONS, Normal
from conformance.engine.inputs.logits import Logits
from conformance.layers.description import Layer, Operand
from conformance.layers.kinds.cross_entropy import ParallelCrossEntropy
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.multihead_attention import MultiheadAttention
from conformance.layers.kinds.rope import ApplyRotaryPosEmb
from conformance.layers.kinds.transformer_layer import TransformerLayer

SOURCES: dict[type[Layer], type[Normal]] = {
    DotProductAttention: AttentionInputs,
    ApplyRotaryPosEmb: RotationInputs,
    ParallelCrossEntropy: Logits,
    MultiheadAttention: CompositeInputs,
    TransformerLayer: CompositeInputs,
}


def source_of(case: Case) -> Normal:
    return SOURCES.get(type(case.description), DISTRIBUTIONS[case.data])(case)


def stated(operand: Operand, **placement: Any) -> Tensor:
    """The tensor of an operand whose values its description states."""
    return torch.tensor(operand.values, **placement).reshape(operand.shape)
