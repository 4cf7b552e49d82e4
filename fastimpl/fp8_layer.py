"""The FP8 side of a GEMM layer as a module: its state, weights that are stored quantized, and checkpoints."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fastimpl import extra_state
from fastimpl.fp8_state import Fp8State, Gemms, SlotQuantizer, WeightCache
from fastimpl.fp8_weights import check_shape
from fastimpl.layer import Layer
from fastimpl.parameters import Declaration, Layout
from fastimpl.projection import Site
from fastimpl.quantized_tensor import QuantizedTensor, from_values
from fastimpl.region import current
from fastimpl.scaling import Scaling


class Fp8Layer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self._sites: list[Site] = []
        self._fp8 = Fp8State()
        self._storage = current.storage

    def _add_site(self, site: Site) -> Site:
        if self._storage is not None:
            if site.weight.layout is Layout.PIECES and len(site.weight.names) > 1:
                raise RuntimeError("parameters_split cannot cut a weight that quantized_model_init stores")
            check_shape(site, self._storage.recipe)
        self._sites.append(site)
        self._fp8.gemms += site.weight.experts or 1
        return site

    @property
    def fp8(self) -> bool:
        """Whether the latest forward call ran in FP8."""
        return self._fp8.last_call_was_fp8

    @property
    def fp8_meta(self) -> dict[str, Scaling]:
        """Under delayed scaling, "scaling_fwd" and "scaling_bwd", each with `scale` and `amax_history`."""
        return self._fp8.scalings

    @property
    def _fp8_workspaces(self) -> WeightCache:
        return self._fp8.cache

    def _initialize(self, declaration: Declaration, index: int, parameter: Tensor) -> None:
        site = next((site for site in self._sites if site.weight is declaration), None)
        if site is None or self._storage is None:
            super()._initialize(declaration, index, parameter)
            return
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        super()._initialize(declaration, index, values)
        recipe, keep_values = self._storage
        self._fp8.adopt(recipe, values.device)
        if isinstance(parameter, QuantizedTensor):
            parameter.quantize_(values)
        else:
            stacked = declaration.layout is Layout.STACKED
            gemms = Gemms(site.position + index, declaration.experts if stacked else 1)
            quantizer = SlotQuantizer(self._fp8, recipe, "weight", gemms)
            rule = quantizer.rule()._replace(columnwise=torch.is_grad_enabled())  # FP-14
            parameter = torch.nn.Parameter(
                from_values(values, rule, quantizer, stacked), parameter.requires_grad
            )
            setattr(self, declaration.names[index], parameter)
        if keep_values:
            vars(parameter)["init_values"] = values.cpu()

    def _stored_parameters(self) -> dict[str, QuantizedTensor]:
        registered: dict[str, Any] = self._parameters
        return {name: p for name, p in registered.items() if isinstance(p, QuantizedTensor)}

    def _stored_matrices(self) -> Iterator[tuple[str, QuantizedTensor, str, int | None]]:
        """Each GEMM's stored weight: its key, its value, and the parameter and expert that hold it."""
        for site in self._sites:
            for name in site.weight.names:
                weight = self._parameters.get(name)
                if not isinstance(weight, QuantizedTensor):
                    continue
                if weight.forms.stacked:
                    for i in range(len(weight)):
                        expert = QuantizedTensor(weight.forms.expert(i), weight.shape[1:], weight.dtype)
                        yield f"{name}{i}", expert, name, i
                else:
                    yield name if site.weight.experts else site.name, weight.detach(), name, None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and its kin. Stored weights keep their bytes, where torch alone would dequantize them."""
        stored = self._stored_parameters()
        registered: dict[str, Any] = self._parameters
        registered.update(dict.fromkeys(stored))
        try:
            super()._apply(fn, recurse)
        finally:
            registered.update(stored)
        for name, weight in stored.items():
            like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
            if (like.dtype, like.device) != (weight.dtype, weight.device):
                registered[name] = _moved(weight, like, fn)
        if self._fp8.kind is not None:
            self._fp8.move(self._device())
        return self

    def _device(self) -> torch.device:
        """Where the FP8 state belongs. For a layer on the meta device it waits on the CPU."""
        weight = self._sites[0].weight.fetch(self)[0]
        return torch.device("cpu") if weight.is_meta else weight.device

    def get_extra_state(self) -> Any:
        return extra_state.save(self._fp8, {key: weight for key, weight, _, _ in self._stored_matrices()})

    def set_extra_state(self, state: Any) -> None:
        saved = extra_state.checked(state, self._fp8.gemms)
        if saved:
            extra_state.load_scales(self._fp8, saved, self._device())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # Dequantized, so that any layer can load them.
            for name, weight in self._stored_parameters().items():
                destination[prefix + name] = weight.plain(weight.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        saved = extra_state.checked(state_dict.get(prefix + "_extra_state"), self._fp8.gemms)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        for key, weight, name, expert in self._stored_matrices() if saved else ():
            values = state_dict.get(prefix + name)
            if values is not None and values.shape == getattr(self, name).shape:
                extra_state.load_bytes(weight, saved, key, values if expert is None else values[expert])


def _moved(weight: QuantizedTensor, like: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """As in torch, it is the same object wherever that is possible, since an optimizer may hold it."""
    forms = weight.forms.mapped(lambda tensor: tensor.to(like.device))
    moved: Tensor = QuantizedTensor(forms, weight.shape, like.dtype)
    grad, weight.grad = weight.grad, None
    if torch._has_compatible_shallow_copy_type(weight, moved):
        torch._C.TensorBase.data.__set__(weight, moved)  # type: ignore[attr-defined]
        moved = weight
    else:
        moved = torch.nn.Parameter(moved, weight.requires_grad)
    vars(moved).update(vars(weight) | {"forms": forms})
    if grad is not None:
        moved.grad = fn(grad)
    return moved
