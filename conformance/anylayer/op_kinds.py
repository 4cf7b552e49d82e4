"""How each of torch's operators may err. An operator in no table rounds its operands and its result."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result depends on which side of a threshold, or of another value, an operand lies.
DECIDING = _names("""
    abs sign sgn signbit heaviside relu threshold threshold_backward hardtanh hardtanh_backward hardshrink
    clamp clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax argmax argmin topk sort
    kthvalue median cummax cummin eq ne lt le gt ge round floor ceil trunc bucketize searchsorted
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d
""")
# As above, but with arithmetic too.
KINKED = _names("""
    leaky_relu leaky_relu_backward _prelu_kernel _prelu_kernel_backward elu_backward hardswish_backward
    hardsigmoid_backward softshrink softshrink_backward remainder fmod frac floor_divide scatter_reduce
""")
UNWRITTEN = _names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
CASTS = _names("_to_copy copy")
# These move or choose values, and round nothing.
EXACT = (
    DECIDING
    | UNWRITTEN
    | _names("""
        clone cat stack where masked_fill masked_select masked_scatter index index_select index_copy
        index_fill gather scatter take embedding flip roll repeat repeat_interleave tril triu neg fill zero
        zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full scalar_tensor eye arange
        constant_pad_nd select_backward slice_backward diagonal_backward slice_scatter select_scatter
        as_strided_scatter diag_embed nan_to_num isnan isinf isneginf isposinf nonzero any all equal complex
        _local_scalar_dense _conj_physical histc
    """)
)
# One correctly rounded operation on the operands as they are.
BASIC = _names("add sub rsub mul div reciprocal sqrt")
# Formulas move these about: exp(x - logsumexp), or x * rstd - mean * rstd. In fp32 that has to be allowed.
ADDITIONS = _names("add sub rsub")
# The position of the left matrix. Scaling either factor first gives alike noise, so only this one is rounded.
MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
# Their usual formulas (1 + erf, 2 sigmoid - 1, exp - 1) cancel, so the error is absolute near zero.
CANCELLING = _names("""
    gelu silu mish sigmoid tanh elu celu softplus log_sigmoid_forward expm1 log1p erfc hardswish hardsigmoid
    gelu_backward silu_backward mish_backward sigmoid_backward tanh_backward elu_backward softplus_backward
    log_sigmoid_backward
""")
# Those of them that code calls in order to avoid that.
CAREFUL = _names("expm1 log1p erfc softplus log_sigmoid_forward")
# These refuse an operand that noise has moved out of [0, 1].
PROBABILITIES = _names("binary_cross_entropy binary_cross_entropy_backward")
# Run as their formulas, since a statistic's rounding is shared by a whole row.
DECOMPOSED = _names("""
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data logsumexp
    native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
    native_group_norm native_group_norm_backward native_batch_norm native_batch_norm_backward
    _weight_norm_interface nll_loss_forward nll_loss2d_forward glu glu_backward
""")


def summed_terms(name: str, args: Sequence[Any], result_size: int) -> int:
    """How many terms go into one element of the result; 1 for an elementwise operator."""
    if name in MATMULS:
        return args[MATMULS[name]].shape[-1]
    if name == "convolution":
        return math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        return max(args[0].numel() // args[0].shape[1], args[2].numel() // args[2].shape[1])
    if name in ("cumsum", "cumprod", "logcumsumexp"):
        return args[0].shape[args[1]] if args[0].dim() else 1
    largest = max((arg.numel() for arg in args if isinstance(arg, Tensor)), default=1)
    return max(largest // max(result_size, 1), 1)
