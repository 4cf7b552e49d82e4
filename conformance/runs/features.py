"""The features that a run speaks of: each has its clauses, and the cases that use it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from conformance.cases import Case, ids_added_by
from conformance.cases.case import read_id
from conformance.errors import UsageError
from conformance.layers.bases import NormAlone, WithGemm
from conformance.layers.description import Layer
from conformance.layers.kinds.composite.base import Composite
from conformance.layers.kinds.cross_entropy import ParallelCrossEntropy
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.grouped_linear import GroupedLinear
from conformance.layers.kinds.layernorm_linear import LayerNormLinear
from conformance.layers.kinds.layernorm_mlp import LayerNormMLP
from conformance.layers.kinds.linear import Linear
from conformance.layers.kinds.rope import ApplyRotaryPosEmb, RotaryPositionEmbedding
from conformance.layers.kinds.sharded_module import ShardedModule
from conformance.layers.registry import DESCRIPTIONS
from conformance.layers.with_routes import WithChunks, WithRoutes

Uses = Callable[[Case], bool]

_ONLY_IN_FULL = frozenset(ids_added_by("full"))


@dataclass(frozen=True, eq=False)
class Feature:
    title: str  # as it stands in a sentence
    clauses: tuple[str, ...]
    uses: Uses
    is_layer: bool = False  # a family of layers; every case has exactly one
    signs: str = ""  # a pattern; a refusal that matches it is a refusal of this feature
    level: str = "quick"  # the first that has cases of it
    claim: str = ""  # it is checked only in subjects that claim this
    needs_gpu: bool = False


def _of(*bases: type[Layer]) -> Uses:
    names = {name for name, kind in DESCRIPTIONS.items() if issubclass(kind, bases)}
    return lambda case: case.layer in names


def _family(title: str, clauses: str, *kinds: type[Layer], level: str = "quick") -> Feature:
    return Feature(title, tuple(clauses.split()), _of(*kinds), is_layer=True, level=level)


def _feature(title: str, clauses: str, uses: Uses, signs: str = "", **others: str | bool) -> Feature:
    return Feature(title, tuple(clauses.split()), uses, signs=signs, **others)  # type: ignore[arg-type]


def _is_tensor_parallel(case: Case) -> bool:
    return case.ranks > 0 and case.context == "off" and not DESCRIPTIONS[case.layer].wraps


# fmt: off
CALLS = _feature("calls and parameters", "RUN-1 RUN-2 API-6 API-8 API-10 API-11 GRAD-1 GRAD-2 MEM-1 MEM-2",
                 lambda case: True)
VALUES = _feature("outputs and gradients", "VAL-1 VAL-2 VAL-3 VAL-4 VAL-6", _of(WithGemm, NormAlone))
FP8 = _feature("FP8", "FP-5 FP-6 FP-12 FP-14 FP-16 API-19", lambda case: case.fp8 or case.nested,
               r"fp8|has no autocast|quantiz|recipe|Scaling|calibrat")
LARGE = _feature("model-sized tensors", "", lambda case: case.repeat > 1 or case.id in _ONLY_IN_FULL,
                 r"multiply-adds|GiB of memory", level="full")

FEATURES = (
    CALLS,
    VALUES,
    _family("Linear", "", Linear),
    _family("norms", "VAL-5", NormAlone),
    _family("LayerNormLinear", "", LayerNormLinear),
    _family("LayerNormMLP", "", LayerNormMLP),
    _family("GroupedLinear", "", GroupedLinear),
    _family("attention", "ATT-6 ATT-7 ATT-9 ATT-10 ATT-15", DotProductAttention),
    _family("rotary embeddings", "ROPE-1 ROPE-2 ROPE-3", RotaryPositionEmbedding, ApplyRotaryPosEmb),
    _family("transformer blocks", "TL-2 TL-3 TL-4 TL-6 TL-7", Composite),
    _family("MoE routing", "MOE-1 MOE-2 MOE-3 MOE-4 MOE-5 MOE-6", WithRoutes, WithChunks),
    _family("cross-entropy", "CE-1 CE-2 CE-3", ParallelCrossEntropy),
    _feature("main_grad accumulation", "MG-1 MG-2 MG-3 MG-4 MG-5 MG-6 MG-8 MG-10 MG-11 MG-12",
             lambda case: case.fused or case.model in ("fused", "split", "tied"),
             r"fuse_wgrad|main_grad|is_first_microbatch"),
    _feature("shared placeholders", "MG-7", lambda case: case.fused and case.flags != "absent",
             claim="shared_placeholder"),
    _feature("DDP hooks", "DDP-2", lambda case: case.hook),
    _feature("delayed wgrad", "DW-1 DW-2 DW-3", lambda case: case.delay != "off", r"delay_wgrad|backward_dw"),
    _feature("split parameters", "MEM-3 CAT-2 CAT-4", lambda case: case.pieces != "one",
             r"parameters_split|noop_cat"),
    FP8,
    _feature("FP8 quantizers", "FP-2 FP-4 FP-13 FP-15", lambda case: case.fp8, claim="quantizers"),
    _feature("torch.autocast", "", lambda case: case.autocast != "off", r"(?<!has no )autocast"),
    _feature("recomputation", "", lambda case: case.recompute != "off" or case.keep_input,
             r"checkpoint|save_original_input"),
    _feature("retain_graph", "", lambda case: case.schedule == "retain", r"second backward"),
    _feature("determinism", "REL-1 REL-3 REL-4",
             lambda case: case.also in ("again", "isolated", "plain", "defaulted", "computed", "exempt"),
             claim="deterministic"),
    _feature("batch invariance", "REL-2", lambda case: case.also == "alone", claim="batch_invariant"),
    _feature("tensor parallelism", "API-17 TP-1 TP-2 TP-3 TP-4 TP-5 CE-4", _is_tensor_parallel,
             r"parallel|tp_group|tp_size|group|GPUs|distributed|other processes", level="standard"),
    _feature("context parallelism", "CP-1", lambda case: case.context != "off",
             r"context.parallel|cp_|GPUs|distributed|other processes", level="standard"),
    _family("sharded parameters", "FS-1 FS-2 FS-3 FS-4 FS-5 FS-6 FS-7 FS-8", ShardedModule, level="standard"),
    _feature("CUDA graphs", "REL-5", lambda case: case.also == "graphed", r"needs a GPU$", level="standard",
             claim="deterministic", needs_gpu=True),
    _feature("CUDA streams", "", lambda case: case.stream != "default", r"needs a (second visible )?GPU$",
             level="standard", needs_gpu=True),
    LARGE,
)
# fmt: on

FEATURE_OF = {clause: feature for feature in FEATURES for clause in feature.clauses}


@cache
def features_of(case_id: str) -> tuple[Feature, ...]:
    """Those that the case uses. Of an id that this version cannot read, only that it makes calls."""
    try:
        case = read_id(case_id)
    except UsageError:
        return (CALLS,)
    return tuple(feature for feature in FEATURES if feature.uses(case))
