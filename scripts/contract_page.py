"""Writes the manual's pages of clauses and of options from their declarations."""

from collections.abc import Sequence
from pathlib import Path

from conformance.cases.case import spell
from conformance.contract import CLAUSES
from conformance.layers.option import Option
from conformance.layers.options import OPTIONS, Options
from conformance.layers.registry import CLASSES

REFERENCE = Path(__file__).parent.parent / "docs/reference"

CONTRACT = """\
# The contract

<!-- Written by `python scripts/contract_page.py`. Edit conformance/contract.py instead. -->

These are the rules that a layer must keep. They constrain only what a caller can observe, and never a layer's
internals or the wording of its errors. Every failure names the clause that it breaks.

The last column says [how a clause is judged](../internals/verdicts.md). Some clauses apply only to a subject
that makes a [claim](subjects.md#declarations). The [glossary](../glossary.md) explains the other words.

| Id | Clause | Kinds |
|---|---|---|"""

CASES = """\
# Case ids and options

<!-- Written by `python scripts/contract_page.py`. Edit conformance/layers/*_options.py instead. -->

A case's id is a layer, followed by each option that differs from its default.
`Linear:dtype-fp32:rows-33:fused` is a `Linear` in fp32, with 33 rows and fused weight-gradient accumulation.
A switch is on if it is named, and a list is joined with `+`, as in `splits-16+0+32`.

An id rebuilds its case bit for bit, on any machine and in any release. `conformance run --case ID` runs it,
even if no level holds it. Options that do not go together are refused with the reason."""

SECTIONS = {
    "LayerOptions": "The layer and its inputs",
    "LoopOptions": "The training loop",
    "FeatureOptions": "FP8, ranks and rarer arguments",
    "AttentionOptions": "Attention and rotary embeddings",
    "ExpertOptions": "Experts and cross-entropy",
    "CompositeOptions": "MultiheadAttention and TransformerLayer",
}
GROUPS = {
    "GEMM layers": ("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear"),
    "norms": ("LayerNorm", "RMSNorm"),
    "blocks": ("MultiheadAttention", "TransformerLayer"),
}


def contract() -> str:
    rows = [f"| {c.id} | **{c.title}.** {c.text} | {', '.join(c.kinds)} |" for c in CLAUSES.values()]
    return "\n".join([CONTRACT, *rows]) + "\n"


def options() -> str:
    groups = "; ".join(f"*{name}* are {', '.join(members)}" for name, members in GROUPS.items())
    lines = [CASES, "", f"In the last column, {groups}."]
    for family in reversed(Options.__bases__):
        lines += ["", f"## {SECTIONS[family.__name__]}", "", "| Option | Meaning | Layers |", "|---|---|---|"]
        lines += [_row(name, OPTIONS[name]) for name in family.__annotations__ if name in OPTIONS]
    return "\n".join(lines) + "\n"


def _row(name: str, option: Option) -> str:
    needs_no_default = option.default is False or option.default in option.meanings
    default = "" if needs_no_default else f" Default: {spell(option.default)}."
    values = "".join(
        f"<br>`{value}`{' (default)' if value == option.default else ''}: {meaning}"
        for value, meaning in option.meanings.items()
    )
    return f"| `{name}` | **{option.title}.** {option.about}{default}{values} | {_layers(option)} |"


def _layers(option: Option) -> str:
    """By those that have it, or by those that do not, whichever is shorter."""
    without = [layer for layer in CLASSES if layer not in option.layers]
    return min(_grouped(option.layers), f"all but {_grouped(without)}", key=len) if without else "all"


def _grouped(layers: Sequence[str]) -> str:
    whole = {name: members for name, members in GROUPS.items() if set(members) <= set(layers)}
    others = [layer for layer in layers if not any(layer in members for members in whole.values())]
    return ", ".join([*whole, *others])


def pages() -> dict[Path, str]:
    return {REFERENCE / "contract.md": contract(), REFERENCE / "options.md": options()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
