"""The functions that route tokens to experts, sort their chunks, and merge them again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from conformance.layers.description import Operand
from conformance.layers.experts import BEYOND_UPSTREAM, Move
from conformance.layers.recipes import Code
from conformance.layers.stages import Stage
from conformance.layers.with_routes import ChunkSort, Permutation, WithRoutes

Arguments = tuple[list[Any], dict[str, Any]]


@dataclass(frozen=True)
class MoePermute(Permutation):
    position = 20
    function = "moe_permute"

    def arguments(self, tensors: Mapping[str, Any]) -> Arguments:
        rows, keywords = self.permute_arguments(self.rows)
        return [tensors["input"], tensors["routing_map"], rows], keywords

    def compose(self) -> list[Stage]:
        return [self.permutation()]


@dataclass(frozen=True)
class MoePermuteWithProbs(Permutation):
    position = 21
    function = "moe_permute_with_probs"

    @property
    def outputs(self) -> tuple[str, ...]:
        return "output", "permuted_probs"

    def operands(self) -> dict[str, Operand]:
        return super().operands() | {"probs": Operand((len(self.choices), self.experts), self.probs_dtype)}

    def arguments(self, tensors: Mapping[str, Any]) -> Arguments:
        return [tensors["input"], tensors["probs"], tensors["routing_map"], self.rows], {}

    def compose(self) -> list[Stage]:
        rows = self.permutation()
        probs = replace(rows, inputs=("probs",), output="permuted_probs", result=(self.rows,))
        return [rows, replace(probs, name="permutation of the probabilities", sources=self.routes[1])]

    def why_invalid(self) -> str | None:
        return "it takes only a mask" if self.is_index else super().why_invalid()


@dataclass(frozen=True)
class MoeUnpermute(WithRoutes):
    """Its `row_id_map` is opaque, so it comes from the same subject's `moe_permute`."""

    weighted: bool = False

    position = 22
    function = "moe_unpermute"

    def operands(self) -> dict[str, Operand]:
        found = {"input": Operand((self.rows, self.width)), "routing_map": self.routing_map()}
        probs = Operand((len(self.choices), self.slots), self.probs_dtype)
        return found | {"probs": probs} if self.weighted else found

    def arguments(self, tensors: Mapping[str, Any]) -> Arguments:
        # Transformer Engine makes a map only if it may make a row.
        tokens, (rows, keywords) = len(self.choices), self.permute_arguments(max(self.rows, 1))
        texts = [f"torch.zeros({tokens}, 8, device=DEVICE)", tensors["routing_map"], str(rows)]
        texts += [f"{name}={value!r}" for name, value in keywords.items()]
        keywords |= {"merging_probs": tensors["probs"]} if self.weighted else {}
        row_id_map = Code(f"layers.moe_permute({', '.join(texts)})[1]")
        return [tensors["input"], row_id_map], keywords | {"restore_shape": (tokens, self.width)}

    def compose(self) -> list[Stage]:
        (tokens, places), shape = self.routes, (len(self.choices), self.width)
        rows = list(range(len(tokens)))
        return [Move(tuple(self.inputs), "output", "merge", shape, rows, tokens, places, self.is_index)]

    @property
    def claim(self) -> str:
        """Transformer Engine gives spare rows no gradient, and merges an index map only by weights."""
        unweighted = self.is_index and self.top > 1 and not self.weighted
        return BEYOND_UPSTREAM if unweighted or self.rows > len(self.routes[0]) else ""

    @property
    def mistakes(self) -> dict[str, str]:
        used = len(self.routes[0])
        return {"fewer rows than the map has": f"{{input}} = {{input}}[:{used - 1}]"} if used else {}

    def clauses(self, tensor: str) -> tuple[str, str]:
        return "MOE-3", "MOE-4"

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        raise ValueError("its row_id_map is opaque, so the routing is not known")


@dataclass(frozen=True)
class MoeSortChunks(ChunkSort):
    position = 23
    function = "moe_sort_chunks_by_index"

    def arguments(self, tensors: Mapping[str, Any]) -> Arguments:
        return [tensors[name] for name in ("input", "split_sizes", "sorted_index")], {}

    def compose(self) -> list[Stage]:
        return [self.sorting("input", "output", (self.width,))]


@dataclass(frozen=True)
class MoeSortChunksWithProbs(ChunkSort):
    position = 24
    function = "moe_sort_chunks_by_index_with_probs"

    @property
    def outputs(self) -> tuple[str, ...]:
        return "output", "permuted_probs"

    def operands(self) -> dict[str, Operand]:
        return super().operands() | {"probs": Operand((sum(self.chunks),), self.probs_dtype)}

    def arguments(self, tensors: Mapping[str, Any]) -> Arguments:
        return [tensors[name] for name in ("input", "probs", "split_sizes", "sorted_index")], {}

    def compose(self) -> list[Stage]:
        return [self.sorting("input", "output", (self.width,)), self.sorting("probs", "permuted_probs", ())]
