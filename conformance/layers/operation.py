"""A layer or a plain function whose description states one call in full.

Its sizes are fields of its own, so its tensors can have any shape, and its calls any arguments.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from conformance.layers.description import Layer, Operand
from conformance.layers.stages import Shape


@dataclass(frozen=True)
class Operation(Layer):
    """A subclass states `operands`, `arguments`, `compose`, and for shadow mode `read_call`."""

    independent_rows = False
    has_rows = False
    takes_dtype = False
    without: ClassVar[tuple[str, ...]] = ("autocast", "rows", "repeat", "dims", "data", "sequence")

    def operands(self) -> dict[str, Operand]:
        """Every tensor that the call takes. A name seeds its values in a case."""
        raise NotImplementedError

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Describes a live call, and finds each of its operands that has no stated values.

        `arguments` has those that were passed, under the reference's names. A call that cannot be described
        raises ValueError with the reason.
        """
        raise ValueError("shadow mode cannot read its calls")

    def sizes(self) -> list[Any]:
        return []

    @cached_property
    def _operands(self) -> dict[str, Operand]:
        return self.operands()

    @cached_property
    def inputs(self) -> dict[str, int]:
        return {name: one.shape[-1] for name, one in self._operands.items() if not one.constant}

    @cached_property
    def constants(self) -> dict[str, Operand]:
        return {name: one for name, one in self._operands.items() if one.constant}

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: one.dtype for name, one in self._operands.items() if one.dtype}

    def input_shapes(self, rows: int | dict[str, int]) -> dict[str, Shape]:
        return {name: self._operands[name].shape for name in self.inputs}

    @cached_property
    def own_rows(self) -> int:
        """Of its first input, or else of its output, as a matrix."""
        return math.prod(next(iter(self.shapes(0).values()))[:-1])
