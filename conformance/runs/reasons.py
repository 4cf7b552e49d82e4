"""Why something was not checked, in a user's words, and which feature that counts against."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from conformance.runs.features import FEATURES, FP8, Feature, features_of
from conformance.runs.records import Record
from conformance.text import first_line

# Each can follow a feature's title, or a list of several.
KINDS = {
    "lacks": "the subject lacks it",
    "blocked": "its cases need something else that the subject lacks",
    "unclaimed": "not claimed by the subject",
    "gpu": "needs a GPU",
    "gpus": "needs more GPUs",
    "size": "too large to run without a GPU",
    "memory": "needs more memory than is free",
    "machine": "cannot be judged here",
    "part": "judged only in part",
    "stopped": "its cases failed before they got that far",
    "unfinished": "the run ended first",
    "level": "not in this level",
    "selection": "not in this selection",
    "shard": "not in this shard",
    "newer": "newer than this run",
    "unreached": "no case reached it",
}


@dataclass(frozen=True)
class Reason:
    kind: str  # a key of KINDS
    text: str  # complete without the kind's words: "the subject has no FP8"

    @property
    def brief(self) -> str:
        return KINDS[self.kind]


def plain(kind: str) -> Reason:
    return Reason(kind, KINDS[kind])


def unclaimed(claim: str) -> Reason:
    return Reason("unclaimed", f"the subject does not claim {claim}")


def reason_of(record: Record) -> Reason | None:
    """Why the record checked nothing, or less than its case asks. None if nothing was left out."""
    message = first_line(record.message, 200) or "no reason given"
    if record.outcome == "unsupported":
        return refusal(message, record.lacks)
    if record.outcome == "skipped":
        return _obstacle(message, record.simulated)
    return Reason("part", message) if record.outcome == "pass" and record.message else None


_MISSING = {
    "autocast": "FP8",
    "quantized_model_init": "FP8 weights (quantized_model_init)",
    "checkpoint": "checkpoint function",
    "ShardedModule": "wrapper that shards parameters (ShardedModule)",
}


def refusal(message: str, lacks: Sequence[str] = ()) -> Reason:
    """The message of an unsupported case, in a user's words. `lacks` are the options that brought it on."""
    if found := re.fullmatch(r"the case is only for subjects that claim (\w+)", message):
        return unclaimed(found[1])
    if found := re.fullmatch(r"the subject has no (\w+)", message):
        message = f"the subject has no {_MISSING.get(found[1], found[1])}"
    elif found := re.fullmatch(r"(.+?) rejects an option: .*unexpected keyword argument '(\w+)'.*", message):
        message = f"{found[1]} has no option {found[2]}"
    elif message.startswith("a second backward is refused"):
        message = "the subject refuses a second backward through one graph"
    elif re.fullmatch(r"NotImplementedError:?\s*", message):
        message = f"the subject refuses {' and '.join(lacks) or 'some calls'}, and gives no reason"
    elif message.startswith("NotImplementedError"):
        message = f"the subject refuses it: {message.removeprefix('NotImplementedError: ')}"
    return Reason("lacks", message)


def _obstacle(message: str, simulated: bool) -> Reason:
    if "multiply-adds" in message:
        return Reason("size", "too large to simulate; it needs a GPU" if simulated else KINDS["size"])
    if "GiB of memory" in message:  # the figures differ from case to case, and each record has its own
        return Reason("memory", KINDS["memory"] + "".join(message.partition(";")[1:]))
    if message.startswith("uninformative"):
        return Reason("machine", "some cases have bounds so wide that a wrong answer would pass")
    if message == "needs a GPU":
        return plain("gpu")
    return Reason("gpus" if re.match(r"needs .*GPU", message) else "machine", message)


def counts_against(record: Record) -> tuple[Feature, ...]:
    """The features that a record with a reason leaves unchecked.

    A case of FP8 with `main_grad` that ends for want of FP8 says nothing against `main_grad`. Where the
    message and the run's trials do not show the cause, every feature that the case uses may be it.
    """
    used, message = features_of(record.case), record.message.partition("\n")[0]
    family = tuple(feature for feature in used if feature.is_layer) or used
    if found := re.fullmatch(r"the case is only for subjects that claim (\w+)", message):
        return tuple(feature for feature in used if feature.claim == found[1]) or family
    if message == f"the subject has no {record.case.partition(':')[0]}":
        return family
    if message == "the subject has no autocast":
        return (FP8,)
    if named := tuple(f for f in used if f.signs and re.search(f.signs, message, re.IGNORECASE)):
        return named
    if record.outcome == "pass" or re.search(r"rejects an option|has no |takes no |multiples of", message):
        return family
    if record.lacks:
        rest = features_of(":".join(part for part in record.case.split(":") if part not in record.lacks))
        return tuple(feature for feature in used if feature not in rest and feature.signs) or family
    return tuple(feature for feature in used if feature.is_layer or feature.signs) or used


def feature_of(record: Record) -> Feature:
    """The one feature under which to list a record that has a reason."""
    return max(counts_against(record), key=FEATURES.index)
