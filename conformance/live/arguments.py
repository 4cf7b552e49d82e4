"""Sorts the arguments of a live call."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import refimpl
from conformance.layers.description import Layer
from conformance.layers.operation import Operation
from conformance.layers.registry import DESCRIPTIONS
from conformance.live import megatron
from conformance.live.foreign import foreign_of
from conformance.live.observation import Sharding, UnsupportedLayer
from conformance.live.recognition import describe, kind_of
from conformance.live.tensor_parallel import sharding_of


@dataclass
class Arguments:
    spec: Layer
    inputs: dict[str, Tensor]  # under the description's names
    others: dict[str, Any]  # under Transformer Engine's
    constants: dict[str, Tensor] = field(default_factory=dict)  # those whose values `spec` does not state
    passed: dict[str, Tensor] = field(default_factory=dict)  # parameters that the call brings
    sharding: Sharding | None = None


def arguments_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    if issubclass(kind := DESCRIPTIONS[kind_of(module)], Operation):
        return _of_operation(kind, module, args, kwargs)
    foreign = foreign_of(module)
    passed = foreign.passed(module, args[1:], kwargs) if foreign else {}
    spec = describe(module, passed=passed)
    names = list(spec.inputs)
    inputs = dict(zip(names, args, strict=False))
    if len(args) < len(names):
        own = list(inspect.signature(module.forward).parameters)
        inputs |= {
            name: kwargs.get(own[n], kwargs.get("inp")) for n, name in enumerate(names) if n >= len(args)
        }
    _require_plain(inputs)
    later = (
        ["m_splits", "is_first_microbatch"]
        if spec.grouped
        else ["is_first_microbatch", "fp8_output", "fp8_grad"]
    )
    others = {} if foreign else kwargs | dict(zip(later, args[len(names) :], strict=False))
    return Arguments(
        spec, inputs, megatron.implied_arguments(module) | others, {}, passed, sharding_of(module, spec)
    )


def _of_operation(
    kind: type[Operation], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    reference = getattr(refimpl, kind_of(module))
    names = list(inspect.signature(reference if kind.function else reference.forward).parameters)
    named = dict(zip(names if kind.function else names[1:], args, strict=False)) | kwargs
    if megatron.is_attention(module):
        named = megatron.attention_arguments(module, args, kwargs)
    try:
        spec, tensors = kind.read_call(module, named)
    except ValueError as error:
        raise UnsupportedLayer(str(error)) from error
    except (AttributeError, TypeError, LookupError) as error:
        raise UnsupportedLayer(f"its call is not that of a {kind_of(module)}: {error!r}") from error
    _require_plain(tensors)
    inputs = {name: tensors.pop(name) for name in describe(module, spec).inputs}
    return Arguments(spec, inputs, named, tensors)


def _require_plain(tensors: dict[str, Any]) -> None:
    for name, x in tensors.items():
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided:
            raise UnsupportedLayer(f"its {name} is a {type(x).__name__}, not a plain tensor")


def fingerprint(*tensors: Tensor) -> tuple[Any, ...]:
    """Tells a checkpoint's recomputed inputs apart."""
    values = [x.detach().float().nan_to_num() for x in tensors]
    return tuple((tuple(x.shape), float(x.sum()), float(x.flatten()[::3].sum())) for x in values)
