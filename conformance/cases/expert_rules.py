"""The limits on cases of the experts' functions. Their descriptions list every route and row."""

from conformance.cases.case import Case

MAX_EXPERTS, MAX_CHUNKS, MAX_LISTED = 1024, 8192, 2**22


def why_invalid(case: Case) -> str | None:
    """It does not make the description, which would take as long as the sizes are large."""
    if case.experts > MAX_EXPERTS or len(case.chunks) > MAX_CHUNKS:
        return f"the limit is {MAX_EXPERTS:,} experts, or {MAX_CHUNKS:,} chunks"
    if max(case.tokens * case.experts, case.top, sum(case.chunks)) > MAX_LISTED:
        return "the limit is 2^22 rows, or entries of a routing map"
    if case.spare and case.dropped:
        return "spare and dropped do not go together"
    return "spend allows only one backward" if case.spend and case.schedule == "retain" else None
