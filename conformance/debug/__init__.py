"""From a wrong result to its cause: `explain` for a case, and `shadow` and `replay` for a live model."""
