"""Which device runs which case, and which workers there are."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from conformance.cases import Case
from conformance.runner.hosts import Host
from conformance.runner.probe import Description
from conformance.runner.settings import Settings
from conformance.runs.results import DeviceInfo, local_name

Item = tuple[str, str]  # (case, device)

# Below this, another worker spends longer importing torch than it saves.
_ITEMS_PER_WORKER = 20


@dataclass(eq=False)
class Slot:
    """The place of one worker, and of those that replace it."""

    host: Host
    devices: list[str]  # in order of preference
    gpus: list[int]


@dataclass
class Phase:
    items: list[Item]
    slots: list[Slot]
    reduces: bool  # whether its unsupported cases are reduced


def share(case: str, purpose: str, ways: int) -> int:
    """Depends on the id alone, so a case keeps its device and shard whatever else is selected."""
    return int.from_bytes(hashlib.sha256(f"{purpose} {case}".encode()).digest()[:8]) % ways


def needs_several_devices(case: Case) -> bool:
    return case.ranks > 0 or case.stream == "foreign"


def name_devices(hosts: dict[Host, Description]) -> dict[Host, list[DeviceInfo]]:
    named: dict[Host, list[DeviceInfo]] = {}
    for host, description in hosts.items():
        seen: Counter[str] = Counter()
        named[host] = []
        for device in description.devices:
            seen[device.name] += 1
            name = device.name + (f"#{seen[device.name]}" if seen[device.name] > 1 else "")
            named[host].append(replace(device, name=host.label(name)))
    return named


def in_shard(cases: Sequence[Case], shard: tuple[int, int] | None) -> list[Case]:
    number, total = shard or (1, 1)
    return [case for case in cases if share(case.id, "shard", total) == number - 1]


def assign(cases: Sequence[Case], devices: dict[Host, list[DeviceInfo]], settings: Settings) -> list[Item]:
    names = [device.name for infos in devices.values() for device in infos]
    # A multi-device case takes all of its host's GPUs, and is recorded under the first.
    followers = {name for infos in devices.values() for name in _gpus([d.name for d in infos])[1:]}
    leaders = [name for name in names if name not in followers]
    # Each simulated architecture runs other kernels, so only `quick` settles for one of them per case.
    every_architecture = not settings.devices and settings.level != "quick"
    items = []
    for case in cases:
        choices = leaders if needs_several_devices(case) else names
        chosen = choices[share(case.id, "device", len(choices))]
        if settings.each:
            items += [(case.id, name) for name in choices]
        elif every_architecture and chosen.startswith("sim:"):
            host = chosen.partition("@")[2]
            items += [(case.id, name) for name in choices if name.partition("@")[2] == host]
        else:
            items.append((case.id, chosen))
    return items


def phases(
    items: list[Item],
    multi_device: set[str],
    hosts: dict[Host, Description],
    settings: Settings,
    reduces: bool = False,
) -> list[Phase]:
    """Ordinary cases first. Then those that need a host's devices to themselves."""
    ordinary = Phase([item for item in items if item[0] not in multi_device], [], reduces)
    joint = Phase([item for item in items if item[0] in multi_device], [], reduces)
    load, joint_load = (Counter(device for _, device in phase.items) for phase in (ordinary, joint))
    for host, infos in name_devices(hosts).items():
        names = [device.name for device in infos]
        gpus = _gpus(names)
        ordinary.slots += [Slot(host, [name], [_gpu_index(name)]) for name in gpus if load[name]]
        if others := [name for name in names if name not in gpus and load[name]]:
            useful = math.ceil(sum(load[name] for name in others) / _ITEMS_PER_WORKER)
            workers = settings.workers or min(hosts[host].cpu_workers, useful)
            ordinary.slots += _cpu_slots(host, others, workers, pinned=bool(settings.devices))
        if any(joint_load[name] for name in names):
            joint.slots.append(Slot(host, names, list(dict.fromkeys(map(_gpu_index, gpus)))))
    return [phase for phase in (ordinary, joint) if phase.items]


def _cpu_slots(host: Host, names: list[str], workers: int, pinned: bool) -> list[Slot]:
    if pinned:
        return [Slot(host, [names[i % len(names)]], []) for i in range(max(workers, len(names)))]
    # One simulated architecture is slower than the other, so a worker that is done helps with the rest.
    return [Slot(host, names[i % len(names) :] + names[: i % len(names)], []) for i in range(workers)]


def _gpus(names: list[str]) -> list[str]:
    return [name for name in names if name.startswith("cuda:")]


def _gpu_index(name: str) -> int:
    return int(local_name(name).partition(":")[2])
