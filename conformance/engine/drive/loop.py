"""Runs a lowered case on one implementation. It plays the training loop, and judges no value."""

import contextlib
import copy
import functools
import math
import re
from collections.abc import Container
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from conformance.cases.program import Call
from conformance.engine.drive import primitives, results, streams
from conformance.engine.drive.construction import Offered, construct, rejected_keyword
from conformance.engine.drive.lowering import Lowering
from conformance.engine.drive.phrases import variable
from conformance.engine.drive.source import statements
from conformance.engine.signals import Malformed, Unsupported, is_device_fault, raised_by_subject
from conformance.runs.records import Target

CASE_FILE = "<the case>"  # in tracebacks
_SHARED = {name: value for name, value in vars(primitives).items() if not name.startswith("_")} | {
    "contextlib": contextlib,
    "copy": copy,
    "inf": math.inf,
    "streams": streams,
    "Offered": Offered,
    "construct": construct,
}


@functools.lru_cache(maxsize=8192)
def _compiled(text: str, mode: str) -> CodeType:
    """Most statements recur from case to case."""
    return compile(text, CASE_FILE, mode)


class TrainingLoop:
    """`topics` are the observations to make, by default all."""

    def __init__(
        self, namespace: Any, code: Lowering, device: str, topics: Container[str] | None = None
    ) -> None:
        self.code, self.device, self._topics = code, device, topics
        self.states, self.variables = code.states, code.variables
        self.lines_run = 0  # with the statement that is running
        self._functions = ""  # the text of those that the program has defined, for a checkpoint to call
        self.variables |= _SHARED | {
            "layers": Offered(namespace),
            "recipes_of": lambda _: Offered(primitives.recipes_of(namespace)),
            "DEVICE": torch.device(device),
            "given": self._given,
            "suite": self,
        }

    def _given(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        return self.code.tensors[name].to(self.device, dtype or self.code.dtype, copy=True)

    def run(self, *texts: str) -> None:
        """Runs these statements, after all that has been lowered and not yet run."""
        self.code.say(*texts)
        start = self.lines_run
        for text, count in statements(self.code.lines[start:], self._topics):
            self.lines_run = start + count
            if text.startswith("def "):
                self._functions += f"{text}\n"
            try:
                exec(_compiled(text, "exec"), self.variables)
            except TypeError as error:
                # The statement passes `device` and `dtype` to torch, and a slip in the subject may too.
                keyword = rejected_keyword(error)
                passed = re.search(rf"\b{keyword}=", self._functions + text)
                if keyword in (None, "device", "dtype") or not passed:
                    raise
                raise Unsupported(f"the subject rejects an option: {error}") from error
        self.lines_run = len(self.code.lines)

    def evaluate(self, expression: str) -> Any:
        self.run()
        return eval(_compiled(expression, "eval"), self.variables)

    def construct(self) -> None:
        self.code.construction()
        self.run()

    def perform(self, number: int) -> None:
        """Takes the step of that number, counted from 1."""
        self.code.step(number)
        try:
            self.run()
        except Exception as error:
            is_slip = isinstance(error, NotImplementedError) and not raised_by_subject(error)
            if self.code.steps[number - 1].repeated and not (is_slip or is_device_fault(error)):
                raise Unsupported(f"a second backward is refused: {type(error).__name__}: {error}") from error
            raise

    def close(self) -> None:
        """The variables and the hooks that read them form cycles, of which some the collector cannot see."""
        if "autocast" in self.variables:
            self.variables["autocast"].close()
        self.variables.clear()

    @property
    def modules(self) -> list[Any]:
        return [self.variables[name] for name in self.code.modules]

    def of(self, name: str, call: Call) -> Any:
        """An input or a result of one call."""
        return self.variables[variable(name, call)]

    # What the program asks of `suite`: the checks without which it cannot go on. `name` is the variable.

    def check_parameters(self, module: nn.Module, name: str) -> None:
        code = self.code
        expected = {
            n: f"{code.dtype_of(code.layer.parameters[n].whole, code.params_dtype)} {list(shape)}"
            for n, shape in code.data.parameter_shapes().items()
        }
        found = {n: f"{value.dtype} {list(value.shape)}" for n, value in module.named_parameters()}
        for one in (*expected, *found):
            if expected.get(one) != found.get(one):
                absent = "no such parameter"
                target = Target(f"{{n: (p.dtype, p.shape) for n, p in {name}.named_parameters()}}")
                raise Malformed("API-6", one, expected.get(one, absent), found.get(one, absent), target)

    def check_form(self, result: Any, name: str) -> None:
        results.require_form(self.code.layer, result, Target(f"type({name}), len({name})"))

    def check_leaves(self, module: nn.Module, name: str) -> None:
        """A reentrant checkpoint adopts a parameter that is returned as it is. Backward would never end."""
        for one, parameter in module.named_parameters():
            if not parameter.is_leaf:
                expected, target = "a view or a copy to be returned", Target(f"{name}.{one}.is_leaf")
                raise Malformed("API-8", one, expected, "the parameter itself", target)

    def check_splits(self, splits: Any, name: str, expected: list[int]) -> None:
        if [int(rows) for rows in splits] != expected:
            target = Target(f"[int(rows) for rows in {name}]")
            raise Malformed("MEM-1", "m_splits", "unchanged", "changed", target)
