"""What `check` returns."""

from dataclasses import dataclass, field
from typing import Literal

Aspect = Literal["value", "None-ness", "accumulation", "mutation", "structure", "exception"]


@dataclass(frozen=True)
class Problem:
    aspect: Aspect
    tensor: str  # "output", "output['loss']", "inputs[0].grad", "weight.grad", ...
    trial: str  # the circumstances, such as "over two microbatches"
    message: str

    def __str__(self) -> str:
        return f"{self.tensor} {self.message} [{self.aspect}, {self.trial}]"


@dataclass(repr=False)
class Verdict:
    """True when the subject conforms. Print it for the reasons."""

    outcome: Literal["conforms", "does not conform", "inconclusive"] = "inconclusive"
    problems: list[Problem] = field(default_factory=list)
    not_concluded: list[str] = field(default_factory=list)  # what could not be judged, and why
    notes: list[str] = field(default_factory=list)
    used: dict[str, float] = field(default_factory=dict)  # by tensor, the largest share of a limit

    @property
    def conforms(self) -> bool:
        return self.outcome == "conforms"

    def __bool__(self) -> bool:
        return self.conforms

    def __repr__(self) -> str:
        lines = [f"{self.outcome.capitalize()} (a statistical verdict on these inputs, not a proof)."]
        lines += [f"  {problem}" for problem in self.problems]
        lines += [f"  Not concluded: {sentence}" for sentence in self.not_concluded]
        if self.conforms:
            shares = ", ".join(f"{name} {share:.0%}" for name, share in self.used.items())
            lines.append(f"  Share of the limit used: {shares}.")
        return "\n".join(lines + [f"  Note: {sentence}" for sentence in self.notes])
