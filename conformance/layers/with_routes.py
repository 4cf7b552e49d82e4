"""What the descriptions of the experts' functions share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Self

from conformance.layers.description import Operand, no_keyword
from conformance.layers.experts import BEYOND_UPSTREAM, Move, rotated
from conformance.layers.operation import Operation


@dataclass(frozen=True)
class MovesRows(Operation):
    """`probs_dtype` is that of the probabilities, where there are any; by default the activation dtype."""

    probs_dtype: str = no_keyword("fp32")

    without: ClassVar[tuple[str, ...]] = (*Operation.without, "made", "hook", "ranks")

    @property
    def rounds_inside(self) -> bool:
        return False

    @property
    def dtypes(self) -> dict[str, str]:
        return super().dtypes | (
            dict.fromkeys(self.outputs[1:], self.probs_dtype) if self.probs_dtype else {}
        )

    @staticmethod
    def read_probs_dtype(arguments: Mapping[str, Any]) -> str:
        probs = arguments.get("probs")
        if probs is None or probs.dtype == arguments["inp"].dtype:
            return ""
        if probs.element_size() != 4:
            raise ValueError(
                f"its probabilities are {probs.dtype}, and neither fp32 nor of the input's dtype"
            )
        return "fp32"


@dataclass(frozen=True)
class WithRoutes(MovesRows):
    """`choices` has each token's experts, with -1 for none. A mask has a column for each of `experts`."""

    choices: list[list[int]] = field(default_factory=list)
    experts: int = 1
    top: int = 1  # the columns of an index map
    form: str = (
        "mask"  # "mask" in int32, "bool", "index", or "inferred" for an index map and 0 rows asked for
    )
    spare: int = 0  # the rows asked for beyond those that are routed; an index map may ask for fewer

    @property
    def is_index(self) -> bool:
        return self.form in ("index", "inferred")

    @property
    def slots(self) -> int:
        return self.top if self.is_index else self.experts

    @cached_property
    def rows(self) -> int:
        routed = sum(expert >= 0 for experts in self.choices for expert in experts)
        asked = 0 if self.form == "inferred" else routed + self.spare
        return asked or (len(self.choices) * self.top if self.is_index else 0)

    @cached_property
    def routes(self) -> tuple[list[int], list[int]]:
        """For each row that is used: its token, and its place in the flattened routing map."""
        found = sorted(
            (expert, token, token * self.slots + (turn if self.is_index else expert))
            for token, experts in enumerate(self.choices)
            for turn, expert in enumerate(experts)
            if expert >= 0
        )[: self.rows]
        return [token for _, token, _ in found], [place for *_, place in found]

    def routing_map(self) -> Operand:
        shape = len(self.choices), self.slots
        if self.is_index:
            return Operand(shape, "int32", True, self.choices)
        mask = [[int(expert in experts) for expert in range(self.experts)] for experts in self.choices]
        return Operand(shape, "bool" if self.form == "bool" else "int32", True, mask)

    def permute_arguments(self, rows: int) -> tuple[int, dict[str, Any]]:
        """`num_out_tokens`, and the keywords."""
        return 0 if self.form == "inferred" else rows, {"map_type": "index"} if self.is_index else {}

    def keywords(self) -> dict[str, Any]:
        return {}

    def for_call(self, index: int) -> Self:
        """Each call has another routing, with as many rows."""
        renumbered = [[e if e < 0 else (e + index) % self.experts for e in each] for each in self.choices]
        return replace(self, choices=rotated(renumbered, index))

    def why_invalid(self) -> str | None:
        reasons = {
            "top must be from 1 to the number of experts": not 1 <= self.top <= self.experts,
            "only an index map can ask for fewer rows": self.spare < 0 and self.form != "index",
            "it drops more rows than are routed": self.rows < 0,
            "inferred has no spare rows to ask for": self.form == "inferred" and self.spare,
            "an expert does not exist": any(
                not -1 <= e < self.experts for each in self.choices for e in each
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), None) or super().why_invalid()


@dataclass(frozen=True)
class Permutation(WithRoutes):
    def operands(self) -> dict[str, Operand]:
        return {"input": Operand((len(self.choices), self.width)), "routing_map": self.routing_map()}

    def permutation(self) -> Move:
        tokens, rows = self.routes[0], list(range(len(self.routes[0])))
        return Move(
            ("input",), "output", "permutation", (self.rows, self.width), tokens, rows, [], self.is_index
        )

    @property
    def extras(self) -> dict[str, Any]:
        return {"row_id_map": None}

    @property
    def claim(self) -> str:
        """Transformer Engine leaves spare rows unwritten, and refuses to make none out of some tokens."""
        return BEYOND_UPSTREAM if self.rows > len(self.routes[0]) or (self.choices and not self.rows) else ""

    @property
    def mistakes(self) -> dict[str, str]:
        if self.is_index:
            return {"an expert below -1": "{routing_map}[0, 0] = -2"}
        can_overflow = 0 < self.rows < len(self.choices) * self.experts
        return {"more routes than rows": "{routing_map}.fill_(1)"} if can_overflow else {}

    def clauses(self, tensor: str) -> tuple[str, str]:
        return "MOE-1" if tensor in self.outputs else "MOE-2", "MOE-4"

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        x, routing, asked = arguments["inp"], arguments["routing_map"], int(arguments["num_out_tokens"])
        choices, experts = routing.tolist(), routing.shape[1]
        if arguments.get("map_type") == "index":
            form, experts = (
                "index" if asked else "inferred",
                max([experts, *(max(each) + 1 for each in choices)]),
            )
        else:
            form, choices = "mask", [[e for e, routed in enumerate(each) if routed] for each in choices]
        layer = cls([x.shape[1]], cls.read_probs_dtype(arguments), choices, experts, routing.shape[1], form)
        layer = replace(layer, spare=asked - layer.rows) if form != "inferred" else layer
        if layer.rows > len(layer.routes[0]):
            raise ValueError("it has spare rows, which need not be written")
        return layer, {"input": x} | ({"probs": arguments["probs"]} if "probs" in layer.inputs else {})


@dataclass(frozen=True)
class WithChunks(MovesRows):
    """The rows are cut into `chunks`."""

    chunks: list[int] = field(default_factory=list)

    def starts(self, sizes: list[int]) -> list[int]:
        return [0, *accumulate(sizes)]

    def for_call(self, index: int) -> Self:
        return replace(self, chunks=rotated(self.chunks, index))

    def why_invalid(self) -> str | None:
        if not self.chunks or min(self.chunks) < 0:
            return "it needs chunks, of 0 rows or more"
        return super().why_invalid()


@dataclass(frozen=True)
class ChunkSort(WithChunks):
    order: list[int] = field(default_factory=list)

    def keywords(self) -> dict[str, Any]:
        return {}

    def operands(self) -> dict[str, Operand]:
        return {
            "input": Operand((sum(self.chunks), self.width)),
            "split_sizes": Operand((len(self.chunks),), "int64", True, self.chunks),
            "sorted_index": Operand((len(self.order),), "int64", True, self.order),
        }

    def sorting(self, name: str, output: str, trailing: tuple[int, ...]) -> Move:
        starts = self.starts(self.chunks)
        sources = [row for chunk in self.order for row in range(starts[chunk], starts[chunk + 1])]
        rows = len(sources)
        return Move(
            (name,), output, "sorting of chunks", (rows, *trailing), sources, list(range(rows)), [], False
        )

    @property
    def mistakes(self) -> dict[str, str]:
        found = {
            "sizes that do not add up": "{split_sizes}[0] += 1",
            "no such chunk": "{sorted_index}[0] = -1",
        }
        return found | ({"a chunk taken twice": "{sorted_index}.fill_(0)"} if self.order[1:] else {})

    def clauses(self, tensor: str) -> tuple[str, str]:
        return "MOE-5", ""

    def why_invalid(self) -> str | None:
        named_once = sorted(self.order) == list(range(len(self.chunks)))
        return super().why_invalid() if named_once else "the order must name each chunk once"

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        x, sizes, order = (arguments[name] for name in ("inp", "split_sizes", "sorted_index"))
        layer = cls([x.shape[1]], cls.read_probs_dtype(arguments), sizes.tolist(), order.tolist())
        return layer, {"input": x} | ({"probs": arguments["probs"]} if "probs" in layer.inputs else {})


@dataclass(frozen=True)
class WithPadding(WithChunks):
    align_size: int | None = None

    def sizes(self) -> list[Any]:
        return [len(self.chunks)]

    def keywords(self) -> dict[str, Any]:
        return {} if self.align_size is None else {"align_size": self.align_size}

    @cached_property
    def padded(self) -> list[int]:
        return [size + -size % (self.align_size or 16) for size in self.chunks]

    def real_rows(self) -> list[int]:
        """Their places among the padded ones."""
        runs = zip(self.starts(self.padded), self.chunks, strict=False)
        return [row for start, size in runs for row in range(start, start + size)]

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [tensors["input"], list(self.chunks)], {}

    @property
    def mistakes(self) -> dict[str, str]:
        return {"splits that do not add up": "{input} = {input}[1:]"}

    def clauses(self, tensor: str) -> tuple[str, str]:
        return "MOE-6", ""

    @classmethod
    def read(cls, module: Any) -> Self:
        return cls([1], chunks=[0] * module.num_gemms, align_size=module.align_size)

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        if module.align_size is None:
            raise ValueError("this first call is yet to fix its align_size")
        x, chunks = arguments["inp"], [int(size) for size in arguments["m_splits"]]
        return replace(cls.read(module), shape=[x.shape[-1]], chunks=chunks), {"input": x}
