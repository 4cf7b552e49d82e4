"""The options of a case. Each is declared once.

Stored ids rely on the names, the defaults and the order below, so those never change. New options go at the
end. A family of layers may declare its own in a class of their own, which `Options` derives from.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

from conformance.layers.attention_options import AttentionOptions
from conformance.layers.bases import NormAlone, WithFusedNorm, WithGemm, WithNorm, WithPieces
from conformance.layers.composite_options import CompositeOptions
from conformance.layers.description import Layer
from conformance.layers.expert_options import ExpertOptions
from conformance.layers.kinds.cross_entropy import ParallelCrossEntropy
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.grouped_linear import GroupedLinear
from conformance.layers.kinds.layernorm_linear import LayerNormLinear
from conformance.layers.kinds.layernorm_mlp import LayerNormMLP
from conformance.layers.kinds.linear import Linear
from conformance.layers.kinds.sharded_module import ShardedModule
from conformance.layers.kinds.transformer_layer import TransformerLayer
from conformance.layers.option import Option, option
from conformance.layers.recipes import EVENTS, RECIPES, Code
from conformance.layers.registry import DESCRIPTIONS
from conformance.layers.stages import ACTIVATIONS
from conformance.layers.stories import RANDOM_STORIES, STORIES

WITH_MLP = (LayerNormMLP, TransformerLayer)
LAYOUTS = "contiguous transposed sliced strided offset broadcast vast"
DISTRIBUTIONS = (
    "normal integers shifted constant tiny small large ragged nonfinite zeros outlier edges positive "
    "select kinks overflow striped"
)
TUNED_ACTIVATION = {"limit": 1.5, "alpha": 1.25, "glu_linear_offset": 0.5}
OWN_ALGORITHMS = {
    "amax_compute_algo": Code("lambda history: history[0] + history[-1]"),
    "scaling_factor_compute_algo": Code(
        "lambda amax, scale, top, recipe: (amax.new_tensor(top / 4) / amax).where(amax > 0, scale)"
    ),
}
FAST_ACCUMULATION = {"fp8_gemm_fprop": Code("recipes_of(layers).MMParams(use_split_accumulator=False)")}


def _norm_output(c: "CommonOptions") -> dict[str, Any]:
    gathered = c.ln_out == "gathered"
    return {"return_layernorm_output": c.ln_out != "off", "return_layernorm_output_gathered": gathered}


def _activation_params(c: "CommonOptions") -> dict[str, Any]:
    tuned = TUNED_ACTIVATION | ({"glu_linear_offset": 0.0} if c.no_offset else {})
    tuned |= {"limit": 0.0} if c.no_limit else {}
    return {"activation_params": tuned if c.tuned else {}}


def _pieces(c: "CommonOptions") -> dict[str, Any]:
    half, quarter = c.out // 2, c.out // 4
    uneven = {"query": c.out - 2 * quarter, "key": quarter, "value": quarter}
    return {"pieces": {"one": {}, "equal": {"gate": half, "up": half}, "uneven": uneven}[c.pieces]}


def _single_parameters(c: "CommonOptions") -> dict[str, Any]:
    return {"single_grouped_weight": c.single != "off", "single_grouped_bias": c.single == "both"}


def _block_dims(c: "CommonOptions") -> dict[str, Any]:
    square = {} if c.tiles == "none" else {f"{c.tiles}_block_scaling_dim": 2}
    return {"w_block_scaling_dim": 1} | square


def _parallel_mode(c: "CommonOptions") -> dict[str, Any]:
    if c.parallel == "off":
        return {}
    return {"set_parallel_mode": True} if c.parallel == "both" else {"parallel_mode": c.parallel}


@dataclass(frozen=True)
class CommonOptions:
    layer: str

    # fmt: off
    dtype: str = option("bf16", "The activation dtype.", "bf16 fp16 fp32")
    autocast: str = option("off", "Parameters are fp32 under `torch.autocast`; with `on` the input is too.",
                           "off on params", reference=False)
    rows: int = option(32, "Rows of the input.", unless=GroupedLinear)
    splits: tuple[int, ...] = option((16, 32), "Rows of each expert.", layers=GroupedLinear,
                                     keyword=lambda c: {"experts": len(c.splits)})
    width: int = option(64, "Columns of the input.")
    out: int = option(32, "`out_features`.", layers=WithGemm, unless=LayerNormMLP, keyword="out")
    ffn: int = option(96, "`ffn_hidden_size`.", layers=WITH_MLP, keyword="out")
    repeat: int = option(1, "Each row is repeated this often (a power of two), to reach huge sizes.",
                         reference=False)
    dims: int = option(2, "Dimensions of the input: 2, 3 or 4.", reference=False)
    data: str = option("normal", "The distribution of inputs and parameters.", DISTRIBUTIONS)
    seed: int = option(0, "Selects the bit stream.", layers=(Layer, ShardedModule))
    x: str = option("contiguous", "The memory layout of the input.", LAYOUTS, reference=False)
    dy: str = option("contiguous", "The memory layout of the output gradient. `broadcast` is that of a sum, "
                     "and `pooled` that of a sum over the rows.", f"{LAYOUTS} pooled", reference=False)

    bias: str = option("on", "`bias` and `return_bias`.", "on off returned", WithGemm,
                       keyword=lambda c: {"bias": c.bias != "off", "return_bias": c.bias == "returned"})
    norm: str = option("LayerNorm", "`normalization`.", "LayerNorm RMSNorm", WithFusedNorm,
                       keyword="normalization")
    eps: str = option("1e-5", "`eps`.", "1e-5 1e-1 1e-3 1e-8 0", WithNorm,
                      keyword=lambda c: {"eps": float(c.eps)})
    zero_centered: bool = option(False, "`zero_centered_gamma`.", layers=WithNorm,
                                 keyword="zero_centered_gamma")
    ln_out: str = option("off", "`return_layernorm_output`, also `_gathered`.", "off on gathered",
                         WithFusedNorm, keyword=_norm_output)
    activation: str = option("gelu", "`activation`.", " ".join(ACTIVATIONS), WITH_MLP,
                             keyword="activation")
    tuned: bool = option(False, "`activation_params` differ from their defaults.", layers=WITH_MLP,
                         keyword=_activation_params)
    pieces: str = option("one", "`parameters_split`, as names or with sizes.", "one equal uneven",
                         WithPieces, keyword=_pieces)
    splits_as: str = option("list", "The type of `m_splits`.", "list tensor", GroupedLinear, reference=False)
    single: str = option("off", "`single_grouped_weight`, also `_bias`.", "off weight both", GroupedLinear,
                         keyword=_single_parameters)
    keep_input: bool = option(False, "`save_original_input`.", layers=(Linear, GroupedLinear),
                              keyword="save_original_input", reference=False)

    fused: bool = option(False, "`fuse_wgrad_accumulation`.", layers=WithGemm,
                         keyword="fuse_wgrad_accumulation")
    main: str = option("fp32", "`main_grad` is fp32, has the weight's dtype, or is fp32 at an odd offset.",
                       "fp32 same odd", WithGemm)
    attach: str = option("early", "`main_grad` is there before forward, comes or is replaced after it, or "
                         "is behind `get_main_grad`.", "early late swapped getter", WithGemm)
    first: str = option("none", "`is_first_microbatch`: left out, True once per step, always False, "
                        "always True, or True, left out and False in turn. With `warmed` it is True in "
                        "evaluation, and False after it.", "none once never always mixed warmed", WithGemm)
    overwrite: str = option("absent", "`overwrite_main_grad`; `mixed` alternates between weights.",
                            "absent false true mixed", WithGemm)
    flags: str = option("absent", "Weights have `grad_added_to_main_grad`, and with `zero` also "
                        "`zero_out_wgrad`; `mixed` gives weights zero, flag and absent in turn, and "
                        "`rising` flag, zero and absent.", "absent flag zero mixed rising", WithGemm)
    hook: bool = option(False, "A data-parallel hook takes each `.grad` and clears it.")
    delay: str = option("off", "`backward_dw` follows each backward, or all of them.", "off each end",
                        WithGemm, keyword=lambda c: {"delay_wgrad_compute": c.delay != "off"})
    frozen: tuple[str, ...] = option((), "What needs no gradient. `first`, `middle` and `last` are single "
                                     "weights.",
                                     "input weight bias gamma beta first last middle query key value sink")

    micro: int = option(1, "Microbatches in a step.")
    steps: int = option(1, "Optimizer steps.")
    update: str = option("inplace", "A step writes through `.data`, or rebinds it.", "inplace rebound")
    schedule: str = option("serial", "F1 B1 F2 B2; F1 F2 B1 B2; F1 F2 B2 B1; or each backward twice.",
                           "serial fifo lifo retain")
    graph: str = option("single", "One call; one layer called twice; two layers with the same parameters, "
                        "with their own, or with the second idle in every other step; or a residual "
                        "branch.", "single twice tied pair skipped residual")
    embedding: str = option("off", "The first weight also feeds an ordinary operation, in the same "
                            "backward or in one of its own.", "off joint apart", WithGemm)
    recompute: str = option("off", "Checkpointing of either kind, saved-tensor hooks that copy, or the "
                            "MLP's own `checkpoint`.", "off reentrant checkpoint copies own",
                            keyword=lambda c: {"checkpoint": c.recompute == "own"}, reference=False)
    evaluate: str = option("off", "Each step starts with a forward pass in this mode.",
                           "off no_grad inference")
    made: str = option("direct", "How the module came to be. `reused` has run frozen in another dtype, and "
                       "`eval` is in evaluation mode.",
                       "direct copied loaded converted meta reused eval", reference=False)
    stream: str = option("default", "On a GPU: a side stream behind a slow producer, or another device "
                         "current.", "default side foreign", reference=False)
    also: str = option("none", "A check that follows the program.",
                       "none again alone isolated plain freed init misuse graphed cat quantizer shapes "
                       "tracker buffers storage edited unbiased restacked forked logits "
                       "defaulted computed exempt")

    recipe: str = option("none", "The FP8 recipe.", " ".join(["none", *RECIPES]), WithGemm)
    format: str = option("default", "`fp8_format`.", "default E4M3 HYBRID", WithGemm)
    history: int = option(3, "`amax_history_len`.", layers=WithGemm)
    margin: int = option(0, "`margin`.", layers=WithGemm,
                         recipe_keyword=lambda c: {"margin": -c.margin if c.overshoot else c.margin})
    recent: bool = option(False, "`amax_compute_algo` is `most_recent`.", layers=WithGemm,
                          recipe_keyword=lambda c: {"amax_compute_algo": "most_recent"})
    other_scales: bool = option(False, "`use_power_2_scales` or `use_f32_scales`.", layers=WithGemm)
    drift: str = option("swing", "FP8 magnitudes swing from call to call. With any other value, the second "
                        "step's are extreme.", "swing zero tiny huge inf nan", WithGemm)
    stored: str = option("off", "Built under `quantized_model_init`, also under `no_grad`.",
                         "off on no_grad", WithGemm)
    resume: bool = option(False, "Each step runs on a new layer that has loaded the last one's state dict.",
                          layers=WithGemm, reference=False)
    unused: bool = option(False, "A returned bias or norm output gets no gradient.", layers=WithGemm)
    inside: bool = option(False, "The FP8 region opens inside the checkpoint.", layers=WithGemm,
                          reference=False)

    ranks: int = option(0, "The world size: 1, 2 or 3. With 0, the case runs in its caller.",
                        layers=(Layer, ShardedModule))
    parallel: str = option("off", "`parallel_mode`; `both` is the MLP's `set_parallel_mode`.",
                           "off column row both", WithGemm, keyword=_parallel_mode, reference=False)
    sequence: bool = option(False, "`sequence_parallel`.", unless=GroupedLinear,
                            keyword="sequence_parallel", reference=False)
    unreduced: bool = option(False, "`reduce_amax=False`.", layers=Linear,
                             recipe_keyword=lambda c: {"reduce_amax": False})
    story: str = option("plain", "What the wrapper is put through.", " ".join([*STORIES, *RANDOM_STORIES]),
                        ShardedModule)
    model: str = option("plain", "torch's `Linear` or the subject's: unfused, fused, or fused with "
                        "`parameters_split` or with tied weights.", "plain unfused fused split tied",
                        ShardedModule)
    half: bool = option(False, "The wrapped model is bf16, not fp32.", layers=ShardedModule)
    no_offset: bool = option(False, "`glu_linear_offset` is 0.", layers=WITH_MLP)
    int32: bool = option(False, "The tensor of `m_splits` is int32, not int64.",
                         layers=GroupedLinear, reference=False)
    nested: bool = option(False, "Each call has an FP8 `autocast` of its own inside an enabled one. Without "
                          "a recipe, its own is disabled.", layers=WithGemm, reference=False)
    refilled: bool = option(False, "Every call gets the same `m_splits` object, refilled once the last "
                            "call's backward is over.", layers=GroupedLinear, reference=False)
    life: tuple[str, ...] = option((), "What the layer goes through, in this order, before its steps: an "
                                   "optimizer step; a forward pass without gradients, in FP8, in high "
                                   "precision or calibrating; saving its state dict, or loading the last "
                                   "one saved; `.float()` and back; a new layer that loads its state dict, "
                                   "or a deep copy, in its place; another recipe from there on.",
                                   " ".join(EVENTS), WithGemm, ordered=True)
    override: str = option("off", "`backward_override`.", "off high_precision dequantized", WithGemm,
                           recipe_keyword=lambda c: {"backward_override": c.override})
    tiles: str = option("w", "The operand whose `_block_scaling_dim` is 2.", "w x grad none", WithGemm,
                        recipe_keyword=_block_dims)
    fast: bool = option(False, "`fp8_gemm_fprop` asks for fast accumulation.", layers=WithGemm,
                        recipe_keyword=lambda c: FAST_ACCUMULATION)
    algorithms: bool = option(False, "`amax_compute_algo` and `scaling_factor_compute_algo` are functions.",
                              layers=WithGemm, recipe_keyword=lambda c: OWN_ALGORITHMS)
    overshoot: bool = option(False, "`margin` is negative.", layers=WithGemm)
    fp8_output: bool = option(False, "`fp8_output`.", layers=(Linear, LayerNormLinear))
    fp8_grad: bool = option(False, "`fp8_grad`.", layers=(Linear, LayerNormLinear))
    no_limit: bool = option(False, "`limit` is 0.", layers=WITH_MLP)
    aliases: bool = option(False, "The size is given as `hidden_size`, and the dtype as `dtype`.",
                           layers=NormAlone, reference=False)
    late_group: bool = option(False, "The group comes from `set_tensor_parallel_group`.", layers=WithGemm,
                              reference=False)
    subgroup: bool = option(False, "The ranks form a group of their own, in a world whose first rank takes "
                            "no part.", reference=False,
                            layers=(WithGemm, ShardedModule, DotProductAttention, ParallelCrossEntropy))
    # fmt: on


@dataclass(frozen=True)
class Options(CompositeOptions, ExpertOptions, AttentionOptions, CommonOptions):
    """An id spells the options of the last base first."""

    def settings(self) -> dict[str, Any]:
        """What the options set in the layer's description, or else in its constructor."""
        found: dict[str, Any] = {"shape": [self.width]}
        for name, declared in OPTIONS_OF[self.layer].items():
            if isinstance(declared.keyword, str):
                found[declared.keyword] = getattr(self, name)
            elif declared.keyword:
                found |= declared.keyword(self)
        return found

    def recipe_keywords(self) -> dict[str, Any]:
        """What the options that differ from their defaults set in the case's recipe."""
        found: dict[str, Any] = {}
        for name, declared in OPTIONS_OF[self.layer].items():
            if declared.recipe_keyword and getattr(self, name) != declared.default:
                found |= declared.recipe_keyword(self)
        return found


def _declared(name: str, declared: Option) -> Option:
    layers = tuple(layer for layer in declared.layers if name not in DESCRIPTIONS[layer].without)
    return replace(declared, layers=layers)


OPTIONS = {one.name: _declared(one.name, one.metadata["option"]) for one in fields(Options) if one.metadata}
OPTIONS_OF = {
    layer: {name: declared for name, declared in OPTIONS.items() if layer in declared.layers}
    for layer in DESCRIPTIONS
}


def takes(layer: str, name: str) -> bool:
    """Whether the layer has that option."""
    return name in OPTIONS_OF[layer]
