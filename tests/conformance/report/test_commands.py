"""From a real run to its page, and from a command on the page to a real run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.runs import results
from tests.conformance.report.browsing import comes_to, shows

ROOT = Path(__file__).parents[3]
SUBJECT = "it's mine.py"  # a name that a shell must be given in quotes
SOURCE = """
import os
import time

import refimpl


class Linear(refimpl.Linear):
    def forward(self, inp, *args, **keywords):
        if len(inp) == 5:
            os.abort()
        if len(inp) == 7:
            time.sleep(3600)
        return super().forward(inp, *args, **keywords) * (2 if len(inp) == 3 else 1)
"""


@pytest.fixture
def shell(tmp_path):
    """Runs a line as a user would, beside the subject."""
    (tmp_path / SUBJECT).write_text(SOURCE)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    return lambda line: subprocess.run(
        line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )


def copied(page, selector):
    page.locator(selector).get_by_role("button").click()
    page.wait_for_selector(f"{selector} button:text('Copied')")
    return page.evaluate("navigator.clipboard.readText()")


def repeat(page, shell, folder, outcome):
    """Copies the command of the first case with that outcome, runs it, and gives its record."""
    page.click(f"header a[href='#outcome={outcome}']")
    page.click("#list a")
    done = shell(copied(page, "dialog .command[aria-label^=Run]"))
    assert done.returncode == 1, done.stdout + done.stderr
    (record,) = results.read(folder / "reports/repeat").records
    assert (record.case, record.outcome) == (page.text_content("#case-id"), outcome)
    page.keyboard.press("Escape")
    comes_to(page, f"#outcome={outcome}")
    return record


def test_a_copied_command_repeats_its_failure(visit, shell, tmp_path):
    done = shell(f'conformance run "{SUBJECT}" --case Linear --case Linear:rows-3:frozen-bias --workers 1')
    assert done.returncode == 1, done.stdout + done.stderr
    page = visit(tmp_path / "reports/latest/index.html")
    assert "VAL-1" in repeat(page, shell, tmp_path, "fail").clauses
    assert len(results.read(tmp_path / "reports/latest").records) == 2  # the report's own run is still there

    # Selecting a command by hand gives the same text as the button.
    page.click("#next code")
    assert page.evaluate("getSelection().toString()") == copied(page, "#next .command")


@pytest.mark.soak
def test_the_commands_of_a_run_with_crashes_timeouts_and_two_devices(visit, shell, tmp_path):
    chosen = " ".join(f"--case Linear:rows-{rows}:frozen-bias" for rows in (2, 3, 5, 7))
    shell(f'conformance run "{SUBJECT}" {chosen} --devices cpu,cpu --each --timeout 20')
    page = visit(tmp_path / "reports/latest/index.html")
    shows(page, 8)
    assert page.locator("#clauses summary", has_text="1 case crashed; 1 case timed out").count() == 2
    for outcome in ("crash", "timeout"):
        repeat(page, shell, tmp_path, outcome)

    page = visit(tmp_path / "reports/latest/index.html")
    assert "Linear:rows-" in shell(copied(page, "#next .command")).stdout
    assert list((tmp_path / "reports/explain").glob("*.py"))
