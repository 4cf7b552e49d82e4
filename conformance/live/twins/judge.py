"""Runs a twin in float64, with and without rounding noise, and weighs a live call's results against it."""

import contextvars
import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten

from conformance.anylayer import noise_model, statistics
from conformance.anylayer.execution import Observation, execute
from conformance.anylayer.isolation import caller_undisturbed
from conformance.anylayer.noise_model import Expectation, as_matrix
from conformance.anylayer.rounding import FP32, Precision
from conformance.anylayer.sides import Side
from conformance.anylayer.trials import Arguments, Trial
from conformance.engine.drive.settings import apart_from_subject
from conformance.live.judge import available
from conformance.live.observation import Judgement, UnsupportedLayer
from conformance.live.twins.guards import NoSideEffects, OnlyTorchWrites
from conformance.live.twins.replica import PLAIN, FrozenCall
from conformance.runs.records import Finding
from conformance.virtual_gpu.operations import resumed

BYTES_PER_ELEMENT = 350  # of the inputs, parameters and results, as measured for `conformance.check`


@dataclass
class TwinObservation:
    call: FrozenCall
    own_code: bool
    step: int
    precision: Precision
    given: dict[str, Tensor]  # copies of `call.tensors` as the call found them
    trainable: frozenset[str]
    grad_outputs: dict[str, Tensor] = field(default_factory=dict)  # none, after forward
    found: dict[str, Any] = field(default_factory=dict)  # outputs, or "NAME.grad" and "NAME.main_grad"
    before: dict[str, Tensor] = field(default_factory=dict)  # what a main_grad of `found` was added to
    cut_off: list[str] = field(default_factory=list)  # the outputs from which no gradient flows back
    changed: list[str] = field(default_factory=list)  # the trainable inputs that forward wrote to
    left_out: list[str] = field(default_factory=list)  # the reasons, which the judge adds to


def judge(observation: TwinObservation, memory: int | None) -> Judgement:
    tensors = [*observation.given.values(), *observation.grad_outputs.values(), *observation.found.values()]
    needed = BYTES_PER_ELEMENT * sum(one.numel() for one in tensors if isinstance(one, Tensor))
    if needed > (memory or available(needed)):
        limit = "`memory`" if memory else "what is free"
        raise UnsupportedLayer(f"its twin would need about {needed / 2**30:.3g} GiB, which is over {limit}")
    with apart_from_subject(), resumed(), caller_undisturbed():
        return contextvars.Context().run(_Comparison(observation).run)


def _trial(observation: TwinObservation) -> Trial:
    given = observation.given
    leaves, spec = tree_flatten(((given,), {}))
    return Trial(
        "",
        Arguments(spec, leaves, list(given), given),
        [given],
        observation.trainable,
        no_grad=not observation.grad_outputs,
        overwrites=tuple(observation.call.inputs),
        grad_outputs={(name, 0): grad for name, grad in observation.grad_outputs.items()},
    )


class _Comparison:
    def __init__(self, observation: TwinObservation) -> None:
        self.observation, self.judgement = observation, Judgement()

    def run(self) -> Judgement:
        observation = self.observation
        twin, trial = Side(observation.call), _trial(observation)
        native = self._run_as_written(twin, trial)
        outputs = [name for name, _ in native.outputs]
        if trial.no_grad and set(outputs) != set(observation.found):
            raise UnsupportedLayer(f"it returns {list(observation.found)}, and its twin {outputs}")
        execute(twin, trial, OnlyTorchWrites(observation.precision))
        model = noise_model.build(twin, trial, native, observation.precision, 0)
        for name, found in observation.found.items():
            key = name.replace(".main_grad", ".grad"), 0
            if self._same_form(name, found, native.values.get(key)) and key in model.tensors:
                self._judge(name, as_matrix(found), self._adapted(name, model.tensors[key]))
        if observation.cut_off and not (observation.own_code or self.judgement.findings):
            self._judge_cut_off(twin, trial)
        return self.judgement

    def _judge_cut_off(self, twin: Side, trial: Trial) -> None:
        """No backward comes through such an output, so only forward can show that one is due."""
        outputs = self._run_as_written(twin, replace(trial, no_grad=False)).outputs
        due = [name for (name, _), differentiable in outputs.items() if differentiable]
        lost = [name for name in due if name in self.observation.cut_off]
        if lost and lost == due:
            self._fail("GRAD-1", lost[0], "passes no gradient back, where the twin's does")
        elif lost:  # a statistic that is only logged needs none
            self.observation.left_out.append(f"{lost[0]} passes no gradient back, though the twin's does")

    def _run_as_written(self, twin: Side, trial: Trial) -> Observation:
        try:
            with NoSideEffects():
                native = execute(twin, trial)
        except UnsupportedLayer:
            raise
        except Exception as error:
            raise UnsupportedLayer(f"its twin raised {error!r}") from error
        if native.outside:
            raise UnsupportedLayer("its twin uses trainable tensors that are neither inputs nor the module's")
        return native

    def _same_form(self, name: str, found: Any, due: Any) -> bool:
        if isinstance(found, Tensor) and isinstance(due, Tensor):
            if found.shape == due.shape:
                return True
        elif isinstance(found, float) and isinstance(due, float):
            return True
        elif self.observation.grad_outputs:  # None and zeros train alike here, where only values are seen
            if found is None and due is not None and due.any():
                self._fail("GRAD-1", name, "is None, where the twin has a gradient")
            elif found is not None and (found != self.observation.before.get(name, 0)).any():
                self._fail("GRAD-2", name, "has a gradient, where the twin has none")
            return False
        elif not isinstance(found, PLAIN):
            self.observation.left_out.append(f"{name} is a {type(found).__name__}, which cannot be opened")
            return False
        elif type(found) is type(due) and found == due:
            return False
        self._fail(self._clause(name), name, f"is {_in_words(found)}, where the twin has {_in_words(due)}")
        return False

    def _adapted(self, name: str, due: Expectation) -> Expectation:
        found = self.observation.found[name]
        if self.observation.own_code and due.own:
            # `check` allows a subject the error of the reference as it runs. Here that is the subject's own.
            due = replace(due, own=[due.own[-1]] * len(due.own))
        if isinstance(found, Tensor) and found.is_floating_point():
            due = due.stored_as(found.dtype)
        if (before := self.observation.before.get(name)) is not None:
            due = replace(due, sigma=due.sigma.hypot(FP32 * as_matrix(before)))
        return due

    def _judge(self, name: str, values: Tensor, due: Expectation) -> None:
        if (before := self.observation.before.get(name)) is not None:
            values = values - as_matrix(before)
        result = statistics.judge(due, values)
        if result.used > 1:
            self._fail(self._clause(name), name, result.message)
        elif not due.judged.any():
            self.observation.left_out.append(f"the twin's {name} is not finite, or is not computed by torch")
        else:
            size, slack = (float(one[due.judged].norm()) for one in (due.exact, due.sigma))
            limit = statistics.RMS_LIMIT + statistics.quantile(1) / math.sqrt(2 * int(due.judged.sum()))
            self.judgement.resolution[name] = limit * slack / size if size and due.unit else 0.0

    def _clause(self, name: str) -> str:
        if not self.observation.grad_outputs:
            return "VAL-1"
        owner, _, attribute = name.rpartition(".")
        if attribute == "main_grad":
            return "MG-1"
        return "VAL-2" if owner in self.observation.call.inputs else "VAL-3"

    def _fail(self, clause: str, name: str, message: str) -> None:
        kind: Any = "state" if clause.startswith("GRAD") else "statistical"
        self.judgement.findings.append(Finding(clause, kind, self.observation.step, name, message))


def _in_words(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
