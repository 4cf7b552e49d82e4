"""The options that say what the training loop does with a layer."""

from dataclasses import dataclass

from conformance.layers.bases import WithGemm
from conformance.layers.option import option


@dataclass(frozen=True)
class LoopOptions:
    # fmt: off
    fused: bool = option(
        False, "Fused weight-gradient accumulation",
        "Backward adds the weight gradient to `main_grad` (`fuse_wgrad_accumulation`).",
        layers=WithGemm, keyword="fuse_wgrad_accumulation",
    )
    main: str = option(
        "fp32", "Gradient buffer", "The dtype and the alignment of `main_grad`.",
        {
            "fp32": "`main_grad` is fp32",
            "same": "`main_grad` has the weight's dtype",
            "odd": "`main_grad` is fp32, at an odd offset in its flat buffer",
        },
        layers=WithGemm,
    )
    attach: str = option(
        "early", "Arrival of the gradient buffer", "When the weight gets its `main_grad`.",
        {
            "early": "`main_grad` is there before forward",
            "late": "it is attached between forward and backward",
            "swapped": "it is replaced by another buffer between forward and backward",
            "getter": "it comes from the weight's `get_main_grad()`, as with Megatron's FSDP",
        },
        layers=WithGemm,
    )
    first: str = option(
        "none", "First microbatch", "What is passed as `is_first_microbatch`.",
        {
            "none": "`is_first_microbatch` is left out",
            "once": "True for the first backward of each step, and False for the others",
            "never": "always False",
            "always": "always True",
            "mixed": "True once in each step, and then left out and False in turn",
            "warmed": "True in a forward pass without gradients, and False in the training calls after it",
        },
        layers=WithGemm,
    )
    overwrite: str = option(
        "absent", "Overwriting the gradient buffer", "The weights' attribute `overwrite_main_grad`.",
        {
            "absent": "the weights have no `overwrite_main_grad`",
            "false": "it is False",
            "true": "it is True, so backward overwrites `main_grad`",
            "mixed": "it is True and False for the weights in turn",
        },
        layers=WithGemm,
    )
    flags: str = option(
        "absent", "Megatron's weight attributes", "`grad_added_to_main_grad` and `zero_out_wgrad`.",
        {
            "absent": "the weights have neither `grad_added_to_main_grad` nor `zero_out_wgrad`",
            "flag": "they have `grad_added_to_main_grad`",
            "zero": "they have `grad_added_to_main_grad` and `zero_out_wgrad`",
            "mixed": "the weights in turn have both, only the first, and only the second",
            "rising": "the weights in turn have only `grad_added_to_main_grad`, both, and neither",
        },
        layers=WithGemm,
    )
    hook: bool = option(
        False, "Data-parallel hook",
        "A hook takes each `.grad` and clears it, as a data-parallel wrapper does.",
    )
    delay: str = option(
        "off", "Delayed weight gradient", "`delay_wgrad_compute`, and when `backward_dw()` is called.",
        {
            "off": "backward computes the weight gradient",
            "each": "it is delayed, and `backward_dw()` follows each backward",
            "end": "it is delayed, and every `backward_dw()` comes after the step's last backward",
        },
        layers=WithGemm, keyword=lambda c: {"delay_wgrad_compute": c.delay != "off"},
    )
    frozen: tuple[str, ...] = option(
        (), "Frozen tensors", "What needs no gradient.",
        {
            "input": "the input is frozen",
            "weight": "every weight is frozen",
            "bias": "every bias is frozen",
            "gamma": "the norm's gamma is frozen",
            "beta": "the norm's beta is frozen",
            "first": "the first of the weights is frozen",
            "last": "the last of the weights is frozen",
            "middle": "the middle one of the weights is frozen",
            "query": "attention's queries are frozen",
            "key": "attention's keys are frozen",
            "value": "attention's values are frozen",
            "sink": "the learnable softmax offset is frozen",
        },
    )

    micro: int = option(1, "Microbatches", "The microbatches in each optimizer step.")
    steps: int = option(1, "Optimizer steps", "The parameters get new values between the steps.")
    update: str = option(
        "inplace", "Parameter update", "How an optimizer step changes a parameter.",
        {
            "inplace": "the step writes through `.data`, which leaves the version counter alone",
            "rebound": "the step assigns a new tensor to `.data`",
        },
    )
    schedule: str = option(
        "serial", "Schedule", "The order of the microbatches' forward and backward passes.",
        {
            "serial": "each forward is followed by its backward",
            "fifo": "all forwards, then the backwards in the same order, as in a pipeline",
            "lifo": "all forwards, then the backwards in reverse",
            "retain": "each backward runs twice, with `retain_graph`",
        },
    )
    graph: str = option(
        "single", "Autograd graph", "Which calls one microbatch makes.",
        {
            "single": "one call of one layer",
            "twice": "one layer is called twice",
            "tied": "two layers share their parameters",
            "pair": "two layers have their own parameters",
            "skipped": "two layers, of which the second is idle in every other step",
            "residual": "the input also feeds a residual connection",
        },
    )
    embedding: str = option(
        "off", "Tied embedding",
        "Whether the first weight also feeds an ordinary operation, as a tied embedding does.",
        {
            "off": "only the layer uses its weights",
            "joint": "an ordinary operation uses the first weight too, in the same backward",
            "apart": "an ordinary operation uses the first weight too, in a backward of its own",
        },
        layers=WithGemm,
    )
    recompute: str = option(
        "off", "Recomputation", "Activation checkpointing, and what else touches saved tensors.",
        {
            "off": "nothing is recomputed",
            "reentrant": "the call is inside a checkpoint with `use_reentrant=True`",
            "checkpoint": "the call is inside a checkpoint with `use_reentrant=False`",
            "copies": "saved-tensor hooks replace each saved tensor by a copy, as offloading does",
            "own": "the layer's own checkpointing option is on",
        },
        keyword=lambda c: {"checkpoint": c.recompute == "own"}, reference=False,
    )
    evaluate: str = option(
        "off", "Evaluation pass", "Whether each step starts with a forward pass without gradients.",
        {
            "off": "there is no evaluation pass",
            "no_grad": "each step starts with a forward pass under `torch.no_grad()`",
            "inference": "each step starts with a forward pass under `torch.inference_mode()`",
        },
    )
    made: str = option(
        "direct", "Construction", "How the module came to be.",
        {
            "direct": "built by its constructor",
            "copied": "a deep copy of another module",
            "loaded": "its parameters come from `load_state_dict`",
            "converted": "built in another dtype, and converted with `.to()`",
            "meta": "built on the meta device, and then materialised",
            "reused": "built and run in another dtype while frozen, and then converted",
            "eval": "put in evaluation mode with `.eval()`",
        },
        reference=False,
    )
    stream: str = option(
        "default", "CUDA stream", "Where the calls are made. Any value but the default needs a GPU.",
        {
            "default": "the default stream",
            "side": "a side stream, behind a slow producer of the inputs",
            "foreign": "another GPU is the current device",
        },
        reference=False,
    )
    also: str = option(
        "none", "Further check", "A check that follows the case's steps.",
        {
            "none": "no further check",
            "again": "a second run must give the same bits",
            "alone": "a row must give the same bits alone as in its batch",
            "isolated": "NaN in one expert must change no bit of another's results",
            "plain": "the run without delay or recomputation must give the same bits",
            "freed": "saved activations must be freed after backward",
            "init": "the initial parameters must follow the init methods",
            "misuse": "bad calls must raise, or otherwise not go unnoticed",
            "graphed": "a replayed CUDA graph must give the bits of an eager call",
            "cat": "`noop_cat` must copy only when it has to, and give each piece its gradient",
            "quantizer": "the FP8 quantizers must give the right bytes and scales",
            "shapes": "a row count that the FP8 recipe cannot take must not fail first in backward",
            "tracker": "initialisation must run inside the RNG tracker's `fork`",
            "buffers": "buffers that the caller passes for the results must be filled",
            "storage": "`quantized_model_init` must keep initial values on request, and can be disabled",
            "edited": "a weight stored in FP8 must follow edits, loads and a new initialisation",
            "unbiased": "`return_bias` must give the agreed result on a layer without a bias",
            "restacked": "state dicts must load between separate and stacked expert parameters",
            "forked": "dropout must draw inside the RNG tracker's `fork`",
            "logits": "`return_max_logit` must give each head's largest score",
            "defaulted": "a run with bf16 as torch's default dtype must give the same bits",
            "computed": "parameters that are computed from other tensors must give the same bits",
            "exempt": "a layer with FP8 switched off must give the same bits in torch's own checkpoint",
        },
    )
    # fmt: on
