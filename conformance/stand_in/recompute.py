"""`transformer_engine.pytorch.distributed`: checkpoints, and the random states that they replay."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_in_region = ContextVar("in_region", default=False)


class CudaRNGStatesTracker:
    """Named states of the current GPU's generator, so that ranks can draw alike or differently at will."""

    def __init__(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: dict[str, Tensor]) -> None:
        self.states_ = states

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"the tracker already has the name {name!r} or the seed {seed}")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator("cuda").manual_seed(seed).get_state()

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        if name not in self.states_:
            raise KeyError(f"the tracker has no state named {name!r}")
        outer = torch.cuda.get_rng_state()
        torch.cuda.set_rng_state(self.states_[name])
        try:
            yield
        finally:
            self.states_[name] = torch.cuda.get_rng_state()
            torch.cuda.set_rng_state(outer)


@contextlib.contextmanager
def activation_recompute_forward(
    activation_recompute: bool = False, recompute_phase: bool = False
) -> Iterator[None]:
    """Marks a region that the caller runs twice itself.

    Recipes without state need nothing more. Under delayed scaling a layer refuses the second run.
    """
    token = _in_region.set(activation_recompute)
    try:
        yield
    finally:
        _in_region.reset(token)


def functions(package: ModuleType) -> dict[str, Any]:
    def checkpoint(
        function: Callable[..., Any],
        *args: Any,
        distribute_saved_activations: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: object = None,
        **kwargs: Any,
    ) -> Any:
        """`tp_group` serves only `distribute_saved_activations`."""
        if distribute_saved_activations:
            raise NotImplementedError("distribute_saved_activations=True is not supported")
        for name in ("context_fn", "debug", "determinism_check"):
            if name in kwargs:
                raise NotImplementedError(f"checkpoint's {name} is not supported")
        if get_rng_state_tracker is not None:
            function = _drawing_alike(function, get_rng_state_tracker())
        return package.checkpoint(activation_recompute_forward(True)(function), *args, **kwargs)

    return {
        "CudaRNGStatesTracker": CudaRNGStatesTracker,
        "activation_recompute_forward": activation_recompute_forward,
        "checkpoint": checkpoint,
        "is_fp8_activation_recompute_enabled": _in_region.get,
    }


def _drawing_alike(function: Callable[..., Any], tracker: Any) -> Callable[..., Any]:
    """Every later call draws from the tracker what the first drew, and leaves the tracker as it was."""
    first: list[dict[str, Any]] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        now = tracker.get_states()
        if not first:
            first.append(now)
            return function(*args, **kwargs)
        tracker.set_states(dict(first[0]))
        try:
            return function(*args, **kwargs)
        finally:
            tracker.set_states(now)

    def is_live(state: object) -> bool:
        return isinstance(state, torch.Generator)

    if any(map(is_live, tracker.get_states().values())):
        raise NotImplementedError("checkpoint cannot replay a tracker whose states are for CUDA graphs")
    return call
