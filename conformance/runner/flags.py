"""The flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from conformance.runner.settings import MAX_SECONDS

DEFAULT_OUT = Path("reports/latest")

keyword = click.option(
    "-k",
    "keyword",
    default="",
    metavar="EXPR",
    help='Only cases whose id matches, as in pytest: -k "layer-Linear and fused".',
)


def out(default: Path, about: str = "Where to write.") -> Callable[..., Any]:
    folder = click.Path(path_type=Path)
    return click.option("--out", type=folder, default=default, show_default=True, metavar="DIR", help=about)


def comma_list(flag: str, about: str) -> Callable[..., Any]:
    return click.option(flag, multiple=True, metavar="LIST", callback=_split, help=about)


def timeout(about: str, default: float | None = None) -> Callable[..., Any]:
    return click.option(
        "--timeout", type=float, default=default, callback=_positive, metavar="SECONDS", help=about
    )


def _split(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    names = [name.strip() for value in values for name in value.split(",") if name.strip()]
    if values and not names:
        raise click.BadParameter("the list is empty")
    return names


def _positive(ctx: click.Context, param: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 < value <= MAX_SECONDS:  # click's FloatRange lets NaN through
        raise click.BadParameter("give a positive number of seconds, up to a million")
    return value
