"""The record of a step: a folder with one safetensors file for each rank."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import safetensors
import safetensors.torch
from torch import Tensor

from conformance.errors import UsageError
from conformance.files import open_regular, replacing
from conformance.plain_data import Mismatch, from_plain, must, require_format, to_plain

FORMAT = 1
MAX_BYTES = 256 << 20
"""Of one rank's file."""

_Count = Annotated[int, must("be at least 1", lambda number: number >= 1)]


@dataclass
class Parameter:
    """The file's `weight/NAME`, `gradient/NAME` and `bands/NAME` are this rank's shares of the sketches.

    `band noise/NAME` is the furthest that a trial moved each number of the last.
    """

    module: str
    shape: list[int]  # of the whole
    shard: int
    shards: _Count
    has_gradient: bool
    noise: float  # the furthest that a trial moved the gradient's sketch
    resolution: float  # of the gradient's dtype
    drift: float = 0.0  # how far a call without noise moved it, if that was more than a few roundings


@dataclass
class Activation:
    """The file's tensor of the same key has a sketch of each row."""

    width: int
    noise: float  # relative
    group: list[int]  # the ranks that may each hold a part of a row, this one among them
    partial: bool  # whether they hold terms of it, even at its whole width


@dataclass
class Header:
    run: str  # the same on all ranks of one recording
    time: str
    rank: int
    ranks: _Count
    layout: str
    versions: dict[str, str]
    modules: list[str]  # in the order in which they were entered
    parameters: dict[str, Parameter]
    activations: dict[str, Activation]  # "output/MODULE" and "input gradient/MODULE", in the order they came
    data: tuple[float, float, float]  # of the model's first argument: count, sum and sum of squares
    loss_scale: tuple[float, float, float]  # likewise, of the first gradient that came
    draws: bool  # whether the model drew random numbers
    left_out: list[str] = field(default_factory=list)  # activations that did not fit
    format: int = FORMAT


@dataclass
class Rank:
    header: Header
    tensors: dict[str, Tensor]

    def write(self, folder: Path) -> None:
        text = json.dumps(to_plain(self.header))
        data = safetensors.torch.save(self.tensors, {"step": text, "sha256": _digest(text, self.tensors)})
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(_path(folder, self.header.rank)) as file:
            file.write(data)


def discard(folder: Path, rank: int) -> None:
    _path(folder, rank).unlink(missing_ok=True)


def read(folder: Path) -> list[Rank]:
    first = _read_rank(folder, 0)
    ranks = [first, *(_read_rank(folder, rank) for rank in range(1, first.header.ranks))]
    for number, rank in enumerate(ranks):
        if (rank.header.run, rank.header.rank) != (first.header.run, number):
            raise UsageError(f"{_path(folder, number)} is not rank {number} of the recording beside it")
    return ranks


def _path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.safetensors"


def _read_rank(folder: Path, rank: int) -> Rank:
    path = _path(folder, rank)
    try:
        open_regular(path).close()
        if path.stat().st_size > MAX_BYTES:
            raise Mismatch(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if "step" not in metadata:
            raise Mismatch("it is no record of a step")
        require_format(plain := json.loads(metadata["step"]), FORMAT)
        if metadata.get("sha256") != _digest(metadata["step"], tensors):
            raise Mismatch("it is damaged: its checksum is wrong")
        return Rank(from_plain(Header, plain), tensors)
    except OSError as error:
        raise UsageError(f"cannot read rank {rank} of the record, {path}: {error.strerror}") from error
    except (ValueError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path}: it is damaged: {error}") from error
    except Mismatch as error:
        raise UsageError(f"{path}: {error}") from error


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for key in sorted(tensors):
        digest.update(f"{key} {list(tensors[key].shape)}".encode() + tensors[key].float().numpy().tobytes())
    return digest.hexdigest()
