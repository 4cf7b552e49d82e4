"""Words as markup. Each function escapes the text that it is given."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from markupsafe import Markup

from conformance.contract import CLAUSES
from conformance.text import excerpt, inert

SIGNS = {"good": "✓", "bad": "✕", "warn": "!", "quiet": "\N{EN DASH}"}  # so that no tone is a colour alone

_CLAUSE_ID = re.compile(r"\b[A-Z]{2,5}-\d+\b")


def percent(share: float) -> str:
    if share > 10:
        return "over 1,000%"
    return "under 1%" if 0 < share <= 0.005 else f"{share:.0%}"


def sentence(text: str) -> str:
    """With a capital first letter, unless it begins with a name from code."""
    return text if re.match(r"\w*(_|\.\w)", text) else text[:1].upper() + text[1:]


def prose(text: str) -> Markup:
    """Our own words, in which backticks mark code."""
    parts = enumerate(excerpt(text).split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if index % 2 else part for index, part in parts)


def unbroken(text: str) -> Markup:
    """An id or a command, in full. A line may break at a space or after a colon, but not at a dash."""
    return Markup().join(
        piece if piece == " " else Markup("<span>%s</span>") % piece
        for piece in re.findall(r" |[^ :]*:|[^ :]+", inert(text))
    )


def case_id(text: str) -> Markup:
    return Markup('<code class="unbroken">%s</code>') % unbroken(excerpt(text))


def link(**view: str) -> Markup:
    """The address of a view, as scripts/address.js reads it."""
    pairs = (f"{name}={quote(inert(value), safe=':+')}" for name, value in view.items())
    return Markup.escape("#" + "&".join(pairs))


class ClauseTitles:
    """Gives each clause's id its title: the one that the run recorded, or else today's."""

    def __init__(self, recorded: Mapping[str, str]) -> None:
        self._titles = {clause.id: clause.title for clause in CLAUSES.values()} | dict(recorded)

    def __getitem__(self, clause: str) -> str:
        return self._titles.get(clause, "A clause that this version does not know")

    def markup(self, clause: str) -> Markup:
        layout = Markup('<span class="clause">%s <span class="id">%s</span></span>')
        return layout % (prose(self[clause]), excerpt(clause))

    def plain(self, clause: str) -> str:
        return f"{clause} ({self[clause].replace('`', '')})"

    def within(self, text: str) -> str:
        """The text, with a title after each id of a clause."""
        return _CLAUSE_ID.sub(lambda id: self.plain(id[0]) if id[0] in self._titles else id[0], text)
