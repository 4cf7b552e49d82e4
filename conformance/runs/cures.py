"""The declarations that permit a further rounding, and what to tell a subject that one would cure."""

PERMITS = {
    "tf32": "fp32 GEMMs cut their operands to TF32",
    "narrow_affine": "norms apply gamma and beta in the activation dtype",
    "narrow_scores": "attention keeps its scores in the activation dtype",
}


def advice(declaration: str, cases: str) -> str:
    return (
        f"{cases} would not fail if the subject declared that its "
        f'{PERMITS.get(declaration, declaration)}. If that is intended, put "{declaration}": True in its '
        "CONFORMANCE."
    )
