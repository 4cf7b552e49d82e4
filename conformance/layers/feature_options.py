"""The options of FP8 and of several ranks. A new option of any kind goes at their end."""

from dataclasses import dataclass
from typing import Any

from conformance.layers.bases import NormAlone, WithGemm
from conformance.layers.description import Layer
from conformance.layers.kinds.cross_entropy import ParallelCrossEntropy
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.grouped_linear import GroupedLinear
from conformance.layers.kinds.layernorm_linear import LayerNormLinear
from conformance.layers.kinds.linear import Linear
from conformance.layers.kinds.sharded_module import ShardedModule
from conformance.layers.layer_options import WITH_MLP
from conformance.layers.option import option
from conformance.layers.recipes import Code

OWN_ALGORITHMS = {
    "amax_compute_algo": Code("lambda history: history[0] + history[-1]"),
    "scaling_factor_compute_algo": Code(
        "lambda amax, scale, top, recipe: (amax.new_tensor(top / 4) / amax).where(amax > 0, scale)"
    ),
}
FAST_ACCUMULATION = {"fp8_gemm_fprop": Code("recipes_of(layers).MMParams(use_split_accumulator=False)")}


def _block_dims(c: "FeatureOptions") -> dict[str, Any]:
    square = {} if c.tiles == "none" else {f"{c.tiles}_block_scaling_dim": 2}
    return {"w_block_scaling_dim": 1} | square


def _parallel_mode(c: "FeatureOptions") -> dict[str, Any]:
    if c.parallel == "off":
        return {}
    return {"set_parallel_mode": True} if c.parallel == "both" else {"parallel_mode": c.parallel}


@dataclass(frozen=True)
class FeatureOptions:
    # fmt: off
    recipe: str = option(
        "none", "FP8 recipe", "How tensors are scaled for FP8.",
        {
            "none": "no FP8",
            "delayed": "`DelayedScaling`: one scale for each tensor, from the amax of earlier steps",
            "current": "`Float8CurrentScaling`: one scale for each tensor, from its own amax",
            "block": "`Float8BlockScaling`: one scale for each block of 128 values, or of 128 by 128",
            "mx": "`MXFP8BlockScaling`: one power-of-two scale for each 32 values",
        },
        layers=WithGemm,
    )
    format: str = option(
        "default", "FP8 format", "`fp8_format`.",
        {
            "default": "the recipe's own default",
            "E4M3": "E4M3 for every tensor",
            "HYBRID": "E4M3 in forward, and E5M2 for gradients",
        },
        layers=WithGemm,
    )
    history: int = option(3, "Amax history", "`amax_history_len`, under delayed scaling.", layers=WithGemm)
    margin: int = option(
        0, "Scale margin", "`margin`: a delayed scale is divided by 2 to this power.",
        layers=WithGemm, recipe_keyword=lambda c: {"margin": -c.margin if c.overshoot else c.margin},
    )
    recent: bool = option(
        False, "Most recent amax",
        "A delayed scale follows the last amax (`amax_compute_algo` is `most_recent`).",
        layers=WithGemm, recipe_keyword=lambda c: {"amax_compute_algo": "most_recent"},
    )
    other_scales: bool = option(
        False, "Other kind of scale",
        "The recipe's scales are powers of two where by default they are not, and the other way round "
        "(`use_power_2_scales`, `use_f32_scales`).",
        layers=WithGemm,
    )
    drift: str = option(
        "swing", "Magnitudes under FP8", "How the data's magnitude changes while FP8 scales follow it.",
        {
            "swing": "under FP8, magnitudes rise and fall from call to call",
            "zero": "the second step's inputs and gradients are all zero",
            "tiny": "the second step's inputs are 2^123 times smaller",
            "huge": "the second step's inputs are 2^100 times larger",
            "inf": "the second step's inputs and gradients hold an infinity",
            "nan": "the second step's inputs and gradients hold a NaN",
        },
        layers=WithGemm,
    )
    stored: str = option(
        "off", "Weights stored in FP8", "Whether the layer is built under `quantized_model_init`.",
        {
            "off": "the weights are kept in high precision",
            "on": "built under `quantized_model_init`",
            "no_grad": "built under `quantized_model_init` and `torch.no_grad()`",
        },
        layers=WithGemm,
    )
    resume: bool = option(
        False, "Resumed at each step",
        "Each step runs on a new layer that has loaded the last one's state dict.",
        layers=WithGemm, reference=False,
    )
    unused: bool = option(
        False, "Unused results", "A returned bias or norm output gets no gradient.",
        layers=WithGemm,
    )
    inside: bool = option(
        False, "FP8 inside the checkpoint", "The FP8 `autocast` is entered inside the checkpointed function.",
        layers=WithGemm, reference=False,
    )

    ranks: int = option(
        0, "Ranks", "The world size: 1, 2 or 3. With 0 there is no process group.",
        layers=(Layer, ShardedModule),
    )
    parallel: str = option(
        "off", "Tensor parallelism", "`parallel_mode`, or `set_parallel_mode`.",
        {
            "off": "no tensor parallelism",
            "column": "the ranks divide the output features",
            "row": "the ranks divide the input features",
            "both": "column-parallel and then row-parallel (`set_parallel_mode`)",
        },
        layers=WithGemm, keyword=_parallel_mode, reference=False,
    )
    sequence: bool = option(
        False, "Sequence parallelism", "The ranks divide the tokens (`sequence_parallel`).",
        unless=GroupedLinear, keyword="sequence_parallel", reference=False,
    )
    unreduced: bool = option(
        False, "Unreduced amax", "The ranks do not share their amax (`reduce_amax=False`).",
        layers=Linear, recipe_keyword=lambda c: {"reduce_amax": False},
    )
    story: str = option(
        "plain", "Training sequence",
        "What the sharding wrapper is put through. Its model has three branches.",
        {
            "plain": "one forward and backward, with the gradients gathered before and after",
            "micro": "several microbatches, each of them synchronised",
            "held": "microbatches inside `no_sync()`, and then a synchronised one",
            "held_over": "a branch is used only inside `no_sync()`",
            "unused": "one branch is never used",
            "dropped": "a branch is used in the first microbatch and not in the second",
            "idle": "a branch is used before `zero_grad` and not after it",
            "frozen": "one branch is frozen",
            "emptied": "`zero_grad` sets the gradients to None; then evaluation and training follow",
            "zeroed": "`zero_grad(set_to_none=False)`, and then a microbatch that leaves a branch out",
            "late": "`zero_grad` comes between a forward and its backward",
            "cleared": "one parameter's `.grad` is set to None",
            "refilled": "one `.grad` is set to None, and the next microbatch uses that parameter",
            "skipped": "one `.grad` is set to None, and the next microbatch leaves that parameter out",
            "assigned": "a `.grad` is replaced by another tensor",
            "scaled": "a `.grad` is doubled in place between two microbatches",
            "overlapped": "two forwards come before their backwards",
            "stepped": "two optimizer steps, and then evaluation",
            "decayed": "an optimizer step with weight decay, while one branch has no gradient",
            "muted": "the output gradient is all zeros, and an optimizer step follows",
            "fine": "the gradients are exact in fp32, and in no 16-bit type",
            "abandoned": "`zero_grad` discards what was accumulated inside `no_sync()`",
            "divergent": "the ranks use different branches",
            "divergent_held": "the ranks use different branches, also inside `no_sync()`",
            "divergent_stepped": "the ranks use different branches, and an optimizer step follows",
            "random": "a sequence of such actions that is drawn from the case's id",
            "random_divergent": "a drawn sequence in which the ranks use different branches",
        },
        layers=ShardedModule,
    )
    model: str = option(
        "plain", "Wrapped model", "The layers inside the sharding wrapper.",
        {
            "plain": "torch's own `Linear`",
            "unfused": "the subject's `Linear`",
            "fused": "the subject's `Linear` with `fuse_wgrad_accumulation`",
            "split": "the subject's fused `Linear` with `parameters_split`",
            "tied": "the subject's fused `Linear`, with a weight that two layers and an ordinary product use",
        },
        layers=ShardedModule,
    )
    half: bool = option(False, "Model in bf16", "The wrapped model is bf16, not fp32.", layers=ShardedModule)
    no_offset: bool = option(False, "No gate offset", "`glu_linear_offset` is 0.", layers=WITH_MLP)
    int32: bool = option(
        False, "Splits in int32", "The tensor of `m_splits` is int32, not int64.",
        layers=GroupedLinear, reference=False,
    )
    nested: bool = option(
        False, "Nested FP8 autocast",
        "Each call has an FP8 `autocast` of its own inside an enabled one. Without a recipe, its own is "
        "disabled.",
        layers=WithGemm, reference=False,
    )
    refilled: bool = option(
        False, "Reused splits",
        "Every call gets the same `m_splits` object, refilled once the last call's backward is over.",
        layers=GroupedLinear, reference=False,
    )
    life: tuple[str, ...] = option(
        (), "Earlier events", "What the layer goes through, in this order, before the case's steps.",
        {
            "train": "an optimizer step",
            "evaluate": "a forward pass in FP8 without gradients",
            "plain": "a forward pass in high precision without gradients",
            "calibrate": "a calibrating forward pass",
            "save": "its state dict is saved",
            "load": "the last saved state dict is loaded",
            "cast": "it is cast to fp32 and back",
            "resume": "a new layer loads its state dict and takes its place",
            "copy": "a deep copy takes its place",
            "delayed": "the recipe changes to delayed scaling",
            "current": "the recipe changes to current scaling",
            "block": "the recipe changes to blockwise scaling",
            "mx": "the recipe changes to MXFP8",
        },
        layers=WithGemm, ordered=True,
    )
    override: str = option(
        "off", "Backward precision", "The recipe's `backward_override`.",
        {
            "off": "under a recipe, backward runs in FP8 too",
            "high_precision": "backward multiplies the original operands",
            "dequantized": "backward multiplies forward's FP8 operands, dequantized",
        },
        layers=WithGemm, recipe_keyword=lambda c: {"backward_override": c.override},
    )
    tiles: str = option(
        "w", "Square scaling blocks", "Under blockwise scaling, the operand whose `_block_scaling_dim` is 2.",
        {
            "w": "under blockwise scaling, the weight has blocks of 128 by 128",
            "x": "the input has blocks of 128 by 128, and the weight does not",
            "grad": "the output gradient has blocks of 128 by 128, and the weight does not",
            "none": "every operand has blocks of 1 by 128",
        },
        layers=WithGemm, recipe_keyword=_block_dims,
    )
    fast: bool = option(
        False, "Fast accumulation",
        "The forward GEMM may keep its whole sum in the tensor cores (`fp8_gemm_fprop` has "
        "`use_split_accumulator=False`).",
        layers=WithGemm, recipe_keyword=lambda c: FAST_ACCUMULATION,
    )
    algorithms: bool = option(
        False, "Custom scaling functions",
        "`amax_compute_algo` and `scaling_factor_compute_algo` are functions.",
        layers=WithGemm, recipe_keyword=lambda c: OWN_ALGORITHMS,
    )
    overshoot: bool = option(
        False, "Negative margin", "`margin` is negated, so that the largest values saturate.",
        layers=WithGemm,
    )
    fp8_output: bool = option(
        False, "Output in FP8", "Forward returns a quantized tensor (`fp8_output`).",
        layers=(Linear, LayerNormLinear),
    )
    fp8_grad: bool = option(
        False, "Input gradient in FP8", "Backward quantizes the input gradient (`fp8_grad`).",
        layers=(Linear, LayerNormLinear),
    )
    no_limit: bool = option(False, "Limit of zero", "The activation's `limit` is 0.", layers=WITH_MLP)
    aliases: bool = option(
        False, "Older keyword names", "The size is given as `hidden_size`, and the dtype as `dtype`.",
        layers=NormAlone, reference=False,
    )
    late_group: bool = option(
        False, "Late process group", "The group comes from `set_tensor_parallel_group`, after construction.",
        layers=WithGemm, reference=False,
    )
    subgroup: bool = option(
        False, "Subgroup", "The ranks form a group of their own, in a world whose first rank takes no part.",
        reference=False, layers=(WithGemm, ShardedModule, DotProductAttention, ParallelCrossEntropy),
    )
    # fmt: on
