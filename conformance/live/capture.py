"""An observation as a safetensors file. It is data throughout: nothing in it is ever run or imported."""

import itertools
import json
import math
import os
import re
from collections.abc import Container
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from conformance.cases.rules import fp8_sizes_fit
from conformance.contract import CLAUSES
from conformance.engine.composite.sight import inner_names
from conformance.engine.floats import DTYPES, OPERAND_DTYPES
from conformance.errors import UsageError
from conformance.files import open_regular
from conformance.layers.description import Layer
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.recipes import SCALE_SLOTS
from conformance.layers.registry import DESCRIPTIONS, LAYERS
from conformance.live import stored
from conformance.live.fp8 import slot_count
from conformance.live.observation import Context, Observation, peer_key
from conformance.live.tensor_parallel import is_summed, sharded_names
from conformance.plain_data import Mismatch, from_plain, to_plain

FORMATS = ("1", "2")
MARK = "layer-conformance capture"
SIZE_LIMIT = 2**32
MOST_RANKS = 4096
SECTIONS = ("given", "found", "before")


def save(observation: Observation, folder: Path) -> Path:
    """Writes a new file in `folder`, and never replaces one. Raises UsageError."""
    context = observation.context
    tensors = {f"{s}/{name}": t for s in SECTIONS for name, t in getattr(observation, s).items()}
    spec = {"kind": context.spec.kind} | asdict(context.spec)
    metadata = {
        "kind": MARK,
        "format": _format_of(observation),
        "context": json.dumps(to_plain(vars(context) | {"spec": spec})),
    }
    size = sum(256 + tensor.numel() * tensor.element_size() for tensor in tensors.values())
    if size + 2 * len(metadata["context"]) > SIZE_LIMIT:
        raise UsageError(f"it has {size / 2**30:.1f} GiB, and a capture has at most {SIZE_LIMIT / 2**30:g}")
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    stem = re.sub(r"[^A-Za-z0-9_.]", "_", context.layer)[-120:].strip(".") or "model"
    path = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = _claim(folder, f"{stem}-step{context.step}-{context.phase}")
        safetensors.torch.save_file(copies, path, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        if path is not None:
            path.unlink(missing_ok=True)
        raise UsageError(f"cannot write to {folder}: {error}") from error
    return path


def _format_of(observation: Observation) -> str:
    """The oldest in which it means what it should."""
    has_stored = any(name.endswith(stored.SCALES) for name in observation.given)
    return "2" if observation.context.sharding or observation.context.narrow_terms or has_stored else "1"


def _claim(folder: Path, stem: str) -> Path:
    """Several ranks may share the folder."""
    for number in itertools.count(1):
        path = folder / f"{stem}{f'-{number}' * (number > 1)}.safetensors"
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
            break
        except FileExistsError:
            continue
    return path


def load(path: Path) -> Observation:
    """The observation, checked so that the judge can rely on it. Raises UsageError."""
    try:
        open_regular(path).close()
        if path.stat().st_size > SIZE_LIMIT:
            raise UsageError(f"{path}: a capture has at most {SIZE_LIMIT / 2**30:g} GiB")
        with safetensors.safe_open(path, "pt") as file:
            observation = Observation(_read_context(file.metadata() or {}), {})
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                section, _, name = key.partition("/")
                if section in SECTIONS:
                    getattr(observation, section)[name] = file.get_tensor(key)
        _check_tensors(observation)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from error
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise UsageError(f"{path}: not a readable safetensors file: {error}") from error
    except Mismatch as error:
        raise UsageError(f"{path}: {error}") from error
    return observation


def _read_context(metadata: dict[str, str]) -> Context:
    if metadata.get("kind") != MARK:
        raise Mismatch("not a capture of shadow mode")
    if (version := metadata.get("format", "")) not in FORMATS:
        raise Mismatch(
            f"it has format {version[:20]!r}, and this release reads formats {' and '.join(FORMATS)}"
        )
    try:
        plain = json.loads(metadata.get("context", ""))
        context = from_plain(Context, plain)
        context.spec = _read_spec(plain["spec"])
    except (ValueError, RecursionError, Mismatch) as error:
        raise Mismatch(f"context: {error}") from error
    spec, splits = context.spec, context.splits
    if reason := spec.why_invalid():
        raise Mismatch(f"context.spec: {reason}")
    if len(splits) != spec.groups or min(splits) < 0:
        raise Mismatch("context.splits: expected a count of rows for each expert")
    if context.fp8 and not (spec.projections and fp8_sizes_fit(spec, context.fp8.recipe)):
        raise Mismatch("context.fp8: this layer cannot run with that recipe")
    if context.fp8 and context.fp8.other_scales and not context.fp8.kind.other_scales:
        raise Mismatch("context.fp8: that recipe has no other scales")
    if (sharding := context.sharding) and not (
        0 <= sharding.rank < sharding.size <= MOST_RANKS
        and spec.has_rows
        and not spec.grouped
        and len(spec.projections) == (2 if sharding.mode == "both" else 1)
        and not (spec.norm and sharding.mode == "row")
        and not (sharding.sequence and splits[0] % sharding.size)
    ):
        raise Mismatch("context.sharding: this layer cannot be shared out in that way")
    if unknown := [breach.clause for breach in context.breaches if breach.clause not in CLAUSES]:
        raise Mismatch(f"context.breaches: there is no clause {unknown[0][:20]!r}")
    return context


def _read_spec(plain: dict[str, Any]) -> Layer:
    """A capture may also hold the fields of other layers, at their defaults."""
    if (kind := plain.get("kind")) not in LAYERS:
        raise Mismatch(f"spec.kind: expected one of {', '.join(LAYERS)}")
    for other in DESCRIPTIONS.values():
        for name in (other.defaults().keys() & plain.keys()) - DESCRIPTIONS[kind].defaults().keys():
            if plain[name] != other.defaults()[name]:
                raise Mismatch(f"spec: {kind} has no option {name}")
    return from_plain(DESCRIPTIONS[kind], plain)


def _check_tensors(observation: Observation) -> None:
    context, spec = observation.context, observation.context.spec
    parameters = {name: list(parameter.shape) for name, parameter in spec.parameters.items()}
    weights = {name for name, parameter in spec.parameters.items() if parameter.role == "weight"}
    if not weights.issuperset(context.handoffs) or not {*spec.inputs, *parameters}.issuperset(
        context.trainable
    ):
        raise Mismatch("context: trainable or handoffs names a parameter that the layer lacks")
    given = dict(parameters)
    if context.fp8 and context.fp8.kind.delayed:
        given |= {
            key: [slot_count(spec, key)]
            for key in list(SCALE_SLOTS)[: 1 if context.phase == "forward" else 2]
        }
    for name in weights:
        for suffix in stored.suffixes_of(name, observation.given):
            given[name + suffix] = parameters[name]
    drawn = {name: one for name, one in spec.constants.items() if one.values is None}
    given |= {name: list(one.shape) for name, one in drawn.items()}
    for name in (*spec.inputs, *given):
        if name not in observation.given:
            raise Mismatch(f"the tensor given/{name} is missing")
    matrices = observation.shapes()
    given |= {name: list(matrices[name]) for name in spec.inputs}
    outputs = {name: list(matrices[name]) for name in spec.outputs}
    inner = inner_names(spec) if isinstance(spec, Composite) else []
    found = outputs | {name: list(matrices[name]) for name in inner}
    if context.phase != "forward":
        found = {f"{name}.grad": shape for name, shape in given.items()}
        found |= {f"{name}.main_grad": parameters[name] for name in context.handoffs}
        given |= {f"grad_{name}": shape for name, shape in outputs.items()}
    if context.sharding:
        _add_ranks(observation, given, found)
    for section, shapes in zip(SECTIONS, (given, found, found), strict=True):
        for name, tensor in getattr(observation, section).items():
            own_name = name.rpartition("/")[2]
            exactly = (
                own_name in (*parameters, *SCALE_SLOTS) or name.endswith(stored.SUFFIXES) or not spec.has_rows
            )
            own = OPERAND_DTYPES.get(drawn[name].dtype) if name in drawn else None
            dtypes = DTYPES.values() if own is None or own.is_floating_point else [own]
            _check_tensor(f"{section}/{name[:80]}", tensor, shapes.get(name), exactly, dtypes)
    first = next(iter(spec.inputs), "")
    if spec.has_rows and list(observation.given[first].shape[-len(spec.shape) :]) != spec.shape:
        raise Mismatch(f"the tensor given/{first} does not end in the dimensions {spec.shape}")
    if not (observation.found or context.breaches):
        raise Mismatch("it holds no result")


def _add_ranks(observation: Observation, given: dict[str, list[int]], found: dict[str, list[int]]) -> None:
    """Gives `found` this rank's rows, and `given` the other ranks' tensors. Those of a sum must be there."""
    context, sharding = observation.context, observation.context.sharding
    assert sharding is not None
    for name in found.keys() & {"input.grad", *context.spec.outputs}:
        found[name] = [len(observation.held_rows(name.removesuffix(".grad"))), found[name][1]]
    sharded = sharded_names(context, given.keys() & observation.given.keys())
    peers = {
        peer_key(r, name): given[name] for r in range(sharding.size) for name in sharded if r != sharding.rank
    }
    given |= peers
    results = {name.removesuffix(".grad") for name in observation.found}
    if is_summed(context, results) and (missing := peers.keys() - observation.given.keys()):
        raise Mismatch(f"the tensor given/{min(missing)} is missing")


def _check_tensor(
    key: str, tensor: Tensor, shape: list[int] | None, exactly: bool, dtypes: Container[object]
) -> None:
    if shape is None:
        raise Mismatch(f"the tensor {key} does not belong to this layer")
    if tensor.dtype not in dtypes:
        raise Mismatch(f"the tensor {key} has the dtype {tensor.dtype}")
    if list(tensor.shape) != shape if exactly else tensor.numel() != math.prod(shape):
        raise Mismatch(f"the tensor {key} has the shape {list(tensor.shape)}, which does not fit {shape}")
