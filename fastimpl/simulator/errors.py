"""What the simulator raises."""


class KernelFault(RuntimeError):
    """A kernel did something that a GPU would punish, or that the simulator cannot run.

    `kind` is a short fixed phrase, such as "out of bounds" or "shared-memory race".
    """

    def __init__(self, message: str, kind: str = "fault") -> None:
        super().__init__(message)
        self.kind = kind


class InvalidPTX(KernelFault, ValueError):
    """The text is not PTX that the simulator can run."""

    def __init__(self, message: str, kind: str = "invalid PTX") -> None:
        super().__init__(message, kind)


class BuildError(RuntimeError):
    """The simulator's engine could not be compiled."""


def excerpt(text: str, limit: int = 100) -> str:
    """Some PTX on one printable line, for a message."""
    line = " ".join(text[: 20 * limit].split())
    line = line if len(line) <= limit else line[: limit - 3] + "..."
    return "".join(c if c.isprintable() else "?" for c in line)
