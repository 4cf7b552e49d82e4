"""The words for how a case ended. Results files store the keys; people read only these words."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class OutcomeWords:
    word: str
    tone: Literal["good", "bad", "warn", "quiet"]
    meaning: str
    plural: str = ""  # where `word` is a noun


# In the order in which they are counted. "unfinished" is for a planned case that has no record.
OUTCOMES = {
    "pass": OutcomeWords("passed", "good", "Every clause that the case checked holds."),
    "fail": OutcomeWords("failed", "bad", "The subject broke a clause."),
    "error": OutcomeWords("raised", "bad", "The subject raised an exception on a valid call."),
    "crash": OutcomeWords("crashed", "bad", "The process that ran the case died."),
    "timeout": OutcomeWords("timed out", "bad", "The case did not end in time."),
    "known": OutcomeWords(
        "known failure", "warn", "The subject broke only clauses that --expect lists.", "known failures"
    ),
    "unfinished": OutcomeWords("unfinished", "bad", "The run ended before the case did."),
    "unsupported": OutcomeWords("unsupported", "quiet", "The subject lacks something that the case needs."),
    "skipped": OutcomeWords("skipped", "quiet", "The case cannot be judged on this machine."),
}


def word(outcome: str) -> str:
    return OUTCOMES[outcome].word


def counted(outcome: str, number: int) -> str:
    """Such as "1,314 passed" or "2 known failures"."""
    words = OUTCOMES[outcome]
    return f"{number:,} {words.plural if words.plural and number != 1 else words.word}"


def tally(numbers: Mapping[str, int]) -> str:
    """Such as "1,314 passed, 3 failed, 1 timed out"."""
    return ", ".join(counted(outcome, numbers[outcome]) for outcome in OUTCOMES if numbers.get(outcome))
