"""`conformance list`."""

import textwrap

import click

from conformance.cases import LAYERS, LEVELS
from conformance.cases.case import spell
from conformance.contract import CLAUSES
from conformance.layers.options import OPTIONS
from conformance.runner.selection import select


@click.command("list")
@click.argument("what", type=click.Choice(["cases", "clauses", "options"]), default="cases")
@click.option("--level", type=click.Choice(LEVELS), default="quick", show_default=True, help="Whose cases.")
@click.option("-k", "keyword", default="", metavar="EXPR", help="Only cases whose id matches, as in pytest.")
def command(what: str, level: str, keyword: str) -> None:
    """List the ids of a level's cases, one per line; or the clauses; or the options that an id can spell."""
    if what == "clauses":
        for clause in CLAUSES.values():
            _paragraph(f"{clause.id}  {clause.title} ({', '.join(clause.kinds)})", clause.text)
    elif what == "options":
        for name, option in OPTIONS.items():
            only = "" if set(option.layers) >= set(LAYERS) else f" For {', '.join(option.layers)}."
            _paragraph(f"{name}  (default {spell(option.default)})", f"{option.title}. {option.about}{only}")
            for value, meaning in option.meanings.items():
                click.echo(f"      {value}: {meaning}")
    else:
        click.echo("".join(f"{case.id}\n" for case in select(level, keyword)), nl=False)


def _paragraph(title: str, text: str) -> None:
    click.secho(title, bold=True)
    click.echo(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="    "))
