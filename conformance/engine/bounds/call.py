"""Follows one call through its layer's stages, and bounds the error of everything that it produces.

A stage's result and its gradient may be rounded to the activation dtype, and so may each term of a gradient
that has several. The other roundings that the contract permits are the `maybe_rounded` of `stages`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor

from conformance.engine.bounds.balls import WITH_VARIANCE, Ball, Sum
from conformance.engine.bounds.setting import Setting
from conformance.engine.bounds.stages import BOUNDS
from conformance.layers.description import Layer
from conformance.layers.stages import Stage

# Many cases differ only in their bookkeeping, so the bounds of the latest small calls are kept.
MOST_KEPT, MOST_KEPT_ELEMENTS = 48, 2**15
_kept: OrderedDict[Hashable, Any] = OrderedDict()


def bounds_of(layer: Layer, setting: Setting, inputs: dict[str, Tensor]) -> "CallBounds":
    """A kept result is found by all that it was computed from, the operands' very bytes included."""
    tensors = inputs | setting.wholes | setting.constants
    elements = sum(layer.elements({name: len(x) for name, x in inputs.items()}))
    if setting.fp8 or elements > MOST_KEPT_ELEMENTS or not all(x.is_cpu for x in tensors.values()):
        return CallBounds(layer, setting, inputs)
    facts = layer.stages, layer.outputs, replace(setting, wholes={}, constants={}), WITH_VARIANCE.get()
    return _remembered((repr(facts), _bytes(tensors)), lambda: CallBounds(layer, setting, inputs))


def gradients_of(bounds: "CallBounds", grad_outputs: dict[str, Tensor]) -> dict[str, Sum]:
    if bounds not in _kept.values():
        return bounds.gradients(grad_outputs)
    return _remembered((bounds, _bytes(grad_outputs)), lambda: bounds.gradients(grad_outputs))


def _remembered(key: Hashable, make: Callable[[], Any]) -> Any:
    if key not in _kept:
        _kept[key] = make()
    _kept.move_to_end(key)
    if len(_kept) > MOST_KEPT:
        _kept.popitem(last=False)
    return _kept[key]


def _bytes(tensors: dict[str, Tensor]) -> Hashable:
    return tuple((name, tensor.shape, tensor.numpy().tobytes()) for name, tensor in tensors.items())


class CallBounds:
    """Every tensor is in float64, and has the shape that the description gives it."""

    def __init__(
        self, layer: Layer, setting: Setting, inputs: dict[str, Tensor], stages: list[Stage] | None = None
    ) -> None:
        """`stages` are the layer's first ones, if the others are not wanted."""
        self.layer, self.dtype = layer, setting.dtype
        self.operands = operands = {name: Ball.exact(values) for name, values in inputs.items()}
        read = {name for stage in layer.stages for name in stage.inputs}
        self.stages = {}
        for stage in stages or layer.stages:
            bounds = BOUNDS[type(stage)](stage, setting, *(operands[name] for name in stage.inputs))
            self.stages[stage.output] = bounds
            if stage.output in read:
                operands[stage.output] = self._handed_on(bounds.output)
        self.outputs = {
            name: _open(self.stages[name].output) for name in layer.outputs if name in self.stages
        }

    def gradients(
        self,
        grad_outputs: dict[str, Tensor],
        stages: list[Stage] | None = None,
        arrived: dict[str, Sum] | None = None,
    ) -> dict[str, Sum]:
        """Of each input, and of each whole that is applied.

        Given `stages`, it goes back through those alone. `arrived` is what the later ones gave.
        """
        terms: dict[str, list[Ball | Sum]] = defaultdict(
            list, {n: [one] for n, one in (arrived or {}).items()}
        )
        for stage in reversed(stages or self.layer.stages):
            given = Ball.exact(grad_outputs[stage.output]) if stage.output in grad_outputs else None
            if computed := terms.pop(stage.output, None):
                given = self._handed_on(self._total(computed, given))
            if given is not None:
                for name, gradient in self.stages[stage.output].backward(given).items():
                    terms[name].append(gradient)
        return {name: _open(self._total(parts, None)) for name, parts in terms.items()}

    def _total(self, computed: list[Ball | Sum], given: Ball | None) -> Ball | Sum:
        if len(computed) == 1 and given is None:
            return computed[0]
        first, *others = [_open(term).maybe_rounded(self.dtype) for term in computed]
        total = sum(others, first).with_partial_roundings(len(others) - (given is None), self.dtype)
        return total if given is None else total + Sum.of(given)

    def _handed_on(self, value: Ball | Sum) -> Ball:
        return (value.closed() if isinstance(value, Sum) else value).maybe_rounded(self.dtype)


def _open(value: Ball | Sum) -> Sum:
    return value if isinstance(value, Sum) else Sum.of(value)
