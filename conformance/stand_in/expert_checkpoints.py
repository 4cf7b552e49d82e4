"""`GroupedLinear` with the FP8 state that Megatron-Core expects: a pickle, which it cuts up by expert.

The other layers' state is opaque to it, so they keep our format. This one reads both.
"""

import collections
import io
import pickle
from collections.abc import Mapping, MutableMapping
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from conformance.stand_in import recipes

_ROLES = {"scale_fwd": 3, "amax_history_fwd": 3, "scale_bwd": 2, "amax_history_bwd": 2}
_VARIABLES = "extra_fp8_variables"

# A layer's slots go expert by expert, as Transformer Engine's do, but Megatron-Core cuts them as if they went
# role by role. So they are saved in that order, with this mark, and survive another expert-parallel size.
_BY_ROLE = "slots_by_role"


def grouped_linear(package: ModuleType, recipe_classes: Mapping[str, type]) -> type:
    class GroupedLinear(package.GroupedLinear):  # type: ignore[name-defined]
        fp8_calibration = False  # Calibrating makes slots, and `fp8_checkpoint` tells of those.

        def init_fp8_metadata(self, num_gemms: int = 1) -> None:
            """Megatron-Core calls it before loading, and then puts the saved recipe in `fp8_meta`."""
            if num_gemms != self.num_gemms:
                raise ValueError(f"num_gemms is {num_gemms}, but the layer has {self.num_gemms}")
            self._loading: dict[str, Any] = {}

        @property
        def fp8_meta(self) -> MutableMapping[str, Any]:
            slots = super().fp8_meta
            if slots:
                history = slots["scaling_fwd"].amax_history
                recipe = recipe_classes["DelayedScaling"](amax_history_len=len(history))
            else:  # The other recipes have no state, so a checkpoint need not tell them apart.
                recipe = recipe_classes["Float8CurrentScaling"]()
            has_state = bool(slots) or self._fp8.storage is not None
            described = {"fp8_checkpoint": has_state, "recipe": recipe}
            return collections.ChainMap(getattr(self, "_loading", {}), described, slots)

        def get_extra_state(self) -> Tensor:
            ours, meta = super().get_extra_state(), self.fp8_meta
            if not (self.fp8 or meta["fp8_checkpoint"]):
                return ours
            return _pickled(ours, meta["recipe"], self.num_gemms)

        def set_extra_state(self, state: Any) -> None:
            super().set_extra_state(_in_our_format(state, self.num_gemms))

        def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
            """The hooks go first, since Megatron-Core's joins the experts' pickles."""
            hooks, self._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks, {}  # type: ignore[has-type]
            try:
                for hook in hooks.values():
                    hook(state_dict, prefix, *args)
                self._loading = {}
                if (key := f"{prefix}_extra_state") in state_dict:
                    state_dict[key] = _in_our_format(state_dict[key], self.num_gemms)
                super()._load_from_state_dict(state_dict, prefix, *args)
            finally:
                self._load_state_dict_pre_hooks = hooks

    GroupedLinear.__module__, GroupedLinear.__qualname__ = "transformer_engine.pytorch", "GroupedLinear"
    return GroupedLinear


def _pickled(ours: Tensor, recipe: recipes.Recipe, experts: int) -> Tensor:
    tensors = safetensors.torch.load(_bytes(ours)) if len(ours) else {}
    for key in _ROLES.keys() & tensors.keys():
        tensors[key] = _transposed(tensors[key], experts)
    variables = {"num_gemms": experts, _BY_ROLE: True}
    return _tensor(pickle.dumps({**tensors, "recipe": recipe, _VARIABLES: variables}))


def _in_our_format(state: Any, experts: int) -> Any:
    """Whatever is no pickle is left to the layer, which loads it or says what is wrong."""
    if not (isinstance(state, Tensor) and state.dtype == torch.uint8 and _is_pickle(data := _bytes(state))):
        return state
    try:
        saved = _TensorUnpickler(io.BytesIO(data)).load()
        tensors = {key: value.contiguous() for key, value in saved.items() if isinstance(value, Tensor)}
        for key in _ROLES.keys() & tensors.keys() if saved[_VARIABLES].get(_BY_ROLE) else ():
            tensors[key] = _transposed(tensors[key], _ROLES[key])
    except Exception as error:
        raise RuntimeError(f"_extra_state is a damaged pickle for {experts} experts: {error!r}") from error
    if not tensors:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return _tensor(safetensors.torch.save({"version": torch.tensor(1, device="cpu")} | tensors))


def _is_pickle(data: bytes) -> bool:
    """Ours begins with the length of its header in eight bytes, and so with zeros in the fourth to eighth."""
    return data.startswith(pickle.PROTO) and any(data[3:8])


def _transposed(slots: Tensor, rows: int) -> Tensor:
    """The last dimension, taken as a matrix of so many rows."""
    return slots.unflatten(-1, (rows, -1)).mT.flatten(-2).contiguous()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class _TensorUnpickler(pickle.Unpickler):
    """Rebuilds tensors and plain data. It imports and runs nothing that a pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        return {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
            "torch.storage._load_from_bytes": _load_storage,
        }.get(f"{module}.{name}", _Unread)


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


class _Unread:
    """Takes the place of any other object, such as a recipe."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass
