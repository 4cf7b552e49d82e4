"""Remakes the example reports in reports/published/, and docs/report.png, from real runs.

It needs `make peers`, and Chromium on PATH. Nothing is replaced unless everything has been made.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from conformance.runs import results
from conformance.runs.assessment import assess

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "reports/published"
PICTURE = ROOT / "docs/report.png"
PICTURE_WIDTH = 1100


@dataclass(frozen=True)
class Example:
    file: str
    arguments: str  # of `conformance run`
    verdict: str


GREEN = Example("example-green.html", "fastimpl --devices sim:sm_90a", "conforms")
RED = Example("example-red.html", "transformer_engine_cpu", "does not conform")


def make(example: Example, folder: Path) -> Path:
    """Runs the example with `folder` as its working directory, so that its command names no path."""
    command = [sys.executable, "-m", "conformance", "run", *shlex.split(example.arguments)]
    status = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode
    if status not in (0, 1):
        raise SystemExit(f"{example.file}: the run ended with status {status}")
    out = folder / "reports/latest"
    if (verdict := assess(results.read(out)).verdict) != example.verdict:
        raise SystemExit(f"{example.file}: the verdict is '{verdict}', and should be '{example.verdict}'")
    # The page packs most of its text, so the records that it was made from are searched instead.
    if private := local_names((out / results.FILE_NAME).read_text(encoding="utf-8")):
        raise SystemExit(f"{example.file}: the run's records name this machine: {', '.join(private)}")
    return out / "index.html"


def local_names(text: str) -> list[str]:
    """This machine's paths, and its name, as far as the text has them."""
    paths = (ROOT, sys.prefix, sys.base_prefix, Path.home(), tempfile.gettempdir())
    patterns = [re.escape(f"{path}/") for path in paths] + [rf"\b{re.escape(socket.gethostname())}\b"]
    return sorted(set(re.findall("|".join(patterns), text)))


def photograph(page: Path, picture: Path, chromium: str) -> None:
    """The top of the page, down to the end of what was not checked."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        tab.set_viewport_size({"width": PICTURE_WIDTH, "height": 800})
        tab.goto(page.as_uri())
        height = tab.eval_on_selector("#what-ran", "(section) => section.offsetTop") + 12
        clip = {"x": 0, "y": 0, "width": PICTURE_WIDTH, "height": height}
        tab.screenshot(path=picture, full_page=True, clip=clip)


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def main() -> None:
    if not (chromium := find_chromium()):
        raise SystemExit("the picture needs chromium on PATH")
    with tempfile.TemporaryDirectory() as scratch:
        pages = {example: make(example, Path(tempfile.mkdtemp(dir=scratch))) for example in (RED, GREEN)}
        photograph(pages[RED], PICTURE, chromium)
        for example, page in pages.items():
            shutil.copyfile(page, PUBLISHED / example.file)


if __name__ == "__main__":
    main()
