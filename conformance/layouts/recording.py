"""`conformance.record_step`."""

import datetime
import math
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from conformance import stand_in, versions
from conformance.layouts import record, shards, sketches
from conformance.layouts.probes import Probes, computes
from conformance.layouts.shards import Groups, Shard
from conformance.layouts.sketches import norm
from conformance.layouts.snapshot import Snapshot

T = TypeVar("T")

TRIALS = 4
_BYTES_OF_AN_ENTRY = 1024  # in the header, at most
_NEARLY_ALIGNED = 0.1
_FEW_ROUNDINGS = 4  # Atomics may change the last bits from call to call.


def record_step(
    step: Callable[[], T],
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tensor_group: Any = None,
    expert_group: Any = None,
) -> T:
    """Calls `step()`, and writes a record of it to `folder` for `conformance compare`. Every rank calls it.

    `step` runs forward and backward and reduces the gradients, always on the same data, and leaves out the
    optimizer. It runs once more to see that it repeats, and four times with noise as large as rounding, to
    measure what that does. Afterwards the model is as the first call left it, and that call's result is
    returned. The groups default to Megatron-Core's.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be one torch.nn.Module, not a {type(model).__name__}")
    groups = Groups.find(tensor_group, expert_group)
    shards.reshard(model)
    held = list(shards.of_model(model, groups))
    room = _room_for_activations(model, held)
    Path(folder).mkdir(parents=True, exist_ok=True)
    record.discard(Path(folder), shards.rank())  # or it would be compared in place of a step that fails
    weights = {shard.name: shard.sketch(shard.parameter) for shard in held}
    start = Snapshot(model)

    def run(probes: Probes) -> tuple[T, dict[str, Tensor]]:
        with probes.on(model):
            result = step()
        shards.gather_gradients(model)
        return result, {shard.name: shard.sketch(shard.gradient) for shard in held}

    def banded() -> dict[str, Tensor]:
        return {shard.name: shard.sketch(shard.gradient, banded=True) for shard in held}

    result, gradients = run(plain := Probes(0, room))
    _check_step(plain, held, weights)
    parameters = {shard.name: _describe(shard) for shard in held}
    activations = {key: _describe_activation(key, plain, groups) for key in plain.rows}
    bands = banded()
    band_noise = {name: torch.zeros_like(sketch) for name, sketch in bands.items()}
    end = Snapshot(model)

    def shifts(probes: Probes) -> dict[str, float]:
        start.restore()
        moved = run(probes)[1]
        if not torch.allclose(probes.data, plain.data, rtol=sketches.RESOLUTION, atol=0, equal_nan=True):
            raise ValueError("step() gave the model other data when it ran again; fetch the batch before")
        return {name: norm(moved[name] - gradients[name]) for name in moved}

    try:
        for name, shift in shifts(Probes(0, room, kept=set())).items():
            rounding = max([parameters[name].resolution, *plain.resolutions.values()]) * norm(gradients[name])
            parameters[name].drift = shift if shift > _FEW_ROUNDINGS * rounding else 0.0
        for number in range(1, TRIALS + 1):
            trial = Probes(number, room, set(plain.rows), plain.in_fp8)
            for name, shift in shifts(trial).items():
                parameters[name].noise = max(parameters[name].noise, shift)
            for name, sketch in banded().items():
                band_noise[name] = band_noise[name].maximum((sketch - bands[name]).abs())
            for key in activations.keys() & trial.rows.keys():
                activations[key].noise = max(activations[key].noise, _shift(plain.rows[key], trial.rows[key]))
    finally:
        end.restore()

    header = record.Header(
        _shared_id(),
        datetime.datetime.now().astimezone().isoformat(" ", "seconds"),
        shards.rank(),
        shards.world_size(),
        str(groups),
        _versions(),
        list(plain.modules),
        parameters,
        activations,
        tuple(plain.data.tolist()),
        tuple(plain.loss_scale.tolist()),
        plain.draws,
        plain.left_out,
    )
    kinds = {"weight": weights, "gradient": gradients, "bands": bands, "band noise": band_noise}
    tensors = {f"{kind}/{name}": sketch for kind, named in kinds.items() for name, sketch in named.items()}
    record.Rank(header, tensors | plain.rows).write(Path(folder))
    return result


def _room_for_activations(model: nn.Module, held: list[Shard]) -> int:
    entries = 2 * (len(held) + len(list(model.modules())))
    numbers = sum(math.prod(size(shard.shape)) for shard in held for size in (sketches.bins, sketches.bands))
    needed = 2 * numbers * torch.float32.itemsize + entries * _BYTES_OF_AN_ENTRY  # two sketches of each shape
    if needed > record.MAX_BYTES:
        raise ValueError(
            f"{len(held):,} parameters would pass a record's limit of {record.MAX_BYTES >> 20} MiB a rank"
        )
    return record.MAX_BYTES - needed


def _check_step(plain: Probes, held: list[Shard], weights: dict[str, Tensor]) -> None:
    if not plain.modules:
        raise ValueError("step() did not call the model")
    if not any(map(computes, plain.modules.values())):
        raise ValueError(
            "no hook on the model's layers ran, so rounding cannot be measured; "
            "if torch.compile has already run the model, call torch.compiler.reset() first"
        )
    if all(shard.gradient is None for shard in held):
        raise ValueError("step() left no gradient: it must run backward, and not clear the gradients after")
    for shard in held:
        if norm(shard.sketch(shard.parameter) - weights[shard.name]) > sketches.RESOLUTION * norm(
            weights[shard.name]
        ):
            raise ValueError(f"step() changed {shard.name}; leave the optimizer out of it")


def _describe(shard: Shard) -> record.Parameter:
    gradient = shard.gradient
    resolution = max(torch.finfo(gradient.dtype).eps if gradient is not None else 0, sketches.RESOLUTION)
    return record.Parameter(
        shard.module, shard.shape, shard.index, shard.count, gradient is not None, 0.0, resolution
    )


def _describe_activation(key: str, plain: Probes, groups: Groups) -> record.Activation:
    module = plain.modules[key.partition("/")[2]]
    inside = list(module.modules())
    # Between the router and the dispatcher's reduction, expert-tensor-parallel ranks hold terms of a sum.
    routed = any(map(shards.is_routed, inside)) and not any(hasattr(each, "router") for each in inside)
    ranks = groups.expert_tensor if routed else groups.tensor
    return record.Activation(plain.widths[key], plain.resolutions[key], ranks, routed)


def _shift(plain: Tensor, moved: Tensor) -> float:
    """Most trials keep the order of the rows, which spares the search."""
    if plain.shape == moved.shape and (shift := norm(moved - plain)) < _NEARLY_ALIGNED * norm(plain):
        return shift / norm(plain)
    return sketches.distance(plain, moved)


def _versions() -> dict[str, str]:
    """What an upgrade may change. Trainers are often run from a checkout, so they are asked themselves."""
    found = versions.installed()
    for name in ("torch", "megatron.core", "transformers"):
        if version := getattr(sys.modules.get(name), "__version__", ""):
            found[name] = str(version)
    if implementation := stand_in.standing_in():
        found["transformer-engine"] = f"{implementation} stood in for it"
    return found


def _shared_id() -> str:
    ids = [uuid.uuid4().hex]
    if shards.world_size() > 1:
        dist.broadcast_object_list(ids)
    return ids[0]
