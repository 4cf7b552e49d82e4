"""Stand-ins for Transformer Engine's compiled kernels: fp32 inside, and one rounding on the way out.

They take the extension's positional arguments, and share no code with the reference that judges them.
Its GEMMs follow cuBLAS's column-major convention: in torch's terms they compute op(B)·op(A).
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

DTYPES = {
    "kByte": torch.uint8,
    "kInt32": torch.int32,
    "kFloat32": torch.float32,
    "kFloat16": torch.float16,
    "kBFloat16": torch.bfloat16,
    "kFloat8E4M3": torch.float8_e4m3fn,
    "kFloat8E5M2": torch.float8_e5m2,
    "kFloat4E2M1": torch.float4_e2m1fn_x2,
}
Function = Callable[..., Any]
KERNELS: dict[str, Function] = {}


def kernel(function: Function, name: str | None = None) -> Function:
    """Register a stand-in. Like compiled code, it is seen by neither autograd nor autocast."""

    def launch(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    KERNELS[name or function.__name__] = launch
    return function


def numbered(name: str, members: list[str]) -> Any:
    return enum.IntEnum(name, members, start=0)


def torch_dtype(code: int) -> torch.dtype:
    return list(DTYPES.values())[int(code)]


def matrix(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1]).float().contiguous()


def store(out: Tensor, value: Tensor, accumulate: bool = False) -> Tensor:
    """A kernel writes through a pointer, so the tensor's version does not change."""
    value = value.reshape(out.shape)
    out.data.copy_(out.float() + value if accumulate else value)
    return out


def multiply(a: Tensor, transa: bool, b: Tensor, transb: bool) -> Tensor:
    if a.dtype != b.dtype:
        raise RuntimeError(f"GEMM operands have dtypes {a.dtype} and {b.dtype}")
    return (matrix(b).T if transb else matrix(b)) @ (matrix(a).T if transa else matrix(a))


@kernel
def generic_gemm(
    a: Tensor,
    transa: bool,
    b: Tensor,
    transb: bool,
    out: Tensor | None,
    _quantizer: None,
    out_dtype: int | None,
    bias: Tensor | None,
    _bias_dtype: int,
    gelu: bool,
    gelu_in: Tensor | None,
    grad: bool,
    _workspace: Tensor,
    _workspace_size: int,
    accumulate: bool,
    *_accumulator: bool,
    **_overlap: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
    """With `grad`, the bias and GELU epilogues are their own backward passes."""
    y, bias_grad = multiply(a, transa, b, transb), None
    if out is None:
        shape = y.shape if transb else (*b.shape[:-1], y.shape[-1])
        out = b.new_empty(shape, dtype=b.dtype if out_dtype is None else torch_dtype(out_dtype))
        accumulate = False
    if bias is not None and bias.numel():
        if grad:
            bias_grad = matrix(b).sum(0).to(torch.promote_types(b.dtype, out.dtype))
        else:
            y += bias.float()
    if gelu and grad:
        assert gelu_in is not None
        y = pull_back(PLAIN["gelu"], y, gelu_in)
    elif gelu:
        gelu_in, y = y.to(out.dtype).view(out.shape), PLAIN["gelu"](y)
    return store(out, y, accumulate), bias_grad, gelu_in, None


@kernel
def te_general_grouped_gemm(
    a: Sequence[Tensor],
    transa: bool,
    b: Sequence[Tensor],
    transb: bool,
    out: Sequence[Tensor],
    _out_dtype: int,
    m_splits: Sequence[int],
    biases: Sequence[Tensor],
    _bias_dtype: int,
    single_output: bool,
    _gelu_in: Sequence[Tensor],
    grad: bool,
    _workspaces: Sequence[Tensor],
    _workspace_size: int,
    accumulate: bool,
    *_tuning: Any,
) -> Sequence[Tensor]:
    outs = out[0].split(list(m_splits)) if single_output else out
    for a_i, b_i, out_i, bias in zip(a, b, outs, biases, strict=True):
        y = multiply(a_i, transa, b_i, transb)
        if bias.numel() and grad:
            store(bias, matrix(b_i).sum(0))
        elif bias.numel():
            y += bias.float()
        store(out_i, y, accumulate)
    return biases


def members(group: Any) -> Sequence[Tensor]:
    """The matrices of a list, or of a grouped tensor: one flat buffer, cut evenly or by `first_dims`."""
    if isinstance(group, list | tuple):
        return group
    rows = group.rowwise_data.view(-1, group.logical_shape[-1])
    if group.first_dims is None:
        return rows.chunk(group.num_tensors)
    return rows.split(group.first_dims.tolist())


def grouped_tensor_gemm(
    a: Any,
    transa: bool,
    b: Any,
    transb: bool,
    out: Any,
    bias: Any,
    _bias_scale: None,
    _alpha: Tensor,
    beta: Tensor,
    *_tuning: Any,
) -> Any:
    for i, (a_i, b_i, out_i) in enumerate(zip(members(a), members(b), members(out), strict=True)):
        y = multiply(a_i, transa, b_i, transb)
        store(out_i, y if bias is None else y + members(bias)[i].float(), accumulate=bool(beta[0]))
    return out


for _operands in ("grouped_tensor", "discrete_in", "discrete_out"):
    kernel(grouped_tensor_gemm, f"te_general_grouped_gemm_for_{_operands}")


@kernel
def splits_to_offsets_multi(
    m_splits: Tensor, _device: Any, *, strides: Sequence[int], **_layout: Any
) -> tuple[Tensor, list[Tensor]]:
    sizes = m_splits.long()
    return sizes, [functional.pad(sizes.cumsum(0), (1, 0)) * stride for stride in strides]


@kernel
def compute_grouped_dbias(dy: Tensor, offsets: Tensor, _experts: int) -> Tensor:
    return torch.stack([run.sum(0) for run in matrix(dy).split(offsets.diff().tolist())])


def norm_forward(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
    out: Tensor | None,
    _quantizer: None,
    dtype: int,
    _sm_margin: int,
    zero_centered: bool,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """y, the rows' means (None without a beta, for RMSNorm) and their reciprocal deviations."""
    mean = None if beta is None else matrix(x).mean(1)
    centred = matrix(x) if mean is None else matrix(x) - mean[:, None]
    rstd = (centred.square().mean(1) + eps).rsqrt()
    y = centred * rstd[:, None] * (gamma.float() + zero_centered)
    out = x.new_empty(x.shape, dtype=torch_dtype(dtype)) if out is None else out
    return store(out, y if beta is None else y + beta.float()), mean, rstd


def norm_backward(
    dy: Tensor,
    x: Tensor,
    mean: Tensor | None,
    rstd: Tensor,
    gamma: Tensor,
    _sm_margin: int,
    zero_centered: bool,
) -> list[Tensor]:
    """dx, dgamma and, given the means, dbeta."""
    xhat = (matrix(x) if mean is None else matrix(x) - mean[:, None]) * rstd[:, None]
    dxhat = matrix(dy) * (gamma.float() + zero_centered)
    dx = dxhat - xhat * (dxhat * xhat).mean(1, keepdim=True)
    sums = [(matrix(dy) * xhat).sum(0)]
    if mean is not None:
        dx -= dxhat.mean(1, keepdim=True)
        sums.append(matrix(dy).sum(0))
    return [(dx * rstd[:, None]).to(x.dtype).view(x.shape), *(total.to(gamma.dtype) for total in sums)]


kernel(norm_forward, "layernorm_fwd")
kernel(norm_backward, "layernorm_bwd")
kernel(lambda x, gamma, *rest: norm_forward(x, gamma, None, *rest), "rmsnorm_fwd")
kernel(lambda dy, x, *rest: norm_backward(dy, x, None, *rest), "rmsnorm_bwd")

PLAIN: dict[str, Function] = {
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "qgelu": lambda x: functional.silu(1.702 * x) / 1.702,
    "relu": functional.relu,
    "srelu": lambda x: functional.relu(x).square(),
    "silu": functional.silu,
}
GATES = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def gated(gate: Function, x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return gate(a) * b


def clamped(x: Tensor, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0) -> Tensor:
    a, b = x.chunk(2, -1)
    a = a.masked_fill(a > limit, limit)
    b = b.masked_fill(b > limit, limit).masked_fill(b < -limit, -limit)
    return a * (alpha * a).sigmoid() * (b + glu_linear_offset)


def pull_back(activation: Function, dy: Tensor, x: Tensor, **params: float) -> Tensor:
    with torch.enable_grad():
        leaf = matrix(x).requires_grad_()
        return torch.autograd.grad(activation(leaf, **params), leaf, matrix(dy))[0].view(x.shape)


def register_activation(activation: Function, forward_name: str, backward_name: str) -> None:
    def forward(x: Tensor, _quantizer: None, **params: float) -> Tensor:
        return activation(x.float(), **params).to(x.dtype)

    def backward(dy: Tensor, x: Tensor, _quantizer: None, **params: float) -> Tensor:
        return pull_back(activation, dy, x, **params).to(x.dtype)

    kernel(forward, forward_name)
    kernel(backward, backward_name)


for _name, _activation in PLAIN.items():
    register_activation(_activation, _name, f"d{_name}")
for _name, _gate in GATES.items():
    register_activation(functools.partial(gated, PLAIN[_gate]), _name, f"d{_name}")
register_activation(functools.partial(gated, torch.sigmoid), "glu", "dglu")
register_activation(clamped, "clamped_swiglu", "clamped_dswiglu")
