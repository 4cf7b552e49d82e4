"""What to tell a subject whose failures may be no bugs, such as a rounding that it could declare."""

from collections import Counter
from collections.abc import Collection

from conformance.runs.records import Record
from conformance.text import count

PERMITS = {
    "tf32": "fp32 GEMMs cut their operands to TF32",
    "narrow_affine": "norms apply gamma and beta in the activation dtype",
    "narrow_scores": "attention keeps its scores in the activation dtype",
}
_NO_DRIVER = (
    "Triton found no GPU. To check its kernels without one, put `test_contract = conformance.contract_tests("
    "SUBJECT)` in a test file, and run `conformance simulate -- python -m pytest` on that."
)


def advice(declaration: str, cases: str) -> str:
    return (
        f"{cases} would not fail if the subject declared that its "
        f'{PERMITS.get(declaration, declaration)}. If that is intended, put "{declaration}": True in its '
        "CONFORMANCE."
    )


def hints(records: Collection[Record]) -> list[str]:
    cures = Counter(record.cured_by for record in records if record.cured_by and record.outcome == "fail")
    found = [advice(declaration, count(number, "case")) for declaration, number in cures.most_common()]
    if any("0 active drivers" in record.message for record in records):
        found.append(_NO_DRIVER)
    return found
