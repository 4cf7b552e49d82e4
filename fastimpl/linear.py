"""`Linear`: one GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments, split
from fastimpl.cast import shaped
from fastimpl.delay import Job, WgradQueue
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.gemm import Gemm, GemmSite
from fastimpl.gemm_layer import GemmLayer, InitMethod
from fastimpl.quantized_tensor import dequantized
from fastimpl.sharding import tensor_parallel


class LinearCall(Call):
    """A GEMM and nothing else, dense or grouped."""

    def __init__(
        self,
        gemm: Gemm,
        queue: WgradQueue,
        save_original_input: bool,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> None:
        self.gemm = gemm
        self.queue = queue
        gemm.keeps_original = save_original_input
        self.out = out
        self.dgrad_out = dgrad_out

    def forward(self, inp: Tensor) -> tuple[Tensor, Any]:
        gemm = self.gemm
        self.inp_shape = inp.shape
        shape = gemm.output_shape(self.inp_shape)
        out = None if self.out is None else _borrow(self.out)
        self.out = None  # The graph need not keep it alive.
        y, saved = gemm.forward(inp, *gemm.operands(), out)
        return shaped(y, shape), saved

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        gemm = self.gemm
        jobs: list[Job] = []
        main_grads = gemm.find_main_grads()
        out = _borrow(self.dgrad_out) if self.dgrad_out is not None and gemm.needs_dx else None
        dx, parameter_grads = gemm.backward(saved, grads[0], main_grads, jobs, out=out)
        self.queue.push(jobs)
        if out is not None:
            # While it is held here, autograd copies it into a leaf's `.grad` and does not adopt the buffer.
            dx = self.lent_dx = shaped(out, self.inp_shape)
        return dx, parameter_grads


def _borrow(buffer: Tensor) -> Tensor:
    """An alias of a caller's buffer that is about to be written. Graphs that saved the old values notice."""
    torch.autograd.graph.increment_version(buffer)
    return buffer.detach()


class DenseLayer(GemmLayer):
    """A layer with one dense GEMM, whose parameters may be split into named pieces."""

    def _declare_gemm(
        self,
        in_features: int,
        out_features: int,
        parallel_mode: str | None,
        parameters_split: split.ParametersSplit | None,
        init_method: InitMethod | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.parallel_mode = parallel_mode
        self.in_features, self.out_features = tensor_parallel.local_features(
            in_features, out_features, parallel_mode, self.tp_size
        )
        pieces = split.pieces(parameters_split, out_features, out_features // self.out_features)
        self.weight_names = [f"{prefix}weight" for prefix in pieces]
        self.bias_names = [f"{prefix}bias" for prefix in pieces]
        self.parameter_split_sizes = sizes = list(pieces.values())
        if hasattr(self, name := "layer_norm_weight") and name in self.weight_names:
            raise ValueError(f"parameters_split gives the name {name}, which the norm uses")
        shapes: list[tuple[int, ...]] = [(rows, self.in_features) for rows in sizes]
        weight = self._weight_declaration(self.weight_names, shapes, init_method, parallel_mode)
        bias = self._bias_declaration(
            self.bias_names, [(rows,) for rows in sizes], parallel_mode, dtype, device
        )
        self._site = self._fp8.add(GemmSite(weight, bias, parallel_mode))
        self._declare(dtype, device, weight, bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class Linear(DenseLayer):
    """y = x Wᵀ + b, with Transformer Engine's arguments (docs/reference/layers.md)."""

    def __init__(
        self,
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
        parameters_split: split.ParametersSplit | None = None,
        device: torch.device | str | None = None,
        *,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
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
        self.save_original_input = save_original_input
        dtype = arguments.parameter_dtype("params_dtype", params_dtype)
        device = arguments.parameter_device(device)
        self._declare_gemm(
            in_features, out_features, parallel_mode, parameters_split, init_method, dtype, device
        )
        self.reset_parameters(defer_init=device.type == "meta")

    @eager
    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        """Returns `out`, or `(out, bias)` with `return_bias`."""
        inp = dequantized(inp)
        setting = self._prepare(inp, self.in_features, is_first_microbatch, fp8_grad)
        gemm = self._gemm(self._site, setting, setting.needs_dx, self.apply_bias)
        call = LinearCall(gemm, self._wgrad_queue, self.save_original_input)
        out = call.run(inp, gemm.parameters)
        if fp8_output:
            out = gemm.fp8_output(out)
        if self.return_bias:
            return out, gemm.biases and gemm.biases.differentiable()
        return out
