"""Runs any PyTorch code in float64, with or without rounding noise, while the code sees its own dtypes.

Each floating-point storage gets a float64 twin, and every operator computes on the twins. Feeding float64
inputs instead would not do: references call `.float()`, close over fp32 tensors, and ask `finfo` for an eps.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.anylayer import op_kinds as kinds
from conformance.anylayer.grouped_mm import grouped_mm
from conformance.anylayer.rounding import FP32, Noise, Precision, underflow, unit
from conformance.virtual_gpu.operations import is_wrapper, run_as

_WIDE = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), torch.float64)
_WIDE |= dict.fromkeys((torch.complex64, torch.complex128), torch.complex128)
_ALIASING = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set", "record_stream")

# The dtypes of an operator's results, by the types of its arguments. Learnt by running it once as it is.
_result_dtypes: dict[tuple[Any, ...], list[torch.dtype | None]] = {}


@dataclass
class _Twin:
    values: Tensor  # the whole storage, flat
    dtype: torch.dtype
    # The coarsest precision among the tensors that it was computed from. A subject may keep any inner value
    # in that precision, but has no reason to round, say, fp32 rotary angles because the queries are bf16.
    unit: float


def _has_twin(value: Any) -> bool:
    """A wrapper has no storage, and reading one ends the process."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and value.dtype in _WIDE and not is_wrapper(type(value))


@contextlib.contextmanager
def plain_kernels() -> Iterator[None]:
    """Fused attention, cuDNN and oneDNN lack float64, or hide their inner roundings."""
    cudnn, onednn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(onednn)


class NumpyWatch(TorchFunctionMode):
    """Notices values that leave torch, where neither float64 nor noise can follow them."""

    left = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left |= func in (Tensor.numpy, Tensor.__array__) and _has_twin(args[0]) and args[0].numel() > 1
        return func(*args, **kwargs or {})


class DetachedMaxima(TorchFunctionMode):
    """Keeps gradients from flowing through a maximum over a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.amax, torch.max, Tensor.amax, Tensor.max) and args:
            reduces = not any(isinstance(other, Tensor) for other in (*args[1:], *(kwargs or {}).values()))
            args = (args[0].detach(), *args[1:]) if reduces else args
        return func(*args, **kwargs or {})


class Float64Mode(TorchDispatchMode):
    def __init__(self, precision: Precision, noise: Noise | None = None) -> None:
        super().__init__()
        self.precision, self.noise = precision, noise
        self.narrowed: set[torch.dtype] = set()  # casts to less precision than the inputs have
        self.decides = False  # whether some operator had a kink
        self._maximum = self._logit = 0.0  # see _logsumexp_error
        self._twins: weakref.WeakKeyDictionary[Any, _Twin] = weakref.WeakKeyDictionary()

    def wide(self, tensor: Tensor) -> Tensor:
        """The float64 view of a tensor. Call it with the mode off."""
        if not _has_twin(tensor):
            return tensor
        flat = self._twin(tensor).values
        if tensor.is_complex():
            flat = flat.view(torch.complex128)
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def disturb(self, tensor: Tensor) -> None:
        """Moves an input or a parameter, if the noise asks for that."""
        noise = self.noise
        if not noise or not _has_twin(tensor):
            return
        twin = self._twin(tensor)
        if noise.rounds_inputs:
            # A 1 is a label or a mask, and was never rounded.
            twin.values = twin.values.where(twin.values.abs() == 1, noise.rounded(twin.values, "", twin.unit))
        elif noise.by_position and tensor.requires_grad and not noise.keeps_ties:
            # By far less than a rounding, but enough to part the values that are equal.
            twin.values = noise.rounded(twin.values, "ties", max(twin.unit / 1024, unit(torch.float64)))

    def _passed_on(self, tensor: Tensor) -> float:
        """The precision that what is computed from `tensor` inherits."""
        inherited = self._twin(tensor).unit
        return min(inherited, FP32) if self.noise and self.noise.as_written else inherited

    def _twin(self, tensor: Tensor) -> _Twin:
        storage, dtype = tensor.untyped_storage(), tensor.dtype.to_real()
        twin = self._twins.get(storage)
        if twin is None or twin.dtype != dtype or twin.values.numel() != storage.nbytes() // dtype.itemsize:
            flat = torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)
            twin = self._twins[storage] = _Twin(flat.to(torch.float64, copy=True), dtype, unit(dtype))
        return twin

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # it goes first, and its operators on plain tensors come here
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        if name in kinds.DECOMPOSED and func in decomposition_table:
            decides = self.decides  # these are smooth, though their formulas take maxima
            with self:
                result = decomposition_table[func](*args, **kwargs)
                if "softmax_backward" in name:
                    result = self._through_maximum(name, result, *args)
            self.decides = decides
            return result
        if name == "_grouped_mm":
            with self:
                return grouped_mm(*args, **kwargs)
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _ALIASING:
            return func(*args, **kwargs)
        self.decides |= name in kinds.DECIDING or name in kinds.KINKED
        return run_as(func, args, kwargs, functools.partial(self._compute, func, name))

    def _through_maximum(
        self, name: str, grad: Tensor, _: Tensor, output: Tensor, dim: int, *__: Any
    ) -> Tensor:
        """A softmax that subtracts the maximum in autograd's sight sends the row's total gradient there.

        That total is zero but for the rounding errors of the whole row.
        """
        if not self.noise or not grad.numel():
            return grad
        weights = output.exp() if "log" in name else output
        near = weights >= 0.9 * weights.amax(dim, keepdim=True)
        return torch.where(near, grad + grad.sum(dim, keepdim=True), grad)

    def _compute(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        leaves = _leaves((args, *kwargs.values()))
        inherited = max((self._passed_on(leaf) for leaf in leaves if _has_twin(leaf)), default=0.0)
        if written := _written(func, args, kwargs):
            return self._compute_in_place(func, name, args, kwargs, written, inherited)
        key = (func, torch.get_default_dtype(), *kwargs, *map(_type_of, leaves))
        if key not in _result_dtypes:
            results = _leaves(func(*args, **kwargs))
            _result_dtypes[key] = [result.dtype if _has_twin(result) else None for result in results]
        dtypes = _result_dtypes[key]
        coarsest = max(inherited, self.precision.everywhere, *(unit(d) for d in dtypes if d), 0.0)
        if name == "_to_copy" and _has_twin(args[0]):
            self._note_cast(kwargs.get("dtype") or args[0].dtype, inherited)
        result, terms = self._call(func, name, args, kwargs, coarsest)
        remaining = iter(dtypes)

        def narrow(value: Any) -> Any:
            dtype = next(remaining, None)
            if dtype is None or not _has_twin(value):
                return value
            value = self._round_result(name, value.to(_WIDE[dtype]), args, dtype, inherited, terms)
            return self._adopt(value, dtype, inherited or min(unit(dtype), FP32))

        return _map(narrow, result)

    def _compute_in_place(
        self, func: Any, name: str, args: Any, kwargs: Any, written: list[Tensor], inherited: float
    ) -> Any:
        if "out" in kwargs and not kwargs["out"].numel():
            func(*args, **kwargs)  # gives it its size
        if name == "copy" and _has_twin(args[1]):
            inherited = self._passed_on(args[1])
        coarsest = max(inherited, self.precision.everywhere)
        _, terms = self._call(func, name, args, kwargs, coarsest, written)
        for tensor in filter(_has_twin, written):
            wide, twin = self.wide(tensor), self._twin(tensor)
            wide.copy_(self._round_result(name, wide, args, tensor.dtype, inherited, terms))
            tensor.data.copy_(wide)
            twin.unit = max(twin.unit, inherited)
        returns = len(func._schema.returns)
        return None if not returns else written[0] if returns == 1 else tuple(written)

    def _call(
        self, func: Any, name: str, args: Any, kwargs: Any, coarsest: float, written: Any = ()
    ) -> tuple[Any, int]:
        """Runs the operator on the twins. Also gives the number of terms in each of its sums."""

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return _WIDE.get(value, value)
            return self.wide(value) if isinstance(value, Tensor) else value

        wide_args, wide_kwargs = _map(widen, args), {key: _map(widen, value) for key, value in kwargs.items()}
        if name in kinds.PROBABILITIES:
            low = 1 if name.endswith("backward") else 0
            wide_args = [a.clamp(0, 1) if low <= i < low + 2 else a for i, a in enumerate(wide_args)]
        counts = kwargs.get("dtype") in (torch.int32, torch.int64)  # as in cumsum(histogram, dtype=...)
        if not self.noise or counts or name in kinds.EXACT or name in kinds.CASTS:
            return func(*wide_args, **wide_kwargs), 1
        size = 0
        if name not in kinds.MATMULS and torch.Tag.pointwise not in func.tags and not written:
            size = next((r.numel() for r in _leaves(func(*wide_args, **wide_kwargs)) if _has_twin(r)), 0)
        terms = kinds.summed_terms(name, args, size) if size or name in kinds.MATMULS else 1
        noisy = [
            self._round_operand(name, position, arg, wide, coarsest, terms)
            if _has_twin(arg) and not any(arg is tensor for tensor in written)
            else wide
            for position, (arg, wide) in enumerate(zip(args, wide_args, strict=True))
        ]
        return func(*noisy, **wide_kwargs), terms

    def _round_operand(
        self, name: str, position: int, operand: Tensor, wide: Tensor, coarsest: float, terms: int
    ) -> Tensor:
        """Stands for the roundings inside the operator, and for those of an equivalent formula."""
        assert self.noise
        finer = self._twin(operand).unit < coarsest
        as_it_is = name in kinds.BASIC or kinds.MATMULS.get(name, position) != position
        as_it_is &= name not in kinds.ADDITIONS or coarsest > FP32
        if name in kinds.PROBABILITIES or (as_it_is and not finer):
            return wide
        if self.noise.keeps_ties and self.noise.by_position:
            return wide
        least = self.precision.matmuls if name in kinds.MATMULS else 0.0
        error = _error(max(coarsest, least), 0 if as_it_is else terms / 2)
        return self.noise.rounded(wide, f"{name} operand {0 if self.noise.keeps_ties else position}", error)

    def _round_result(
        self, name: str, value: Tensor, args: Any, dtype: torch.dtype, inherited: float, terms: int
    ) -> Tensor:
        if name in kinds.UNWRITTEN:
            return value.fill_(math.nan)  # what a foreign kernel writes there never reaches the twin
        inherited = max(inherited, self.precision.everywhere)
        if not self.noise:
            return value
        logsumexp = self._logsumexp_error(name, value)
        if name in kinds.EXACT:
            return value
        absolute: Any = underflow(dtype) if dtype == torch.float16 else 0.0
        if name in kinds.CASTS:
            narrows = unit(dtype) > inherited > 0
            return (
                self.noise.rounded(value, name, unit(dtype) * narrows, absolute)
                if narrows or absolute
                else value
            )
        coarsest = max(inherited, unit(dtype))
        if name in kinds.CANCELLING and not (self.noise.as_written and name in kinds.CAREFUL):
            absolute = absolute + self._cancelled(name, args, coarsest) * _error(coarsest, 0)
        # Constants and approximate functions err in one direction, in fp32; so does truncation to TF32.
        constants = [arg for arg in args if isinstance(arg, float | int)]
        shared = 2 * min(coarsest, FP32) if constants or name not in kinds.BASIC else 0.0
        if name in kinds.MATMULS:
            shared = max(shared, self.precision.matmuls)
        error = math.hypot(_error(coarsest, terms / 3), logsumexp * min(coarsest, FP32))
        return self.noise.rounded(value, f"{name} {constants}", error, absolute, shared)

    def _logsumexp_error(self, name: str, value: Tensor) -> float:
        """For the sum that follows a maximum and an exp: its error in unit roundoffs, if kept as a logarithm.

        Kernels store max + log(sum), whose rounding grows with the logits.
        """
        if name in ("amax", "max") and value.numel():
            self._maximum = float(value.abs().nan_to_num(0.0, 0.0).max().clamp(max=1000))
        elif name == "exp":
            self._logit, self._maximum = self._maximum, 0.0
        elif name == "sum":
            logit, self._logit = self._logit, 0.0
            return logit
        return 0.0

    def _cancelled(self, name: str, args: Any, coarsest: float) -> Tensor:
        """The size of the terms that cancel in an activation. Beyond 6 they saturate, and are exact again."""
        first = self.wide(args[0]).abs().nan_to_num(0.0, 0.0)
        if name.endswith("backward"):
            x = next(self.wide(arg) for arg in args[1:] if isinstance(arg, Tensor))
            return first * (1 + x.abs().clamp(max=6).square() / 4)
        typical = first.square().mean().sqrt().clamp(min(FP32 / coarsest, 1.0), 1.0)
        return typical.maximum(first.clamp(max=6) / 2) if name in ("gelu", "silu", "mish") else typical

    def _note_cast(self, dtype: torch.dtype, inherited: float) -> None:
        if dtype not in _WIDE:
            self.decides = True  # a cast to an integer or to FP8 is a staircase
        elif unit(dtype) > max(inherited, self.precision.everywhere):
            self.narrowed.add(dtype)

    def _adopt(self, value: Tensor, dtype: torch.dtype, inherited: float) -> Tensor:
        """The tensor that the code sees, with `value` as its twin."""
        visible = value.to(dtype, copy=True)
        flat = torch.empty_strided(visible.shape, visible.stride(), dtype=value.dtype, device=value.device)
        flat = flat.copy_(value).as_strided((value.numel(),), (1,)).view(torch.float64)
        self._twins[visible.untyped_storage()] = _Twin(flat, dtype.to_real(), inherited)
        return visible


def _error(coarsest: float, partial_sums: float) -> float:
    """One rounding, and those of a running sum in fp32, in the worst order: one term after another.

    In fp32 the first is tripled, since library functions and GPU division are not correctly rounded.
    """
    accumulator = min(coarsest, FP32)
    return math.sqrt(max(coarsest, 3 * accumulator) ** 2 + partial_sums * accumulator**2)


@functools.cache
def _is_composite(func: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(key)


# An operator's arguments nest only lists and tuples. torch's pytree would double the time of a run.
def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    return function(value)


def _leaves(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list | tuple) else [value]


def _type_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.dim() == 0, value.device.type, value.layout
    return value if isinstance(value, torch.dtype | bool | str) else type(value)


def _written(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    found: list[Tensor] = []
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            found += [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]
    return found
