"""The course of one check: which trials run, and what the reference lets us conclude from them."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from conformance.anylayer import isolation, noise_model, sides, statistics
from conformance.anylayer.comparison import Comparison
from conformance.anylayer.execution import Observation, execute
from conformance.anylayer.float64_mode import Float64Mode, NumpyWatch
from conformance.anylayer.noise_model import Model, as_matrix
from conformance.anylayer.rounding import Precision, unit
from conformance.anylayer.trials import Arguments, Trial, accumulating, is_real, varied
from conformance.anylayer.verdict import Verdict

MAX_FROZEN = 8  # tensors that are frozen in turn
# A scale error that uses this share of its limit gets more microbatches, which narrow the limit.
SUSPICIOUS, MAX_TURNS = 0.4, 6


def _summary(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


class Examination:
    def __init__(
        self,
        subject: Callable[..., Any],
        reference: Callable[..., Any],
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any],
        seed: int,
        precision: Precision,
    ) -> None:
        self.subject, self.reference = sides.Side(subject), sides.Side(reference)
        self.seed, self.precision = seed, precision
        arguments = Arguments.of(inputs, kwargs)
        wanted = frozenset(name for name, tensor in arguments.tensors.items() if tensor.requires_grad)
        self.first = Trial("on the inputs as given", arguments, [arguments.tensors], wanted, seed=seed)
        self.asked = bool(wanted)
        given = [*arguments.tensors.values(), *self.subject.state().values()]
        self.comparison = Comparison({tensor.dtype for tensor in given if is_real(tensor)})
        self.verdict = self.comparison.verdict
        self.informative: dict[str, bool] = {}  # by tensor: would zeros have failed in some trial?
        self.blind = False  # the values could not be judged

    def run(self) -> Verdict:
        unpaired, differing = sides.pair(self.subject, self.reference)
        if unpaired:
            self._doubt(
                f"The gradients of {_listed(unpaired)}: the reference has no parameter of that shape."
            )
        self.subject.fresh()  # a module that cannot be copied is the caller's error, not a fault
        if not self.asked:
            self._volunteer_gradients()
        try:
            native = execute(self.reference, self.first, leading=True)
        except Exception as error:
            raise ValueError(f"the reference does not run on these inputs: {_summary(error)}") from error
        self._examine(native)
        verdict = self.verdict
        if verdict.problems:
            verdict.outcome = "does not conform"
            if differing:
                self.comparison.note(
                    f"The two modules hold different values in {_listed(differing)}. If that is not meant, "
                    "load one's state_dict into the other."
                )
        elif not self.blind:
            self._conclude()
        return verdict

    def _doubt(self, sentence: str) -> None:
        if sentence not in self.verdict.not_concluded:
            self.verdict.not_concluded.append(sentence)

    def _volunteer_gradients(self) -> None:
        """Where no input requires a gradient, all that can have one get one, if both sides bear it."""
        names = frozenset(name for name, tensor in self.first.microbatches[0].items() if is_real(tensor))
        trial = self.first.but(differentiable=names, grad_outputs={}, in_place=set())
        try:
            execute(self.reference, trial, leading=True)
            execute(self.subject, trial)
        except Exception as error:
            self.comparison.note(
                f"The inputs' gradients were not checked. Asking for them gave {_summary(error)}"
            )
        else:
            self.first.differentiable = names
            self.comparison.optional = {f"{name}.grad" for name in names}

    def _examine(self, native: Observation) -> None:
        model = self._first_model(native)
        self._try(self.first, model)
        if native.outside:
            self._doubt(
                "The gradients of tensors that a function closes over. Pass them as inputs, or pass a module."
            )
        if self.verdict.problems or self.blind:
            return
        self._accumulate(model)
        if not self.verdict.problems:
            self._freeze(model)

    def _first_model(self, native: Observation) -> Model:
        try:
            with NumpyWatch() as watch:
                execute(self.reference, self.first)
            if watch.left:
                reason = "the reference computes in NumPy, where its roundings cannot be seen"
            elif self._is_random():
                reason = "the reference is random (is its dropout on?)"
            else:
                self._notice_narrowing()
                return self._model(self.first, native)
        except Exception as error:
            reason = f"the reference cannot be run in float64: {_summary(error)}"
        self._doubt(
            f"Values and accumulation, because {reason}. Shapes, None-ness and mutation were checked."
        )
        self.blind = True
        return Model(native, {})

    def _exact(self, trial: Trial) -> Observation:
        return execute(self.reference, trial, Float64Mode(self.precision))

    def _is_random(self) -> bool:
        def differs(a: Any, b: Any) -> bool:
            if not isinstance(a, Tensor | float) or not isinstance(b, Tensor | float):
                return (a is None) != (b is None)
            if getattr(a, "shape", ()) != getattr(b, "shape", ()) or 0 in getattr(a, "shape", ()):
                return getattr(a, "shape", ()) != getattr(b, "shape", ())
            return not noise_model.negligible(as_matrix(a) - as_matrix(b), as_matrix(a))

        state = isolation.random_state()
        first = self._exact(self.first).values
        # A coin that is tossed once per call may fall the same way twice.
        repeats = 1 if isolation.random_state() == state else 16
        again = (self._exact(self.first).values for _ in range(repeats))
        return any(differs(value, values.get(key)) for values in again for key, value in first.items())

    def _notice_narrowing(self) -> None:
        mode = Float64Mode(self.precision)
        execute(self.reference, self.first, mode)
        dtype = max(mode.narrowed, key=unit, default=torch.float64)
        if unit(dtype) > max(map(unit, self.comparison.dtypes), default=1.0):
            self._doubt(
                f"Errors below the rounding of {dtype}: the reference narrows its values to that, "
                "although its inputs are more precise."
            )
            return
        inputs = {name: t.double() if is_real(t) else t for name, t in self.first.microbatches[0].items()}
        mode = Float64Mode(self.precision)
        with contextlib.suppress(Exception):  # it need not take float64 inputs
            execute(self.reference, self.first.but(microbatches=[inputs], no_grad=True), mode)
        if mode.narrowed:
            self.comparison.note(
                f"The reference narrows float64 inputs to {max(mode.narrowed, key=unit)}. Those steps ran "
                "in float64 all the same, but nothing is concluded about errors below that rounding."
            )

    def _model(self, trial: Trial, native: Observation) -> Model:
        model = noise_model.build(self.reference, trial, native, self.precision, self.seed)
        for (name, _), expected in model.tensors.items():
            # The checks on the checker. A tensor whose true value is zero has nothing to show.
            if not expected.judged.any() or (expected.scores(0 * expected.sigma).abs() > 1e-3).any():
                telling = statistics.judge(expected, torch.zeros_like(expected.exact)).used > 1
                telling &= bool(expected.judged.any())
                self.informative[name] = telling or self.informative.get(name, False)
            if expected.own and statistics.is_strayed_from(expected):
                self.comparison.note(
                    f"In its own dtype the reference errs in {name} by more than rounding explains, "
                    "so the subject was allowed as much."
                )
        return model

    def _try(self, trial: Trial, model: Model, pooled: bool = True) -> None:
        try:
            with isolation.dirty_memory() if trial.dirty else contextlib.nullcontext():
                seen = execute(self.subject, trial)
        except Exception as error:
            if not trial.strided:
                self.comparison.fail("exception", "the subject", trial, f"raised {_summary(error)}")
                return
            # A loud refusal of a layout is no silent fault.
            dense = {key: grad.contiguous() for key, grad in trial.grad_outputs.items()}
            self._try(trial.but(strided=False, grad_outputs=dense), model, pooled)
            if not self.verdict.problems:
                self._doubt(f"A grad_output that is not contiguous: the subject raised {_summary(error)}")
        else:
            self.comparison.add(trial, model, seen, pooled)

    def _accumulate(self, first_model: Model) -> None:
        for turn in range(MAX_TURNS):
            trial = accumulating(self.first, (self.subject, self.reference), turn, self.asked)
            try:
                model = self._model(trial, execute(self.reference, trial, leading=True))
            except Exception as error:
                if not turn:
                    self._doubt(f"Accumulation: over two microbatches the reference raised {_summary(error)}")
                    self._try(self.first.but(dirty=True), first_model, pooled=False)
                    self._notice_constant(self.first, first_model)
                return
            self._try(trial, model)
            if not turn:
                self._notice_constant(trial, model)
            if self.verdict.problems or not SUSPICIOUS < self.comparison.pool(trial) <= 1:
                return

    def _notice_constant(self, trial: Trial, model: Model) -> None:
        """Against a reference that ignores its inputs, a subject that does nothing would pass."""
        inputs = trial.microbatches[0]
        if model.native.changed or self._has_empty_input() or not any(map(is_real, inputs.values())):
            return
        for turn in (1, 2):
            other = {name: varied(t, turn) + 1 / turn if is_real(t) else t for name, t in inputs.items()}
            if turn == 2:
                other = {name: -t if is_real(t) else t for name, t in other.items()}
            try:
                values = self._exact(trial.but(microbatches=[other], no_grad=True)).values
            except Exception:
                return
            for key in values.keys() & model.native.outputs.keys() & model.tensors.keys():
                expected, value = model.tensors[key], as_matrix(values[key])
                if value.shape != expected.exact.shape or not (expected.scores(value).abs() <= 1e-3).all():
                    return
        self._doubt("Anything about values: the case is uninformative, as the reference ignores its inputs.")
        self.blind = True

    def _freeze(self, model: Model) -> None:
        """Kernels branch on what needs a gradient. The other results stay the same, so one model serves."""
        grads = [name for (name, _), value in model.native.values.items() if value is not None]
        names = [name.removesuffix(".grad") for name in grads if name.endswith(".grad")]
        if len(names) > MAX_FROZEN:
            names = names[: MAX_FROZEN // 2] + names[-MAX_FROZEN // 2 :]
        trials = [
            self.first.but(title=f"with {name} frozen", frozen=name) for name in names if len(names) > 1
        ]
        for trial in [*trials, self.first.but(title="under no_grad", no_grad=True)]:
            self._try(trial.but(dirty=True), model, pooled=False)

    def _has_empty_input(self) -> bool:
        return any(not tensor.numel() for tensor in self.first.microbatches[0].values())

    def _conclude(self) -> None:
        swamped = [name for name, telling in self.informative.items() if not telling]
        if swamped:
            self._doubt(
                f"The values of {_listed(swamped)}: zeros would pass there, because the reference is not "
                "finite, is lost in rounding noise, or is not computed by torch."
            )
        if any(self.informative.values()):
            outputs = [telling for name, telling in self.informative.items() if name.startswith("output")]
            self.verdict.outcome = "conforms" if not outputs or any(outputs) else "inconclusive"
        elif not swamped and self._has_empty_input():
            self.verdict.outcome = "conforms"
            self.comparison.note(
                "An input is empty, so there were only shapes, None-ness and zeros to check."
            )
        elif not swamped:
            self._doubt("Anything about values: the reference gives no tensor that is not empty or zero.")
