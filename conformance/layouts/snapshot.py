"""What a step changes besides the parameters, so that it can be run again from the same start."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn

_GRADIENTS = ("grad", "main_grad")


class Snapshot:
    """Its copies are on the CPU."""

    def __init__(self, model: nn.Module) -> None:
        self._gradients = [
            (parameter, name, getattr(parameter, name))
            for parameter in model.parameters()
            for name in _GRADIENTS
            if hasattr(parameter, name)
        ]
        buffers = nn.Module.buffers(model)  # Megatron-Core's wrapper has an attribute of that name.
        tensors = [*buffers, *(tensor for *_, tensor in self._gradients if tensor is not None)]
        self._values = [(tensor, _local(tensor).to("cpu", copy=True)) for tensor in tensors]
        self._extra_states = [
            (module, copy.deepcopy(module.get_extra_state()))
            for module in model.modules()
            if type(module).set_extra_state is not nn.Module.set_extra_state
        ]
        self._random = random_states()

    @torch.no_grad()
    def restore(self) -> None:
        for parameter, name, tensor in self._gradients:
            setattr(parameter, name, tensor)
        for tensor, values in self._values:
            _local(tensor).copy_(values)
        for module, state in self._extra_states:
            module.set_extra_state(state)
        states = dict(self._random)
        torch.set_rng_state(states.pop("cpu"))
        if "cuda" in states:
            torch.cuda.set_rng_state(states.pop("cuda"))
        if states:
            _tracker().set_states(states)


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def random_states() -> dict[str, Any]:
    """torch's, and those of Megatron-Core's tracker."""
    states = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        states["cuda"] = torch.cuda.get_rng_state()
    return states | (_tracker().get_states() if _tracker() else {})


def same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return all(torch.equal(state, second[key]) for key, state in first.items() if isinstance(state, Tensor))


def _tracker() -> Any:
    return getattr(sys.modules.get("megatron.core.tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)
