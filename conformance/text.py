"""Text for people: counts, and a subject's own words made harmless and short."""

import re

# What XML 1.0 forbids, what drives a terminal, and the overrides that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inert(text: str) -> str:
    """Spells out control characters."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def excerpt(text: str, limit: int = 2000) -> str:
    """`inert`, without the middle of a long text: a traceback ends in its point."""
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]} […] {text[-(limit // 3) :]}"
    return inert(text)


def first_line(text: str, limit: int = 160) -> str:
    return excerpt(text.strip().partition("\n")[0], limit)
