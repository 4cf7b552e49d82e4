"""What the layers have in common that are composed of other layers, round one or two attentions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from conformance.layers.attention import NO_LIMIT, Rotation, Sequences
from conformance.layers.bases import WithFusedNorm
from conformance.layers.description import RETURNED_BIAS, Layer, Operand, Parameter
from conformance.layers.kinds.dot_product_attention import DotProductAttention
from conformance.layers.kinds.layernorm_linear import LayerNormLinear
from conformance.layers.kinds.linear import Linear
from conformance.layers.kinds.norm import LayerNorm, RMSNorm
from conformance.layers.stages import Shape, Stage, Whole
from conformance.layers.wiring import Heads, L2Norm, Plan, Sublayer
from conformance.layers.with_attention import WithAttention

NORMS = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}
DEFAULTS: dict[str, Any] = {  # of the constructors
    "attention_dropout": 0.1,
    "layernorm_epsilon": 1e-5,
    "softcap": 0.0,
    "fuse_wgrad_accumulation": False,
    "delay_wgrad_compute": False,
    "fuse_qkv_params": False,
    "qkv_weight_interleaved": True,
    "rotary_pos_interleaved": False,
    "zero_centered_gamma": False,
    "bias": True,
    "normalization": "LayerNorm",
    "qk_norm_eps": 1e-6,
    "qk_norm_before_rope": False,
    "softmax_type": "vanilla",
}


def returned(bias: bool, ln_out: bool) -> tuple[str, ...]:
    """What a layer returns, by its `return_bias` and `return_layernorm_output`."""
    wanted = {"output": True, RETURNED_BIAS: bias, "ln_out": ln_out}
    return tuple(name for name, is_wanted in wanted.items() if is_wanted)


@dataclass(frozen=True)
class Composite(WithAttention, WithFusedNorm):
    """A subclass states `lay_out`. Its parameters and its stages are its children's.

    `shape` is the width of a head, and `keys` are the encoder's tokens if there is one.
    """

    hidden_size: int = 1
    decoder: bool = False  # it attends to an encoder's output
    fuse_qkv_params: bool = False
    qkv_weight_interleaved: bool = True
    qk_norm_type: Literal["", "RMSNorm", "LayerNorm", "L2Normalization"] = ""
    qk_norm_eps: float = 1e-6
    qk_norm_before_rope: bool = False
    angles: list[int] | None = None  # the positions and the width of `rotary_pos_emb`, or of each of a pair
    interleaved: bool = False  # `rotary_pos_interleaved`
    per_call: bool = False  # in a case, forward overrules the constructor
    unhinted: bool = False  # `pad_between_seqs` is left out

    takes_dtype = True
    without: ClassVar[tuple[str, ...]] = (
        "rows",
        "repeat",
        "dims",
        "data",
        "out",
        "value_width",
        "scale",
        "drift",
        "overshoot",
    )

    # What a subclass states

    def lay_out(self, plan: Plan) -> None:
        raise NotImplementedError

    # Its call

    def operands(self) -> dict[str, Operand]:
        found = {"input": Operand((*self.queries.leading(self.layout), self.hidden_size))}
        if self.decoder:
            found["encoder_output"] = Operand((*self.keys.leading(self.layout), self.hidden_size))
        sizes = self.angles or []
        for name, positions, width in zip(("freqs", "key_freqs"), sizes[::2], sizes[1::2], strict=False):
            found[name] = Operand((positions, 1, 1, width), "fp32", constant=True)
        return found | self.score_operands()

    def arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = self.score_keywords(tensors)
        if self.decoder:
            keywords["encoder_output"] = tensors["encoder_output"]
        if angles := [tensors[name] for name in ("freqs", "key_freqs") if name in tensors]:
            keywords["rotary_pos_emb"] = tuple(angles) if angles[1:] else angles[0]
        if self.unhinted:
            keywords.pop("pad_between_seqs", None)
        return [tensors["input"]], keywords

    def shared_keywords(self) -> dict[str, Any]:
        """Those that both constructors have, if they differ from their defaults."""
        found = {name: getattr(self, name) for name in DEFAULTS if hasattr(self, name)}
        found |= {"layernorm_epsilon": self.eps, "rotary_pos_interleaved": self.interleaved}
        found |= {
            "softcap": float(bool(self.softcap)) if self.per_call else self.softcap,
            "kv_channels": None if self.width == self.hidden_size // self.heads else self.width,
            "num_gqa_groups": None if self.kv_heads == self.heads else self.kv_heads,
            "qk_norm_type": self.qk_norm_type or None,
        }
        return {name: value for name, value in found.items() if value != DEFAULTS.get(name)}

    def mask_keywords(
        self, core: WithAttention, type_keyword: str, default: str, prefix: str = ""
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The constructor's and forward's, for one attention."""
        causal, window = "causal" in core.attn_mask_type, f"{prefix}window_size"
        own = {
            type_keyword: core.attn_mask_type,
            window: tuple(core.window) or None,
            f"{prefix}bottom_right_diagonal": core.bottom_right_diagonal,
        }
        own = {name: value for name, value in own.items() if value is not None}
        if not self.per_call:
            return {name: value for name, value in own.items() if value != default}, {}
        overruled = {type_keyword: "no_mask" if causal else "causal", window: (2, 1) if causal else (2, 0)}
        whole = {window: (NO_LIMIT, 0 if causal else NO_LIMIT)}
        return overruled, whole | own | ({"softcap": self.softcap} if self.softcap else {})

    # Its children

    def core(self, **changes: Any) -> DotProductAttention:
        shared = {one.name: getattr(self, one.name) for one in fields(WithAttention)}
        shared |= {"value_width": self.width, "per_call": True}
        return DotProductAttention(**shared | changes)

    def gemm_settings(self) -> dict[str, Any]:
        return {
            "bias": self.bias,
            "fuse_wgrad_accumulation": self.fuse_wgrad_accumulation,
            "delay_wgrad_compute": self.delay_wgrad_compute,
        }

    def norm_settings(self, returns_output: bool) -> dict[str, Any]:
        return {
            "eps": self.eps,
            "zero_centered_gamma": self.zero_centered_gamma,
            "normalization": self.normalization,
            "return_layernorm_output": returns_output,
        }

    def attend(
        self, plan: Plan, prefix: str, x: str, core: DotProductAttention, how: "Attending"
    ) -> dict[str, str]:
        """Lays out one MultiheadAttention. Returns the names of its "input" and of its results."""
        ratio, groups = self.heads // self.kv_heads, self.kv_heads
        if how.cross:
            name = "layernorm_query" if how.normed else "query_layer"
            first = plan.call(self._projection(prefix + name, {"query": self.heads}, how), x)
            pair = self._projection(f"{prefix}key_value", {"key": groups, "value": groups})
            second = plan.call(pair, "encoder_output")
            (q,) = self._split(plan, first["output"], [ratio])
            k, v = self._split(plan, second["output"], [1, 1])
        else:
            name = "layernorm_qkv" if how.normed else "qkv"
            heads = {"query": self.heads, "key": groups, "value": groups}
            first = plan.call(self._projection(prefix + name, heads, how), x)
            q, k, v = self._split(plan, first["output"], [ratio, 1, 1])
        q = self._prepare(plan, q, f"{prefix}q_norm", core.queries, "freqs")
        key_angles = "key_freqs" if "key_freqs" in self.constants else "freqs"
        k = self._prepare(plan, k, f"{prefix}k_norm", core.keys, key_angles)
        sources = (q, k, v, "bias") if core.has_bias else (q, k, v)
        attended = plan.call(Sublayer(f"{prefix}core_attention", core, ("output",)), *sources)
        plan.qkv |= {attended[name] for name in ("query", "key", "value")}
        settings: dict[str, Any] = self.gemm_settings() | {
            "out": self.hidden_size,
            "return_bias": how.return_bias,
        }
        proj = Linear([self.heads * self.width], **settings)
        last = Sublayer(
            f"{prefix}proj", proj, returned(how.return_bias, False), ("output_layer_init_method",)
        )
        results = plan.call(last, attended["output"])
        return results | {name: first[name] for name in ("input", "ln_out") if name in first}

    def _projection(self, path: str, heads: dict[str, int], how: "Attending | None" = None) -> Sublayer:
        rows = {name: count * self.width for name, count in heads.items()}
        normed, ln_out = (how.normed, how.return_ln_out) if how else (False, False)
        whole = self.fuse_qkv_params or (len(rows) == 1 and not normed)
        settings = self.gemm_settings()
        settings |= {"out": sum(rows.values()), "pieces": {} if whole else rows}
        layer: Layer = Linear([self.hidden_size], **settings)
        if normed:
            layer = LayerNormLinear([self.hidden_size], **settings, **self.norm_settings(ln_out))
        return Sublayer(path, layer, returned(False, ln_out), ("init_method",))

    def _split(self, plan: Plan, source: str, per_group: list[int]) -> list[str]:
        """Interleaved rows go group by group. Otherwise all of Q come first, then all of K, then all of V."""
        groups, found = range(self.kv_heads), []
        for number, count in enumerate(per_group):
            before = sum(per_group[:number])
            if self.fuse_qkv_params and self.qkv_weight_interleaved:
                chosen = [g * sum(per_group) + before + head for g in groups for head in range(count)]
            else:
                chosen = list(range(before * len(groups), (before + count) * len(groups)))
            found.append(plan.add(Heads((source,), f"{source}[{number}]", self.width, tuple(chosen))))
        plan.qkv.add(source)
        return found

    def _prepare(self, plan: Plan, x: str, norm: str, tokens: Sequences, angles: str) -> str:
        """The QK norm and the rotation, in either order."""
        if self.qk_norm_before_rope:
            x = self._normalize(plan, x, norm)
        if self.angles:
            rooms, starts = replace(tokens, lengths=tokens.rooms), [0] * len(tokens.rooms)
            turn = Rotation((x,), f"{x} rotated", self.layout, rooms, starts, self.interleaved, fused=False)
            x = plan.add(replace(turn, angles=angles))
        return x if self.qk_norm_before_rope else self._normalize(plan, x, norm)

    def _normalize(self, plan: Plan, x: str, path: str) -> str:
        if self.qk_norm_type == "L2Normalization":
            return plan.add(L2Norm((x,), f"{x} normalized", self.qk_norm_eps))
        if not self.qk_norm_type:
            return x
        norm = NORMS[self.qk_norm_type]([self.width], eps=self.qk_norm_eps)
        names = plan.call(Sublayer(path, norm, ("output",)), x)
        plan.qkv.update(names.values())
        return names["output"]

    # What follows from its children

    @cached_property
    def plan(self) -> Plan:
        plan = Plan(self.input_shapes(0))
        self.lay_out(plan)
        return plan

    @property
    def sublayers(self) -> list[Sublayer]:
        return self.plan.sublayers

    def owner(self, tensor: str) -> Sublayer | None:
        """The child in whose name a tensor or a parameter is."""
        return next((one for one in self.sublayers if tensor.startswith(f"{one.path}.")), None)

    def compose(self) -> list[Stage]:
        """They say what it computes, and do not read each other's results."""
        return [stage for one in self.sublayers for stage in one.layer.stages]

    @cached_property
    def wholes(self) -> dict[str, Whole]:
        return {
            one.name(name): replace(whole, name=one.name(name))
            for one in self.sublayers
            for name, whole in one.layer.wholes.items()
        }

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {
            one.name(name): replace(parameter, name=one.name(name), whole=one.name(parameter.whole))
            for one in self.sublayers
            for name, parameter in one.layer.parameters.items()
        }

    @cached_property
    def dtypes(self) -> dict[str, str]:
        own = {one.name(name): dtype for one in self.sublayers for name, dtype in one.layer.dtypes.items()}
        return super().dtypes | {name: dtype for name, dtype in own.items() if name in self.wholes}

    @cached_property
    def returned_bias(self) -> str | None:
        return None

    def initial_values(self) -> dict[str, float | str]:
        found: dict[str, float | str] = {}
        for one in self.sublayers:
            keywords = dict(zip(one.layer.init_methods, one.initialisers, strict=True))
            for name, value in one.layer.initial_values().items():
                found[one.name(name)] = keywords[value] if isinstance(value, str) else value
        return found

    def shapes(self, rows: int | dict[str, int]) -> dict[str, Shape]:
        return self.plan.shapes

    def _rows_of(self, child: Sublayer) -> int:
        return math.prod(self.plan.shapes[child.name(next(iter(child.layer.inputs)))][:-1])

    def multiply_adds(self, rows: int) -> int:
        return sum(one.layer.multiply_adds(self._rows_of(one)) for one in self.sublayers)

    def elements(self, rows: int | dict[str, int]) -> tuple[int, int]:
        activations, weights = zip(
            *(one.layer.elements(self._rows_of(one)) for one in self.sublayers), strict=True
        )
        return sum(activations), sum(weights)

    def errs_like_noise(self, rows: int) -> bool:
        """Its statistical verdict is on the whole, and another than a fused layer's."""
        return False

    def is_wired(self, tensor: str) -> bool:
        """Whether the wiring computes a tensor such as "proj.output.grad", and not a child."""
        name, wiring = tensor.removesuffix(".grad"), self.plan.wiring
        return name in (wiring.ends if name == tensor else wiring.sources)

    def clauses(self, tensor: str) -> tuple[str, str]:
        if self.is_wired(tensor):
            return "TL-4" if tensor.removesuffix(".grad") in self.plan.qkv else "TL-2", ""
        child = self.owner(tensor.removeprefix("second."))
        if child is None:
            return "", ""
        return child.layer.clauses(tensor.removeprefix("second.").removeprefix(f"{child.path}."))

    def arithmetic(self) -> Self:
        return replace(super().arithmetic(), checkpoint=False, per_call=False)

    def why_invalid(self) -> str | None:
        if reason := WithAttention.why_invalid(replace(self, value_width=self.width)):
            return reason
        sizes = self.angles or []
        slots = (
            [self.queries.slots, self.keys.slots] if sizes[2:] else [max(self.queries.slots, self.keys.slots)]
        )
        reasons = {
            "its sizes must be positive": self.hidden_size < 1,
            "only an encoder's tokens can differ from the queries": self.cross and not self.decoder,
            "eps is negative": not (self.eps >= 0 and self.qk_norm_eps >= 0),
            "angles are one or two pairs of sizes": len(sizes) not in (0, 2, 4),
            "the angles do not fit a head": any(n not in range(2, self.width + 1, 2) for n in sizes[1::2]),
            "the angles have too few positions": any(a < b for a, b in zip(sizes[::2], slots, strict=False)),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)


@dataclass(frozen=True)
class Attending:
    """How one MultiheadAttention is set up."""

    cross: bool
    normed: bool
    return_bias: bool
    return_ln_out: bool
