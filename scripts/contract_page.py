"""Writes docs/reference/contract.md from the clauses and the options of a case."""

from pathlib import Path

from conformance.cases.case import spell
from conformance.contract import CLAUSES
from conformance.layers.options import OPTIONS
from conformance.layers.registry import LAYERS

PAGE = Path(__file__).parent.parent / "docs/reference/contract.md"

INTRODUCTION = """\
# The contract

<!-- Written by `python scripts/contract_page.py`. Edit contract.py or layers/options.py instead. -->

The contract constrains what a caller can observe and relies on. It never asks for a subject's internals or
its error wording. The kinds are explained in [How verdicts are reached](../internals/verdicts.md),
and claims in [Checking your own layers](subjects.md#declarations).

## Clauses

| Id | Clause | Kinds |
|---|---|---|"""

CASES = """
## Case ids

An id is a layer, followed by each option that differs from its default:
`Linear:dtype-fp32:rows-33:fused`. A list is joined with `+`, and a switch is on if it is named.
An id rebuilds its case bit for bit on any machine and in any release. `conformance run --case ID` runs one
that no level holds.

| Option | Default | Other values | Meaning | Layers |
|---|---|---|---|---|"""


def page() -> str:
    lines = [INTRODUCTION]
    lines += [f"| {c.id} | **{c.title}.** {c.text} | {', '.join(c.kinds)} |" for c in CLAUSES.values()]
    lines.append(CASES)
    for name, spec in OPTIONS.items():
        others = ", ".join(choice for choice in spec.choices if choice != spec.default)
        layers = spec.layers
        where = "all" if set(layers) == set(LAYERS) else ", ".join(sorted(layers))
        lines.append(f"| `{name}` | {spell(spec.default)} | {others} | {spec.about} | {where} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
