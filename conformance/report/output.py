"""The template environment, which escapes and shortens every string that it is given."""

import base64
import functools
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from conformance.contract import CLAUSES
from conformance.errors import UsageError
from conformance.files import open_regular, write_text
from conformance.report import words
from conformance.runs.assessment import explain_command, repeat_command
from conformance.runs.outcomes import OUTCOMES, counted
from conformance.text import count, excerpt, first_line

_TEMPLATES = Path(__file__).with_name("templates")
_STYLES = ("base", "top", "tables", "evidence", "cases")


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
    filters = (count, first_line, words.case_id, words.percent, words.prose, words.sentence, words.unbroken)
    env.filters |= {function.__name__: function for function in filters}
    env.filters["number"] = "{:,}".format
    functions = (counted, explain_command, repeat_command, words.link)
    env.globals |= {function.__name__: function for function in functions}
    env.globals |= {"contract": CLAUSES, "outcomes": OUTCOMES, "signs": words.SIGNS}
    return env


def render(template: str, scripts: Sequence[str] = ("evidence",), **values: Any) -> str:
    """A whole page. Its content security policy admits our one script, by hash, and no request at all."""
    script = _joined(f"scripts/{name}.js" for name in scripts)
    return (
        environment()
        .get_template(template)
        .render(
            style=Markup(_joined(f"styles/{name}.css" for name in _STYLES)),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            **values,
        )
    )


def _joined(names: Iterable[str]) -> str:
    return "\n".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in names)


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
