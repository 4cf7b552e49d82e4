"""The statistical verdict on a composite layer as a whole, which needs no sight of its children.

The reference runs in float64, once as it is and a few times with noise for its roundings at the edges of its
children. A result's error must be no larger than what that noise makes of it.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import refimpl
from conformance.cases.program import Call
from conformance.engine.bounds.balls import STEP, Ball, Sum
from conformance.engine.composite.sight import children_of
from conformance.engine.drive.construction import build
from conformance.engine.drive.primitives import Taps
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.data import Data
from conformance.engine.judge.verdicts import RMS_LIMIT
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.recipes import Fp8Setting
from conformance.layers.wiring import Residual
from conformance.runs.records import Finding

CLAUSE = "TL-7"
NOISY_RUNS = 3
ROUNDINGS_PER_STAGE = 2  # its result, and one inside it
ATTENTION_ROUNDINGS = 8  # the scores before and after each of their terms, the weights, and the result
# The RMS of n errors, measured against that of a few noisy runs, strays by a share that falls as 1 / sqrt(n).
STRAY = 8.0


def why_no_verdict(layer: Composite, fp8: Fp8Setting | None) -> str | None:
    joins = [stage for stage in layer.plan.wiring.stages if isinstance(stage, Residual)]
    if layer.drops or any(stage.drops for stage in joins):
        return "its dropout masks are not known"
    if fp8 and fp8.kind.delayed:
        return "a delayed scale may clip"
    if layer.activation_stage and layer.activation_stage.has_corner:
        return "a rounding may move a value across its activation's corner"
    return None


def noise_unit(layer: Composite, dtype: torch.dtype, tf32: bool, fp8: Fp8Setting | None) -> float:
    """The standard deviation of one rounding, as a share of the value."""
    spacing = torch.finfo(torch.float8_e5m2 if fp8 else dtype).eps
    if spacing == torch.finfo(torch.float32).eps and tf32:
        spacing = 4 * 2.0**-10  # both operands may be truncated, and those errors do not cancel
    longest = max(max(shape[-1], math.prod(shape[:-1])) for shape in layer.shapes(0).values())
    return math.hypot(spacing / math.sqrt(12), STEP * math.sqrt(longest))


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().norm()) / math.sqrt(max(tensor.numel(), 1))


class _Noise(Taps):
    """Each value is rounded at a child's edge. What the child rounds inside errs by a share of its RMS."""

    def __init__(self, twin: nn.Module, layer: Composite, unit: float, seed: int) -> None:
        super().__init__(twin, children_of(layer))
        self.composite, self.unit, self.generator = layer, unit, torch.Generator().manual_seed(seed)
        self._work: dict[str, float] = {}  # by child: the norm of its output times the RMS of that's gradient

    def _noisy(self, values: Tensor, inner: float) -> Tensor:
        draws = torch.randn(values.shape, generator=self.generator).to(values.device)
        return values + draws * self.unit * (values.detach().square() + inner**2).sqrt()

    def tap(self, names: list[str], tensor: Any, dim: int | None = None) -> Any:
        child = self.composite.owner(names[0])
        if not isinstance(tensor, Tensor) or child is None:
            return tensor
        count = ROUNDINGS_PER_STAGE * len(child.layer.stages) if child.layer.has_rows else ATTENTION_ROUNDINGS
        is_output, size = names[0] == child.name("output"), float(tensor.detach().norm())
        is_input = names[0] in map(child.name, child.layer.inputs)

        def backward(grad: Tensor) -> Tensor:
            if is_output:
                self._work[child.path] = size * _rms(grad)
            # An input's gradient may be a small difference of terms that are as large as this.
            terms = self._work.get(child.path, 0.0) / size if is_input and size else 0.0
            return self._noisy(grad, math.sqrt(count) * max(_rms(grad), terms) if is_input else 0.0)

        tensor = self._noisy(tensor, math.sqrt(count) * _rms(tensor) if is_output else 0.0)
        if tensor.requires_grad:
            tensor.register_hook(backward)
        return tensor


class Estimate:
    """Of one call: each exact result, with the variance that rounding gives its elements on average."""

    def __init__(
        self, layer: Composite, unit: float, operands: dict[str, Tensor], parameters: dict[str, Tensor]
    ) -> None:
        """The floating-point operands and the parameters are in float64."""
        self.layer, self.unit = layer.arithmetic(), unit
        twin = build(refimpl, self.layer, torch.float64, "meta").train(layer.training)
        self.leaves = {name: operands[name].detach().requires_grad_() for name in layer.inputs}
        positional, keywords = self.layer.arguments(operands | self.leaves)
        for name, values in parameters.items():
            path, _, own = name.rpartition(".")
            self.leaves[name] = nn.Parameter(values)
            setattr(twin.get_submodule(path), own, self.leaves[name])
        with torch.enable_grad():
            self.runs = [self.layer.named_outputs(twin(*positional, **keywords))]
            for seed in range(NOISY_RUNS):
                with _Noise(twin, layer, unit, seed):
                    self.runs.append(self.layer.named_outputs(twin(*positional, **keywords)))

    def outputs(self) -> dict[str, Sum]:
        return {name: self._of([run[name].detach() for run in self.runs]) for name in self.layer.outputs}

    def gradients(self, grad_outputs: dict[str, Tensor], parameters: bool = True) -> dict[str, Sum]:
        """Of each input, and of each whole with its parameters' own noise."""
        leaves = {name: leaf for name, leaf in self.leaves.items() if parameters or name in self.layer.inputs}
        runs = []
        for run in self.runs:
            outputs, dys = [run[name] for name in grad_outputs], list(grad_outputs.values())
            runs.append(torch.autograd.grad(outputs, [*leaves.values()], dys, True, materialize_grads=True))
        found = {name: self._of(grads) for name, *grads in zip(leaves, *runs, strict=True)}
        for name in self.layer.wholes if parameters else ():
            parts = [found.pop(one.name) for one in self.layer.parameters.values() if one.whole == name]
            shape = self.layer.wholes[name].shape
            found[name] = Sum.join(lambda pieces, shape=shape: torch.cat(pieces).view(shape), parts)  # type: ignore[misc]
        return found

    def _of(self, runs: list[Tensor]) -> Sum:
        exact, *noisy = runs
        variance = sum(_rms(one - exact) ** 2 for one in noisy) / len(noisy) + (self.unit * _rms(exact)) ** 2
        return Sum.of(Ball(exact, torch.full_like(exact, math.inf), torch.full_like(exact, variance)))


@dataclass
class Verdict:
    """On the error of one tensor."""

    exact: Tensor
    variance: float
    noise: float = field(init=False)  # the norm of the error that rounding would cause,
    limit: float = field(init=False)  # and the largest that passes

    def __post_init__(self) -> None:
        count = max(self.exact.numel(), 1)
        self.noise = math.sqrt(self.variance * count)
        self.limit = self.noise * (RMS_LIMIT + STRAY / math.sqrt(count))

    @property
    def resolution(self) -> float:
        """The largest error that passes, as a share of the tensor. From 1 upward, zeros would."""
        size = float(self.exact.norm())
        return self.limit / size if size else 0.0

    def judge(self, log: FindingLog, name: str, observed: Tensor) -> Finding | None:
        """The caller adds the finding, once it has given it a target."""
        log.absorb(observed)
        error = float((observed - self.exact).norm())
        if error <= self.limit:
            if self.resolution < 1:
                log.informative = True
                log.mark(CLAUSE, used=error / self.limit if error else 0.0, on=name)
            return None
        log.show(name, "rounding noise", "too noisy", False)
        times = error / self.noise if self.noise else math.inf
        message = f"the error is {times:.3g} times the rounding noise (a statistical verdict on the whole)"
        return Finding(CLAUSE, "statistical", log.step, name, message, "too noisy")


def estimate_of(data: Data, call: Call, unit: float) -> Estimate:
    layer: Any = data.layer_of(call)
    operands = {name: data.input(call, name) for name in layer.inputs}
    for name, values in data.constants(call).items():
        operands[name] = values if data.dtype_of(name).is_floating_point else values.to(data.dtype_of(name))
    parameters = {n: data.parameter(one, call.module, call.iteration) for n, one in layer.parameters.items()}
    return Estimate(layer, unit, operands, parameters)
