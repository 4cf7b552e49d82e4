"""The layers that pad each expert's rows for FP8, and remove the padding."""

from dataclasses import dataclass
from typing import Any

from conformance.layers.description import Operand
from conformance.layers.experts import Move
from conformance.layers.stages import Stage
from conformance.layers.with_routes import WithPadding


@dataclass(frozen=True)
class Fp8Padding(WithPadding):
    position = 25

    def operands(self) -> dict[str, Operand]:
        return {"input": Operand((sum(self.chunks), self.width))}

    @property
    def extras(self) -> dict[str, Any]:
        return {"padded_splits": self.padded}

    def compose(self) -> list[Stage]:
        shape, rows = (sum(self.padded), self.width), list(range(sum(self.chunks)))
        return [Move(("input",), "output", "padding", shape, rows, self.real_rows(), [], False)]


@dataclass(frozen=True)
class Fp8Unpadding(WithPadding):
    position = 26

    def operands(self) -> dict[str, Operand]:
        return {"input": Operand((sum(self.padded), self.width))}

    def compose(self) -> list[Stage]:
        shape, rows = (sum(self.chunks), self.width), list(range(sum(self.chunks)))
        return [Move(("input",), "output", "unpadding", shape, self.real_rows(), rows, [], False)]
