"""`LayerNormMLP`: a norm, a GEMM, an activation and a second GEMM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastimpl import arguments
from fastimpl.cast import shaped
from fastimpl.delay import Job
from fastimpl.eager import eager
from fastimpl.function import Call, Grads
from fastimpl.gemm import Gemm, GemmSite
from fastimpl.gemm_layer import InitMethod
from fastimpl.kernels import activation as kernels
from fastimpl.layernorm_linear import NormGemmLayer
from fastimpl.norm import Norm
from fastimpl.quantized_tensor import dequantized
from fastimpl.sharding import tensor_parallel


class _LayerNormMLPCall(Call):
    def __init__(self, layer: "LayerNormMLP", norm: Norm, fc1: Gemm, fc2: Gemm) -> None:
        self.norm = norm
        self.fc1 = fc1
        self.activation = layer._activation
        self.fc2 = fc2
        self.queue = layer._wgrad_queue
        self.returns_ln_out = layer.return_layernorm_output
        self.recomputes = layer.checkpoint

    def _up_to_fc2(
        self, inp: Tensor, norm_operands: tuple[Any, Any], fc1_operands: Any
    ) -> tuple[Tensor, Any, Any]:
        """Returns the norm's output, fc2's input, and what the three stages' backward needs."""
        fc1 = self.fc1
        ln_out, x, norm_saved = self.norm.forward(inp, *norm_operands, fc1.input_rule(), self.returns_ln_out)
        hidden, fc1_saved = fc1.forward(x, *fc1_operands)
        activated: Any
        if (rule := self.fc2.input_rule()) is None:
            activated = kernels.forward(hidden, self.activation)
        else:
            _, activated = kernels.forward_quantized(hidden, self.activation, rule)
        return ln_out, activated, (norm_saved, fc1_saved, hidden if fc1.needs_dy else None)

    def _activation_backward(self, grad: Tensor, hidden: Tensor) -> tuple[Any, Tensor | None]:
        """Returns the gradients of fc1's output and of its bias."""
        fc1 = self.fc1
        bias_dtype = fc1.dtype if fc1.needs_db else None
        if (rule := fc1.grad_rule()) is None:
            return kernels.backward(grad, hidden, self.activation, bias_dtype)
        _, dbias, quantized = kernels.backward_quantized(grad, hidden, self.activation, rule, bias_dtype)
        return quantized, dbias

    def forward(self, inp: Tensor) -> tuple[Tensor | tuple[Tensor, ...], Any]:
        shape = self.fc2.output_shape(self.fc1.output_shape(inp.shape))
        operands = self.norm.operands(), self.fc1.operands()
        ln_out, activated, early_saved = self._up_to_fc2(inp, *operands)
        fc2_weight, fc2_bias = self.fc2.operands()
        y, fc2_saved = self.fc2.forward(activated, fc2_weight, fc2_bias)
        saved = (inp, operands, fc2_weight) if self.recomputes else (early_saved, fc2_saved)
        out = shaped(y, shape)
        return (out, shaped(ln_out, inp.shape)) if self.returns_ln_out else out, saved

    def _recompute(self, inp: Tensor, operands: Any, fc2_weight: Any) -> Any:
        _, activated, early_saved = self._up_to_fc2(inp, *operands)
        return early_saved, self.fc2.saved(activated, fc2_weight)

    def backward(self, saved: Any, *grads: Any) -> tuple[Tensor | None, Grads]:
        (norm_saved, fc1_saved, hidden), fc2_saved = self._recompute(*saved) if self.recomputes else saved
        fc1, fc2 = self.fc1, self.fc2
        d_ln_out = None
        fc1_grads: Grads = [None] * len(fc1.parameters)
        fc2_grads: Grads = [None] * len(fc2.parameters)
        if grads[0] is not None:
            jobs: list[Job] = []
            fc1_main_grads, fc2_main_grads = fc1.find_main_grads(), fc2.find_main_grads()
            grad, fc2_grads = fc2.backward(fc2_saved, grads[0], fc2_main_grads, jobs)
            if grad is not None:
                grad, dbias = self._activation_backward(grad, hidden)
                d_ln_out, fc1_grads = fc1.backward(fc1_saved, grad, fc1_main_grads, jobs, dbias)
            self.queue.push(jobs)
        dx, norm_grads = self.norm.backward(norm_saved, d_ln_out, *grads[1:])
        return dx, norm_grads + fc1_grads + fc2_grads


class LayerNormMLP(NormGemmLayer):
    """y = fc2(activation(fc1(norm(x)))), with Transformer Engine's arguments (docs/reference/layers.md)."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: dict[str, float] | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: torch.device | str | None = None,
        *,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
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
        self.hidden_size = width = arguments.positive_int("hidden_size", hidden_size)
        self.ffn_hidden_size = arguments.positive_int("ffn_hidden_size", ffn_hidden_size)
        self.size_per_partition = inner = tensor_parallel.local_size(
            "ffn_hidden_size", self.ffn_hidden_size, self.tp_size if set_parallel_mode else 1
        )
        self.activation = activation
        self.activation_params = activation_params
        self._activation = kernels.Activation(activation, activation_params)
        self.set_parallel_mode = set_parallel_mode
        self.checkpoint = checkpoint
        dtype = arguments.parameter_dtype("params_dtype", params_dtype)
        device = arguments.parameter_device(device)
        self._declare_norm(
            width,
            eps,
            normalization,
            zero_centered_gamma,
            return_layernorm_output,
            return_layernorm_output_gathered,
            dtype,
            device,
        )
        fc1_rows = 2 * inner if self._activation.gated else inner
        self._fc1 = self._declare_gemm(0, (fc1_rows, width), "column", init_method, dtype, device)
        self._fc2 = self._declare_gemm(1, (width, inner), "row", output_layer_init_method, dtype, device)
        self.reset_parameters(defer_init=device.type == "meta")

    def _declare_gemm(
        self,
        index: int,
        shape: tuple[int, int],
        mode: str,
        init_method: InitMethod | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> GemmSite:
        weight = self._weight_declaration([f"fc{index + 1}_weight"], [shape], init_method, mode)
        # Upstream tags every parameter as if it were sharded, except for fc2's bias.
        bias_mode = mode if self.set_parallel_mode or index == 0 else None
        bias = self._bias_declaration([f"fc{index + 1}_bias"], [shape[:1]], bias_mode, dtype, device)
        self._declare(dtype, device, weight, bias)
        return self._fp8.add(
            GemmSite(weight, bias, mode if self.set_parallel_mode else None, index, weight.names[0])
        )

    @eager
    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """Returns `out`, then fc2's bias with `return_bias`, then `ln_out` with `return_layernorm_output`."""
        inp = dequantized(inp)
        setting = self._prepare(inp, self.hidden_size, is_first_microbatch)
        if self.checkpoint and setting.fp8 is not None:
            setting.fp8.replayable = True
        norm = Norm(self, self._norm, setting)
        fc1 = self._gemm(self._fc1, setting, norm.needs_dy, applies_bias=True)
        fc2 = self._gemm(self._fc2, setting, fc1.needs_dy, self.apply_bias)
        call = _LayerNormMLPCall(self, norm, fc1, fc2)
        outputs = call.run(inp, norm.parameters + fc1.parameters + fc2.parameters)
        return self._result(
            outputs, fc2.biases.differentiable() if self.return_bias and fc2.biases else None, fc1
        )

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.ffn_hidden_size}, activation={self.activation!r}"
