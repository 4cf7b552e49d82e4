"""What the four layers with GEMMs share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .arguments import Device, check_choice, check_eps, check_input, check_size, check_switch
from .call import Call
from .fp8_gemm import Fp8Options
from .fp8_layer import Fp8Layer
from .handoff import Backlog, HandOff
from .layer import Init, zeros
from .norm import NORMALIZATIONS, gamma_init, normalize
from .parallel import Group, Sharding, bias_tags, replicated_tags, sharded_tags
from .precision import autocast_dtype
from .recording import Note


@dataclass(frozen=True)
class WeightInit:
    """API-10: `method`, or normal(0, 0.023), under the caller's tracker of random states if there is one."""

    method: Init | None
    get_tracker: Callable[[], Any] | None
    tracker_name: str | None = None

    def __post_init__(self) -> None:
        if self.method is not None and not callable(self.method):
            raise TypeError(f"an init_method must be a function that fills a tensor, not {self.method!r}")

    def __call__(self, weight: Tensor) -> None:
        names = () if self.tracker_name is None else (self.tracker_name,)
        for matrix in weight.unbind() if weight.ndim == 3 else [weight]:
            with nullcontext() if self.get_tracker is None else self.get_tracker().fork(*names):
                if self.method is None:
                    matrix.normal_(0.0, 0.023)
                else:
                    self.method(matrix)


class GemmLayer(Fp8Layer):
    def __init__(
        self,
        *,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        tp_group: Group,
        tp_size: int,
        sequence_parallel: bool,
        device: Device,
        params_dtype: torch.dtype | None,
        name: str | None,
    ) -> None:
        super().__init__(device, params_dtype)
        self.name = name
        self.use_bias = bias
        self.return_bias = return_bias
        self.apply_bias = bias and not return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.tp_group = tp_group
        self.tp_size = check_size("tp_size", tp_size) if tp_group is None else dist.get_world_size(tp_group)
        self.sequence_parallel = sequence_parallel and self.tp_size > 1
        self.activation_dtype: torch.dtype | None = None
        self.wgrad_accumulation_and_reduce_hooks: list[Callable[[], Any]] = []
        self._backlog = Backlog()

    def _declare_weights(self, shapes: Mapping[str, tuple[int, ...]], init: Init, mode: str | None) -> None:
        self._gemm_weights += shapes
        self._declare(shapes, init, sharded_tags(1 if mode == "row" else 0) | self._delay_tags())

    def _declare_biases(self, shapes: Mapping[str, tuple[int, ...]], mode: str | None) -> None:
        if self.use_bias:
            self._declare(shapes, zeros, bias_tags(mode, self.sequence_parallel) | self._delay_tags())
            return
        for name in shapes:  # API-7: not None, and not a parameter.
            setattr(self, name, torch.empty(0, dtype=self.params_dtype, device=self._first_device))

    def _delay_tags(self) -> dict[str, Any]:
        """DDP-7: tells Megatron that `backward_dw()` fires this parameter's hook."""
        return {"skip_backward_post_hook": True} if self.delay_wgrad_compute else {}

    def _begin(self, inp: Tensor, features: str, options: Fp8Options) -> Call:
        """Check `inp` against the width in the attribute `features`, and decide all that forward decides."""
        check_input("inp", inp, (getattr(self, features),), features)
        is_first_microbatch = options.is_first_microbatch
        check_switch("is_first_microbatch", is_first_microbatch)
        imposed = autocast_dtype(inp)
        self._check_parameters(inp, None if imposed else inp.dtype)
        self.activation_dtype = dtype = imposed or inp.dtype

        weights = {name: getattr(self, name) for name in self._gemm_weights}
        backlog = self._backlog if self.delay_wgrad_compute else None
        handoff = HandOff(weights, dtype, self.fuse_wgrad_accumulation, is_first_microbatch, backlog)
        fp8 = self._begin_fp8(inp, dtype, options, needs_wgrad=bool(handoff.trainable))
        note = Note.begin(self)
        operands = {name: note(name, weight) for name, weight in handoff.operands(weights).items()}
        return Call(dtype, operands, handoff, note, [gemm.stage for gemm in self._gemms], fp8)

    def _tensors(self, names: Sequence[str]) -> list[Tensor]:
        return [getattr(self, name) for name in names]

    def _sharding(self, mode: str | None) -> Sharding:
        if mode is None or self.tp_size == 1:
            return Sharding()
        if self.tp_group is None:
            raise RuntimeError(f"tp_size is {self.tp_size}: call set_tensor_parallel_group() before forward")
        return Sharding(mode, self.tp_group, self.sequence_parallel)

    def set_tensor_parallel_group(self, tp_group: Group) -> None:
        """Give the group to a layer that was built with `tp_size` alone."""
        if tp_group is not None and (size := dist.get_world_size(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but the layer was built for tp_size={self.tp_size}")
        self.tp_group = tp_group

    def need_backward_dw(self) -> bool:
        """Whether this layer's weight gradients wait for `backward_dw()`."""
        return self.delay_wgrad_compute

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Call `hook()` after each microbatch that `backward_dw()` finishes."""
        self.wgrad_accumulation_and_reduce_hooks.append(hook)

    def backward_dw(self) -> None:
        """Finish the weight gradients of the oldest waiting microbatch, if there is one (DW-1)."""
        writes = self._backlog.take()
        if not writes:
            return
        for write in writes:
            write.run()
        for hook in self.wgrad_accumulation_and_reduce_hooks:
            hook()


class NormGemmLayer(GemmLayer):
    """A layer that begins with a norm, and may return the norm's output too."""

    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None

    def _declare_norm(self, width: int, normalization: str, eps: float, zero_centered_gamma: bool) -> None:
        check_choice("normalization", normalization, NORMALIZATIONS)
        self.normalization = normalization
        self.eps = check_eps(eps)
        self.zero_centered_gamma = zero_centered_gamma
        tags = replicated_tags(self.sequence_parallel)
        self._declare({"layer_norm_weight": (width,)}, gamma_init(zero_centered_gamma), tags)
        if normalization == "LayerNorm":
            self._declare({"layer_norm_bias": (width,)}, zeros, tags)
        else:
            self.layer_norm_bias = None

    def _normalize(self, call: Call, x: Tensor) -> Tensor:
        gamma, beta = self.layer_norm_weight, self.layer_norm_bias
        y = normalize(x, gamma, beta, self.eps, self.zero_centered_gamma, call.note.within("norm"))
        return call.note("ln_out", y)


def pack(out: Tensor, *extras: tuple[bool, Any]) -> Any:
    """API-8: `out` alone, or a tuple of it and each (wanted, value) that is wanted."""
    wanted = [value for is_wanted, value in extras if is_wanted]
    return (out, *wanted) if wanted else out
