"""`LayerNormLinear`: a norm, then a GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.cast import shaped
from fastimpl.delay import Job, WgradQueue
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.gemm import Gemm
from fastimpl.gemm_layer import GemmLayer, InitMethod
from fastimpl.linear import DenseLayer
from fastimpl.norm import Norm, declare_norm
from fastimpl.quantized_tensor import dequantized
from fastimpl.sharding import tensor_parallel
from fastimpl.split import ParametersSplit


class NormGemmLayer(GemmLayer):
    """A GEMM layer that normalises its input, and can return the result."""

    def _declare_norm(
        self,
        width: int,
        eps: float,
        normalization: str,
        zero_centered_gamma: bool,
        return_layernorm_output: bool,
        return_layernorm_output_gathered: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.eps = arguments.epsilon(eps)
        self.normalization = normalization
        self.zero_centered_gamma = zero_centered_gamma
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        tags = {"sequence_parallel": self.sequence_parallel}
        self._norm = declare_norm("layer_norm_", (width,), normalization, zero_centered_gamma, tags)
        self._declare(dtype, device, *self._norm)
        if self._norm.beta is None:
            self.layer_norm_bias = None

    def _result(self, outputs: Any, bias: Any, first: Gemm, fp8_output: bool = False) -> Any:
        """`out`, with the bias and the norm's output where they were asked for (API-8)."""
        out, ln_out = outputs if self.return_layernorm_output else (outputs, None)
        if fp8_output:
            out = first.fp8_output(out)
        if ln_out is None:
            return (out, bias) if self.return_bias else out
        if self.return_layernorm_output_gathered:
            ln_out = tensor_parallel.gather_sequence(ln_out, first.sharding)
        return (out, bias, ln_out) if self.return_bias else (out, ln_out)


class _LayerNormLinearCall(Call):
    def __init__(self, norm: Norm, gemm: Gemm, queue: WgradQueue, returns_ln_out: bool) -> None:
        self.norm = norm
        self.gemm = gemm
        self.queue = queue
        self.returns_ln_out = returns_ln_out

    def forward(self, inp: Tensor) -> tuple[Tensor | tuple[Tensor, ...], Any]:
        norm, gemm = self.norm, self.gemm
        shape = gemm.output_shape(inp.shape)
        ln_out, x, norm_saved = norm.forward(inp, *norm.operands(), gemm.input_rule(), self.returns_ln_out)
        y, gemm_saved = gemm.forward(x, *gemm.operands())
        out, saved = shaped(y, shape), (norm_saved, gemm_saved)
        return (out, shaped(ln_out, inp.shape)) if self.returns_ln_out else out, saved

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        norm_saved, gemm_saved = saved
        gemm = self.gemm
        d_ln_out = None
        gemm_grads: Grads = [None] * len(gemm.parameters)
        if grads[0] is not None:
            jobs: list[Job] = []
            main_grads = gemm.find_main_grads()
            d_ln_out, gemm_grads = gemm.backward(gemm_saved, grads[0], main_grads, jobs)
            self.queue.push(jobs)
        dx, norm_grads = self.norm.backward(norm_saved, d_ln_out, *grads[1:])
        return dx, norm_grads + gemm_grads


class LayerNormLinear(NormGemmLayer, DenseLayer):
    """y = norm(x) Wᵀ + b, with Transformer Engine's arguments (docs/reference/layers.md)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: ParametersSplit | None = None,
        zero_centered_gamma: bool = False,
        device: torch.device | str | None = None,
        *,
        delay_wgrad_compute: bool = False,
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
            overlap_options=overlap_options,
        )
        if parallel_mode == "row":
            raise NotImplementedError('parallel_mode="row" shards the features, and the norm needs them all')
        dtype = arguments.parameter_dtype("params_dtype", params_dtype)
        device = arguments.parameter_device(device)
        self._declare_norm(
            arguments.positive_int("in_features", in_features),
            eps,
            normalization,
            zero_centered_gamma,
            return_layernorm_output,
            return_layernorm_output_gathered,
            dtype,
            device,
        )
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
        """Returns `out`, then the bias with `return_bias`, then `ln_out` with `return_layernorm_output`."""
        inp = dequantized(inp)
        setting = self._prepare(inp, self.in_features, is_first_microbatch, fp8_grad)
        norm = Norm(self, self._norm, setting)
        gemm = self._gemm(self._site, setting, norm.needs_dy, self.apply_bias)
        call = _LayerNormLinearCall(norm, gemm, self._wgrad_queue, self.return_layernorm_output)
        outputs = call.run(inp, norm.parameters + gemm.parameters)
        bias = None
        if self.return_bias:  # Without a bias, this layer alone returns an empty tensor.
            bias = gemm.biases.differentiable() if gemm.biases else inp.new_empty(0, dtype=setting.dtype)
        return self._result(outputs, bias, gemm, fp8_output)
