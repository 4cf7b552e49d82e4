"""LayerNormLinear (API-2)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .arguments import Device, check_size, refuse_overlap
from .fp8_gemm import Fp8Options
from .gemm_layer import NormGemmLayer, WeightInit, pack
from .layer import Init
from .linear import OneGemmLayer
from .parallel import Group
from .precision import round_to, widen
from .split import Split
from .tracing import never_compiled


class LayerNormLinear(NormGemmLayer, OneGemmLayer):
    """Y = norm(X)·Wᵀ + b. Rounds twice to the activation dtype: the norm's output, and Y.

    Returns Y, followed by the bias with `return_bias` and by norm(X) with `return_layernorm_output`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Split = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        *,
        delay_wgrad_compute: bool = False,
        name: str | None = None,
        **overlap_options: Any,
    ) -> None:
        refuse_overlap("LayerNormLinear", overlap_options)
        if parallel_mode == "row":
            raise NotImplementedError('parallel_mode="row" would cut the rows that the norm needs whole')
        super().__init__(
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            delay_wgrad_compute=delay_wgrad_compute,
            tp_group=tp_group,
            tp_size=tp_size,
            sequence_parallel=sequence_parallel,
            device=device,
            params_dtype=params_dtype,
            name=name,
        )
        self.return_layernorm_output = return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._declare_norm(check_size("in_features", in_features), normalization, eps, zero_centered_gamma)
        init = WeightInit(init_method, get_rng_state_tracker)
        self._declare_gemm(in_features, out_features, parallel_mode, parameters_split, init)
        self._initialise()

    @never_compiled
    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        sharding = self._sharding(self.parallel_mode)
        call = self._begin(inp, "in_features", Fp8Options(is_first_microbatch, False, fp8_output, fp8_grad))
        ln_out = self._normalize(call, call.input(inp))
        x = sharding.before(widen(ln_out))
        out = self._project(call, x, sharding)
        if self.return_layernorm_output_gathered and sharding.sequence_parallel:
            ln_out = round_to(x, call.dtype)
        return pack(
            out, (self.return_bias, self._returned_bias(call)), (self.return_layernorm_output, ln_out)
        )
