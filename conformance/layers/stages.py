"""The stages that layers are composed of. Each reads named tensors, and gives one.

A stage only says what is computed. `engine.bounds.stages` has the error that each kind may make.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

Shape = tuple[int, ...]  # of a matrix, rows and columns
Role = Literal["weight", "bias", "gamma", "beta", "sink"]

PLAIN_ACTIVATIONS = ("gelu", "qgelu", "relu", "srelu", "silu")
GATED_ACTIVATIONS = ("geglu", "qgeglu", "reglu", "sreglu", "swiglu", "glu", "clamped_swiglu")
ACTIVATIONS = PLAIN_ACTIVATIONS + GATED_ACTIVATIONS


@dataclass(frozen=True)
class Whole:
    """A tensor that a stage learns. A layer may cut it into several parameters.

    Its name seeds its values in a case, and so never changes.
    """

    name: str
    role: Role
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Stage:
    inputs: tuple[str, ...]
    output: str

    multiplies: ClassVar[bool] = False  # it runs on a GEMM

    @property
    def wholes(self) -> list[Whole]:
        return []

    @property
    def may_drop_nan(self) -> bool:
        return False

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0]

    def multiply_adds(self, *inputs: Shape) -> int:
        return 0

    def inner_elements(self, *inputs: Shape) -> int:
        """Of the largest tensor that the reference makes on the way, if that outgrows the operands."""
        return 0

    def title(self, backward: bool) -> str:
        return f"the {type(self).__name__.lower()}" + ("'s backward" if backward else "")


@dataclass(frozen=True)
class Norm(Stage):
    """Normalizes each row of one of the layer's inputs, and applies gamma, and beta if it is `centred`."""

    width: int
    centred: bool
    eps: float
    zero_centered_gamma: bool

    @property
    def wholes(self) -> list[Whole]:
        gamma, beta = Whole("gamma", "gamma", (self.width,)), Whole("beta", "beta", (self.width,))
        return [gamma, beta] if self.centred else [gamma]


@dataclass(frozen=True)
class Projection(Stage):
    """x W^T + b, with a weight for each group of rows. A returned bias is not applied."""

    groups: int
    out: int
    width: int
    bias: Literal["on", "off", "returned"]
    number: int = 0  # among the layer's projections
    name: str = ""

    multiplies = True

    @property
    def wholes(self) -> list[Whole]:
        weight = Whole(f"weight{self.number}", "weight", (self.groups, self.out, self.width))
        bias = Whole(f"bias{self.number}", "bias", (self.groups, self.out))
        return [weight] if self.bias == "off" else [weight, bias]

    def shape(self, *inputs: Shape) -> Shape:
        return inputs[0][0], self.out

    def multiply_adds(self, *inputs: Shape) -> int:
        return inputs[0][0] * self.out * self.width

    def title(self, backward: bool) -> str:
        return self.gemm("dgrad" if backward else "forward")

    def gemm(self, which: str) -> str:
        return " ".join(filter(None, ["the", self.name, which, "GEMM"]))


@dataclass(frozen=True)
class Activation(Stage):
    """A function of each element. A gated one multiplies that of a row's first half by its second half."""

    function: str
    params: dict[str, float] = field(default_factory=dict)

    @property
    def gated(self) -> bool:
        return self.function in GATED_ACTIVATIONS

    @property
    def may_drop_nan(self) -> bool:
        """It may be written with max and min."""
        return self.has_corner

    @property
    def has_corner(self) -> bool:
        return self.function in ("relu", "reglu", "srelu", "sreglu", "clamped_swiglu")

    def shape(self, *inputs: Shape) -> Shape:
        rows, width = inputs[0]
        return rows, width // 2 if self.gated else width


@dataclass(frozen=True)
class Matmul(Stage):
    """The product of two matrices, a b or a b^T. Through it, rows can interact."""

    transposed: bool = False

    multiplies = True

    def shape(self, *inputs: Shape) -> Shape:
        (rows, _), b = inputs
        return rows, b[0] if self.transposed else b[1]

    def multiply_adds(self, *inputs: Shape) -> int:
        (rows, _), b = inputs
        return rows * b[0] * b[1]
