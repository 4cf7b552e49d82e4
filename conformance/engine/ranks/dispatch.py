"""Sends a case to the ranks, and judges what they saw."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from conformance import subjects
from conformance.cases.case import Case
from conformance.devices import Device
from conformance.engine.drive.settings import torch_settings
from conformance.engine.finding_log import FindingLog
from conformance.engine.ranks import composite, context, parallel, vocabulary, wrapper
from conformance.engine.ranks.pool import POOL
from conformance.engine.signals import Skipped
from conformance.errors import UsageError
from conformance.layers.kinds.composite.base import Composite
from conformance.subjects import Subject


def judge_case(case: Case, subject: Subject, device: Device, log: FindingLog) -> None:
    """A rank that raises, dies or hangs ends the case with a `RankFailure`, which says which and where."""
    kind = wrapper if case.description.wraps else parallel
    if case.description.shards_classes:
        kind = vocabulary
    if isinstance(case.description, Composite):
        kind = composite
    if case.context != "off":
        kind = context
    kind.require_support(case, subject)
    _require_ranks(case, subject, device)
    seen = POOL.run(case.world_size, _on_rank, kind.observe, case, subject.name, device, gpu=device.is_gpu)
    log.mark("RUN-1")
    declared = {"tf32": subject.tf32} if kind is composite else {}  # the others' data are exact in TF32
    with torch.enable_grad():
        kind.judge(case, seen[-case.ranks :], log, **declared)


def _require_ranks(case: Case, subject: Subject, device: Device) -> None:
    if not torch.distributed.is_available():
        raise Skipped("this build of torch has no torch.distributed")
    if device.is_gpu and torch.cuda.device_count() < case.world_size:
        raise Skipped(f"needs {case.world_size} GPUs, and has {torch.cuda.device_count()}")
    try:
        loadable = subjects.load(subject.name).module is subject.module
    except UsageError:
        loadable = False
    if not loadable:
        raise Skipped(f"other processes cannot import this subject by its name, {subject.name!r}")


def _on_rank(observe: Callable[..., Any], case: Case, name: str, device: Device) -> Any:
    device.activate()
    place = f"cuda:{torch.cuda.current_device()}" if device.is_gpu else "cpu"
    subject = subjects.load(name)
    group = dist.new_group(list(range(1, case.world_size))) if case.subgroup else dist.group.WORLD
    if dist.get_rank(group) < 0:
        return None
    with torch_settings(subject):
        return observe(case, subject.module, place, group)
