"""The template environment, which escapes and shortens every string that it is given."""

import base64
import functools
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from conformance.contract import CLAUSES
from conformance.errors import UsageError
from conformance.files import open_regular, write_text
from conformance.text import count, excerpt, first_line, inert

_TEMPLATES = Path(__file__).with_name("templates")


def percent(share: float) -> str:
    if share > 10:
        return "over 1,000%"
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"


def prose(text: str) -> Markup:
    """A clause's words, in which backticks mark code."""
    parts = enumerate(excerpt(text).split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in parts)


def whole(text: str) -> Markup:
    """For a command, which is of no use once it is shortened."""
    return Markup.escape(inert(text))


def _finalize(value: Any) -> Any:
    return excerpt(value) if type(value) is str else value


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
    env.filters |= {function.__name__: function for function in (count, first_line, percent, prose, whole)}
    env.filters["number"] = "{:,}".format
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


def write_page(command: str, page: str, path: Path) -> Path:
    """`path` is a file or a folder. Only an earlier page of the same command is replaced."""
    try:
        if path.is_dir() or not path.suffix:
            path /= f"{command}.html"
        if path.exists():
            with open_regular(path) as file:
                if f'content="layer-conformance {command}"'.encode() not in file.read(2048):
                    raise UsageError(
                        f"{path} exists and is not a page of `conformance {command}`; name another"
                    )
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    return path
