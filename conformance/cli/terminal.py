"""The console that the commands print to."""

import re

from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def console(stderr: bool = False) -> Console:
    """Prints text as it is: no markup, and no line breaks inside a command that is there to be copied."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def inert(text: str) -> str:
    """Spells out the characters with which a subject's message could drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
