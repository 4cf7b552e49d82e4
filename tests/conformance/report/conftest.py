"""The pages in a real browser: the Chromium on PATH, driven by playwright."""

import pytest

from conformance.report import write_reports
from scripts.example_reports import find_chromium
from tests.conformance.report.sample_runs import mixed_run, troubled_run


@pytest.fixture(scope="module")
def browser(missing):
    path = find_chromium()
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    if not path:
        missing("chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for a file's tests, since a new one costs as much as most of them."""
    page, trouble = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"]), []
    page.set_default_timeout(60_000)
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    return page, trouble


@pytest.fixture
def visit(tab):
    """Opens a file offline. Any script error, dialog, refused resource or request fails the test."""
    page, trouble = tab
    trouble.clear()

    def open_page(path, fragment="", width=1280, scheme="light"):
        page.goto("about:blank")
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=scheme)
        page.goto(path.as_uri() + fragment)
        if page.locator("#shown").count():
            page.wait_for_selector("#shown:not(:empty)")
        return page

    yield open_page
    assert not trouble


def written(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    write_reports(run, folder)
    return folder / "index.html"


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    return written(mixed_run(), tmp_path_factory)


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    return written(troubled_run(), tmp_path_factory)
