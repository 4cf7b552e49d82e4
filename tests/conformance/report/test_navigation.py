"""The address, Back, a reload and the keyboard."""

import pytest

from tests.conformance.report.browsing import address, back, comes_to, listed, reload, shows

PLACE = "[Math.round(scrollY), document.activeElement.outerHTML]"


def test_back_undoes_one_filter_at_a_time(visit, report):
    page = visit(report, "#cases")
    page.select_option("[name=layer]", "GroupedLinear")
    page.locator("[name=q]").press_sequentially("outside")
    assert address(page) == "#layer=GroupedLinear&q=outside"
    shows(page, 8)

    back(page)
    assert (address(page), page.input_value("[name=q]")) == ("#layer=GroupedLinear", "")
    shows(page, 40)
    back(page)
    assert (address(page), page.input_value("[name=layer]")) == ("#cases", "")
    shows(page, 123)
    page.go_forward()
    shows(page, 40)


def test_back_returns_to_the_link_and_a_second_click_works(visit, report):
    page = visit(report)
    for selector in (".matrix .wrong a", ".headline a:nth-child(2)", "nav a[href='#bounds']"):
        link = page.locator(selector).first
        link.focus()
        before = page.evaluate(PLACE)
        link.click()
        there = page.evaluate("Math.round(scrollY)")
        assert there != before[0]

        link.click()
        assert page.evaluate("Math.round(scrollY)") == there
        back(page)
        assert (page.evaluate(PLACE), address(page)) == (before, "")
        shows(page, 123)


@pytest.mark.parametrize("close", ["back", "escape", "button"])
def test_closing_a_case_keeps_the_filters_the_place_and_the_focus(visit, report, close):
    page = visit(report, "#outcome=pass")
    page.click("#more")
    row = page.locator("#list a").nth(70)
    row.focus()
    before = page.evaluate(PLACE)
    for _ in range(2):
        row.click()
        assert address(page).startswith("#outcome=pass&case=")
        assert page.text_content("#case-id") == listed(page)[70]
        if close == "back":
            back(page)
        elif close == "escape":
            page.keyboard.press("Escape")
        else:
            page.click("dialog form button")
        comes_to(page, "#outcome=pass")
        assert page.evaluate(PLACE) == before
        assert not page.locator("dialog[open]").count()
    assert page.evaluate("history.state.previous") is None  # the case left no entry behind


def test_a_reload_keeps_the_filters_the_case_and_the_place(visit, report):
    page = visit(report)
    page.select_option("[name=outcome]", "broken")
    page.click("nav a[href='#bounds']")
    assert address(page) == "#outcome=broken&at=bounds"
    page.locator("#list a").nth(20).click()
    case, scroll = page.text_content("#case-id"), page.evaluate("scrollY")

    reload(page)
    assert page.text_content("dialog[open] #case-id") == case
    page.keyboard.press("Escape")
    comes_to(page, "#outcome=broken&at=bounds")
    page.wait_for_selector("#list a:nth-child(21):focus")
    assert (page.input_value("[name=outcome]"), page.evaluate("scrollY")) == ("broken", scroll)


def test_closing_a_linked_case_stays_on_the_page(visit, troubled):
    page = visit(troubled, "#layer=GroupedLinear&case=GroupedLinear:splits-4+0+8:frozen-weight")
    assert "failed on cuda:0" in page.inner_text("#case-title")
    page.keyboard.press("Escape")
    comes_to(page, "#layer=GroupedLinear")
    shows(page, 3)


def test_an_open_cause_is_in_the_address(visit, report):
    page = visit(report)
    cause = page.locator(".cause").nth(1)
    cause.locator("summary").click()
    link = address(page)
    assert link == f"#{cause.get_attribute('id')}"
    cause.locator("summary").click()
    assert address(page) == "#failures"
    assert visit(report, link).locator(f"{link}[open] > summary:focus").count() == 1


def test_by_keyboard_alone(visit, report):
    page = visit(report)

    def tab_to(selector):
        for _ in range(80):
            page.keyboard.press("Tab")
            if page.evaluate("s => document.activeElement.matches(s)", selector):
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {selector}")

    tab_to(".headline a:nth-child(2)")
    page.wait_for_selector(".cause[open] .map")
    tab_to("a[href^='#cause=']")
    shows(page, 8)
    tab_to("#list a")
    page.wait_for_selector("dialog[open]")
    page.keyboard.press("Escape")
    page.wait_for_selector("#list a:focus")


def test_the_table_of_clauses_is_one_tab_stop(visit, troubled):
    page = visit(troubled)

    def press(key):
        page.keyboard.press(key)
        return page.evaluate("document.activeElement.ariaLabel")

    page.focus("#clauses [open] summary")
    assert press("Tab") == "Linear, RUN-1 (A valid call succeeds): broken in 1 of 1 case"
    assert press("ArrowRight") == "GroupedLinear: not checked"
    assert press("ArrowDown").startswith("GroupedLinear, GRAD-1 ")
    last = press("End")
    press("Tab")
    assert not page.evaluate("document.activeElement.closest('.tall')")
    assert press("Shift+Tab") == last
    assert not page.locator(".matrix td:not([aria-label], :has(a[aria-label]))").count()
    press("Enter")
    assert address(page).startswith("#clause=GRAD-1&layer=")
