"""How a composite layer joins its children: the stages between them, and the plan that lists both.

A child's tensors are named by its path, as in "self_attention.proj.input". Seen from the wiring, what a child
returns is an input, and what it is given is an output.
"""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Self

from conformance.layers.description import RETURNED_BIAS, Layer, Operand
from conformance.layers.operation import Operation
from conformance.layers.stages import Shape, Stage


@dataclass(frozen=True)
class Handover(Stage):
    """Passes a tensor on as it is."""


@dataclass(frozen=True)
class Heads(Stage):
    """Cuts a projection's features into heads of that `width`, and takes the `chosen` ones."""

    width: int
    chosen: tuple[int, ...]

    def shape(self, *inputs: Shape) -> Shape:
        return *inputs[0][:-1], len(self.chosen), self.width


@dataclass(frozen=True)
class L2Norm(Stage):
    """x / sqrt(sum(x^2) + eps), over the last dimension."""

    eps: float


@dataclass(frozen=True)
class Residual(Stage):
    """The first input, plus the dropout of the sum of the others. Its mask is the constant `mask`.

    `path_rate` drops whole slices along the first dimension.
    """

    child: str  # whose output it adds
    rate: float
    path_rate: float

    @property
    def drops(self) -> bool:
        return bool(self.rate or self.path_rate)

    @property
    def mask(self) -> str:
        return f"the dropout mask after {self.child}"

    @property
    def gain(self) -> float:
        """On what is kept."""
        share = (1 - self.rate) * (1 - self.path_rate)
        return 1 / share if share else 0.0


@dataclass(frozen=True)
class Sublayer:
    path: str
    layer: Layer
    returns: tuple[str, ...]  # in order. Without a bias, a layer that returns one gives None or no elements.
    initialisers: tuple[str, ...] = ()  # the composite's keyword that initialises each projection's weight

    def name(self, own: str) -> str:
        return f"{self.path}.{own}"


@dataclass(frozen=True)
class Wiring(Operation):
    """All that lies between a composite's children, as one layer without parameters."""

    sources: dict[str, Shape] = field(default_factory=dict)
    steps: list[Stage] = field(default_factory=list)
    ends: tuple[str, ...] = ()

    def operands(self) -> dict[str, Operand]:
        return {name: Operand(shape) for name, shape in self.sources.items()}

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.ends

    def compose(self) -> list[Stage]:
        return self.steps

    def as_far_as(self, seen: Container[str]) -> Self:
        """The part that a call has been through, if it ended early."""
        sources = {name: shape for name, shape in self.sources.items() if name in seen}
        known, steps = set(sources), []
        for stage in self.steps:
            if known.issuperset(stage.inputs):
                known.add(stage.output)
                steps.append(stage)
        ends = tuple(name for name in self.ends if name in known and name in seen)
        return replace(self, sources=sources, steps=steps, ends=ends)


class Plan:
    """Collects a composite's children and stages, in the order of forward."""

    def __init__(self, inputs: dict[str, Shape]) -> None:
        self.shapes = dict(inputs)  # of every tensor
        self.sublayers: list[Sublayer] = []
        self.qkv: set[str] = set()  # the tensors between a projection and the attention that it feeds
        self._sources, self._ends = dict(inputs), list[str]()
        self._steps: list[Stage] = []

    @property
    def wiring(self) -> Wiring:
        return Wiring([1], self._sources, self._steps, tuple(self._ends))

    def add(self, stage: Stage) -> str:
        self._steps.append(stage)
        self.shapes[stage.output] = stage.shape(*(self.shapes[name] for name in stage.inputs))
        return stage.output

    def deliver(self, source: str, name: str) -> None:
        """Makes `source` an end of the wiring. A tensor that could not be seen so far takes that name."""
        if source in self._sources or source in self._ends:
            self.add(Handover((source,), name))
        else:
            place = [stage.output for stage in self._steps].index(source)
            self._steps[place] = replace(self._steps[place], output=name)
            self.shapes[name] = self.shapes.pop(source)
        self._ends.append(name)

    def origin(self, name: str) -> str:
        """The tensor that was handed over under this name, or else the name."""
        stage = next(stage for stage in self._steps if stage.output == name)
        return stage.inputs[0] if isinstance(stage, Handover) else name

    def call(self, child: Sublayer, *sources: str) -> dict[str, str]:
        """Returns the names of the child's inputs and results, by its own names for them."""
        layer = child.layer
        self.sublayers.append(child)
        for own, source in zip(layer.inputs, sources, strict=True):
            self.deliver(source, child.name(own))
        leading = self.shapes[child.name(next(iter(layer.inputs)))][:-1]
        for own in layer.results:
            if own == RETURNED_BIAS:
                shape = layer.shapes(1)["output"][1:]
            else:
                shape = (*leading, layer.shapes(1)[own][1]) if layer.has_rows else layer.shapes(0)[own]
            self.shapes[child.name(own)] = self._sources[child.name(own)] = shape
        return {own: child.name(own) for own in (*layer.inputs, *layer.results)}
