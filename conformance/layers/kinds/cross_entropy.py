"""Cross-entropy. It is described for the whole vocabulary, and on several ranks each takes its shard."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from conformance.layers.description import Operand
from conformance.layers.experts import BEYOND_UPSTREAM, CrossEntropy, rotated
from conformance.layers.operation import Operation
from conformance.layers.recipes import Code
from conformance.layers.stages import Stage

_KEYWORDS = ("label_smoothing", "reduce_loss", "ignore_idx", "overwrite_input")


@dataclass(frozen=True)
class ParallelCrossEntropy(Operation):
    targets: list[int] = field(default_factory=list)
    batch: int = 1  # the logits' second dimension
    fp16: bool = False
    label_smoothing: float = 0.0
    reduce_loss: bool = False
    ignore_idx: int = -100
    overwrite_input: bool = False

    position = 27
    function = "parallel_cross_entropy"
    shards_classes = True
    without = (*Operation.without, "made", "hook")

    def keywords(self) -> dict[str, Any]:
        return {}

    def operands(self) -> dict[str, Operand]:
        rows = len(self.targets) // self.batch, self.batch
        return {"input": Operand((*rows, self.width)), "target": Operand(rows, "int64", True, self.targets)}

    @property
    def dtypes(self) -> dict[str, str]:
        return super().dtypes | {"output": "fp32"}

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        logits = tensors["input"]
        if self.overwrite_input:  # The case's own logits must not change.
            logits = Code(f"torch.clone({logits}, memory_format=torch.contiguous_format)")
        keywords = {name: getattr(self, name) for name in _KEYWORDS}
        return [logits, tensors["target"]], {n: v for n, v in keywords.items() if v != self.defaults()[n]}

    def for_call(self, index: int) -> Self:
        return replace(self, targets=rotated(self.targets, index))

    def compose(self) -> list[Stage]:
        return [CrossEntropy(("input",), "output", self.label_smoothing, self.reduce_loss, self.ignore_idx)]

    @property
    def claim(self) -> str:
        return BEYOND_UPSTREAM if self.fp16 or not self.targets else ""

    @property
    def mistakes(self) -> dict[str, str]:
        wrong = {"a negative target": -1, "a target beyond the classes": self.width, "a vast target": 2**32}
        return {label: f"{{target}}[0, 0] = {target}" for label, target in wrong.items()}

    def clauses(self, tensor: str) -> tuple[str, str]:
        return "CE-1" if tensor == "output" else "CE-2", "CE-3"

    def why_invalid(self) -> str | None:
        if self.batch < 1 or len(self.targets) % self.batch or not 0 <= self.label_smoothing <= 1:
            return "it needs whole batches, and a smoothing from 0 to 1"
        if any(target != self.ignore_idx and not 0 <= target < self.width for target in self.targets):
            return "a target is no class"
        return super().why_invalid()

    @classmethod
    def read_call(cls, module: Any, arguments: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        x, group = arguments["inp"], arguments.get("dist_process_group")
        if group is not None and group.size() > 1:
            raise ValueError("other ranks hold a part of its logits")
        if arguments.get("overwrite_input"):
            raise ValueError("it overwrites its logits")
        defaults = cls.defaults()
        keywords = {name: type(defaults[name])(arguments[name]) for name in _KEYWORDS if name in arguments}
        return cls([x.shape[2]], arguments["target"].flatten().tolist(), x.shape[1], **keywords), {"input": x}
