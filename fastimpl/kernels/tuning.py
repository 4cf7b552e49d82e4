"""Which variant of a kernel serves a problem: a table by device and class of shape, or else an estimate.

A launcher offers only variants that give the same bits, so no table can change a result. `conformance bench
--tune` times them and writes the user's table, whose entries win over those of the table shipped here.
"""

import contextlib
import functools
import json
import os
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastimpl import cache
from fastimpl.runtime import target

Table = dict[str, dict[str, str]]
"""For each device's name, the variant of each class of shape."""

FORMAT = 1
SHIPPED = Path(__file__).with_suffix(".json")
MAX_BYTES = 1 << 20
_MOST_PLANS = 4096

plans: dict[Hashable, Any] = {}
"""Where launchers keep what they have decided. It is emptied whenever `choose` might answer differently."""


class TuningError(ValueError):
    """A table cannot be read, or a forced variant does not exist."""


class Choice(NamedTuple):
    """One decision of a launcher, as `observe_choices` lists it."""

    device: str
    shape: str
    variants: tuple[str, ...]
    estimated: str  # What the launcher takes where no table has an entry.
    chosen: str


_forced: list[str] = []
_observers: list[list[Choice]] = []


def choose(device: torch.device, shape: str, variants: Collection[str], estimated: str) -> str:
    """A table may name a variant that a later release has dropped. The estimate then stands."""
    name = device_name(device)
    chosen = _forced[-1] if _forced else _in_effect().get(name, {}).get(shape, estimated)
    if chosen not in variants:
        chosen = estimated
    for observer in _observers:
        observer.append(Choice(name, shape, tuple(variants), estimated, chosen))
    return chosen


def remember(key: Hashable, plan: Any) -> None:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan


def size_class(size: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on."""
    power = 1 << (max(size, 16) - 1).bit_length()
    return power * 3 // 4 if 16 < size <= power * 3 // 4 else power


def device_name(device: torch.device) -> str:
    return _gpu_name(device.index) if device.type == "cuda" else f"simulated {target(device).arch}"


@contextlib.contextmanager
def observe_choices() -> Iterator[list[Choice]]:
    """Lists the decisions made inside the block. A call that repeats an earlier one's plan makes none."""
    choices: list[Choice] = []
    with _pushed(_observers, choices):
        yield choices


@contextlib.contextmanager
def forced(variant: str) -> Iterator[None]:
    """Inside the block, on every thread, this variant serves every problem that has it, and no table counts.

    It is an error if decisions were made, and none could take it.
    """
    with _pushed(_forced, variant), observe_choices() as choices:
        yield
    if choices and all(choice.chosen != variant for choice in choices):
        shape, variants = choices[0].shape, ", ".join(map(repr, choices[0].variants))
        raise TuningError(f"{shape} has no variant {variant!r}, only {variants}")


def user_path() -> Path:
    return Path(os.environ.get("FASTIMPL_TUNING") or cache.root() / "tuning.json").expanduser()


def read(path: Path) -> Table:
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size <= MAX_BYTES):
            raise ValueError(f"it is not a plain file of at most {MAX_BYTES >> 20} MiB")
        return _checked(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise TuningError(
            f"cannot read the tuning table {path}: {error}. It only affects speed: "
            "go on without it, or write a new one with `conformance bench --tune`"
        ) from None


def write(path: Path, table: Table) -> None:
    """Replaces the file in one step, so that a process that starts meanwhile reads a whole table."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    text = json.dumps({"format": FORMAT, "devices": table}, indent=1, sort_keys=True)
    partial.write_text(f"{text}\n", encoding="utf-8")
    partial.replace(path)
    reload()


def reload() -> None:
    """The tables are otherwise read once in a process."""
    _in_effect.cache_clear()
    plans.clear()


def _checked(content: Any) -> Table:
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError('it has no "format"')
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r}, and this release reads format {FORMAT}")
    devices = content.get("devices")
    if not isinstance(devices, dict):
        raise ValueError('"devices" must be an object')
    for device, entries in devices.items():
        if not isinstance(entries, dict) or not all(isinstance(each, str) for each in entries.values()):
            raise ValueError(f"{device!r} must map each class of shape to the name of a variant")
    return devices


@functools.cache
def _in_effect() -> Table:
    table, path = read(SHIPPED), user_path()
    if os.environ.get("FASTIMPL_TUNING") or os.path.exists(path):
        for device, entries in read(path).items():
            table.setdefault(device, {}).update(entries)
    return table


@functools.cache
def _gpu_name(index: int) -> str:
    return torch.cuda.get_device_name(index)


@contextlib.contextmanager
def _pushed(stack: list[Any], item: Any) -> Iterator[None]:
    stack.append(item)
    plans.clear()
    try:
        yield
    finally:
        stack.pop()
        plans.clear()
