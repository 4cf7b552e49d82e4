"""What a run was asked to do."""

import shlex
from dataclasses import dataclass, field

# The module that loads the subject and runs cases, in workers and probes.
BACKEND = "conformance.runner.backend"

MAX_WORKERS = 256
MAX_SECONDS = 1e6


@dataclass
class Settings:
    subject: str = "fastimpl"
    level: str = "quick"
    keyword: str = ""
    cases: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    each: bool = False
    shard: tuple[int, int] | None = None
    require: list[str] = field(default_factory=list)
    expect: list[str] = field(default_factory=list)
    hosts: list[str] = field(default_factory=list)
    workers: int | None = None
    timeout: float | None = None

    @property
    def case_seconds(self) -> float:
        # A worker's first cases compile the kernels, so the default is far above any case's own time.
        return self.timeout or (1800 if self.level == "full" else 300)

    @property
    def start_seconds(self) -> float:
        """The time allowed for importing torch and the subject."""
        return max(self.case_seconds, 120)

    @property
    def selection(self) -> str:
        words = ["-k", self.keyword] if self.keyword else []
        if len(self.cases) > 3:
            return f"{shlex.join(words)} the {len(self.cases):,} named by --case".strip()
        return shlex.join(words + [word for case in self.cases for word in ("--case", case)])
