"""How the commands print."""

import click
from rich.console import Console

from conformance.text import inert


def console() -> Console:
    """Prints text as it is: no markup, and no line breaks inside a command that is there to be copied."""
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(*lines: str) -> None:
    for line in lines:
        click.echo(inert(line))
