"""What the harness has to know about a layer."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, cached_property
from typing import Any, ClassVar, Self

from conformance.layers.stages import Activation, Norm, Projection, Role, Shape, Stage, Whole

Index = tuple[int | slice, ...]
RETURNED_BIAS = "returned_bias"  # its name among a layer's results
FEWEST_LINES = 16  # with fewer rows or columns, errors are too correlated for a statistical verdict
MAX_DIMENSIONS = 64  # torch's own limit for a reduction


@dataclass(frozen=True)
class Parameter:
    """A parameter of the module. It holds `whole[index]`."""

    name: str
    role: Role
    whole: str
    index: Index
    shape: tuple[int, ...]

    def rows_of(self, splits: tuple[int, ...]) -> int:
        """How many of a call's rows stand behind its gradient."""
        group = self.index[0] if self.index else None
        return splits[group] if isinstance(group, int) else sum(splits)


@dataclass(frozen=True)
class Operand:
    """A tensor that a call takes."""

    shape: Shape
    dtype: str = ""  # "fp32", "int32", "int64" or "bool"; by default the activation dtype
    constant: bool = False  # it has no gradient, as no integer or mask has
    values: list[Any] | None = None  # of a constant that is not drawn at random


def no_keyword(default: Any) -> Any:
    """Declares a field that the constructor does not take under that name."""
    return field(default=default, metadata={"keyword": False})


@dataclass(frozen=True)
class Layer:
    """A layer as plain data, from which it can be built in any implementation.

    A subclass describes the class of the same name, whose reference is in `refimpl`. Its fields are the
    constructor's arguments, with their defaults. Captures store them, so they never change.
    """

    shape: list[int]  # the trailing dimensions of the first input

    position: ClassVar[int] = 99  # in lists of layers
    independent_rows: ClassVar[bool] = True  # a row of a result depends on that row of the inputs alone
    grouped: ClassVar[bool] = False  # forward takes `m_splits` after the inputs
    wraps: ClassVar[bool] = False  # it computes nothing, and shards another module
    parallel_modes: ClassVar[tuple[str, ...]] = ()  # the values of the option `parallel` on several ranks
    most_cases: ClassVar[bool] = False  # code that the layers share is checked in depth on this one
    own_cases: ClassVar[tuple[str, ...]] = ()  # ids, without the layer's name, that `quick` must have
    without: ClassVar[tuple[str, ...]] = ()  # options of a case that it lacks, though its bases have them
    function: ClassVar[str] = ""  # the name of the plain function that it describes, in place of a class
    takes_dtype: ClassVar[bool] = True  # the constructor takes `params_dtype`
    shards_classes: ClassVar[bool] = False  # on several ranks, each has a part of the input's last dimension
    has_rows: ClassVar[bool] = True  # its tensors are matrices, with any leading dimensions; see `Operation`

    # What a description states

    @property
    def inputs(self) -> dict[str, int]:
        """The width of each matrix that forward takes, in order. A name seeds its values in a case."""
        return {"input": self.width}

    def input_rows(self, rows: int) -> dict[str, int]:
        """The rows of each input in a case that gives the first one `rows`."""
        return dict.fromkeys(self.inputs, rows)

    def input_shapes(self, rows: int | dict[str, int]) -> dict[str, Shape]:
        counts = self.input_rows(rows) if isinstance(rows, int) else rows
        return {name: (counts[name], width) for name, width in self.inputs.items()}

    @property
    def own_rows(self) -> int:
        """Without `has_rows`, what stands for a call's rows."""
        raise NotImplementedError

    @property
    def constants(self) -> dict[str, Operand]:
        """The other tensors that forward takes. A stage's bound finds them in its `Setting`."""
        return {}

    @property
    def dtypes(self) -> dict[str, str]:
        """Of the operands, outputs and wholes that do not follow the activation dtype."""
        return {}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Forward's positional arguments and keywords, from whatever stands for each input and constant."""
        return [tensors[name] for name in self.inputs], {}

    def for_call(self, index: int) -> Self:
        """A case's call of that number. Calls may differ in their operands and arguments."""
        return self

    def earlier_call(self) -> Self | None:
        """A call of the same module just before each of a case's, with the same tensors as its constants."""
        return None

    def later_layer(self) -> Self | None:
        """Another module, which gets the same inputs between each forward of a case and its backward."""
        return None

    @property
    def packing(self) -> tuple[tuple[str, ...], int]:
        """The inputs that are views of one tensor, and the dimension along which it is split."""
        return (), 0

    def clauses(self, tensor: str) -> tuple[str, str]:
        """The clauses, if it has its own, for a result such as "input.grad", and for its exact zeros."""
        return "", ""

    @property
    def rounds_inside(self) -> bool:
        """Whether a worst-case bound is loose enough for a statistical verdict to add to it."""
        return len(self.stages) > 1

    def errs_like_noise(self, rows: int) -> bool:
        """Whether, on normal data, a result has enough independent errors for a statistical verdict."""
        return min(size for shape in self.shapes(rows).values() for size in shape) >= FEWEST_LINES

    @property
    def outputs(self) -> tuple[str, ...]:
        """The stages' results that forward returns, in order. The first is "output"."""
        return ("output",)

    @property
    def extras(self) -> dict[str, Any]:
        """What forward returns after its outputs, each with its value, or with None if it is opaque."""
        return {}

    @property
    def claim(self) -> str:
        """The claim, if any, without which a subject need not take this call."""
        return ""

    @property
    def mistakes(self) -> dict[str, str]:
        """Statements that each make the call a bad one. An operand's name in braces is its variable."""
        return {}

    def compose(self) -> list[Stage]:
        """The stages, in the order of forward."""
        raise NotImplementedError

    def sizes(self) -> list[Any]:
        """The constructor's positional arguments."""
        return [self.width]

    def cut(self, whole: Whole) -> list[tuple[str, Index]]:
        """The names of the parameters that hold a whole, each with its part."""
        return [(whole.name, ())]

    @classmethod
    def read(cls, module: Any) -> Self:
        """Describes a live module. One with other attributes may raise AttributeError or the like."""
        raise NotImplementedError

    def arithmetic(self) -> Self:
        """A layer with the same results, that has every parameter and hands its gradients to autograd."""
        return self

    def why_invalid(self) -> str | None:
        """Why no layer can be like this."""
        if not self.shape or min(self.shape) < 1:
            return "its sizes must be positive"
        if len(self.shape) > MAX_DIMENSIONS:
            return "it has too many dimensions"
        return "eps is negative" if self.norm and not self.norm.eps >= 0 else None

    # What follows from that

    @property
    def kind(self) -> str:
        return self.function or type(self).__name__

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> int:
        return self.projections[0].groups if self.projections else 1

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Any]:
        factories = {one.name: one.default_factory for one in fields(cls) if callable(one.default_factory)}
        values = {one.name: one.default for one in fields(cls) if one.default is not MISSING}
        return values | {name: factory() for name, factory in factories.items()}

    @classmethod
    @cache
    def keyword_defaults(cls) -> dict[str, Any]:
        names = [one.name for one in fields(cls) if one.metadata.get("keyword", True)]
        return {name: value for name, value in cls.defaults().items() if name in names}

    def keywords(self) -> dict[str, Any]:
        """Only those that differ from their defaults, since a subject may lack the others."""
        defaults = self.keyword_defaults()
        return {name: getattr(self, name) for name in defaults if getattr(self, name) != defaults[name]}

    @classmethod
    def read_keywords(cls, module: Any) -> dict[str, Any]:
        """The keywords that a module keeps as attributes of the same name. `bias` there is a tensor."""
        return {
            name: type(default)(value)
            for name, default in cls.keyword_defaults().items()
            if name != "bias" and (value := getattr(module, name, None)) is not None
        }

    @cached_property
    def stages(self) -> list[Stage]:
        return self.compose()

    @cached_property
    def projections(self) -> list[Projection]:
        return [stage for stage in self.stages if isinstance(stage, Projection)]

    @cached_property
    def norm(self) -> Norm | None:
        return next((stage for stage in self.stages if isinstance(stage, Norm)), None)

    @cached_property
    def activation_stage(self) -> Activation | None:
        return next((stage for stage in self.stages if isinstance(stage, Activation)), None)

    @cached_property
    def wholes(self) -> dict[str, Whole]:
        return {whole.name: whole for stage in self.stages for whole in stage.wholes}

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {
            name: Parameter(name, whole.role, whole.name, index, self.part_shape(whole, index))
            for whole in self.wholes.values()
            for name, index in self.cut(whole)
        }

    def part_shape(self, whole: Whole, index: Index) -> tuple[int, ...]:
        spans = tuple(at.stop - at.start for at in index if isinstance(at, slice))
        return spans + whole.shape[len(index) :]

    @cached_property
    def returned_bias(self) -> str | None:
        """The whole that forward returns after "output", with a tensor for each group."""
        return next((stage.wholes[1].name for stage in self.projections if stage.bias == "returned"), None)

    @property
    def results(self) -> tuple[str, ...]:
        """All that forward returns."""
        first, *others = self.outputs
        return (first, RETURNED_BIAS, *others) if self.returned_bias else (*self.outputs, *self.extras)

    def named_outputs(self, result: Any) -> dict[str, Any]:
        """Of what forward has returned."""
        parts = result if isinstance(result, tuple) else (result,)
        return {name: part for name, part in zip(self.results, parts, strict=False) if name in self.outputs}

    @property
    def init_methods(self) -> tuple[str, ...]:
        """The keyword that initialises each projection's weight."""
        return ("init_method", "output_layer_init_method")[: len(self.projections)]

    def initial_values(self) -> dict[str, float | str]:
        """By whole: what a new layer holds there, or the keyword that says."""
        gamma = 0.0 if self.norm and self.norm.zero_centered_gamma else 1.0
        by_role = {"gamma": gamma, "beta": 0.0, "sink": 0.0}
        found: dict[str, float | str] = {
            name: by_role[whole.role] for name, whole in self.wholes.items() if whole.role in by_role
        }
        return found | {stage.wholes[0].name: self.init_methods[stage.number] for stage in self.projections}

    def shapes(self, rows: int | dict[str, int]) -> dict[str, Shape]:
        """Of every input and every stage's result, from the rows of the first input or of each."""
        found = self.input_shapes(rows)
        for stage in self.stages:
            found[stage.output] = stage.shape(*(found[name] for name in stage.inputs))
        return found

    def multiply_adds(self, rows: int) -> int:
        """In forward. Without a product, each element counts as one."""
        shapes = self.shapes(rows)
        products = sum(stage.multiply_adds(*map(shapes.__getitem__, stage.inputs)) for stage in self.stages)
        return products or rows * self.width

    def elements(self, rows: int | dict[str, int]) -> tuple[int, int]:
        """How many the activations of one call have, and how many the parameters."""
        shapes = self.shapes(rows)
        activations = sum(map(math.prod, shapes.values()))
        activations += sum(
            stage.inner_elements(*map(shapes.__getitem__, stage.inputs)) for stage in self.stages
        )
        return activations, sum(math.prod(whole.shape) for whole in self.wholes.values())
