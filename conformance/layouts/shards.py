"""Which part of which whole parameter a rank holds, by the marks that Megatron-Core and its kin set."""

import collections
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from conformance.layouts import sketches

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.|$)|(?<=weight)\d+$|(?<=bias)\d+$")


@dataclass(frozen=True)
class Groups:
    """Each is the ranks of this rank's group."""

    tensor: list[int]
    expert: list[int]
    expert_tensor: list[int]
    context: list[int]

    @classmethod
    def find(cls, tensor_group: Any, expert_group: Any) -> "Groups":
        """Those given, or else Megatron-Core's."""
        groups = [tensor_group, expert_group, tensor_group, None]
        state = sys.modules.get("megatron.core.parallel_state")
        if not any(groups) and state and state.model_parallel_is_initialized():
            if state.get_pipeline_model_parallel_world_size() > 1:
                raise NotImplementedError("a step cannot be recorded under pipeline parallelism")
            kinds = ("tensor_model", "expert_model", "expert_tensor", "context")
            groups = [getattr(state, f"get_{kind}_parallel_group")() for kind in kinds]
        return cls(*(dist.get_process_group_ranks(group) if group else [rank()] for group in groups))

    def __str__(self) -> str:
        sizes = {kind.replace("_", " "): len(ranks) for kind, ranks in vars(self).items()}
        parts = [f"{kind} parallel {size}" for kind, size in sizes.items() if size > 1]
        return ", ".join([f"{world_size()} ranks" if world_size() > 1 else "1 rank", *parts])


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def module_name(name: str) -> str:
    """Without wrappers. A rank's experts go by one name, since their numbers depend on the layout."""
    return _EXPERT_NUMBER.sub("*", _unwrapped(name))


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_expert(parameter: Tensor) -> bool:
    return not getattr(parameter, "allreduce", True)


def is_routed(module: nn.Module) -> bool:
    """Whether it is a layer of Megatron-Core's experts, which leave their communication to the dispatcher."""
    if hasattr(module, "explicit_expert_comm"):
        return bool(module.explicit_expert_comm)
    # Its parallel wrappers of Transformer Engine's `Linear` keep no such flag, but tell the layer no mode.
    return type(module).__name__.endswith("ParallelLinear") and getattr(module, "parallel_mode", "") is None


@dataclass(frozen=True)
class Shard:
    name: str  # the same in every layout
    module: str
    parameter: Tensor
    dim: int = 0
    stride: int = 1  # so many blocks, such as a gate and its values, are each cut up among the ranks
    index: int = 0
    count: int = 1

    @property
    def shape(self) -> list[int]:
        return [
            size * (self.count if dim == self.dim else 1) for dim, size in enumerate(self.parameter.shape)
        ]

    @property
    def gradient(self) -> Tensor | None:
        return getattr(self.parameter, "main_grad", self.parameter.grad)

    def sketch(self, tensor: Tensor | None, banded: bool = False) -> Tensor:
        if tensor is None:
            return torch.zeros((sketches.bands if banded else sketches.bins)(self.shape))
        if hasattr(tensor, "full_tensor"):  # a DTensor
            tensor = tensor.full_tensor()
        places = [np.arange(size) for size in tensor.shape]
        if self.count > 1:
            place, piece = places[self.dim], tensor.shape[self.dim] // self.stride
            places[self.dim] = (place // piece * self.count + self.index) * piece + place % piece
        return sketches.of_parameter(tensor, places, self.shape, banded)


def of_model(model: nn.Module, groups: Groups) -> Iterator[Shard]:
    named = dict(model.named_parameters())
    experts_here = collections.Counter(map(module_name, named))
    paths: dict[str, str] = {}
    for path, parameter in named.items():
        name, owner = _unwrapped(path), path.rpartition(".")[0]
        if (other := paths.setdefault(name, path)) != path:
            raise ValueError(f"{other} and {path} have one name once the wrappers' names are left out")
        if getattr(parameter, "_is_flat_param", False) or getattr(parameter, "_fsdp_flattened", False):
            raise NotImplementedError(f"{path} is part of a flat parameter, which cannot be recorded")
        if is_expert(parameter) and (number := _EXPERT_NUMBER.search(name)):
            first = groups.expert.index(rank()) * experts_here[module_name(path)]
            name = f"{name[: number.start()]}{first + int(number[0])}{name[number.end() :]}"
        module = model.get_submodule(owner)
        ranks = groups.expert_tensor if is_routed(module) or is_expert(parameter) else groups.tensor
        if len(ranks) > 1 and (cut := _cut(module, parameter)):
            yield Shard(name, module_name(owner), parameter, *cut, ranks.index(rank()), len(ranks))
        else:
            yield Shard(name, module_name(owner), parameter)


def reshard(model: nn.Module) -> None:
    """After a forward without a backward, FSDP2 leaves gathered copies in the parameters' places."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def _cut(module: Any, parameter: Any) -> tuple[int, int] | None:
    """The dimension and the stride. Transformer Engine also marks the weights that it does not shard."""
    if getattr(module, "parallel_mode", "") is None and getattr(module, "tp_size", 0) == 1:
        if not is_routed(module):
            return None
        if "RowParallel" in type(module).__name__:  # Megatron-Core has cut it without telling the layer.
            return (1, 1) if parameter.ndim == 2 else None
        return 0, 2 if module.config.gated_linear_unit else 1
    if not getattr(parameter, "tensor_model_parallel", False) or hasattr(parameter, "full_tensor"):
        return None
    return parameter.partition_dim % parameter.ndim, getattr(parameter, "partition_stride", 1)


def gather_gradients(model: Any) -> None:
    """Megatron-Core's distributed optimizer leaves each rank only its own part of `main_grad` reduced."""
    if not getattr(getattr(model, "ddp_config", None), "use_distributed_optimizer", False):
        return
    for buckets in (*model.bucket_groups, *model.expert_parallel_bucket_groups):
        group = buckets.intra_distributed_optimizer_instance_group
        for bucket in buckets.buckets:
            parts = list(bucket.grad_data.chunk(group.size()))
            dist.all_gather(parts, parts[group.rank()].clone(), group)
