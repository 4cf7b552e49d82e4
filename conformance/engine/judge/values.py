"""Gives the verdict on one tensor's values. The suite, the ranks and shadow mode all judge through this."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from conformance.engine.bounds.balls import WITH_VARIANCE
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import OPERAND_DTYPES
from conformance.engine.judge import patterns
from conformance.engine.judge.expectation import Expectation
from conformance.engine.judge.verdicts import Allowed, Noise, noise
from conformance.layers.description import Layer
from conformance.runs.records import Finding, Target


def kind_of(tensor: Tensor | None) -> str:
    if tensor is None:
        return "None"
    return "value" if tensor.count_nonzero() else "zero"


@dataclass
class Verdict:
    allowed: Allowed
    ok: bool
    noise: Noise | None = None  # if there was a statistical verdict


@dataclass
class ValueJudge:
    log: FindingLog
    layer: Layer
    dtype: torch.dtype  # of the activations
    device: str | torch.device = "cpu"  # of the reference
    fp8: bool = False
    ordinary_data: bool = False  # whether rounding errors on them look like noise
    inputs: Collection[Tensor] = ()  # of the latest call; their size tells whether fp16 may have overflowed
    _previous: dict[str, Tensor] = field(default_factory=dict)

    @property
    def statistical(self) -> bool:
        """Worst-case bounds are loose only where several stages round to 16 bits."""
        return self.ordinary_data and self.layer.rounds_inside and self.dtype.itemsize == 2 and not self.fp8

    @contextmanager
    def tracking_variance(self) -> Iterator[None]:
        """Surrounds the bounds' work, which is less where no verdict is statistical."""
        token = WITH_VARIANCE.set(self.statistical)
        try:
            yield
        finally:
            WITH_VARIANCE.reset(token)

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, torch.float64, copy=True)

    def judge(
        self,
        name: str,
        observed: Tensor,
        due: Expectation,
        target: Target | None = None,
        rounded_reference: Callable[[], Tensor] | None = None,
    ) -> Verdict:
        """`rounded_reference` gives a correct result in the activation dtype, for rows that may repeat."""
        log, may_drop_nan = self.log, any(stage.may_drop_nan for stage in self.layer.stages)
        log.absorb(observed)
        if self.fp8 and due.clause in ("VAL-1", "VAL-2", "VAL-3") and name not in self.layer.outputs[1:]:
            due.clause = "FP-12"
        own, for_zeros = self.layer.clauses(name)
        due.clause = own or due.clause
        allowed = Allowed(due.exact, due.total(), due.dtype, may_drop_nan)
        zeros = (allowed.low == 0) & (allowed.high == 0) if for_zeros else None
        if zeros is not None and zeros.any():
            due.also = [*due.also, for_zeros]
        log.compared(name, observed, allowed, due.before is not None)
        ok = allowed.admits(observed)
        previous, self._previous[name] = self._previous.get(name), due.exact.clone()
        if not ok or allowed.informative(previous):
            log.informative = True
            log.mark(due.clause, used=allowed.used(observed), on=name)
            log.mark(*due.also, *due.by_pattern.values(), on=name)
        expected, found = kind_of(due.exact), kind_of(observed)
        log.show(name, expected, found if ok or found != expected else "wrong value", ok)
        if not ok:
            earlier = [finding.pattern for finding in log.findings.values()]
            pattern = patterns.describe(
                observed,
                allowed,
                self.dtype,
                due.before,
                due.parts,
                previous,
                due.splits,
                self.inputs,
                earlier,
            )
            wrong = allowed.wrong(observed)
            clause = due.by_pattern.get(pattern, due.clause)
            if zeros is not None and zeros[wrong].all():
                clause = for_zeros
            message = wrong_elements(
                int(wrong.sum()), wrong.numel(), worst_element(observed, allowed, wrong)[1]
            )
            where = patterns.wrong_map(wrong, due.splits)
            log.add(Finding(clause, allowed.kind, log.step, name, message, pattern, where, target))
        elif self.statistical and observed.ndim > 1:
            measured = noise(observed, allowed, self.dtype, rounded_reference)
            return Verdict(allowed, measured is None or self._judge_noise(name, measured, target), measured)
        return Verdict(allowed, ok)

    def _judge_noise(self, name: str, measured: Noise, target: Target | None) -> bool:
        self.log.mark("VAL-6", used=measured.used, on=name)
        if measured.used <= 1:
            return True
        message = (
            f"the error is {measured.rms:.2f} times the rounding noise, and scales the result by "
            f"{1 + measured.scale:.5f} (a statistical verdict)"
        )
        scaled = abs(measured.scale) > measured.scale_limit
        pattern = f"off by a constant factor of {1 + measured.scale:.4g}" if scaled else "too noisy"
        self.log.show(name, "rounding noise", pattern, False)
        self.log.add(Finding("VAL-6", "statistical", self.log.step, name, message, pattern, target=target))
        return False

    def judge_dtype(self, name: str, output: Tensor, target: Target | None = None) -> None:
        dtype = OPERAND_DTYPES.get(self.layer.dtypes.get(name, ""), self.dtype)
        self.log.require("API-11", f"{name}.dtype", dtype, output.dtype, target)

    def judge_returned_biases(
        self, biases: Sequence[Tensor], exact: Sequence[Tensor], target: Target | None = None
    ) -> None:
        for bias, values in zip(biases, exact, strict=True):
            equal = bias.shape == values.shape and torch.equal(self.widen(bias), self.widen(values))
            self.log.require(
                "API-8", "the returned bias", "the bias", "the bias" if equal else "another", target
            )
            self.log.require("API-11", "the returned bias's dtype", self.dtype, bias.dtype, target)


def wrong_elements(count: int, total: int, worst: str) -> str:
    return f"{count:,} of {total:,} elements are wrong; {worst}"


def worst_element(
    observed: Tensor, allowed: Allowed, wrong: Tensor, origin: Sequence[int] = ()
) -> tuple[float, str]:
    """Its miss, and where and what it is. `origin` is where these tensors lie in a larger one."""
    miss = (observed - allowed.exact).abs().nan_to_num(torch.inf).masked_fill(~wrong, -1)
    at = tuple(int(index) for index in torch.unravel_index(miss.argmax(), miss.shape))
    low, high = float(allowed.low[at]), float(allowed.high[at])
    span = f"{float(allowed.exact[at]):.9g}"
    if allowed.bounded[at] and low != high:
        span += f" (from {low:.9g} to {high:.9g})"
    index = [sum(pair) for pair in zip_longest(at, origin, fillvalue=0)]
    return float(miss[at]), f"at {index} expected {span}, found {float(observed[at]):.9g}"
