"""The options that say how a layer is built, and what it is fed."""

from dataclasses import dataclass
from typing import Any

from conformance.layers.bases import WithFusedNorm, WithGemm, WithNorm, WithPieces
from conformance.layers.description import Layer
from conformance.layers.kinds.grouped_linear import GroupedLinear
from conformance.layers.kinds.layernorm_mlp import LayerNormMLP
from conformance.layers.kinds.linear import Linear
from conformance.layers.kinds.sharded_module import ShardedModule
from conformance.layers.kinds.transformer_layer import TransformerLayer
from conformance.layers.option import option

WITH_MLP = (LayerNormMLP, TransformerLayer)
TUNED_ACTIVATION = {"limit": 1.5, "alpha": 1.25, "glu_linear_offset": 0.5}
LAYOUTS = {
    "contiguous": "contiguous",
    "transposed": "column-major, or with its leading dimensions in reverse order",
    "sliced": "some columns of a wider tensor",
    "strided": "every second column of a wider tensor",
    "offset": "contiguous, but one element past an aligned address",
    "broadcast": "one row expanded to all, with a row stride of 0",
    "vast": "rows so far apart that their offsets pass 2^31 elements",
}
GRADIENT_LAYOUTS = LAYOUTS | {
    "broadcast": "one value expanded to all, as from `out.sum()`",
    "pooled": "one row expanded to all, as from a sum over the rows",
}


def _norm_output(c: Any) -> dict[str, Any]:
    gathered = c.ln_out == "gathered"
    return {"return_layernorm_output": c.ln_out != "off", "return_layernorm_output_gathered": gathered}


def _activation_params(c: Any) -> dict[str, Any]:
    tuned = TUNED_ACTIVATION | ({"glu_linear_offset": 0.0} if c.no_offset else {})
    tuned |= {"limit": 0.0} if c.no_limit else {}
    return {"activation_params": tuned if c.tuned else {}}


def _pieces(c: Any) -> dict[str, Any]:
    half, quarter = c.out // 2, c.out // 4
    uneven = {"query": c.out - 2 * quarter, "key": quarter, "value": quarter}
    return {"pieces": {"one": {}, "equal": {"gate": half, "up": half}, "uneven": uneven}[c.pieces]}


def _single_parameters(c: Any) -> dict[str, Any]:
    return {"single_grouped_weight": c.single != "off", "single_grouped_bias": c.single == "both"}


@dataclass(frozen=True)
class LayerOptions:
    layer: str

    # fmt: off
    dtype: str = option(
        "bf16", "Activation dtype", "The dtype of the activations, and without autocast of the parameters.",
        {
            "bf16": "bfloat16",
            "fp16": "float16",
            "fp32": "float32",
        },
    )
    autocast: str = option(
        "off", "Mixed precision", "Whether the layer runs under `torch.autocast`.",
        {
            "off": "no `torch.autocast`",
            "on": "under `torch.autocast`, with fp32 parameters and an fp32 input",
            "params": "under `torch.autocast`, with fp32 parameters and an input in the activation dtype",
        },
        reference=False,
    )
    rows: int = option(
        32, "Rows",
        "The rows (tokens) of the input. If there are at most 32, every second call on one rank has twice "
        "as many.",
        unless=GroupedLinear,
    )
    splits: tuple[int, ...] = option(
        (16, 32), "Rows of each expert", "`m_splits`. On one rank, each call rotates the list by one place.",
        layers=GroupedLinear, keyword=lambda c: {"experts": len(c.splits)},
    )
    width: int = option(
        64, "Input width",
        "The columns of the input: its features, the width of a head, or the classes of a loss.",
    )
    out: int = option(
        32, "Output features", "`out_features`.",
        layers=WithGemm, unless=LayerNormMLP, keyword="out",
    )
    ffn: int = option(96, "MLP width", "`ffn_hidden_size`.", layers=WITH_MLP, keyword="out")
    repeat: int = option(
        1, "Copies of each row", "Each row is repeated this often (a power of two), to reach huge sizes.",
        reference=False,
    )
    dims: int = option(
        2, "Input dimensions", "The input has 2, 3 or 4 dimensions. The leading ones share the rows.",
        reference=False,
    )
    data: str = option(
        "normal", "Data", "The values of the inputs, the parameters and the gradients.",
        {
            "normal": "Gaussian noise, with a gamma that is not 1 and biases that are not 0",
            "integers": "small integers, whose sums are exact in fp32 in any order, but not in 16 bits",
            "shifted": "rows whose mean is far larger than their spread",
            "constant": "every other row is constant",
            "tiny": "inputs at the bottom of the range: subnormal in fp16, and otherwise near 1e-36",
            "small": "rows whose variance is near `eps`",
            "large": "inputs whose squares overflow fp16; in the other dtypes, inputs near 2^24",
            "ragged": "magnitudes that differ by row, by block of columns and by expert",
            "nonfinite": "a NaN and infinities, which must show where they belong and nowhere else",
            "zeros": "rows, columns and a block of zeros among ordinary values",
            "outlier": "the largest magnitude is negative, and in the very last element",
            "edges": "values just either side of powers of two and of 448, the largest E4M3 value",
            "positive": "all terms of a sum have one sign, which shows a biased or narrow accumulator",
            "select": "each row of a weight picks one input, so only the norm and the activation round",
            "kinks": "exact inputs that sweep the activation's range and sit on its corners",
            "overflow": "exact sums, of which some are too large for fp16",
            "striped": "every eighth column is 2^20 times larger, so no one FP8 scale serves a row",
        },
    )
    seed: int = option(0, "Seed", "Selects other random values.", layers=(Layer, ShardedModule))
    x: str = option("contiguous", "Input layout", "How the input lies in memory.", LAYOUTS, reference=False)
    dy: str = option(
        "contiguous", "Output gradient layout", "How the output gradient lies in memory.",
        GRADIENT_LAYOUTS, reference=False,
    )

    bias: str = option(
        "on", "Bias", "`bias` and `return_bias`.",
        {
            "on": "the layer adds a bias",
            "off": "the layer has no bias",
            "returned": "the layer returns its bias for the caller to add (`return_bias`)",
        },
        layers=WithGemm, keyword=lambda c: {"bias": c.bias != "off", "return_bias": c.bias == "returned"},
    )
    norm: str = option(
        "LayerNorm", "Normalization", "`normalization`.",
        {
            "LayerNorm": "subtracts the mean and divides by the standard deviation; has gamma and beta",
            "RMSNorm": "divides by the root mean square; has gamma only",
        },
        layers=WithFusedNorm, keyword="normalization",
    )
    eps: str = option(
        "1e-5", "Norm epsilon", "`eps`, which is added to the variance.",
        {
            "1e-5": "the usual epsilon",
            "1e-1": "an epsilon so large that a wrong use of it shows on any data",
            "1e-3": "a large epsilon",
            "1e-8": "an epsilon that is zero in fp16",
            "0": "no epsilon",
        },
        layers=WithNorm, keyword=lambda c: {"eps": float(c.eps)},
    )
    zero_centered: bool = option(
        False, "Zero-centred gamma", "The norm multiplies by 1 + gamma (`zero_centered_gamma`).",
        layers=WithNorm, keyword="zero_centered_gamma",
    )
    ln_out: str = option(
        "off", "Returned norm output", "Whether forward also returns the norm's output.",
        {
            "off": "the norm's output is not returned",
            "on": "the norm's output is returned (`return_layernorm_output`)",
            "gathered": "it is returned with every rank's tokens (`return_layernorm_output_gathered`)",
        },
        layers=WithFusedNorm, keyword=_norm_output,
    )
    activation: str = option(
        "gelu", "Activation function", "`activation`. A gated one cuts its input into halves a and b.",
        {
            "gelu": "GELU in its tanh form",
            "qgelu": "quick GELU, x * sigmoid(1.702 x)",
            "relu": "max(x, 0)",
            "srelu": "the square of ReLU",
            "silu": "x * sigmoid(x)",
            "geglu": "gated, gelu(a) * b",
            "qgeglu": "gated, qgelu(a) * b",
            "reglu": "gated, relu(a) * b",
            "sreglu": "gated, srelu(a) * b",
            "swiglu": "gated, silu(a) * b",
            "glu": "gated, sigmoid(a) * b",
            "clamped_swiglu": "gated, a * sigmoid(alpha * a) * (b + offset), with a and b clamped at a limit",
        },
        layers=WITH_MLP, keyword="activation",
    )
    tuned: bool = option(
        False, "Activation parameters",
        "`activation_params` sets another limit, alpha and offset than the defaults.",
        layers=WITH_MLP, keyword=_activation_params,
    )
    pieces: str = option(
        "one", "Split parameters", "`parameters_split`.",
        {
            "one": "the weight and the bias are one parameter each",
            "equal": "they are split into two equal parameters, `gate` and `up`",
            "uneven": "they are split into `query`, `key` and `value`, as a half and two quarters",
        },
        layers=WithPieces, keyword=_pieces,
    )
    splits_as: str = option(
        "list", "Type of the splits", "How `m_splits` is passed.",
        {
            "list": "a Python list",
            "tensor": "a tensor",
        },
        layers=GroupedLinear, reference=False,
    )
    single: str = option(
        "off", "Stacked expert parameters", "Whether the experts share one parameter.",
        {
            "off": "each expert has its own weight and bias",
            "weight": "the weights are one parameter (`single_grouped_weight`)",
            "both": "so are the biases (`single_grouped_weight` and `single_grouped_bias`)",
        },
        layers=GroupedLinear, keyword=_single_parameters,
    )
    keep_input: bool = option(
        False, "Original input saved", "Backward uses the caller's own input (`save_original_input`).",
        layers=(Linear, GroupedLinear), keyword="save_original_input", reference=False,
    )
    # fmt: on
