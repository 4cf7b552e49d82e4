"""From text to a file: the template environment, and what keeps a subject's text inert and short."""

import base64
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from conformance.assessment import count
from conformance.contract import CLAUSES

_TEMPLATES = Path(__file__).with_name("templates")
# What XML 1.0 forbids, what drives a terminal, and the overrides that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str, limit: int = 2000) -> str:
    """Spells out control characters, and cuts the middle from a long text: a traceback ends in its point."""
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]} […] {text[-(limit // 3) :]}"
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def first_line(text: str, limit: int = 160) -> str:
    return printable(text.strip().partition("\n")[0], limit)


def percent(share: float) -> str:
    if share > 10:
        return "over 1,000%"
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def prose(text: str) -> Markup:
    """A clause's words, in which backticks mark code."""
    parts = enumerate(printable(text).split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in parts)


def _finalize(value: Any) -> Any:
    return printable(value) if type(value) is str else value


@functools.cache
def environment() -> jinja2.Environment:
    env = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    env.filters.update(count=count, percent=percent, number="{:,}".format, first_line=first_line, prose=prose)
    env.globals["contract"] = CLAUSES
    return env


def render(template: str, **values: Any) -> str:
    """A whole page. Its content security policy admits our one script, by hash, and no request at all."""
    script = (_TEMPLATES / "cases.js").read_text(encoding="utf-8")
    return (
        environment()
        .get_template(template)
        .render(
            style=Markup((_TEMPLATES / "style.css").read_text(encoding="utf-8")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **values,
        )
    )
