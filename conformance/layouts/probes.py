"""Hooks that watch a model's activations for one run of a step, and in a trial round them afresh."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.layouts import shards, sketches, snapshot

OUTPUT, INPUT_GRADIENT = "output", "input gradient"

_FP32, _TF32 = sketches.RESOLUTION, 2.0**-10
# Half a step of E4M3 is 2^-4. A GEMM rounds two operands, and a gradient may be E5M2.
_FP8_INPUT, _FP8_GRADIENT = 2.0**-3, 2.0**-2


class Probes:
    """Trial 0 changes nothing. Trials 2k - 1 and 2k add the same noise with opposite signs.

    So a router's near tie, which another layout may break the other way, is crossed by one of the two.
    """

    def __init__(
        self, trial: int, room: int, kept: set[str] | None = None, in_fp8: set[str] | None = None
    ) -> None:
        """`room` is the bytes for activations. A trial watches those that trial 0 `kept`."""
        self._trial, self._room, self._kept = trial, room, kept
        self.in_fp8 = in_fp8 or set()
        self.modules: dict[str, nn.Module] = {}
        self.widths: dict[str, int] = {}
        self.resolutions: dict[str, float] = {}
        self.left_out: list[str] = []
        self._rows: dict[str, list[Tensor]] = {}
        self.data, self.loss_scale = torch.zeros(2, 3, dtype=torch.float64)
        self.draws = False
        self._first_in_backward: str | None = None
        self._random = snapshot.random_states()

    @functools.cached_property
    def rows(self) -> dict[str, Tensor]:
        return {key: torch.cat(parts) for key, parts in self._rows.items()}

    @contextlib.contextmanager
    def on(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, module in model.named_modules():
                enter, leave = (functools.partial(hook, path) for hook in (self._enter, self._leave))
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, with_kwargs=True))
            yield

    @torch.compiler.disable
    def _enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lists and dicts among the arguments are passed on as they are: the module may fill them."""
        name = shards.module_name(path)
        if not self.modules or module is next(iter(self.modules.values())):  # The model itself.
            self._random = snapshot.random_states()
            first = _first_tensor(tree_leaves((args, kwargs)))
            self.data += 0 if first is None else _moments(first)
        self.modules.setdefault(name, module)
        x = given = _first_tensor([*args, *kwargs.values()])
        if x is None or not _is_plain(x):
            return None
        if self._trial and name in self.in_fp8:
            x = self._noisy(x, name, _FP8_INPUT)
        if x.requires_grad and torch.is_grad_enabled():
            x = x.view_as(x)  # so that the hook sees this module's share of the gradient
            _hook(x, functools.partial(self._passing, INPUT_GRADIENT, name, computes(module)))
        return (
            tuple(x if each is given else each for each in args),
            {key: x if each is given else each for key, each in kwargs.items()},
        )

    @torch.compiler.disable
    def _leave(self, path: str, module: nn.Module, _args: Any, _kwargs: Any, output: Any) -> Any:
        name = shards.module_name(path)
        if module is next(iter(self.modules.values())):
            self.draws |= not snapshot.same(self._random, snapshot.random_states())
        if getattr(module, "fp8", False) is True:
            self.in_fp8.add(name)
        y = _first_tensor(tree_leaves(output))
        if y is None or not _is_plain(y):
            return None
        passed = self._passing(OUTPUT, name, computes(module), y)
        if passed.requires_grad and computes(module):
            _hook(passed, functools.partial(self._arriving, name))
        return (
            None if passed is y else tree_map_only(Tensor, lambda each: passed if each is y else each, output)
        )

    def _passing(self, kind: str, name: str, rounds: bool, tensor: Tensor) -> Tensor:
        key, resolution = f"{kind}/{name}", _resolution(tensor)
        if self._trial and rounds:
            tensor = self._noisy(tensor, key, resolution)
        if key in self.left_out or (self._kept is not None and key not in self._kept):
            return tensor
        rows = self._rows.setdefault(key, [])
        rows.append(sketches.of_rows(tensor))
        self.widths[key], self.resolutions[key] = tensor.shape[-1], resolution
        self._room -= rows[-1].nbytes
        if self._room < 0 and not self._trial:
            self._room += sum(part.nbytes for part in self._rows.pop(key))
            self.left_out.append(key)
        return tensor

    def _arriving(self, name: str, gradient: Tensor) -> Tensor:
        self._first_in_backward = name if self._first_in_backward is None else self._first_in_backward
        if name == self._first_in_backward:
            self.loss_scale += _moments(gradient)
        if self._trial and name in self.in_fp8:
            return self._noisy(gradient, f"gradient/{name}", _FP8_GRADIENT)
        return gradient

    def _noisy(self, tensor: Tensor, key: str, size: float) -> Tensor:
        """Every rank, and a recomputation, draws the same, so that replicas route their tokens alike."""
        pair, sign = (self._trial + 1) // 2, (-1) ** self._trial
        generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(f"{pair} {key}".encode()))
        noise = torch.empty_like(tensor, dtype=torch.float32).uniform_(-size, size, generator=generator)
        return tensor + (sign * noise * tensor.detach().nan_to_num(0, 0, 0)).to(tensor.dtype)


def _first_tensor(values: list[Any]) -> Tensor | None:
    return next((value for value in values if isinstance(value, Tensor)), None)


def _hook(tensor: Tensor, hook: Callable[[Tensor], Tensor]) -> None:
    tensor.register_hook(lambda gradient: None if gradient is None else hook(gradient))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_floating_point() and tensor.ndim > 0 and tensor.shape[-1] > 0


def computes(module: nn.Module) -> bool:
    """Whether it does more than call its children."""
    return not module._modules or bool(module._parameters)


def _resolution(tensor: Tensor) -> float:
    """One step of its dtype. Where sums are no wider than that, their order shows too."""
    step = torch.finfo(tensor.dtype).eps
    if step > _FP32:
        return step
    if step == _FP32 and tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _TF32
    return _FP32 * math.sqrt(tensor.shape[-1])  # A sketch is fp32, so float64 counts as that.


def _moments(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    wide = tensor if tensor.is_floating_point() else tensor.double()
    square = torch.linalg.vector_norm(wide, dtype=torch.float64) ** 2
    return torch.tensor(
        [tensor.numel(), float(wide.sum(dtype=torch.float64)), float(square)], dtype=torch.float64
    )
