"""What one live call of a layer was given and what it gave, as plain data and tensors."""

from dataclasses import dataclass, field, replace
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
class Sharding:
    """One rank's place in a tensor-parallel layer. "both" is a column GEMM and then a row GEMM."""

    mode: Literal["column", "row", "both"]
    rank: int
    size: int
    sequence: bool

    @property
    def sums_output(self) -> bool:
        return self.mode != "column"

    @property
    def sums_input_grad(self) -> bool:
        return self.mode != "row"

    def has_every_feature(self, name: str) -> bool:
        """Of an input, an output or its gradient. Sequence parallelism shares out such a tensor's rows."""
        name = name.removeprefix("grad_")
        return self.sums_output if name == "output" else self.sums_input_grad and name in ("input", "ln_out")

    def own_rows(self, rows: int) -> range:
        share = rows // self.size
        return range(self.rank * share, (self.rank + 1) * share) if self.sequence else range(rows)


def peer_key(rank: int, name: str) -> str:
    return f"rank{rank}/{name}"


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
    narrow_terms: bool = False
    sharding: Sharding | None = (
        None  # `spec` is then this rank's shard, and `splits` counts every rank's rows
    )


@dataclass
class Observation:
    """Tensors have the layer's own dtypes. Their names are those that findings use.

    `given` holds the inputs, the constants whose values the description does not state, "grad_OUTPUT" for
    each output that is used, the parameters, and under delayed scaling "scaling_fwd" and "scaling_bwd".
    `found` holds the outputs, or "NAME.grad" and "NAME.main_grad". A composite layer's
    outputs come with what its children were given and returned.
    `before` holds what a tensor of `found` was before the call added to it; without that, the tensor is
    this call's part alone.

    Under tensor parallelism `given` has every rank's rows. Where a result is a sum over the ranks, it also
    has what differs on each other rank, under `peer_key`. `found` has this rank's results alone.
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

    def of_rank(self, rank: int) -> dict[str, Tensor]:
        """What that rank was given."""
        return {name: self.given.get(peer_key(rank, name), tensor) for name, tensor in self.given.items()}

    def alone(self) -> "Observation":
        """This rank's wrong states, with operands on which one rank could make the call again."""
        rows = self.given["input"].numel() // self.context.spec.width
        given = {name: one for name, one in self.given.items() if not name.startswith("grad_")}
        return Observation(replace(self.context, sharding=None, splits=[rows]), given)

    def held_rows(self, name: str) -> range:
        """Those of an output, or of an input's gradient, that this rank has."""
        sharding, rows = self.context.sharding, sum(self.context.splits)
        return sharding.own_rows(rows) if sharding and sharding.has_every_feature(name) else range(rows)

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
