"""What the tests of the pages ask of a browser's tab."""


def shows(page, number):
    """Waits until the list of cases says that it has so many."""
    page.wait_for_selector(f"#shown:text-matches('^{number:,} of ')")


def listed(page):
    """The ids in the list of cases."""
    return page.locator("#list .unbroken").all_text_contents()


def address(page):
    return page.evaluate("location.hash")


def comes_to(page, fragment):
    """Waits for an address. A dialog that closes changes it a moment later."""
    page.wait_for_function("(fragment) => location.hash === fragment", arg=fragment)


def back(page):
    page.evaluate("new Promise((done) => { addEventListener('popstate', () => done()); history.back(); })")


def reload(page):
    page.reload()
    page.wait_for_selector("#shown:not(:empty)")
