"""Completes one rank's observation of a tensor-parallel layer with what the other ranks were given."""

from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist

from conformance.layers.description import Layer
from conformance.live.foreign import foreign_of
from conformance.live.links import Link
from conformance.live.observation import Context, Observation, Sharding, UnsupportedLayer, peer_key


def sharding_of(module: Any, spec: Layer) -> Sharding | None:
    """None for a layer that does not communicate. A grouped one leaves that to its caller."""
    if not spec.has_rows or not spec.projections or spec.grouped:
        return None
    mode: Any = (
        "both" if getattr(module, "set_parallel_mode", False) else getattr(module, "parallel_mode", None)
    )
    if foreign := foreign_of(module):
        mode = foreign.parallel_mode(module)
    group = getattr(module, "tp_group", None)
    size = getattr(module, "tp_size", 1) if group is None else dist.get_world_size(group)
    if mode is None or size == 1:
        return None
    if group is None:
        raise UnsupportedLayer("it is tensor-parallel, and has no tp_group")
    sequence = bool(module.sequence_parallel)
    if sequence and "ln_out" in spec.outputs and getattr(module, "return_layernorm_output_gathered", False):
        raise UnsupportedLayer("it returns its norm's output gathered")
    return Sharding(mode, dist.get_rank(group), size, sequence)


def _of_the_norm(spec: Layer) -> set[str]:
    return {name for name, parameter in spec.parameters.items() if parameter.role in ("gamma", "beta")}


def is_summed(context: Context, names: Collection[str]) -> bool:
    """Whether one of these outputs, or the gradient of one of these operands, has a part from each rank."""
    assert context.sharding is not None
    summed = {"output"} if context.sharding.sums_output else set()
    summed |= {"input", *_of_the_norm(context.spec)} if context.sharding.sums_input_grad else set()
    return not summed.isdisjoint(names)


def sharded_names(context: Context, names: Collection[str]) -> list[str]:
    """Those of a call's operands that differ from rank to rank."""
    sharding, norm = context.sharding, _of_the_norm(context.spec)
    return [name for name in names if sharding and not sharding.has_every_feature(name) and name not in norm]


def complete(link: Link, number: int, context: Context, observation: Observation | None) -> None:
    """Every rank must call this at the same points, with None if it has given up the call.

    `number` counts the layer's calls. Nothing travels unless the layer itself has just communicated, so the
    ranks arrive together. Raises `UnsupportedLayer`.
    """
    sharding = context.sharding
    assert sharding is not None
    sums = is_summed(context, ["output"] if context.phase == "forward" else context.trainable)
    if not (sums or sharding.sequence):
        return
    label = f"{context.layer} {number} {context.phase}"
    if observation is None:
        link.exchange(label, None)
        return
    given = observation.given
    gathered = [name for name in given if sharding.sequence and sharding.has_every_feature(name)]
    sharded = sharded_names(context, given) if sums else []
    ranks = link.exchange(label, {name: given[name] for name in gathered + sharded})
    for name in gathered:
        given[name] = torch.cat([tensors[name] for tensors in ranks]).to(given[name].device)
    given |= {
        peer_key(rank, name): tensors[name]
        for rank, tensors in enumerate(ranks)
        for name in sharded
        if rank != sharding.rank
    }


def output_shape(sharding: Sharding | None, name: str, shape: list[int]) -> list[int]:
    """`shape` is what that output would have on one rank."""
    if sharding is None or not sharding.sequence or sharding.mode == "both" or name != "output":
        return shape
    return [shape[0] * sharding.size if sharding.mode == "column" else shape[0] // sharding.size, *shape[1:]]
