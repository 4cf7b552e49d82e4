"""A further run of the subject, which a check continues with statements of its own."""

from typing import Any

from conformance.cases.case import Case
from conformance.cases.program import Call
from conformance.engine.drive.phrases import variable
from conformance.engine.judge.lockstep import Judge
from conformance.runs.records import Target


class Trial:
    """It begins with the case's first `steps`, or all, with no verdicts. With None it builds no layer.

    `first` is a statement to run before anything else.
    """

    def __init__(
        self, judge: Judge, steps: int | None = -1, case: Case | None = None, first: str = ""
    ) -> None:
        self.log, self.number = judge.log, len(judge.runs)
        self.loop = judge.new_run(case or judge.case)
        self.code = self.loop.code
        self.call = Call(0, 0, None, judge.case.m_splits)
        self.output = variable("output", self.call)
        if first:
            self.code.say(first)
        if steps is not None:
            self.loop.construct()
            for number in range(1, (len(self.code.steps) if steps < 0 else steps) + 1):
                self.loop.perform(number)
            self.code.leave_autocast()
        self.code.heading(f"The check named {judge.case.also}")

    def target(self, expression: str, demand: Any = "equal") -> Target:
        return Target(expression, demand, runs=[self.number])

    def require(self, clause: str, tensor: str, expected: object, expression: str) -> bool:
        return self.log.require(
            clause, tensor, expected, self.loop.evaluate(expression), self.target(expression)
        )

    def ones(self, rows: int, extra_columns: int = 0) -> list[str]:
        return [f"{ones}.requires_grad_()" for ones in self.code.ones(rows, self.code.dtype, extra_columns)]

    def backward_of_ones(self) -> None:
        self.code.say(f"{self.output}.backward(torch.ones_like({self.output}))")

    def backward_dw(self) -> None:
        if self.code.case.delay != "off":
            self.code.say("layer.backward_dw()")
