"""What the viewer's tests do in Playwright's page."""

from urllib.parse import parse_qsl, urlsplit

MINUS = "\N{MINUS SIGN}"
FIRST_GROUP = "#view=group&file=train_000001.jsonl&id=train-0"


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def look_again(page):
    """As when the tab is come back to, which spares the wait for the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def cells(table):
    return table.evaluate("table => [...table.rows].map(row => [...row.cells].map(cell => cell.textContent))")


def address_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def figure(page, name):
    return page.locator(".figures > div", has_text=name).locator("dd")


def cut_off(page, selector):
    """The texts of the elements whose content is wider than they are."""
    script = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.textContent)"
    return page.locator(selector).evaluate_all(script)
