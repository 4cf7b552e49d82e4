"""The stages that move rows between tokens and experts, and cross-entropy's."""

from dataclasses import dataclass
from typing import TypeVar

from conformance.layers.stages import Shape, Stage

T = TypeVar("T")
BEYOND_UPSTREAM = "defined_edges"  # the claim of a subject that defines what Transformer Engine leaves open


@dataclass(frozen=True)
class Move(Stage):
    """output[targets[i]] += input[sources[i]], along the first dimension. The other rows are zero.

    An output of one dimension takes its elements from the flattened input. With a second input, each term
    is weighted by element `weights[i]` of that, flattened.
    """

    name: str
    result: Shape
    sources: list[int]
    targets: list[int]
    weights: list[int]
    narrow: bool  # weights, products and partial sums may be rounded to the activation dtype

    def shape(self, *inputs: Shape) -> Shape:
        return self.result

    def title(self, backward: bool) -> str:
        return f"the {self.name}" + ("'s backward" if backward else "")


@dataclass(frozen=True)
class CrossEntropy(Stage):
    """Of logits [batch, sequence, classes], and the constant "target"."""

    smoothing: float
    mean: bool
    ignored: int

    def shape(self, *inputs: Shape) -> Shape:
        return (1,) if self.mean else inputs[0][:-1]

    def title(self, backward: bool) -> str:
        return "the cross-entropy" + ("'s backward" if backward else "")


def rotated(values: list[T], steps: int) -> list[T]:
    cut = steps % max(len(values), 1)
    return values[cut:] + values[:cut]
