"""What one live call of a layer was given and what it gave, as plain data and tensors."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from conformance.engine.floats import OPERAND_DTYPES
from conformance.engine.inputs.operands import stated
from conformance.layers.description import Layer
from conformance.layers.recipes import Fp8Setting
from conformance.layers.stages import Shape
from conformance.runs.records import Finding

Phase = Literal["forward", "backward", "backward_dw"]


class UnsupportedLayer(Exception):
    """The reference cannot stand in for this layer or this call. The message says why."""


@dataclass
class Handoff:
    """The attributes of one fused weight, as its layer found them."""

    overwrite: bool  # overwrite_main_grad
    has_flag: bool
    zero_out_wgrad: bool


@dataclass
class Violation:
    """A state that the contract rules out."""

    clause: str
    tensor: str
    expected: str
    observed: str


@dataclass
class Context:
    layer: str  # its name in the model
    source: str  # its class; only ever shown
    spec: Layer
    phase: Phase
    step: int
    dtype: Literal["bf16", "fp16", "fp32"]  # the activation dtype
    splits: list[int]  # the rows of each expert; a dense layer has one
    device: str = "cpu"
    autocast: bool = False
    tf32: bool = False
    narrow_affine: bool = False
    narrow_scores: bool = False
    parts_only: bool = False  # a composite layer whose whole cannot be judged, as under FP8
    fp8: Fp8Setting | None = None
    is_first_microbatch: bool | None = None
    trainable: list[str] = field(default_factory=list)  # inputs and parameters
    handoffs: dict[str, Handoff] = field(default_factory=dict)
    breaches: list[Violation] = field(default_factory=list)


@dataclass
class Observation:
    """Tensors have the layer's own dtypes. Their names are those that findings use.

    `given` holds the inputs, the constants whose values the description does not state, "grad_OUTPUT" for
    each output that is used, the parameters, and under delayed scaling "scaling_fwd" and "scaling_bwd".
    `found` holds the outputs, or "NAME.grad" and "NAME.main_grad". A composite layer's
    outputs come with what its children were given and returned.
    `before` holds what a tensor of `found` was before the call added to it; without that, the tensor is
    this call's part alone.
    """

    context: Context
    given: dict[str, Tensor]
    found: dict[str, Tensor] = field(default_factory=dict)
    before: dict[str, Tensor] = field(default_factory=dict)

    def constants(self) -> dict[str, Tensor]:
        return {
            name: self.given[name] if one.values is None else stated(one, dtype=OPERAND_DTYPES[one.dtype])
            for name, one in self.context.spec.constants.items()
        }

    def shapes(self) -> dict[str, Shape]:
        """Of the inputs and of every stage's result. A layer with rows has matrices."""
        spec = self.context.spec
        if not spec.has_rows:
            return spec.shapes(0)
        rows = {name: self.given[name].numel() // width for name, width in spec.inputs.items()}
        return spec.shapes(rows | {next(iter(rows)): sum(self.context.splits)})


@dataclass
class Judgement:
    findings: list[Finding] = field(default_factory=list)
    # For each tensor that passed: the size of the error that would have passed too, as a share of the
    # tensor's own size. From 1 upward, the verdict says nothing.
    resolution: dict[str, float] = field(default_factory=dict)
