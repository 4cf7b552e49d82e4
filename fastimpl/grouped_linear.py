"""`GroupedLinear`: one GEMM for each expert, on consecutive runs of rows, in one launch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.arguments import Setting
from fastimpl.eager import eager
from fastimpl.gemm import GemmSite
from fastimpl.gemm_layer import GemmLayer, InitMethod
from fastimpl.kernels import elementwise
from fastimpl.kernels.groups import Splits
from fastimpl.linear import LinearCall
from fastimpl.parameters import Declaration, Layout
from fastimpl.sharding import tensor_parallel


class GroupedLinear(GemmLayer):
    """yᵢ = xᵢ Wᵢᵀ + bᵢ for each expert, with Transformer Engine's arguments (docs/reference/layers.md)."""

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str | None = None,
        *,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        use_grouped_tensor: bool | None = None,
        name: str | None = None,
        **overlap_options: Any,
    ) -> None:
        super().__init__(
            name=name,
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            delay_wgrad_compute=delay_wgrad_compute,
            sequence_parallel=sequence_parallel,
            tp_group=tp_group,
            tp_size=tp_size,
            get_rng_state_tracker=get_rng_state_tracker,
            rng_tracker_name=rng_tracker_name,
            overlap_options=overlap_options,
        )
        if bias and self.tp_size > 1:
            raise ValueError(
                "bias must be False when tp_size > 1, because GroupedLinear does not communicate"
            )
        self.num_gemms = arguments.positive_int("num_gemms", num_gemms)
        self.in_features, self.out_features = tensor_parallel.local_features(
            in_features, out_features, parallel_mode, self.tp_size
        )
        self.parallel_mode = parallel_mode
        self.save_original_input = save_original_input
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias and bias
        self.use_grouped_tensor = use_grouped_tensor
        dtype = arguments.parameter_dtype("params_dtype", params_dtype)
        device = arguments.parameter_device(device)

        names, shapes, layout = self._plan(
            "weight", (self.out_features, self.in_features), single_grouped_weight
        )
        weights = self._weight_declaration(names, shapes, init_method, parallel_mode, layout)
        names, shapes, layout = self._plan("bias", (self.out_features,), self.single_grouped_bias)
        biases = self._bias_declaration(names, shapes, parallel_mode, dtype, device, layout)
        self._site = self._fp8.add(GemmSite(weights, biases))
        # Upstream's order: each expert's own parameters, then the stacked ones.
        for layout in (Layout.EXPERTS, Layout.STACKED):
            present = [d for d in (weights, biases) if d is not None and d.layout is layout]
            self._declare(dtype, device, *present, interleave=True)
        self.reset_parameters(defer_init=device.type == "meta")

    def _plan(
        self, kind: str, shape: tuple[int, ...], stacked: bool
    ) -> tuple[list[str], list[tuple[int, ...]], Layout]:
        if stacked:
            return [kind], [(self.num_gemms, *shape)], Layout.STACKED
        return [f"{kind}{i}" for i in range(self.num_gemms)], [shape] * self.num_gemms, Layout.EXPERTS

    @eager
    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """Returns `out`, or `(out, biases)` with `return_bias`.

        `m_splits` gives each expert's number of rows. The host never reads a tensor on `inp`'s device.
        `out` and `dgrad_out` are buffers of shape [rows, features] for the output and the input's gradient.
        """
        setting = self._prepare(inp, self.in_features, is_first_microbatch)
        rows = setting.rows
        if out is not None:
            _check_buffer("out", out, (rows, self.out_features), setting, inp)
        if dgrad_out is not None:
            _check_buffer("dgrad_out", dgrad_out, (rows, self.in_features), setting, inp)
        splits = self._splits(m_splits, rows, setting.device)
        gemm = self._gemm(self._site, setting, setting.needs_dx, self.apply_bias, splits)
        call = LinearCall(gemm, self._wgrad_queue, self.save_original_input, out, dgrad_out)
        result = call.run(inp, gemm.parameters)
        if not self.return_bias:
            return result
        if gemm.biases is None:  # Each expert has an empty tensor in its place.
            return result, [inp.new_empty(0, dtype=setting.dtype)] * self.num_gemms
        return result, gemm.biases.differentiable()

    def _splits(self, m_splits: Sequence[int] | Tensor, rows: int, device: torch.device) -> Splits:
        if isinstance(m_splits, Tensor):
            if m_splits.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"m_splits must have dtype int32 or int64, got {m_splits.dtype}")
            if m_splits.ndim != 1:
                raise ValueError(f"m_splits must have one dimension, got shape {list(m_splits.shape)}")
        elif not hasattr(m_splits, "__len__"):
            raise TypeError(f"m_splits must be a list or a tensor of integers, got {m_splits!r}")
        if len(m_splits) != self.num_gemms:
            raise ValueError(f"m_splits must have num_gemms={self.num_gemms} entries, got {len(m_splits)}")
        if isinstance(m_splits, Tensor) and m_splits.device == device:
            m_splits = elementwise.converted(m_splits)  # A router may reuse its tensor before backward.
        return Splits(m_splits, rows, device)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for kind, declaration in (("weight", self._site.weight), ("bias", self._site.bias)):
            if declaration is not None:
                self._convert_layout(state_dict, prefix + kind, declaration)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _convert_layout(self, state: dict[str, Any], key: str, declaration: Declaration) -> None:
        """Lets a checkpoint of either layout load. What does not fit is left for torch to report."""
        keys = [f"{key}{i}" for i in range(self.num_gemms)]
        if declaration.layout is Layout.STACKED:
            shape = declaration.shapes[0][1:]
            if key not in state and all(k in state and state[k].shape == shape for k in keys):
                state[key] = torch.stack([state.pop(k) for k in keys])
        elif key in state and state[key].shape[:1] == (self.num_gemms,) and not any(k in state for k in keys):
            state.update(zip(keys, state.pop(key).unbind(), strict=True))

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.use_bias}"
        )


def _check_buffer(name: str, buffer: Tensor, shape: tuple[int, int], setting: Setting, inp: Tensor) -> None:
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(buffer).__name__}")
    if (buffer.shape, buffer.dtype, buffer.device) != (shape, setting.dtype, setting.device):
        raise ValueError(
            f"{name} must have shape {shape}, dtype {setting.dtype} and device {setting.device}; "
            f"got {tuple(buffer.shape)}, {buffer.dtype} and {buffer.device}"
        )
    if buffer.requires_grad or not buffer.is_contiguous():
        raise ValueError(f"{name} must be contiguous and must not require a gradient")
    start, other = buffer.data_ptr(), inp.data_ptr()
    if inp.is_contiguous() and start < other + inp.nbytes and other < start + buffer.nbytes:
        raise ValueError(f"{name} must not overlap inp, which is still read while {name} is written")
