"""What the four GEMM layers share: options, parallelism, delayed gradients, and the start of a call."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastimpl import arguments
from fastimpl.arguments import Setting
from fastimpl.delay import WgradQueue
from fastimpl.eager import eager
from fastimpl.fp8_layer import Fp8Layer
from fastimpl.fp8_projection import kind_of
from fastimpl.kernels.groups import Splits
from fastimpl.parallel import GroupHandle, Sharding
from fastimpl.parameters import Declaration, Layout
from fastimpl.projection import Projection, Site

InitMethod = Callable[[Tensor], Any]


def default_init(weight: Tensor) -> None:
    torch.nn.init.normal_(weight, mean=0.0, std=0.023)


class GemmLayer(Fp8Layer):
    activation_dtype: torch.dtype | None

    def __init__(
        self,
        *,
        name: str | None,
        bias: bool,
        return_bias: bool,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        sequence_parallel: bool,
        tp_group: Any,
        tp_size: int,
        get_rng_state_tracker: Callable[[], Any] | None,
        rng_tracker_name: str | None = None,
        overlap_options: dict[str, Any],
    ) -> None:
        super().__init__()
        arguments.refuse_options(type(self).__name__, overlap_options)
        self.name = name
        self.use_bias = bias
        self.return_bias = return_bias
        self.apply_bias = bias and not return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.delay_wgrad_compute = delay_wgrad_compute
        self.activation_dtype = None
        self.tp_size = arguments.positive_int(
            "tp_size", tp_size if tp_group is None else dist.get_world_size(tp_group)
        )
        self.sequence_parallel = bool(sequence_parallel) and self.tp_size > 1
        self.get_rng_state_tracker = get_rng_state_tracker
        self.rng_tracker_name = rng_tracker_name
        self._tp = GroupHandle(tp_group)
        self._wgrad_queue = WgradQueue()
        self.wgrad_accumulation_and_reduce_hooks: list[Callable[[], Any]] = []

    @property
    def tp_group(self) -> Any:
        return self._tp.group

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives a layer that was made with `tp_size` alone its process group."""
        if tp_group is not None and (size := dist.get_world_size(tp_group)) != self.tp_size:
            raise ValueError(f"tp_group has {size} ranks, but the layer was made with tp_size={self.tp_size}")
        self._tp = GroupHandle(tp_group)

    def sharding(self, parallel_mode: str | None) -> Sharding | None:
        """None where a projection in this mode has nothing to communicate."""
        if parallel_mode is None or self.tp_size == 1:
            return None
        if self.tp_group is None:
            raise RuntimeError(
                f"tp_size={self.tp_size} needs a tp_group: call set_tensor_parallel_group first"
            )
        return Sharding(self.tp_group, self.tp_size, parallel_mode == "column", self.sequence_parallel)

    def _rng(self) -> contextlib.AbstractContextManager[Any]:
        if self.get_rng_state_tracker is None:
            return contextlib.nullcontext()
        tracker = self.get_rng_state_tracker()
        return tracker.fork(self.rng_tracker_name) if self.rng_tracker_name else tracker.fork()

    def _weight_declaration(
        self,
        names: list[str],
        shapes: list[tuple[int, ...]],
        init_method: InitMethod | None,
        parallel_mode: str | None,
        layout: Layout = Layout.PIECES,
    ) -> Declaration:
        tags = self._delay_tags() | _partition_tags(1 if parallel_mode == "row" else 0)
        if init_method is not None and not callable(init_method):
            raise TypeError(f"an init_method must be a function that fills a tensor, got {init_method!r}")
        return Declaration(names, shapes, init_method or default_init, layout, random=True, tags=tags)

    def _bias_declaration(
        self,
        names: list[str],
        shapes: list[tuple[int, ...]],
        parallel_mode: str | None,
        dtype: torch.dtype,
        device: torch.device,
        layout: Layout = Layout.PIECES,
    ) -> Declaration | None:
        if not self.use_bias:
            for name in names:  # API-7
                setattr(self, name, torch.empty(0, dtype=dtype, device=device))
            return None
        tags = self._delay_tags()
        if parallel_mode == "column":
            tags |= _partition_tags(0)
        elif parallel_mode == "row":
            tags["sequence_parallel"] = self.sequence_parallel
        return Declaration(names, shapes, torch.nn.init.zeros_, layout, tags=tags)

    def _delay_tags(self) -> dict[str, Any]:
        return {"skip_backward_post_hook": True} if self.delay_wgrad_compute else {}

    def _prepare(
        self, inp: Tensor, features: int, is_first_microbatch: bool | None, fp8_grad: bool = False
    ) -> Setting:
        device, autocast_dtype = arguments.check_input("inp", inp)
        if inp.ndim == 0 or inp.shape[-1] != features:
            raise ValueError(f"inp must have shape [..., {features}], got {list(inp.shape)}")
        if is_first_microbatch is not None:
            arguments.switch("is_first_microbatch", is_first_microbatch)
        dtype = vars(self)["activation_dtype"] = autocast_dtype or inp.dtype  # Module.__setattr__ is slow.
        needs_dx = inp.requires_grad and torch.is_grad_enabled()
        fp8 = self._fp8.begin_call()
        if self._storage is not None and not (fp8 and fp8.enabled) and self._stored_parameters():
            warnings.warn(
                "weights stored in FP8 are used outside autocast, so they are dequantized", stacklevel=2
            )
        may_cast = autocast_dtype is not None
        return Setting(
            device, dtype, may_cast, needs_dx, is_first_microbatch, inp.numel() // features, fp8, fp8_grad
        )

    def _projection(
        self, site: Site, setting: Setting, needs_dx: bool, applies_bias: bool, splits: Splits | None = None
    ) -> Projection:
        kind = Projection if setting.fp8 is None else kind_of(setting.fp8)
        return kind(self, site, setting, needs_dx, applies_bias, splits)

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """`hook()` is called each time that `backward_dw` has written a microbatch's gradients."""
        self.wgrad_accumulation_and_reduce_hooks.append(hook)

    @eager
    def backward_dw(self) -> None:
        """Computes the delayed weight and bias gradients of the oldest waiting microbatch, if any."""
        if self._wgrad_queue.run_oldest():
            for hook in self.wgrad_accumulation_and_reduce_hooks:
                hook()


def _partition_tags(dim: int) -> dict[str, Any]:
    return {"tensor_model_parallel": True, "partition_dim": dim, "partition_stride": 1}
