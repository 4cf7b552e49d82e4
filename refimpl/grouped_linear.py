"""`GroupedLinear`: one GEMM for each expert, on consecutive runs of rows."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .arguments import Device, check_size, refuse_overlap
from .eager import eager
from .gemm import Call, GemmSite
from .gemm_layer import GemmLayer, WeightInit
from .layer import Init
from .precision import widen
from .quant.call import Fp8Options
from .quant.layer import LayerFp8
from .quantized_tensor import QuantizedTensor
from .sharding.tensor_parallel import Group, Sharding, local_features


def _plain(value: Any) -> Any:
    """A tensor or a NumPy array as Python numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def read_sizes(m_splits: Sequence[int] | Tensor, num_gemms: int) -> list[int]:
    """The experts' row counts, checked. The reference reads them even from a GPU, so it can always raise."""
    splits = _plain(m_splits)
    if isinstance(splits, Sequence):
        splits = [_plain(m) for m in splits]
    if not isinstance(splits, Sequence) or any(
        isinstance(m, bool) or not isinstance(m, Integral) for m in splits
    ):
        raise TypeError(f"m_splits must be a list or a 1-D tensor of integers, not {m_splits!r}")
    if len(splits) != num_gemms:
        raise ValueError(f"m_splits has {len(splits)} entries, but num_gemms is {num_gemms}")
    if min(splits) < 0:
        raise ValueError(f"m_splits has a negative entry, {min(splits)}")
    return [int(m) for m in splits]


def read_splits(m_splits: Sequence[int] | Tensor, num_gemms: int, rows: int) -> list[int]:
    splits = read_sizes(m_splits, num_gemms)
    if sum(splits) != rows:
        raise ValueError(f"m_splits adds up to {sum(splits)}, but inp has {rows} rows")
    return splits


def check_buffer(name: str, buffer: Tensor | None, shape: tuple[int, int], like: Tensor) -> None:
    if buffer is None:
        return
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(buffer).__name__}")
    if (buffer.shape, buffer.dtype, buffer.device) != (shape, like.dtype, like.device):
        raise ValueError(
            f"{name} must have shape {list(shape)} and dtype {like.dtype} on {like.device}, "
            f"not {list(buffer.shape)} and {buffer.dtype} on {buffer.device}"
        )
    if not buffer.is_contiguous() or buffer.requires_grad:
        raise ValueError(f"{name} must be contiguous, and must not require a gradient")


def store(buffer: Tensor, value: Tensor) -> Tensor:
    """`value`, living in the caller's buffer. The caller's own tensor stays out of the graph."""
    return buffer.detach().copy_(value)


def copy_gradient(x: Tensor, buffer: Tensor) -> None:
    """Autograd keeps its own dX: a `.grad` that lived in the buffer would be lost when that is reused."""

    def hook(dx: Tensor) -> None:
        store(buffer, dx)

    x.register_hook(hook)


class GroupedLinear(GemmLayer):
    """Yᵢ = Xᵢ·Wᵢᵀ + bᵢ for each expert i, where `m_splits` cuts the rows of X into consecutive runs.

    Rounds as `Linear` does, and never communicates. Returns Y, or with `return_bias` Y without the biases
    and a list of them. The parameters are `weight0`, `bias0`, `weight1`, ..., or one stacked `weight` and
    one stacked `bias`; a checkpoint of either layout loads into the other.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Group = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: Device = None,
        *,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        use_grouped_tensor: bool | None = None,
        name: str | None = None,
        **overlap_options: Any,
    ) -> None:
        """`use_grouped_tensor` chooses between kernels that give the same bits, so it does nothing here."""
        refuse_overlap("GroupedLinear", overlap_options)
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
        if bias and self.tp_size > 1:
            raise ValueError("bias=True needs tp_size=1, since GroupedLinear never communicates")
        self.num_gemms = check_size("num_gemms", num_gemms)
        self.parallel_mode = parallel_mode
        self.in_features, self.out_features = local_features(
            in_features, out_features, parallel_mode, self.tp_size
        )
        self.save_original_input = save_original_input
        self.single_grouped_weight = single_grouped_weight
        self.single_grouped_bias = single_grouped_bias and bias
        self.use_grouped_tensor = use_grouped_tensor
        self._declare_experts(WeightInit(init_method, get_rng_state_tracker, rng_tracker_name))
        self._initialise()

    def _declare_experts(self, init: Init) -> None:
        matrix, mode = (self.out_features, self.in_features), self.parallel_mode
        sites = [GemmSite(f"expert{i}", f"weight{i}", matrix) for i in range(self.num_gemms)]
        self._fp8 = LayerFp8.for_new_layer(sites)
        for i in range(self.num_gemms):
            if not self.single_grouped_weight:
                self._declare_weights({f"weight{i}": matrix}, init, mode)
            if not self.single_grouped_bias:
                self._declare_biases({f"bias{i}": (self.out_features,)}, mode)
        if self.single_grouped_weight:
            self._declare_weights({"weight": (self.num_gemms, *matrix)}, init, mode)
        if self.single_grouped_bias:
            self._declare_biases({"bias": (self.num_gemms, self.out_features)}, mode)

    @eager
    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Any:
        """`out` [rows, out_features] and `dgrad_out` [rows, in_features] receive Y and dX, if given."""
        if isinstance(inp, QuantizedTensor):
            raise TypeError("inp is quantized as a whole, but each expert needs scales of its own")
        call = self._begin(inp, "in_features", Fp8Options(is_first_microbatch, self.save_original_input))
        x = call.input(inp).reshape(-1, self.in_features)
        splits = read_splits(m_splits, self.num_gemms, len(x))
        for i, rows in enumerate(splits):
            call.gemms[i].check_rows(f"m_splits[{i}]", rows)
        check_buffer("out", out, (len(x), self.out_features), x)
        check_buffer("dgrad_out", dgrad_out, (len(x), self.in_features), x)
        if dgrad_out is not None and x.requires_grad and torch.is_grad_enabled():
            copy_gradient(x, dgrad_out)

        biases = self._biases()
        y = self._experts(call, widen(x).split(splits), biases)
        y = call.output((y if out is None else store(out, y)).view(*inp.shape[:-1], self.out_features))
        return (y, [call.returned_bias([bias]) for bias in biases]) if self.return_bias else y

    def _experts(self, call: Call, runs: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
        """An expert with no rows runs like any other, which is what makes its gradients zero (MG-12)."""
        if self.single_grouped_weight:
            weights = list(call.weights["weight"].unbind())
        else:
            weights = [call.weights[f"weight{i}"] for i in range(self.num_gemms)]
        results = []
        for gemm, x, weight, bias in zip(call.gemms, runs, weights, biases, strict=True):
            applied = call.bias([bias] if self.apply_bias else [])
            results.append(gemm(x, weight, applied, Sharding()))
        return torch.cat(results)

    def _biases(self) -> list[Tensor]:
        if self.single_grouped_bias:
            return [self._tensors(["bias"])[0][i] for i in range(self.num_gemms)]
        return self._tensors([f"bias{i}" for i in range(self.num_gemms)])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        restack(state_dict, f"{prefix}weight", self.num_gemms, self.single_grouped_weight)
        restack(state_dict, f"{prefix}bias", self.num_gemms, self.single_grouped_bias)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}"


def restack(state: dict[str, Any], key: str, num_gemms: int, stacked: bool) -> None:
    """Convert between `key` and `key0`, `key1`, ... What does not fit is left for torch to report."""
    keys = [f"{key}{i}" for i in range(num_gemms)]
    if stacked and key not in state and all(k in state for k in keys):
        if len({state[k].shape for k in keys}) == 1:
            state[key] = torch.stack([state.pop(k) for k in keys])
    elif not stacked and key in state and state[key].shape[:1] == (num_gemms,) and keys[0] not in state:
        state.update(zip(keys, state.pop(key).unbind(), strict=True))
