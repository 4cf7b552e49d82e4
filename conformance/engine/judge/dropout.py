"""Reads a subject's dropout mask out of its own results, so that no random stream is demanded.

Before a call, the subject gets the same call with every score 0 and values that give each key a column of
its own, from the same random state. What is not zero in the output was kept. The reference then takes that
mask, and so the real call's output and gradients are judged like any others.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from conformance.cases.program import Call
from conformance.engine.bounds.scores import Scores
from conformance.engine.bounds.setting import Setting
from conformance.engine.drive.construction import rejected_keyword
from conformance.engine.drive.loop import TrainingLoop
from conformance.engine.finding_log import FindingLog
from conformance.engine.floats import OPERAND_DTYPES
from conformance.engine.inputs.memory import dirty_allocator
from conformance.engine.signals import Malformed, Unsupported, blame_subject
from conformance.runs.records import Finding

CLAUSE, MASK = "ATT-10", "the dropout mask"
SURPRISE = 28.0  # a fair mask fails one comparison with a probability below 2 exp(-SURPRISE), or 2e-12
THRESHOLD_STEP = 1 / 255  # a kernel may compare a random byte with the rate


class DropoutReader:
    def __init__(self, loop: TrainingLoop, log: FindingLog) -> None:
        self.loop, self.log, self.data = loop, log, loop.code.data
        self._last: Tensor | None = None

    def read(self, call: Call, training: bool) -> Tensor:
        """The mask that the subject is about to draw, as [b, heads, s_q, s_kv]. It is judged on the way."""
        data = self.data
        return self.read_from(self.loop.modules[0], data.layer_of(call), data.constants(call), training)

    def read_from(self, module: Any, layer: Any, constants: dict[str, Tensor], training: bool) -> Tensor:
        """The same for any attention, such as a composite layer's child."""
        with blame_subject(), dirty_allocator(), torch.set_grad_enabled(training):
            try:
                keep, again = self._probe(module, layer, constants), self._probe(module, layer, constants)
            except TypeError as error:
                if rejected_keyword(error) in layer.arguments(dict.fromkeys(layer.operands()))[1]:
                    raise Unsupported(f"the subject rejects an option: {error}") from error
                raise
        visible = self._visible(layer, constants)
        if (keep != again)[visible].any():
            raise Malformed(CLAUSE, MASK, "the same one from the same random state", "another")
        self._judge(keep.double().where(visible, math.nan), layer.attention_dropout)
        return keep.to(self.data.device)

    def _probe(self, module: Any, layer: Any, constants: dict[str, Tensor]) -> Tensor:
        data, device, width = self.data, torch.device(self.loop.device), layer.value_width
        keep = torch.zeros(layer.scores_shape(), dtype=torch.bool)
        for first in range(0, max(layer.keys.lengths), width):
            tensors = {name: torch.zeros(layer.shapes(0)[name]) for name in layer.inputs}
            for place, length in zip(layer.keys.real(layer.layout), layer.keys.lengths, strict=True):
                own = torch.arange(length)[:, None] == torch.arange(first, first + width)
                tensors["value"][place] = own[:, None].float()
            tensors |= {name: x * (name != "slopes") for name, x in constants.items()}
            dtypes = {name: OPERAND_DTYPES.get(layer.dtypes.get(name, ""), data.dtype) for name in tensors}
            tensors = {name: x.to(device, dtypes[name]) for name, x in tensors.items()}
            for name in layer.inputs:
                tensors[name].requires_grad_(torch.is_grad_enabled() and name not in data.case.frozen)
            positional, keywords = layer.arguments(tensors)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                output = module(*positional, **keywords)
            kept = output.detach().cpu().unflatten(-1, (layer.heads, width)) != 0
            for number, place in enumerate(layer.queries.real(layer.layout)):
                part = keep[number, :, : layer.queries.lengths[number], first : first + width]
                part.copy_(kept[place].transpose(0, 1)[..., : part.shape[-1]])
        return keep

    def _visible(self, layer: Any, constants: dict[str, Tensor]) -> Tensor:
        stage = replace(layer.stages[0], bias_type="no_bias", softcap=0.0)
        setting = Setting(torch.float32, {}, (), constants={n: x.cpu() for n, x in constants.items()})
        visible = torch.zeros(layer.scores_shape(), dtype=torch.bool)
        for number, sizes in enumerate(zip(layer.queries.lengths, layer.keys.lengths, strict=True)):
            q, k = (torch.zeros(layer.heads, size, 1, dtype=torch.float64) for size in sizes)
            visible[number, :, : sizes[0], : sizes[1]] = Scores(stage, setting, number, q, k).mid.isfinite()
        return visible

    def _judge(self, keep: Tensor, rate: float) -> None:
        """`keep` is NaN where a key is hidden."""
        self._require_share("of the weights are dropped", 1 - keep, rate, THRESHOLD_STEP * (rate < 1))
        alike = rate**2 + (1 - rate) ** 2
        for words, one, other in self._pairs(keep):
            self._require_share(
                f"of it is alike in {words}", 1 - (one - other).abs(), alike, 2 * THRESHOLD_STEP
            )
        self._last = keep

    def _pairs(self, keep: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Parts that a slip in a counter would make equal. No element is in two pairs of one comparison."""
        for dim, things in enumerate(("sequences", "heads", "rows", "keys")):
            size = keep.shape[dim]
            for apart in (n for n in range(1, size) if not n & (n - 1) or dim < 2):
                places = torch.arange(size - apart)
                places = places[places // apart % 2 == 0]
                pair = keep.index_select(dim, places), keep.index_select(dim, places + apart)
                yield f"{things} that are {apart} apart", *pair
        rows, keys = torch.tril_indices(side := min(keep.shape[2:]), side, -1)
        yield "its transpose", keep[..., rows, keys], keep[..., keys, rows]
        if self._last is not None and self._last.shape == keep.shape:
            yield "this call and the last", keep, self._last

    def _require_share(self, words: str, samples: Tensor, expected: float, slack: float) -> None:
        require_share(self.log, CLAUSE, MASK, words, samples, expected, slack)


def require_share(
    log: FindingLog, clause: str, mask: str, words: str, samples: Tensor, expected: float, slack: float
) -> None:
    """By Bernstein's inequality."""
    if not (count := int(samples.isfinite().sum())):
        return
    variance = expected * (1 - expected) + slack
    margin = math.sqrt(2 * variance * SURPRISE / count) + 2 * SURPRISE / (3 * count) * bool(variance)
    found = float(samples.nanmean())
    log.mark(clause, on=mask)
    if abs(found - expected) > slack + margin:
        message = f"{found:.1%} {words}, and {expected:.1%} is due (a statistical verdict on {count:,})"
        log.show(mask, f"{expected:.1%} {words}", f"{found:.1%}", False)
        log.add(Finding(clause, "statistical", log.step, mask, message))
