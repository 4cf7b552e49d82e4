"""What one case on one device leaves behind. Plain data, with no need of torch."""

from dataclasses import dataclass, field
from typing import Literal

from conformance.contract import Kind

Outcome = Literal["pass", "fail", "error", "crash", "timeout", "unsupported", "skipped", "known"]


@dataclass
class WrongMap:
    """Where a tensor, seen as a matrix, is wrong.

    `cells` has one string per band of `cell[0]` rows, and in it one digit per `cell[1]` columns:
    0 where every element is right, and 1 to 9 for the share that is wrong.
    """

    shape: list[int]
    cell: list[int]
    cells: list[str]
    row_marks: list[int] = field(default_factory=list)  # the rows at which a new expert starts


@dataclass
class Target:
    """What a finding is about, and how a reproducer can see it.

    The demand is on the subject's value of `expression`: that it is `equal` to the reference's, has its
    `bits`, is a `value` within the bound, is `unchanged` by the step, or is a pair of tensors that are
    `alike`. With two runs, each gives one of the pair.
    """

    expression: str  # in the variables of the case's lowered program
    demand: Literal["equal", "bits", "value", "unchanged", "alike"] = "equal"
    owner: str = ""  # the input, the output or the label of the parameter
    runs: list[int] = field(default_factory=lambda: [0])  # of the program; checks make further ones
    slack: float = 0.0  # the share by which `bits` may differ


@dataclass
class Finding:
    """One broken clause, at one step, on one tensor."""

    clause: str
    kind: Kind
    step: int  # counted from 1; 0 is construction
    tensor: str  # "output", "input.grad", "weight.main_grad", ...
    message: str
    pattern: str = ""  # what the error looks like, such as "overwritten instead of added"
    wrong: WrongMap | None = None
    target: Target | None = None


@dataclass
class Comparison:
    """One line of the step-by-step table of expected against observed."""

    step: int
    action: str  # "backward of microbatch 2"
    tensor: str
    expected: str  # "None", "zero", "placeholder", "value", "True", ...
    observed: str
    ok: bool


@dataclass
class Record:
    case: str
    device: str
    outcome: Outcome
    clauses: list[str] = field(default_factory=list)  # those broken
    layer: str = ""
    simulated: bool = False
    # Every clause that was checked, with the largest share of a bound that it used, or None if it has none.
    checked: dict[str, float | None] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    steps: list[Comparison] = field(default_factory=list)  # kept only when a clause is broken
    message: str = ""  # the reason for an outcome other than pass and fail
    digest: str = ""  # a hash of the bits of every result that the contract defines
    size: int = 0  # orders cases from simple to complex
    seconds: float = 0.0
    expected: list[str] = field(default_factory=list)  # the entries of --expect that select this case
    presumed: list[str] = field(default_factory=list)  # of those, the ones that were written for other cases
    lacks: list[str] = field(default_factory=list)  # the options that make it unsupported, as in its id
    reduced: str = ""  # the id of the case without them, which has a record of its own
    cured_by: str = ""  # a declaration with which the subject would not fail the case

    def simplicity(self) -> tuple[int, int, str, str]:
        """A sort key that puts the smallest case first."""
        return self.size, len(self.case), self.case, self.device
