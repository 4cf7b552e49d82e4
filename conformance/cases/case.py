"""A case as plain data, and the id that spells it.

An id is the layer, then each option that differs from its default: `Linear:dtype-fp32:rows-33:fused`.
Stored ids rely on the names and defaults below, so those never change. New options go at the end.
"""

import difflib
import re
from dataclasses import Field, dataclass, field, fields
from functools import cached_property
from typing import Any

from conformance.cases.stories import RANDOM_STORIES, STORIES
from conformance.errors import UsageError

LAYERS = ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "LayerNorm", "RMSNorm")
WRAPPER = "ShardedModule"
CLASSES = (*LAYERS, WRAPPER)  # what a subject may offer, and an id may begin with
GEMM_LAYERS = LAYERS[:4]
FUSED_NORM_LAYERS = ("LayerNormLinear", "LayerNormMLP")
NORM_LAYERS = (*FUSED_NORM_LAYERS, "LayerNorm", "RMSNorm")
MLP = ("LayerNormMLP",)
GROUPED = ("GroupedLinear",)

PLAIN_ACTIVATIONS = "gelu qgelu relu srelu silu"
GATED_ACTIVATIONS = "geglu qgeglu reglu sreglu swiglu glu clamped_swiglu"
LAYOUTS = "contiguous transposed sliced strided offset broadcast vast"
DISTRIBUTIONS = (
    "normal integers shifted constant tiny small large ragged nonfinite zeros outlier edges positive "
    "select kinks overflow striped"
)
MAX_ID_LENGTH = 20_000


def option(default: Any, about: str, choices: str = "", layers: tuple[str, ...] = LAYERS) -> Any:
    return field(default=default, metadata={"about": about, "choices": choices.split(), "layers": layers})


@dataclass(frozen=True)
class Case:
    layer: str

    # fmt: off
    dtype: str = option("bf16", "The activation dtype.", "bf16 fp16 fp32")
    autocast: str = option("off", "Parameters are fp32 under `torch.autocast`; with `on` the input is too.",
                           "off on params")
    rows: int = option(32, "Rows of the input.", layers=tuple(set(LAYERS) - set(GROUPED)))
    splits: tuple[int, ...] = option((16, 32), "Rows of each expert.", layers=GROUPED)
    width: int = option(64, "Columns of the input.")
    out: int = option(32, "`out_features`.", layers=("Linear", "LayerNormLinear", "GroupedLinear"))
    ffn: int = option(96, "`ffn_hidden_size`.", layers=MLP)
    repeat: int = option(1, "Each row is repeated this often (a power of two), to reach huge sizes.")
    dims: int = option(2, "Dimensions of the input: 2, 3 or 4.")
    data: str = option("normal", "The distribution of inputs and parameters.", DISTRIBUTIONS)
    seed: int = option(0, "Selects the bit stream.", layers=CLASSES)
    x: str = option("contiguous", "The memory layout of the input.", LAYOUTS)
    dy: str = option("contiguous", "The memory layout of the output gradient. `broadcast` is that of a sum, "
                     "and `pooled` that of a sum over the rows.", f"{LAYOUTS} pooled")

    bias: str = option("on", "`bias` and `return_bias`.", "on off returned", GEMM_LAYERS)
    norm: str = option("LayerNorm", "`normalization`.", "LayerNorm RMSNorm", FUSED_NORM_LAYERS)
    eps: str = option("1e-5", "`eps`.", "1e-5 1e-1 1e-3 1e-8", NORM_LAYERS)
    zero_centered: bool = option(False, "`zero_centered_gamma`.", layers=NORM_LAYERS)
    ln_out: str = option("off", "`return_layernorm_output`, also `_gathered`.", "off on gathered",
                         FUSED_NORM_LAYERS)
    activation: str = option("gelu", "`activation`.", f"{PLAIN_ACTIVATIONS} {GATED_ACTIVATIONS}", MLP)
    tuned: bool = option(False, "`activation_params` differ from their defaults.", layers=MLP)
    pieces: str = option("one", "`parameters_split`, as names or with sizes.", "one equal uneven",
                         ("Linear", "LayerNormLinear"))
    splits_as: str = option("list", "The type of `m_splits`.", "list tensor", GROUPED)
    single: str = option("off", "`single_grouped_weight`, also `_bias`.", "off weight both", GROUPED)
    keep_input: bool = option(False, "`save_original_input`.", layers=("Linear", "GroupedLinear"))

    fused: bool = option(False, "`fuse_wgrad_accumulation`.", layers=GEMM_LAYERS)
    main: str = option("fp32", "`main_grad` is fp32, has the weight's dtype, or is fp32 at an odd offset.",
                       "fp32 same odd", GEMM_LAYERS)
    attach: str = option("early", "`main_grad` is there before forward, comes or is replaced after it, or "
                         "is behind `get_main_grad`.", "early late swapped getter", GEMM_LAYERS)
    first: str = option("none", "`is_first_microbatch`: left out, True once per step, always False, "
                        "always True, or True, left out and False in turn.", "none once never always mixed",
                        GEMM_LAYERS)
    overwrite: str = option("absent", "`overwrite_main_grad`; `mixed` alternates between weights.",
                            "absent false true mixed", GEMM_LAYERS)
    flags: str = option("absent", "Weights have `grad_added_to_main_grad`, and with `zero` also "
                        "`zero_out_wgrad`; `mixed` gives weights zero, flag and absent in turn, and "
                        "`rising` flag, zero and absent.", "absent flag zero mixed rising", GEMM_LAYERS)
    hook: bool = option(False, "A data-parallel hook takes each `.grad` and clears it.")
    delay: str = option("off", "`backward_dw` follows each backward, or all of them.", "off each end",
                        GEMM_LAYERS)
    frozen: tuple[str, ...] = option((), "What needs no gradient. `first`, `middle` and `last` are single "
                                     "weights.", "input weight bias gamma beta first last middle")

    micro: int = option(1, "Microbatches in a step.")
    steps: int = option(1, "Optimizer steps.")
    update: str = option("inplace", "A step writes through `.data`, or rebinds it.", "inplace rebound")
    schedule: str = option("serial", "F1 B1 F2 B2; F1 F2 B1 B2; F1 F2 B2 B1; or each backward twice.",
                           "serial fifo lifo retain")
    graph: str = option("single", "One call; one layer called twice; two layers with the same parameters, "
                        "with their own, or with the second idle in every other step; or a residual "
                        "branch.", "single twice tied pair skipped residual")
    embedding: str = option("off", "The first weight also feeds an ordinary operation, in the same "
                            "backward or in one of its own.", "off joint apart", GEMM_LAYERS)
    recompute: str = option("off", "Checkpointing of either kind, saved-tensor hooks that copy, or the "
                            "MLP's own `checkpoint`.", "off reentrant checkpoint copies own")
    evaluate: str = option("off", "Each step starts with a forward pass in this mode.",
                           "off no_grad inference")
    made: str = option("direct", "How the module came to be. `reused` has run frozen in another dtype, and "
                       "`eval` is in evaluation mode.", "direct copied loaded converted meta reused eval")
    stream: str = option("default", "On a GPU: a side stream behind a slow producer, or another device "
                         "current.", "default side foreign")
    also: str = option("none", "A check that follows the program.",
                       "none again alone isolated plain freed init misuse graphed cat quantizer shapes")

    recipe: str = option("none", "The FP8 recipe.", "none delayed current block mx", GEMM_LAYERS)
    format: str = option("default", "`fp8_format`.", "default E4M3 HYBRID", GEMM_LAYERS)
    history: int = option(3, "`amax_history_len`.", layers=GEMM_LAYERS)
    margin: int = option(0, "`margin`.", layers=GEMM_LAYERS)
    recent: bool = option(False, "`amax_compute_algo` is `most_recent`.", layers=GEMM_LAYERS)
    other_scales: bool = option(False, "`use_power_2_scales` or `use_f32_scales`.", layers=GEMM_LAYERS)
    drift: str = option("swing", "FP8 magnitudes swing from call to call. With any other value, the second "
                        "step's are extreme.", "swing zero tiny huge inf nan", GEMM_LAYERS)
    stored: str = option("off", "Built under `quantized_model_init`, also under `no_grad`.",
                         "off on no_grad", GEMM_LAYERS)
    resume: bool = option(False, "Each step runs on a new layer that has loaded the last one's state dict.",
                          layers=GEMM_LAYERS)
    unused: bool = option(False, "A returned bias or norm output gets no gradient.", layers=GEMM_LAYERS)
    inside: bool = option(False, "The FP8 region opens inside the checkpoint.", layers=GEMM_LAYERS)

    ranks: int = option(0, "The world size: 1, 2 or 3. With 0, the case runs in its caller.", layers=CLASSES)
    parallel: str = option("off", "`parallel_mode`; `both` is the MLP's `set_parallel_mode`.",
                           "off column row both", GEMM_LAYERS)
    sequence: bool = option(False, "`sequence_parallel`.", layers=tuple(set(LAYERS) - set(GROUPED)))
    unreduced: bool = option(False, "`reduce_amax=False`.", layers=("Linear",))
    story: str = option("plain", "What the wrapper is put through.", " ".join([*STORIES, *RANDOM_STORIES]),
                        (WRAPPER,))
    model: str = option("plain", "torch's `Linear` or the subject's: unfused, fused, or fused with "
                        "`parameters_split` or with tied weights.", "plain unfused fused split tied",
                        (WRAPPER,))
    half: bool = option(False, "The wrapped model is bf16, not fp32.", layers=(WRAPPER,))
    no_offset: bool = option(False, "`glu_linear_offset` is 0.", layers=MLP)
    int32: bool = option(False, "The tensor of `m_splits` is int32, not int64.", layers=GROUPED)
    nested: bool = option(False, "Each call has an FP8 `autocast` of its own inside an enabled one. Without "
                          "a recipe, its own is disabled.", layers=GEMM_LAYERS)
    refilled: bool = option(False, "Every call gets the same `m_splits` object, refilled once the last "
                            "call's backward is over.", layers=GROUPED)
    # fmt: on

    @cached_property
    def id(self) -> str:
        parts = [self.layer]
        for name, spec in OPTIONS.items():
            value = getattr(self, name)
            if value != spec.default:
                parts.append(name if value is True else f"{name}-{spell(value)}")
        return ":".join(parts)

    def options(self) -> dict[str, str]:
        """Every option of this layer, defaults included, as an id would spell it."""
        return {name: spell(getattr(self, name)) for name in options_of(self.layer)}

    @property
    def m_splits(self) -> tuple[int, ...]:
        """Rows of each group before `repeat`. A dense layer is one group."""
        return self.splits if self.layer in GROUPED else (self.rows,)

    @property
    def normalization(self) -> str | None:
        if self.layer in FUSED_NORM_LAYERS:
            return self.norm
        return self.layer if self.layer in NORM_LAYERS else None

    @property
    def gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS.split()

    @property
    def projections(self) -> list[tuple[int, int]]:
        """The [out, in] shape of each GEMM's weight."""
        if self.layer in MLP:
            return [(self.ffn * (2 if self.gated else 1), self.width), (self.width, self.ffn)]
        return [(self.out, self.width)] if self.layer in GEMM_LAYERS else []

    @property
    def fp8(self) -> bool:
        return self.recipe != "none"

    @property
    def out_width(self) -> int:
        return self.projections[-1][0] if self.projections else self.width

    @property
    def widest(self) -> int:
        return max([self.width, *(out for out, _ in self.projections)])

    @property
    def size(self) -> int:
        """Orders cases from simple to complex: by the options set, and then by the amount of data."""
        elements = sum(self.m_splits) * self.repeat * self.widest * self.micro * self.steps
        return 100 * self.id.count(":") + elements.bit_length()


OPTIONS: dict[str, Field[Any]] = {spec.name: spec for spec in fields(Case) if spec.metadata}


def options_of(layer: str) -> list[str]:
    return [name for name, spec in OPTIONS.items() if layer in spec.metadata["layers"]]


def spell(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, tuple):
        return "+".join(map(str, value)) or "none"
    return str(value)


def read_id(case_id: str) -> Case:
    """The case that an id spells. Whether its options go together is for `rules` to say."""
    if len(case_id) > MAX_ID_LENGTH:
        raise UsageError(f"a case id has at most {MAX_ID_LENGTH:,} characters; this has {len(case_id):,}")
    layer, *parts = case_id.split(":")
    try:
        if layer not in CLASSES:
            raise ValueError(_unknown("layer", layer, list(CLASSES)))
        known = options_of(layer)
        values: dict[str, Any] = {}
        for part in parts:
            name, dash, text = part.partition("-")
            if name not in known:
                raise ValueError(_unknown(f"option of {layer}", name, known))
            if name in values:
                raise ValueError(f"{name} is given twice")
            values[name] = _read_value(OPTIONS[name], text if dash else None)
    except ValueError as error:
        raise UsageError(f"bad case id {case_id!r}: {error}") from None
    return Case(layer, **values)


def _read_value(spec: Field[Any], text: str | None) -> Any:
    if spec.type is bool:
        if text is not None:
            raise ValueError(f"{spec.name} takes no value")
        return True
    if text is None:
        raise ValueError(f"{spec.name} needs a value, as in {spec.name}-{spell(spec.default)}")
    many = isinstance(spec.default, tuple)
    words = text.split("+") if many else [text]
    choices = spec.metadata["choices"]
    for word in words:
        if choices and word not in choices:
            raise ValueError(_unknown(f"value of {spec.name}", word, choices))
        if not choices and not re.fullmatch(r"[0-9]{1,12}", word):
            raise ValueError(f"{spec.name} needs a whole number of at most 12 digits, not {word!r}")
    values = [choice for choice in choices if choice in words] if choices else [int(word) for word in words]
    return tuple(values) if many else values[0]


def _unknown(what: str, word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
    return f"{word!r} is no {what}; {hint}"
