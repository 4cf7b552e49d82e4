"""How the commands print."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import IO, Any, cast

import click
from rich.console import Console

from conformance.text import inert

_WIDEST = 110
_NO_BREAK = "\N{NO-BREAK SPACE}"


class _Output:
    """Standard output. When its reader has gone, as `head` does, the command goes on in silence."""

    def __init__(self) -> None:
        self._stream = sys.stdout

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def console() -> Console:
    """Prints text as it is: no markup, and no line breaks inside a command that is there to be copied."""
    return Console(file=cast(IO[str], _Output()), markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(*lines: str) -> None:
    for line in lines:
        click.echo(inert(line))


def wrapped(text: str, indent: int = 0, hang: int = 2) -> str:
    """Prose, broken at spaces to fit the terminal. Ids and paths stay whole, and in a log so do lines."""
    columns = shutil.get_terminal_size(fallback=(0, 0)).columns
    lines = textwrap.fill(
        inert(text),
        min(columns, _WIDEST) if columns else sys.maxsize,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace(_NO_BREAK, " ")


def listed(names: Iterable[str]) -> str:
    """A list that `wrapped` breaks only after a comma."""
    return ", ".join(name.replace(" ", _NO_BREAK) for name in names)
