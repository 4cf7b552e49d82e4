"""Which cases exist: the size limits, and the options that do not go together."""

import math
from collections.abc import Callable

from conformance.cases import attention_rules, composite_rules, expert_rules, rank_rules
from conformance.cases.case import Case
from conformance.layers.description import Layer
from conformance.layers.experts import BEYOND_UPSTREAM
from conformance.layers.options import OPTIONS, takes
from conformance.layers.recipes import RECIPES, REPLACEMENTS

MAX_ELEMENTS = 2**33  # in any tensor that the subject sees
MAX_DISTINCT_ELEMENTS = 2**28  # in any tensor before `repeat`: the reference holds it in float64
MAX_MICROBATCHES = 1024
MAX_EVENTS = 64
FP8_CHECKS = ("quantizer", "shapes", "storage", "edited")


def _distinct_elements(c: Case) -> int:
    wholes = [math.prod(whole.shape) for whole in c.description.wholes.values()]
    others = [] if c.description.has_rows else c.description.elements(0)
    return max([max(sum(c.m_splits), 1) * c.widest, *wholes, *others])


def _freezable(c: Case) -> set[str]:
    roles = [parameter.role for parameter in c.description.parameters.values()]
    names = {"input", *c.description.inputs, *roles}
    if c.description.grouped and roles.count("weight") > 2:
        names.add("middle")
    return names | {"first", "last"} if roles.count("weight") > 1 else names


def _fuses_a_norm(c: Case) -> bool:
    return bool(c.description.norm and c.description.projections)


def _is_one_plain_call(c: Case) -> bool:
    return (c.graph, c.embedding, c.schedule, c.stream) == ("single", "off", "serial", "default")


# Each rule is what makes a case invalid, and the reason.
RULES: list[tuple[Callable[[Case], object], str]] = [
    (lambda c: 0 in (c.width, c.out, c.ffn, c.micro, c.steps, c.repeat), "only rows may be 0"),
    (lambda c: c.micro * c.steps > MAX_MICROBATCHES, f"the limit is {MAX_MICROBATCHES:,} microbatches"),
    (lambda c: _distinct_elements(c) > MAX_DISTINCT_ELEMENTS, "the limit is 2^28 elements before repeat"),
    (lambda c: sum(c.m_splits) * c.repeat * c.widest > MAX_ELEMENTS, "the limit is 2^33 elements a tensor"),
    (lambda c: c.repeat & (c.repeat - 1), "repeat must be a power of two"),
    (lambda c: c.dims not in (2, 3, 4), "dims must be 2, 3 or 4"),
    (
        lambda c: not c.description.independent_rows and (c.repeat > 1 or c.dims > 2 or c.also == "alone"),
        "this needs a layer whose rows are independent",
    ),
    (
        lambda c: not c.description.takes_dtype and c.made in ("meta", "reused"),
        "this needs a layer that takes params_dtype",
    ),
    (
        lambda c: c.made == "converted" and c.description.wholes.keys() & c.description.dtypes.keys(),
        "a cast would narrow a parameter that has a dtype of its own",
    ),
    (
        lambda c: (
            not c.description.has_rows
            and (c.also == "cat" or (c.also == "misuse" and not c.description.mistakes))
        ),
        "this check needs a layer whose input is a matrix",
    ),
    (
        lambda c: not c.description.inputs and _sets(c, "x dy frozen schedule graph recompute also"),
        "this needs a layer with an input",
    ),
    (lambda c: c.autocast != "off" and c.dtype == "fp32", "autocast needs a 16-bit dtype"),
    (lambda c: not _freezable(c).issuperset(c.frozen), "frozen names something that the layer lacks"),
    (lambda c: c.tuned and c.activation != "clamped_swiglu", "tuned needs clamped_swiglu"),
    (
        lambda c: c.data == "select" and not _fuses_a_norm(c) and not c.fp8,
        "select probes a fused norm or a quantizer",
    ),
    (lambda c: c.int32 and c.splits_as != "tensor", "int32 needs splits in a tensor"),
    (
        lambda c: c.refilled and (not _is_one_plain_call(c) or c.delay == "end" or c.evaluate != "off"),
        "refilled needs each call to be over before the next begins, and no evaluation",
    ),
    (lambda c: (c.no_offset or c.no_limit) and not c.tuned, "no_offset and no_limit need tuned"),
    (
        lambda c: c.eps == "0" and (c.data not in ("normal", "integers", "small") or c.width < 8),
        "eps-0 needs rows that vary: 8 columns of normal, integers or small",
    ),
    (
        lambda c: c.first == "warmed" and not (c.fp8 and c.evaluate == "no_grad" and _is_one_plain_call(c)),
        "warmed needs a recipe, evaluate-no_grad and one plain call",
    ),
    (
        lambda c: c.also in ("tracker", "unbiased") and not c.description.projections,
        "this check needs weights",
    ),
    (lambda c: c.also == "unbiased" and c.bias != "off", "unbiased needs bias-off"),
    (lambda c: c.also == "restacked" and c.single == "off", "restacked needs single"),
    (
        lambda c: c.also == "defaulted" and (c.dtype == "fp32" or c.autocast != "off"),
        "defaulted needs 16-bit parameters",
    ),
    (
        lambda c: c.also in ("computed", "exempt") and _sets(c, "fused delay first recompute hook pieces"),
        "this check needs a layer that is called, and gets its gradients, in the ordinary way",
    ),
    (lambda c: c.also == "edited" and c.stored == "off", "edited needs stored"),
    (lambda c: c.also == "storage" and c.pieces != "one", "stored weights are not split"),
    (
        lambda c: c.also == "buffers" and not (c.description.grouped and c.data == "integers"),
        "buffers needs experts and integers",
    ),
    (
        lambda c: (
            c.data == "overflow" and ((c.dtype, c.autocast) != ("fp16", "off") or c.description.norm or c.fp8)
        ),
        "overflow needs fp16, and no autocast, norm or recipe",
    ),
    (
        lambda c: c.data == "overflow" and (not _is_one_plain_call(c) or c.micro > 1 or c.main == "same"),
        "overflow needs one plain call, since a 16-bit partial sum may overflow where the total does not",
    ),
    (lambda c: c.made == "eval" and c.fp8, "FP8 state is not defined in evaluation mode"),
    (lambda c: c.data == "kinks" and not c.description.activation_stage, "kinks probes an activation"),
    (
        lambda c: c.recompute == "own" and not hasattr(c.description, "checkpoint"),
        "the layer has no checkpoint of its own",
    ),
    (lambda c: c.pieces == "equal" and c.out % 2, "equal pieces need an even out"),
    (lambda c: c.pieces == "uneven" and c.out < 4, "uneven pieces need an out of at least 4"),
    (lambda c: c.pieces != "one" and c.made == "meta", "Transformer Engine cannot split on the meta device"),
    (
        lambda c: c.single != "off" and (c.splits_as == "list" or c.dtype == "fp32"),
        "Transformer Engine promises single parameters only with tensor splits and 16 bits",
    ),
    (lambda c: c.single == "both" and c.bias == "off", "a single bias needs a bias"),
    (
        lambda c: not c.fused and (c.main, c.attach, c.overwrite) != ("fp32", "early", "absent"),
        "main, attach and overwrite need fused",
    ),
    (
        lambda c: c.embedding != "off" and c.fused and c.flags in ("flag", "rising"),
        "a tied weight with the flag needs zero_out_wgrad",
    ),
    (
        lambda c: c.recompute == "reentrant" and "input" in c.frozen,
        "a reentrant checkpoint needs an input that requires a gradient",
    ),
    (lambda c: c.schedule in ("fifo", "lifo") and c.micro < 2, "fifo and lifo need two microbatches"),
    (lambda c: (c.update != "inplace" or c.graph == "skipped") and c.steps < 2, "it needs two steps"),
    (
        lambda c: (
            c.repeat > 1 and not (_is_one_plain_call(c) and c.x == c.dy == "contiguous" and c.also == "none")
        ),
        "repeat needs one plain call on contiguous tensors",
    ),
    (
        lambda c: c.unused and (c.recompute == "reentrant" or (c.bias != "returned" and c.ln_out == "off")),
        "unused needs something returned, and no reentrant checkpoint, which would give it zeros",
    ),
    (lambda c: c.repeat > 1 and c.bias == "returned", "a returned bias has no rows to repeat"),
    (lambda c: "vast" in (c.x, c.dy) and sum(c.m_splits) < 2, "a vast stride needs two rows"),
    (lambda c: c.also != "none" and not _is_one_plain_call(c), "also needs one plain call"),
    (lambda c: c.also not in ("none", "again") and sum(c.m_splits) < 2, "this check needs two rows"),
    (
        lambda c: c.also == "isolated" and not (c.description.grouped and sum(map(bool, c.splits)) > 1),
        "isolated needs two experts with rows",
    ),
    (
        lambda c: c.also == "plain" and (c.delay, c.recompute, c.keep_input) == ("off", "off", False),
        "plain needs delay, recompute or keep_input to leave out",
    ),
    (
        lambda c: c.also in ("alone", "isolated", "freed", "misuse", "graphed", "buffers") and c.frozen,
        "this check needs everything trainable",
    ),
    (lambda c: c.also == "misuse" and takes(c.layer, "fused") and not c.fused, "misuse needs fused"),
]


def fp8_sizes_fit(layer: Layer, recipe: str, splits: tuple[int, ...] = ()) -> bool:
    sizes = [size for stage in layer.projections for size in (stage.out, stage.width)]
    return not any(size % RECIPES[recipe].multiple for size in (*splits, *sizes))


def _sets_fp8_option(c: Case) -> bool:
    return _sets(c, "format drift stored resume inside life override")


def _sets(c: Case, names: str) -> bool:
    return any(getattr(c, name) != OPTIONS[name].default for name in names.split())


def _why_no_life(c: Case) -> str | None:
    """Transformer Engine's state is defined only for some orders."""
    recipe, saved, last_call = c.recipe, False, ""
    for event in c.life:
        recipe, saved = event if event in RECIPES else recipe, saved or event == "save"
        if event == "resume" and c.stored == "no_grad" and last_call:
            return "a new layer that is stored under no_grad lacks the forms that the old one has gained"
        if event == "load" and not saved:
            return "load needs an earlier save"
        if event in ("save", "resume") and last_call == "plain":
            return "Transformer Engine saves no scales after a call in high precision"
        if event == "calibrate" and (last_call not in ("", "train") or not all(c.m_splits)):
            return "calibrate needs rows, and no amax since the last update, which it may replace"
        if event == "calibrate" and (not RECIPES[recipe].delayed or (last_call and "load" in c.life)):
            return "calibrate needs delayed, and no load once the layer has run"
        last_call = event if event in ("train", "evaluate", "plain", "calibrate") else last_call
    return None


RULES += [
    (lambda c: not c.fp8 and (_sets_fp8_option(c) or c.also in FP8_CHECKS), "this needs a recipe"),
    (lambda c: c.recipe != "delayed" and _sets(c, "history margin recent algorithms"), "this needs delayed"),
    (lambda c: not 1 <= c.history <= 1024, "history is 1 to 1,024"),
    (lambda c: c.margin > (100 if c.overshoot else 16), "margin is at most 16, or 100 with overshoot"),
    (lambda c: c.overshoot and (not c.margin or c.description.norm), "overshoot needs a margin and no norm"),
    (
        lambda c: c.algorithms and (_sets(c, "margin recent graph drift life first") or not all(c.m_splits)),
        "algorithms replaces margin and recent, and needs every slot to see an ordinary tensor in each step",
    ),
    (lambda c: c.tiles != "w" and not (c.fp8 and c.fp8_setting.kind.block_dims), "tiles needs block"),
    (
        lambda c: (
            not c.fp8_setting.kind.per_tensor and _sets(c, "fast fp8_output fp8_grad") if c.fp8 else c.fast
        ),
        "this needs delayed or current",
    ),
    (
        lambda c: (c.fp8_output or c.fp8_grad) and _sets(c, "recompute also life override drift repeat"),
        "fp8_output and fp8_grad take no recomputation, check, life, override, drift or repeat",
    ),
    (
        lambda c: c.override != "off" and (c.recipe == "delayed" or _sets(c, "stored repeat")),
        "override takes no delayed scaling, stored weights or repeat",
    ),
    (lambda c: len(c.life) > MAX_EVENTS, f"the limit is {MAX_EVENTS} events in a life"),
    (
        lambda c: (
            c.life
            and _sets(c, "graph embedding stream also delay made resume drift update autocast inside nested")
        ),
        "life needs one plain call in one region, and no check, delay, drift, resume or autocast",
    ),
    (lambda c: c.life and c.evaluate == "inference", "FP8 state is not defined in inference mode"),
    (lambda c: "cast" in c.life and c.dtype == "fp32", "cast needs a 16-bit dtype"),
    (
        lambda c: c.first == "never" and {"load", "cast", *REPLACEMENTS} & set(c.life),
        "the weight cache need not survive this life",
    ),
    (
        lambda c: c.recipes[1:] and _sets(c, "format other_scales override tiles fast stored keep_input"),
        "a change of recipe takes no option that only some recipes have",
    ),
    (
        lambda c: c.stored != "off" and {"plain", "calibrate", "cast"} & set(c.life),
        "stored weights stay in FP8",
    ),
    (
        lambda c: c.other_scales and not (c.fp8 and c.fp8_setting.kind.other_scales),
        "this needs current or block",
    ),
    (
        lambda c: not all(fp8_sizes_fit(c.description, recipe, c.m_splits) for recipe in c.recipes),
        "FP8 needs multiples of 16, and mx of 32",
    ),
    (lambda c: c.fp8 and c.schedule == "retain", "FP8 does not take retain"),
    (
        lambda c: (
            c.fp8 and c.repeat > 1 and (c.recipe, c.data, c.description.norm) != ("current", "integers", None)
        ),
        "under FP8, repeat needs current scaling, integers and no norm",
    ),
    (
        lambda c: c.fp8 and c.also not in ("none", "again", "defaulted", "plain", "graphed", *FP8_CHECKS),
        "this check is not for FP8",
    ),
    (
        lambda c: c.data == "striped" and (not c.fp8 or c.dtype == "fp16"),
        "striped probes a quantizer, beyond the range of fp16",
    ),
    (
        lambda c: c.nested and (c.recompute, c.also) != ("off", "none"),
        "nested takes no recomputation and no check",
    ),
    (lambda c: c.fp8 and c.data == "tiny", "FP8 has drift-tiny instead"),
    (lambda c: c.recipe == "delayed" and c.keep_input, "delayed scaling cannot save the original input"),
    (lambda c: c.drift != "swing" and c.steps < 3, "an extreme step needs one before it and one after"),
    (
        lambda c: c.drift in ("tiny", "huge") and (c.dtype == "fp16" or c.other_scales or c.description.norm),
        "tiny and huge need bf16 or fp32, the recipe's own scales and no norm",
    ),
    (
        lambda c: (
            c.stored != "off"
            and (
                (c.pieces, c.made, c.update, c.embedding, c.autocast)
                != ("one", "direct", "inplace", "off", "off")
                or c.resume
                or c.graph == "tied"
            )
        ),
        "stored weights are not split, converted, rebound, tied or resumed",
    ),
    (
        lambda c: c.resume and (c.steps < 2 or c.first == "never" or not _is_one_plain_call(c)),
        "resume needs two steps of one plain call that does not rely on the cache",
    ),
    (
        lambda c: c.inside and (c.recompute not in ("reentrant", "checkpoint") or c.graph != "single"),
        "inside needs a checkpoint around a single call",
    ),
]


def why_invalid(case: Case) -> str | None:
    """Why the case cannot exist, or None if it can."""
    if reason := expert_rules.why_invalid(case):
        return reason
    if not case.description.has_rows and (reason := case.description.why_invalid()):
        return reason  # the rules need its shapes
    broken = next((reason for breaks, reason in RULES if breaks(case)), None)
    broken = broken or attention_rules.why_invalid(case) or composite_rules.why_invalid(case)
    return broken or _why_no_life(case) or case.description.why_invalid() or rank_rules.why_invalid(case)


def _needs_quantizers(case: Case) -> bool:
    """Whether it asks for what Transformer Engine does not offer, and the claim `quantizers` promises."""
    return bool(
        (case.override != "off" and case.description.activation_stage)
        or (case.fp8 and case.fp8_grad and case.description.norm)
        or (case.stored != "off" and {"load", *REPLACEMENTS} & set(case.life))
    )


def claim_needed(case: Case) -> str:
    """The claim, if any, without which a subject need not take the case."""
    if case.also == "misuse" and case.description.mistakes:
        return BEYOND_UPSTREAM  # Transformer Engine's kernels would leave their buffers.
    return "quantizers" if _needs_quantizers(case) else case.description.claim
