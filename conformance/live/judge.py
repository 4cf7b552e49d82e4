"""Judges an observation. The reference gives the exact results, and the bounds say what is rounding."""

import contextvars
from functools import cache, partial

import psutil
import torch
from torch import Tensor

from conformance.engine.drive.settings import apart_from_subject
from conformance.engine.floats import DTYPES
from conformance.layers.description import Index
from conformance.layers.kinds.composite.base import Composite
from conformance.live.chunk_judge import ChunkedComparison
from conformance.live.chunks import MEMORY, Chunks, memory_for
from conformance.live.composite_judge import CompositeComparison
from conformance.live.observation import Judgement, Observation, UnsupportedLayer
from conformance.live.operands import LiveOperands, place_of
from conformance.live.tensor_judge import TensorJudge
from conformance.runs.records import Finding

ALWAYS_FITS = 2**28  # bytes


def judge(observation: Observation, memory: int | None = None) -> Judgement:
    """Raises `UnsupportedLayer` if the reference needs more than `memory` bytes, or more than there are."""
    context = observation.context
    with apart_from_subject(), torch.no_grad():
        # An empty context hides the step's own FP8 region and checkpoint from the reference.
        judgement = contextvars.Context().run(_judge_values, observation, memory)
    judgement.findings += [
        Finding(b.clause, "state", context.step, b.tensor, f"expected {b.expected}, found {b.observed}")
        for b in context.breaches
    ]
    return judgement


def _judge_values(observation: Observation, memory: int | None) -> Judgement:
    context, spec = observation.context, observation.context.spec
    if not observation.found:
        return Judgement()
    # At least one row, since a norm's parameters are as large as that.
    needed = memory_for(spec, {name: max(shape[0], 1) for name, shape in observation.shapes().items()})
    chunks, wanted = None, min(memory or MEMORY, available(needed))
    if Chunks.can_cut(spec) and (needed > wanted or context.sharding):
        chunks = Chunks(observation, wanted)
        needed = chunks.needed
    device = _roomy_device(observation, needed, memory)
    if isinstance(spec, Composite):
        return CompositeComparison(observation, device, partial(_judge_values, memory=memory)).run()

    def compare(cast_first: bool) -> Judgement:
        if chunks:
            return ChunkedComparison(chunks, device, cast_first).run()
        return _compare_whole(observation, LiveOperands(observation, device, cast_first))

    judgement = compare(cast_first=True)
    narrowed = any(tensor.dtype != DTYPES[context.dtype] for tensor in observation.given.values())
    if judgement.findings and (context.fp8 or (narrowed and spec.norm)):
        return min(judgement, compare(cast_first=False), key=lambda one: len(one.findings))
    return judgement


def available(needed: int) -> int:
    """Of the host's memory, which is only asked about if much is needed."""
    return ALWAYS_FITS if needed <= ALWAYS_FITS else max(ALWAYS_FITS, psutil.virtual_memory().available)


def _roomy_device(observation: Observation, needed: int, memory: int | None) -> torch.device:
    need = f"the reference would need about {needed / 2**30:.3g} GiB of memory at once"
    if memory is not None and needed > memory:
        raise UnsupportedLayer(f"{need}, and `memory` allows {memory / 2**30:.3g} GiB")
    device = next((observation.given[name].device for name in observation.context.spec.inputs), None)
    if device is not None and device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0]:
        return device
    if needed > available(needed):
        raise UnsupportedLayer(need)
    return torch.device("cpu")


def _compare_whole(observation: Observation, operands: LiveOperands) -> Judgement:
    tensors = TensorJudge(observation, operands.device)
    rounded_reference = cache(partial(operands.reference, operands.dtype))

    def references_error(whole: str, index: Index) -> Tensor:
        return rounded_reference()[whole][index] - parts[whole].mid[index].nan_to_num(0, 0, 0)

    with tensors.values().tracking_variance():
        bounds = operands.bounds()
        parts = bounds.gradients(operands.grad_outputs) if operands.grad_outputs else bounds.outputs
        for name in observation.found:
            whole, index = place_of(operands.spec, name.rpartition(".")[0] or name)
            if whole in parts:  # and not a returned bias, whose gradient is the caller's own
                error = partial(references_error, whole, index)
                tensors.judge(name, operands.exact[whole][index], parts[whole][index], error)
    return tensors.judgement()
