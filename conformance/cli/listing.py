"""`conformance list`."""

import click

from conformance.cases import LAYERS, LEVELS
from conformance.cases.case import spell
from conformance.cli.terminal import wrapped
from conformance.contract import CLAUSES
from conformance.layers.options import OPTIONS
from conformance.runner import flags
from conformance.runner.selection import select
from conformance.runs.features import FEATURES, Feature


@click.command("list")
@click.argument("what", type=click.Choice(["cases", "features", "clauses", "options"]), default="cases")
@click.option(
    "--level", type=click.Choice(LEVELS), default="quick", show_default=True, help="List this level's cases."
)
@flags.keyword
def command(what: str, level: str, keyword: str) -> None:
    """List what the suite checks.

    \b
    cases     the id of each case of a level (the default)
    features  what a run's summary speaks of, with the clauses of each
    clauses   the promises that a subject must keep, in full
    options   what the parts of a case's id mean
    """
    if what == "features":
        for feature in FEATURES:
            _feature(feature)
    elif what == "clauses":
        for clause in CLAUSES.values():
            _paragraph(f"{clause.id}  {clause.title} ({', '.join(clause.kinds)})", clause.text)
    elif what == "options":
        for name, option in OPTIONS.items():
            only = "" if set(option.layers) >= set(LAYERS) else f" For {', '.join(option.layers)}."
            _paragraph(f"{name}  (default {spell(option.default)})", f"{option.title}. {option.about}{only}")
            for value, meaning in option.meanings.items():
                click.echo(wrapped(f"{value}: {meaning}", 6))
    else:
        click.echo("".join(f"{case.id}\n" for case in select(level, keyword)), nl=False)


def _feature(feature: Feature) -> None:
    needs = {
        f"--level {feature.level}": feature.level != LEVELS[0],
        "a GPU": feature.needs_gpu,
        f"the claim {feature.claim}": bool(feature.claim),
    }
    words = ", ".join(need for need, holds in needs.items() if holds)
    click.secho(f"{feature.title}  (needs {words})" if words else feature.title, bold=True)
    for clause in feature.clauses:
        click.echo(f"    {clause:<8}{CLAUSES[clause].title}")


def _paragraph(title: str, text: str) -> None:
    click.secho(title, bold=True)
    click.echo(wrapped(text, 4, hang=0))
