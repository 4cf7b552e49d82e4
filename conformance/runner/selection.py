"""From a level, `-k` and `--case` to a list of cases."""

from collections.abc import Sequence

from conformance import cases
from conformance.errors import UsageError


def select(level: str, keyword: str = "", ids: Sequence[str] = ()) -> list[cases.Case]:
    chosen = list({case.id: case for case in map(cases.parse, ids)}.values()) if ids else cases.plan(level)
    if not keyword.strip():
        return list(chosen)
    if ":" in keyword and not ids:
        try:
            case = cases.parse(keyword.strip())
        except UsageError:
            pass
        else:
            # A whole id, pasted from a report, means that case even if this level lacks it.
            return _matching(chosen, keyword) or [case]
    return _matching(chosen, keyword)


def admits(keyword: str, case: cases.Case) -> bool:
    """Whether `-k` lets a reduced case in. If not, what it asks for went with the options left out."""
    return not keyword.strip() or bool(_matching([case], keyword))


def _matching(candidates: Sequence[cases.Case], keyword: str) -> list[cases.Case]:
    # pytest has no public name for the parser of its -k, and its error class differs between releases.
    from _pytest.mark.expression import Expression

    try:
        expression = Expression.compile(keyword)
        return [case for case in candidates if expression.evaluate(_Matcher(case))]
    except Exception as error:
        reason = getattr(error, "msg", None) or error
        raise UsageError(f"-k {keyword[:200]!r} is not an expression: {reason}") from error


class _Matcher:
    """A word matches part of the id or, since an id leaves out defaults, a whole `axis-value`."""

    def __init__(self, case: cases.Case) -> None:
        self._case = case

    def __call__(self, name: str, /, **arguments: object) -> bool:
        word = name.lower()
        if word in self._case.id.lower():
            return True
        axis, dash, value = word.partition("-")
        if not dash:
            return False
        return value == {**self._case.options(), "layer": self._case.layer}.get(axis, "\n").lower()
