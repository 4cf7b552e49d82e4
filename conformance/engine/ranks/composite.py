"""Judges a composite layer under tensor and sequence parallelism, as a whole, against the unsharded one.

No data are exact through a softmax, so the verdict is statistical. The children have exact cases themselves.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.cases.case import Case
from conformance.cases.program import Call, program
from conformance.engine.bounds.balls import Sum
from conformance.engine.composite import whole
from conformance.engine.drive.construction import Offered
from conformance.engine.finding_log import FindingLog
from conformance.engine.inputs.bitstream import Shape
from conformance.engine.inputs.data import Data
from conformance.engine.judge.values import kind_of
from conformance.engine.ranks import parallel
from conformance.engine.ranks.parallel import RankResult
from conformance.engine.ranks.shards import PARTIAL, ROWS, WHOLE, Share
from conformance.layers.description import Parameter
from conformance.subjects import Subject


def _tokens(case: Case) -> Share:
    return ROWS if case.sequence else WHOLE


def _share(case: Case, parameter: Parameter) -> Share:
    """Each rank has whole groups of heads. A sublayer's last projection is cut by its input features."""
    layer: Any = case.description
    child = layer.owner(parameter.name)
    if parameter.role in ("gamma", "beta", "sink"):
        return ROWS if parameter.role == "sink" else WHOLE
    own = parameter.whole.removeprefix(f"{child.path}.")
    stage = next(one for one in child.layer.projections if own in [part.name for part in one.wholes])
    if child.initialisers[stage.number] == "output_layer_init_method":
        return Share(1) if parameter.role == "weight" else WHOLE
    if activation := child.layer.activation_stage:
        return Share(0, (stage.out // 2,) * 2 if activation.gated else ())
    if layer.fuse_qkv_params and not layer.qkv_weight_interleaved:
        cuts = [one for one in layer.plan.wiring.stages if one.inputs == (child.name("output"),)]
        return Share(0, tuple(len(cut.chosen) * cut.width for cut in cuts))
    return ROWS


class CompositeShard(Data):
    """One rank's part of the ordinary data."""

    def __init__(self, case: Case, rank: int) -> None:
        super().__init__(case)
        self.unsharded, self.place = Data(case), (rank, case.ranks)

    def _of_tokens(self, values: Tensor) -> Tensor:
        return _tokens(self.case).of(values, *self.place)

    def parameter(self, parameter: Parameter, module: int, iteration: int) -> Tensor:
        values = self.unsharded.parameter(parameter, module, iteration)
        return _share(self.case, parameter).of(values, *self.place)

    def parameter_shapes(self) -> dict[str, Shape]:
        return {name: tuple(self.parameter(one, 0, 0).shape) for name, one in self.layer.parameters.items()}

    def shape(self, call: Call, name: str) -> Shape:
        return tuple(self._of_tokens(torch.empty(self.unsharded.shape(call, name))).shape)

    def input(self, call: Call, name: str) -> Tensor:
        return self._of_tokens(self.unsharded.input(call, name))

    def grad_outputs(self, call: Call) -> dict[str, Tensor]:
        return {name: self._of_tokens(dy) for name, dy in self.unsharded.grad_outputs(call).items()}

    def main_grad(self, label: str, iteration: int, shape: Shape) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64)


def require_support(case: Case, subject: Subject) -> None:
    getattr(Offered(subject.module), case.layer)


def observe(case: Case, namespace: Any, device: str, group: Any) -> RankResult:
    return parallel.observe_on(CompositeShard(case, dist.get_rank(group)), namespace, device, group)


def judge(case: Case, seen: list[RankResult], log: FindingLog, tf32: bool) -> None:
    parallel.judge_with(partial(_judge_values, tf32), case, seen, log)


def _judge_values(tf32: bool, case: Case, seen: list[RankResult], log: FindingLog) -> None:
    data, layer = Data(case), case.description
    log.step, log.action = 1, "forward and backward"
    unit = whole.noise_unit(layer, data.dtype, tf32, None)  # type: ignore[arg-type]
    sums: dict[str, Sum] = {}

    def compare(name: str, microbatch: int, label: str, share: Share, due: Sum | None) -> None:
        _compare(label, share, due, [result.iterations[0][name, microbatch] for result in seen], log)

    for step in (step for step in program(case) if step.action == "forward"):
        estimate = whole.estimate_of(data, step.calls[0], unit)
        grads = estimate.gradients(data.grad_outputs(step.calls[0]))
        for name, part in estimate.outputs().items():
            compare(name, step.microbatch, name, _tokens(case), part)
        for name in layer.inputs:
            due = None if "input" in case.frozen else grads[name]
            compare(f"{name}.grad", step.microbatch, f"{name}.grad", _tokens(case), due)
        sums = {name: sums[name] + grads[name] if sums else grads[name] for name in layer.wholes}
    for name, parameter in layer.parameters.items():
        trained = name in case.trainable
        label = f"{name}.{'main_grad' if case.fused and parameter.role == 'weight' and trained else 'grad'}"
        share = _share(case, parameter)
        share = PARTIAL if share == WHOLE and name in seen[0].tagged else share
        compare(name, 0, label, share, sums[parameter.whole][parameter.index] if trained else None)


def _compare(label: str, share: Share, due: Sum | None, observed: list[Any], log: FindingLog) -> None:
    if due is None or any(tensor is None for tensor in observed):
        clause, expected = ("GRAD-2", "None") if due is None else ("GRAD-1", "value")
        for tensor in observed:
            log.require(clause, label, expected, kind_of(tensor), show=True)
        return
    ranks = len(observed)
    for rank, found in enumerate([torch.stack(observed).double().sum(0)] if share.partial else observed):
        exact = share.of(due.mid, rank, ranks)
        if finding := whole.Verdict(exact, float(due.var.mean())).judge(
            log, label, found.double().view_as(exact)
        ):
            finding.message = (
                f"{'summed over the ranks' if share.partial else f'on rank {rank}'}, {finding.message}"
            )
            log.add(finding)
